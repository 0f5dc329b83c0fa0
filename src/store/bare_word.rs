//! A model's name that could be a path too, as `runs/tuned` could. Looking it up would tell a registry of it, and
//! might serve a stranger's model.

use serde::{Deserialize, Serialize};

use super::folder;
use super::stored::Stored;
use crate::error::{Error, Result};
use crate::os;
use crate::types::Reference;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BareWord {
    word: String,
    /// What it means if it is no path.
    meaning: Reference,
    is_catalogued: bool,
}

impl BareWord {
    /// `None` if the spelling leaves no doubt.
    pub fn of(written: &str, meaning: &Reference, is_catalogued: bool) -> Option<Self> {
        let is_plain_name =
            matches!(meaning, Reference::Ollama { .. }) && !Reference::names_its_origin(written);
        (is_catalogued || is_plain_name).then(|| Self {
            word: written.into(),
            meaning: meaning.clone(),
            is_catalogued,
        })
    }

    /// Refuses it if this machine has such a path. A folder of results may well be named after a model in the
    /// catalogue, so there only a model counts.
    pub fn check(&self) -> Result<()> {
        let Self {
            word,
            meaning,
            is_catalogued,
        } = self;
        let path = std::path::Path::new(word);
        let holds_model = || {
            folder::model_at(path)
                .ok()
                .flatten()
                .is_some_and(|files| Stored::check(files).is_ok())
        };
        if path.symlink_metadata().is_err() || (*is_catalogued && !holds_model()) {
            return Ok(());
        }
        let problem = format!(
            "{word} is both a path on {} and the name of a model to download",
            os::hostname()
        );
        Err(Error::usage(problem).with_hint(format!(
            "write ./{word} for the path, or {meaning} for the download"
        )))
    }
}
