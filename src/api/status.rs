//! Listing endpoints, and all that can be shown of one.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::client::Client;
use crate::config::Supervision;
use crate::control::calls::{Details, GetStatus, Inspect, WaitUntilReady};
use crate::error::{Context, Error, Hint, Result};
use crate::gateway::dashboard;
use crate::os::files;
use crate::types::history::History;
use crate::types::options::Key;
use crate::types::status::Status;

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
    /// The folder that its supervisor was started in, where that is known.
    pub folder: Option<PathBuf>,
    /// Whether its supervisor does without this machine's terminal: it is unattended, or is on another machine.
    pub is_unattended: bool,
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

impl Inspection {
    /// The dashboard as a standalone page.
    pub fn html(&self) -> String {
        dashboard::page(&dashboard::data(
            &self.status,
            self.error.as_ref(),
            &self.history,
            &self.log,
        ))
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
    /// The name of the endpoint that is meant when none is named: the only one that runs, else the last to have ended.
    ///
    /// # Errors
    ///
    /// If there is none, or several run.
    pub fn default_name(&self) -> Result<String> {
        self.machines.default_name()
    }

    /// The endpoints that have not ended, oldest first. One whose state cannot be read gets a warning instead.
    pub async fn list(&self) -> Vec<Status> {
        self.machines.list(false).await
    }

    /// As [`list`](Self::list), with those that have ended.
    pub async fn list_all(&self) -> Vec<Status> {
        self.machines.list(true).await
    }

    /// How an endpoint stands. If it has no supervisor, the target is asked, provided that this takes no prompt.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its state cannot be read.
    pub async fn status(&self, name: &str) -> Result<Status> {
        self.control(name)?
            .call_for_status(GetStatus(name.into()))
            .await
    }

    /// Waits until the endpoint [is ready](Status::is_ready). Its changes and warnings are this client's events.
    ///
    /// # Errors
    ///
    /// If it ends or loses its supervisor first, or the time is up; or if a model or a replica that the last change added
    /// has had to be dropped.
    pub async fn wait(&self, name: &str, timeout: Option<Duration>) -> Result<Status> {
        self.control(name)?
            .call_for_status(WaitUntilReady {
                name: name.into(),
                timeout,
            })
            .await
    }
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
        let control = self.control(name)?;
        let Details {
            snapshot,
            history,
            log,
        } = control
            .call(Inspect {
                name: name.into(),
                may_ask_target,
            })
            .await?;
        let snapshot = control.receive(snapshot);
        Ok(Inspection {
            settings: snapshot
                .desired
                .shown_options()
                .into_iter()
                .map(|(key, value)| Setting { key, value })
                .collect(),
            folder: snapshot.desired.command_line.folder.map(PathBuf::from),
            is_unattended: control.pointer().is_some()
                || snapshot.desired.supervision != Supervision::Attended,
            status: snapshot.status,
            error: snapshot.error,
            history,
            log,
        })
    }
}
