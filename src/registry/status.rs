//! The steps that a record's status takes: its start, a change of state or of models, and losing its supervisor.

use jiff::Timestamp;

use crate::config::{DesiredState, Model};
use crate::text::wording;
use crate::types::status::{Change, ModelStatus, State, Status};

/// The history keeps this many of its first changes, and of its latest.
const FIRST_CHANGES: usize = 20;
const LATEST_CHANGES: usize = 480;

fn not_yet_served(model: &Model) -> ModelStatus {
    ModelStatus {
        name: model.name.clone(),
        source: model.reference.as_ref().map(ToString::to_string),
        adapters: model
            .adapters
            .iter()
            .map(|adapter| adapter.name.clone())
            .collect(),
        ..ModelStatus::default()
    }
}

impl Status {
    pub(crate) fn of_new(desired: &DesiredState) -> Self {
        Self {
            name: desired.name.clone(),
            target: desired.targets(),
            models: desired.models.values().map(not_yet_served).collect(),
            ..Self::default()
        }
    }

    /// Keeps what is known of the models that stay.
    pub(crate) fn change_models(&mut self, before: &DesiredState, after: &DesiredState) {
        let known = std::mem::take(&mut self.models);
        for (id, model) in &after.models {
            // A model that has replaced another of its name starts afresh.
            let kept = known
                .iter()
                .find(|status| status.name == model.name && before.models.contains_key(id));
            self.models
                .push(kept.cloned().unwrap_or_else(|| not_yet_served(model)));
        }
    }

    /// Returns the change, if it is one.
    pub(crate) fn change(&mut self, state: State, detail: String) -> Option<Change> {
        if self.state == state && self.detail == detail {
            return None;
        }
        let change = Change {
            at: Timestamp::now(),
            state,
            detail: detail.clone(),
        };
        // A figure that ticks, such as a download's, makes one entry.
        let only_ticks = |last: &Change| {
            last.state == state
                && state != State::Ready
                && wording(&last.detail) == wording(&detail)
        };
        match self.history.last_mut() {
            Some(last) if only_ticks(last) => last.detail.clone_from(&detail),
            _ => self.history.push(change.clone()),
        }
        if self.history.len() > FIRST_CHANGES + LATEST_CHANGES {
            self.history.remove(FIRST_CHANGES);
        }
        self.state = state;
        self.detail = detail;
        self.changing &= state != State::Ended;
        Some(change)
    }

    pub(crate) fn detach(&mut self) {
        let name = &self.name;
        self.detail = format!(
            "it has no supervisor: `llmjob attach {name}` adopts it, and `llmjob stop {name}` ends it"
        );
        self.state = State::Detached;
        self.pid = None;
        for model in &mut self.models {
            model.replicas = 0;
        }
        for job in &mut self.jobs {
            job.usage = None;
        }
    }
}
