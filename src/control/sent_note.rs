//! This machine's note that an output's batch has been sent to a login node, until its results have been fetched.

use std::path::{Path, PathBuf};

use crate::config::Home;
use crate::error::{Error, Result};
use crate::os::files;
use crate::store::Digest;

pub(crate) struct SentNote {
    path: PathBuf,
    output: PathBuf,
}

impl SentNote {
    pub fn for_output(home: &Home, output: &Path) -> Self {
        Self {
            path: home
                .state
                .join("sent")
                .join(format!("{}.json", path_digest(output).hex())),
            output: output.into(),
        }
    }

    pub fn write(&self, endpoint: &str) -> Result<()> {
        self.path.parent().map(files::private_folder).transpose()?;
        files::write_json(&self.path, &endpoint, files::PRIVATE)
    }

    pub fn remove(&self) {
        std::fs::remove_file(&self.path).ok();
    }

    pub fn check_absent(&self) -> Result<()> {
        let Some(name) = files::read_json::<String>(&self.path)? else {
            return Ok(());
        };
        let problem = format!(
            "a batch for {} has been sent to run unattended, as {name}",
            self.output.display()
        );
        Err(Error::usage(problem).with_hint(format!(
            "run its command again, with --unattended, to fetch its results; `llmjob stop {name}` ends it first"
        )))
    }
}

/// Stands for a file wherever it is named from. It is the same before the file exists.
pub(crate) fn path_digest(path: &Path) -> Digest {
    let in_its_folder = || {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let path = path
        .canonicalize()
        .ok()
        .or_else(in_its_folder)
        .unwrap_or(path.into());
    Digest::of(path.as_os_str().as_encoded_bytes())
}
