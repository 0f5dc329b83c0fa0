//! The endpoints whose files are on this machine, and the user for whom they are acted on.

use std::sync::Arc;

use super::daemon::{Daemon, DaemonTask, Until};
use crate::config::{Home, Supervision};
use crate::error::Result;
use crate::os::{self, cluster_node};
use crate::registry::{EndpointDir, Record, Snapshot, endpoints};
use crate::supervisor::{Assignment, detached};
use crate::transport::Prompter;
use crate::types::status::{Change, Event, State, Status};

#[derive(Clone)]
pub(crate) struct ThisMachine {
    pub home: Home,
    pub prompter: Prompter,
    pub listener: Arc<dyn Fn(Event) + Send + Sync>,
    /// Whether its answers leave it, over ssh.
    pub has_remote_caller: bool,
}

impl ThisMachine {
    /// It reports to nobody, and can answer no question.
    pub fn new(home: Home) -> Self {
        crate::link::tls::install_provider();
        Self {
            home,
            prompter: Prompter::default(),
            listener: Arc::new(drop),
            has_remote_caller: false,
        }
    }

    pub fn emit(&self, event: Event) {
        (self.listener)(event);
    }

    pub(super) fn emit_differences(&self, before: &Status, now: &Status) {
        for warning in now
            .warnings
            .iter()
            .filter(|warning| !before.warnings.contains(warning))
        {
            self.emit(Event::Warning(warning.clone()));
        }
        if before.state != now.state || before.detail != now.detail {
            self.emit(Event::Changed(Change {
                at: jiff::Timestamp::now(),
                state: now.state,
                detail: now.detail.clone(),
            }));
        }
    }

    pub(super) fn dir(&self, name: &str) -> Result<EndpointDir> {
        endpoints::find(&self.home, name)
    }

    pub(super) fn saved_snapshot(&self, name: &str) -> Result<Snapshot> {
        let dir = self.dir(name)?;
        Ok(Snapshot::of(&dir, dir.record()?))
    }

    /// Gives the endpoint as it now is. An unattended one whose supervisor has died gets a new one.
    pub(super) async fn current(&self, name: &str) -> Result<(EndpointDir, Record)> {
        let dir = self.dir(name)?;
        dir.settle().await;
        let mut record = detached::refresh(&dir, dir.record()?).await;
        let needs_supervisor = record.status.state == State::Detached
            && record.desired.supervision == Supervision::Unattended;
        // A supervisor that is started in a job would end with that job.
        if needs_supervisor && !cluster_node::is_in_job() {
            let adopted = self.adopt(name).await;
            record = dir.record()?;
            match adopted {
                Ok(()) => self.emit(Event::Note(format!(
                    "{name} had lost its supervisor, and has a new one on {}",
                    os::hostname()
                ))),
                // Another command has been quicker.
                Err(_) if record.is_supervised() => {}
                Err(error) => self.emit(Event::Warning(format!(
                    "cannot give {name} a new supervisor: {error:#}"
                ))),
            }
        }
        Ok((dir, record))
    }

    async fn adopt(&self, name: &str) -> Result<()> {
        let task = DaemonTask::Supervise(Assignment::Attach {
            name: name.into(),
            port: None,
        });
        let mut daemon = Daemon::launch(task, Until::Ready).await?;
        daemon
            .wait_until_started(&self.prompter, &*self.listener)
            .await
    }
}
