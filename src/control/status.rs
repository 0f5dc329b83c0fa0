//! How an endpoint on this machine stands, and waiting for it to be ready.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::calls::Details;
use super::contact::Credentials;
use super::this_machine::ThisMachine;
use crate::error::{Error, Result};
use crate::gateway::dashboard::LogTail;
use crate::os::process::Liveness;
use crate::registry::{Condition, EndpointDir, Record, Snapshot};
use crate::types::history::History;
use crate::types::status::Status;
use crate::types::units::Span;

const CHECK_EVERY: Duration = Duration::from_millis(200);
const DASHBOARD_TIMEOUT: Duration = Duration::from_secs(2);

/// What the dashboard shows.
#[derive(Deserialize)]
struct Figures {
    status: Status,
    history: History,
    log: String,
}

impl ThisMachine {
    /// Reads no log, which may be on a disk that hangs.
    pub(super) async fn status(&self, name: &str) -> Result<Snapshot> {
        let (dir, mut record) = self.current(name).await?;
        if let Some(figures) = live_figures(&dir, &record).await {
            record.status = figures.status;
        }
        Ok(Snapshot::of(&dir, record))
    }

    pub(super) async fn inspect(&self, name: &str, may_ask_target: bool) -> Result<Details> {
        let dir = self.dir(name)?;
        let record = if may_ask_target {
            self.current(name).await?.1
        } else {
            dir.record()?
        };
        let Figures {
            status,
            history,
            log,
        } = live_figures(&dir, &record)
            .await
            .unwrap_or_else(|| Figures {
                status: record.status.clone(),
                history: dir.history(),
                log: LogTail::of(&dir.job_log().path).text,
            });
        Ok(Details {
            snapshot: Snapshot {
                status,
                ..Snapshot::of(&dir, record)
            },
            history,
            log,
        })
    }

    pub(super) async fn wait_until_ready(
        &self,
        name: &str,
        timeout: Option<Duration>,
    ) -> Result<Snapshot> {
        let started = Instant::now();
        let mut reported = Status::default();
        loop {
            let (dir, record) = self.current(name).await?;
            if record.has_ended() {
                return Err(record
                    .error
                    .unwrap_or_else(|| record.status.ended_before("it was ready")));
            }
            record.check_supervised()?;
            self.emit_differences(&reported, &record.status);
            if record.status.is_ready() {
                if let Some(undone) = record.conditions.get(&Condition::ChangeUndone) {
                    let error = Error::new(format!(
                        "the last change to {name} has not taken its full effect"
                    ))
                    .because(undone);
                    return Err(error.with_hint("the endpoint goes on serving without it; `llmjob logs` has the engine's output"));
                }
                return Ok(Snapshot::of(&dir, record));
            }
            if let Some(timeout) = timeout.filter(|timeout| started.elapsed() >= *timeout) {
                return Err(not_ready(&record.status, timeout));
            }
            reported = record.status;
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

fn not_ready(status: &Status, timeout: Duration) -> Error {
    let name = &status.name;
    let changing = if status.changing {
        ", and a change has yet to take effect"
    } else {
        ""
    };
    Error::new(format!("{name} is not ready after {}", Span(timeout)))
        .because(format!(
            "it is {}{changing}: {}",
            status.state, status.detail
        ))
        .with_hint(format!(
            "it carries on: wait again, or end it with `llmjob stop {name}`"
        ))
}

/// A supervisor on this machine has figures that are a second old, where those that it has saved may be 30.
async fn live_figures(dir: &EndpointDir, record: &Record) -> Option<Figures> {
    if !record.is_supervised() || record.supervisor.as_ref()?.liveness() != Liveness::Alive {
        return None;
    }

    let url = format!("{}/dashboard.json", record.status.origin());
    let credentials = Credentials::of(dir, record).ok()?;
    let request = credentials
        .http_client()
        .ok()?
        .get(url)
        .bearer_auth(credentials.api_key);
    let response = request.timeout(DASHBOARD_TIMEOUT).send().await.ok()?;
    let figures: Figures = response.json().await.ok()?;
    (!is_behind(&figures.status, &record.status)).then_some(figures)
}

/// A supervisor saves a change before it shows it, so for a moment it is the disk that is ahead.
fn is_behind(live: &Status, saved: &Status) -> bool {
    let changed_at = |status: &Status| status.history.last().map(|change| change.at);
    changed_at(live) < changed_at(saved) || (live.changing && !saved.changing)
}
