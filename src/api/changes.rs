//! A change to a running endpoint, as a program puts it together.

use std::time::Duration;

use serde_json::Value;

use super::client::Client;
use super::flags::OptionBuilder;
use crate::config::{Catalogue, ChangeSet, Config, DesiredState, End, Home, Model};
use crate::control::calls::{ChangeEndpoint, ReadRecord};
use crate::error::{Error, Result};
use crate::os::files;
use crate::types::status::Status;
use crate::types::units::{Replicas, Span};

/// What to change of a running endpoint. All of it is accepted, or none.
///
/// ```
/// use std::time::Duration;
///
/// let changes = llmjob::Changes::new().extend(Duration::from_secs(3600)).replicas(3).add_model("nomic-embed-text");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Changes {
    end: Option<End>,
    add: Vec<String>,
    remove: Vec<String>,
    flags: OptionBuilder,
}

impl Changes {
    /// No change yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the endpoint this long from now, after as many jobs as it takes.
    pub fn keep_for(self, length: Duration) -> Self {
        Self {
            end: Some(End::FromNow(length)),
            ..self
        }
    }

    /// Moves the endpoint's end by this much. One that was to last a single job now gets more.
    pub fn extend(self, length: Duration) -> Self {
        Self {
            end: Some(End::Later(length)),
            ..self
        }
    }

    /// Copies of each model that has no count of its own: a number, or a range such as `1..=4`.
    pub fn replicas(self, count: impl Into<Replicas>) -> Self {
        self.with("replicas", count.into().to_string().into())
    }

    /// Serves one more model, written as on the command line: `[ALIAS=]REF`.
    pub fn add_model(mut self, model: impl Into<String>) -> Self {
        self.add.push(model.into());
        self
    }

    /// Stops serving the model that clients know by this name, once its requests are answered.
    pub fn remove_model(mut self, name: impl Into<String>) -> Self {
        self.remove.push(name.into());
        self
    }

    /// Gives a model that is being added its own value of an option.
    pub fn model_option(mut self, model: &str, key: &str, value: impl Into<Value>) -> Self {
        self.flags.set_for_model(model, key, &value.into());
        self
    }

    /// Gives the GPUs back after this long without requests, or with `None` never.
    pub fn idle(self, length: impl Into<Option<Duration>>) -> Self {
        self.with(
            "idle",
            length.into().map(|length| Span(length).to_string()).into(),
        )
    }

    /// The cap on GPU-hours over the endpoint's whole life, or `None` for none.
    pub fn budget(self, gpu_hours: impl Into<Option<f64>>) -> Self {
        self.with(
            "budget",
            gpu_hours.into().map(|hours| hours.to_string()).into(),
        )
    }

    /// The walltime of later jobs, or `None` for the target's usual one.
    pub fn time(self, walltime: impl Into<Option<Duration>>) -> Self {
        self.with(
            "time",
            walltime
                .into()
                .map(|walltime| Span(walltime).to_string())
                .into(),
        )
    }

    fn with(mut self, key: &str, value: Value) -> Self {
        self.flags.set(key, &value);
        self
    }

    /// Looks the models up in this machine's catalogue, and checks all that can be checked without the supervisor.
    pub(super) fn resolve(
        &self,
        home: &Home,
        desired: &DesiredState,
        is_supervised_here: bool,
    ) -> Result<ChangeSet> {
        let mut changes = ChangeSet {
            end: self.end,
            add: Vec::new(),
            remove: self.remove.clone(),
            turn: None,
            options: self.flags.checked()?.clone(),
        };
        if !self.add.is_empty() {
            let catalogue = Catalogue::load(home, &Config::load(home)?)?;
            let options = changes.settings_over(desired)?;
            let is_in_other_folder = is_supervised_here
                && desired.has_paths_here()
                && desired.command_line.folder != files::current_folder();
            for text in &self.add {
                let mut model = Model::parse(text, &catalogue, &options)?;
                if is_in_other_folder {
                    model.make_paths_absolute()?;
                }
                changes.add.push(model);
            }
        }
        if changes.is_empty() {
            let hint = "give --for, --replicas, --add, --remove, --idle, --budget or --time";
            return Err(Error::usage("there is nothing to change").with_hint(hint));
        }
        changes.applied_to(desired)?;
        Ok(changes)
    }
}

impl Client {
    /// Changes a running endpoint. It returns once the supervisor has accepted and saved the change, and
    /// [`wait`](Self::wait) waits for its effect.
    ///
    /// # Errors
    ///
    /// If the change cannot be met, which leaves everything as it was.
    pub async fn set(&self, name: &str, changes: Changes) -> Result<Status> {
        let control = self.control(name)?;
        let desired = control.call(ReadRecord(name.into())).await?.desired;
        let changes = changes.resolve(self.home(), &desired, control.pointer().is_none())?;
        control
            .call_for_status(ChangeEndpoint {
                name: name.into(),
                changes,
            })
            .await
    }
}
