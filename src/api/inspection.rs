//! All that can be shown of one endpoint.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::client::Client;
use super::contact::Credentials;
use super::elsewhere::Request;
use crate::config::{self, DesiredState};
use crate::error::{Context, Error, Hint, Result};
use crate::gateway::dashboard;
use crate::os::files;
use crate::os::process::Liveness;
use crate::supervisor::{EndpointDir, Record, Snapshot};
use crate::types::history::History;
use crate::types::options::Key;
use crate::types::status::Status;

const ASKING_TIMEOUT: Duration = Duration::from_secs(2);

/// All that the dashboard and `llmjob status` show of an endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// How it stands.
    pub status: Status,
    /// Its figures over time.
    pub history: History,
    /// The end of its jobs' output.
    pub log: String,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// The options that are in force. One that takes several values is here once for each.
    pub settings: Vec<Setting>,
}

/// One value of an option.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The option.
    pub key: &'static Key,
    /// As it would be typed, with `...` in place of anything that may be a secret.
    pub value: String,
}

#[derive(Deserialize)]
struct Figures {
    status: Status,
    history: History,
    log: String,
}

/// An inspection as one machine sends it to another.
#[derive(Serialize, Deserialize)]
pub(super) struct RemoteInspection {
    snapshot: Snapshot,
    history: History,
    log: String,
}

impl Inspection {
    /// The dashboard as a standalone page.
    pub fn html(&self) -> String {
        dashboard::page(&dashboard::data(&self.status, &self.history, &self.log))
    }

    /// Writes that page. A new file is for its owner alone, as the log in it is.
    ///
    /// # Errors
    ///
    /// If the file cannot be written.
    pub fn save_html(&self, path: &Path) -> Result<()> {
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(files::PRIVATE)
            .open(path);
        let written = opened.and_then(|mut file| file.write_all(self.html().as_bytes()));
        written
            .context(format!("cannot write {}", path.display()))
            .hint("check that its folder exists")
    }
}

impl Client {
    /// As [`status`](Self::status), with all else that is known of the endpoint.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its state cannot be read.
    pub async fn inspect(&self, name: &str) -> Result<Inspection> {
        self.inspection(name, true).await
    }

    /// As [`inspect`](Self::inspect), but it never asks the target, and so suits a display that is redrawn.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its state cannot be read.
    pub async fn glance(&self, name: &str) -> Result<Inspection> {
        self.inspection(name, false).await
    }

    async fn inspection(&self, name: &str, may_ask_target: bool) -> Result<Inspection> {
        let RemoteInspection {
            snapshot,
            history,
            log,
        } = match self.pointer(name)? {
            None => self.dossier(name, may_ask_target).await?,
            Some(mut pointer) => {
                let request = Request::Inspect {
                    name: name.into(),
                    may_ask_target,
                };
                let mut dossier: RemoteInspection = self.call(&pointer, request).await?;
                pointer.update(dossier.snapshot.clone());
                dossier.snapshot.status = pointer.status();
                dossier
            }
        };
        Ok(Inspection {
            settings: settings(&snapshot.desired),
            status: snapshot.status,
            error: snapshot.error,
            history,
            log,
        })
    }

    pub(super) async fn dossier(
        &self,
        name: &str,
        may_ask_target: bool,
    ) -> Result<RemoteInspection> {
        let folder = self.folder(name)?;
        let record = if may_ask_target {
            self.current(&folder).await?
        } else {
            folder.record()?
        };
        let saved = || Figures {
            status: record.status.clone(),
            history: folder.history(),
            log: dashboard::LogTail::of(&folder.job_log().path).text,
        };
        let Figures {
            status,
            history,
            log,
        } = live_figures(&folder, &record).await.unwrap_or_else(saved);
        Ok(RemoteInspection {
            snapshot: Snapshot {
                status,
                ..self.snapshot_of(&folder, record)
            },
            history,
            log,
        })
    }
}

pub(super) async fn live_status(folder: &EndpointDir, record: Record) -> Status {
    let figures = live_figures(folder, &record).await;
    figures.map_or(record.status, |figures| figures.status)
}

/// A supervisor on this machine has figures that are a second old, where those that it has saved may be 30.
async fn live_figures(folder: &EndpointDir, record: &Record) -> Option<Figures> {
    if !record.is_supervised() || record.supervisor.as_ref()?.liveness() != Liveness::Alive {
        return None;
    }
    let url = format!("{}/dashboard.json", record.status.origin());
    let credentials = Credentials::of(folder, record).ok()?;
    let request = credentials
        .http_client()
        .ok()?
        .get(url)
        .bearer_auth(credentials.api_key);
    let response = request.timeout(ASKING_TIMEOUT).send().await.ok()?;
    let figures: Figures = response.json().await.ok()?;
    (!is_behind(&figures.status, &record.status)).then_some(figures)
}

/// A supervisor saves a change before it shows it, so for a moment it is the disk that is ahead.
fn is_behind(live: &Status, saved: &Status) -> bool {
    let changed_at = |status: &Status| status.history.last().map(|change| change.at);
    changed_at(live) < changed_at(saved) || (live.changing && !saved.changing)
}

fn settings(desired: &DesiredState) -> Vec<Setting> {
    let mut settings = Vec::new();
    for key in config::keys() {
        let sources = desired
            .pools
            .values()
            .map(|pool| &pool.options)
            .chain([&desired.options]);
        for value in sources.filter_map(|options| options.value(key.name)) {
            let values = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            settings.extend(values.iter().map(|value| Setting {
                key,
                value: config::without_secrets(key, value),
            }));
        }
    }
    settings
}
