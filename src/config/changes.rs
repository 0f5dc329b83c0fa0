//! A change to a running endpoint, and the desired state that it leads to.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::desired::DesiredState;
use super::layer::Layer;
use super::model::Model;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::types::ModelId;
use crate::types::options::{EndpointOptions, Parsed};
use crate::types::units::Span;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ChangeSet {
    pub end: Option<End>,
    pub add: Vec<Model>,
    /// By the names that clients ask for.
    pub remove: Vec<String>,
    /// If the models take turns: the one that is to be served from now on.
    #[serde(default)]
    pub turn: Option<String>,
    /// `replicas`, `idle`, `budget`, `time`, and the `model-option` of models that are added.
    pub options: Layer,
}

/// When an endpoint is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum End {
    FromNow(Duration),
    Later(Duration),
}

impl ChangeSet {
    pub fn is_empty(&self) -> bool {
        self.end.is_none()
            && self.add.is_empty()
            && self.remove.is_empty()
            && self.options.is_empty()
    }

    /// Whether it says anything of an option, even if only to turn it off.
    pub fn touches(&self, key: &str) -> bool {
        self.options.touches(key)
    }

    /// What `desired` becomes. Its end is not part of it, since only the planner knows when that now is.
    pub fn applied_to(&self, desired: &DesiredState) -> Result<DesiredState> {
        if let Some(End::FromNow(length) | End::Later(length)) = self.end {
            if length.is_zero() {
                let hint = format!("`llmjob stop {}` ends it now", desired.name);
                return Err(Error::usage("--for cannot be 0").with_hint(hint));
            }
            if Span(length) > Span::LONGEST {
                let hint = format!("give at most {}", Span::LONGEST);
                return Err(Error::usage("--for is too long").with_hint(hint));
            }
        }
        let changes_layout =
            !self.add.is_empty() || !self.remove.is_empty() || self.touches("replicas");
        if changes_layout && desired.pools.len() > 1 {
            return Err(Error::usage(
                "an endpoint on several targets keeps the models and replicas that it started with",
            )
            .with_hint("stop it, and serve it again as you now want it"));
        }
        let mut next = desired.clone();
        for name in &self.remove {
            next.models.remove(&desired.model_named(name)?);
        }
        if let Some(name) = &self.turn {
            next.turn = Some(next.model_named(name)?);
        } else if next
            .turn
            .is_some_and(|turn| !next.models.contains_key(&turn))
        {
            next.turn = next.next_turn().or(next.models.keys().next_back().copied());
        }
        if desired.turn.is_some() && !self.add.is_empty() {
            return Err(Error::usage(
                "the models of this endpoint take turns, and no other can join them",
            )
            .with_hint("serve it on an endpoint of its own"));
        }
        for model in &self.add {
            if next.model_named(&model.name).is_ok() {
                let hint = format!(
                    "add it under another name, as ALIAS=MODEL; or replace it with --remove {}",
                    model.name
                );
                return Err(Error::usage(format!(
                    "{} has a model called {} already",
                    desired.name, model.name
                ))
                .with_hint(hint));
            }
            next.models.insert(ModelId(next.models_ever), model.clone());
            next.models_ever += 1;
        }
        if next.models.is_empty() {
            let hint = format!(
                "add another in the same command, or end it with `llmjob stop {}`",
                desired.name
            );
            return Err(Error::usage("an endpoint cannot lose its last model").with_hint(hint));
        }
        for setting in self
            .options
            .alone()
            .parse::<EndpointOptions>()?
            .model_option
        {
            if self.add.iter().all(|model| model.name != setting.model) {
                let problem = format!(
                    "--model-option is for a model that is being added, and {} is not",
                    setting.model
                );
                return Err(Error::usage(problem)
                    .with_hint("to change a model, --remove it and --add it in one command"));
            }
        }
        next.options = self.settings_over(desired)?;
        next.check()?;
        Ok(next)
    }

    /// The options that the models which it adds will have.
    pub fn settings_over(&self, desired: &DesiredState) -> Result<Parsed<Settings>> {
        let mut settings = desired.options.clone();
        settings.edit(|options| self.options.apply_to(options))?;
        Ok(settings)
    }
}
