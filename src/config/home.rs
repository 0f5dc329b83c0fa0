//! Where this machine keeps configuration and state.

use std::path::PathBuf;

use etcetera::BaseStrategy;

use crate::error::{Context, Hint, Result};
use crate::os::{self, files};

#[derive(Clone, Debug)]
pub(crate) struct Home {
    pub config: PathBuf,
    pub state: PathBuf,
}

impl Home {
    pub fn find() -> Result<Self> {
        if let Some(folder) = os::var("LLMJOB_HOME") {
            let folder = files::expand(&folder)?;
            return Ok(Self {
                config: folder.clone(),
                state: folder,
            });
        }
        let base = etcetera::choose_base_strategy()
            .context("cannot find your home folder")
            .hint("set LLMJOB_HOME")?;
        let state = base.state_dir().unwrap_or_else(|| base.data_dir());
        Ok(Self {
            config: base.config_dir().join("llmjob"),
            state: state.join("llmjob"),
        })
    }
}
