//! Options as a builder collects them.

use serde_json::Value;

use crate::config::{self, Layer};
use crate::error::{Error, Result};
use crate::types::options::Group;

/// Every option that [`Spec::option`](crate::Spec::option) and profiles take.
pub fn option_groups() -> Vec<Group> {
    config::groups()
}

/// A builder's methods cannot fail, so the first mistake surfaces when what was built is used.
#[derive(Clone, Debug, Default)]
pub(super) struct OptionBuilder {
    layer: Layer,
    mistake: Option<Error>,
}

impl OptionBuilder {
    pub fn set(&mut self, key: &str, value: &Value) {
        let outcome = self.layer.set(key, value);
        self.note(outcome);
    }

    pub fn set_for_model(&mut self, model: &str, key: &str, value: &Value) {
        let outcome = self.layer.set_for_model(model, key, value);
        self.note(outcome);
    }

    fn note(&mut self, outcome: Result<()>) {
        self.mistake = self.mistake.take().or(outcome.err());
    }

    pub fn checked(&self) -> Result<&Layer> {
        match &self.mistake {
            Some(mistake) => Err(mistake.clone()),
            None => Ok(&self.layer),
        }
    }
}
