//! Listing endpoints, and finding the one that is meant when none is named.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::client::Client;
use super::elsewhere::{Request, Session};
use super::site::Site;
use crate::error::{Context, Error, Hint, Result};
use crate::supervisor::{EndpointDir, NO_ENDPOINT_HINT, Pointer};
use crate::types::status::{Event, State, Status};

fn start_of(status: &Status) -> Option<Timestamp> {
    status.history.first().map(|change| change.at)
}

/// Oldest first. With a home that two machines share, an endpoint is in both lists.
fn merged(mut own: Vec<Status>, elsewhere: Vec<Status>, with_ended: bool) -> Vec<Status> {
    own.retain(|one| {
        elsewhere
            .iter()
            .all(|other| other.name != one.name || start_of(other) != start_of(one))
    });
    own.extend(elsewhere);
    own.retain(|status| with_ended || status.state != State::Ended);
    own.sort_by_key(start_of);
    own
}

impl Client {
    /// The name of the endpoint that is meant when none is named: the only one that runs, else the last to have ended.
    ///
    /// # Errors
    ///
    /// If there is none, or several run.
    pub fn default_name(&self) -> Result<String> {
        let end_of = |status: &Status| {
            (status.state == State::Ended).then(|| {
                status
                    .history
                    .last()
                    .map(|change| change.at)
                    .unwrap_or_default()
            })
        };
        let mut ends = BTreeMap::new();
        ends.extend(
            EndpointDir::unreadable(&self.home)
                .into_iter()
                .map(|(folder, _)| (folder.name(), None)),
        );
        ends.extend(
            EndpointDir::all(&self.home)
                .into_iter()
                .map(|(folder, record)| (folder.name(), end_of(&record.status))),
        );
        for (name, pointer) in self.pointers() {
            ends.insert(
                name,
                pointer
                    .ok()
                    .and_then(|pointer| end_of(&pointer.last.status)),
            );
        }
        let live: Vec<_> = ends
            .iter()
            .filter(|(_, end)| end.is_none())
            .map(|(name, _)| name.as_str())
            .collect();
        if live.len() > 1 {
            let hint = format!("name one of {}", live.join(", "));
            return Err(Error::usage("there are several endpoints").with_hint(hint));
        }
        let latest = ends
            .iter()
            .max_by_key(|(_, end)| end.unwrap_or(Timestamp::MAX));
        latest
            .map(|(name, _)| name.clone())
            .context("there is no endpoint")
            .hint(NO_ENDPOINT_HINT)
    }

    /// The endpoints that have not ended, oldest first. One whose state cannot be read gets a warning instead.
    pub async fn list(&self) -> Vec<Status> {
        merged(
            self.own_statuses(false).await,
            self.statuses_elsewhere().await,
            false,
        )
    }

    /// As [`list`](Self::list), with those that have ended.
    pub async fn list_all(&self) -> Vec<Status> {
        let mut elsewhere = self.statuses_elsewhere().await;
        if !self.is_for_another_machine {
            elsewhere.extend(Pointer::archived(&self.home).iter().map(Pointer::status));
        }
        merged(self.own_statuses(true).await, elsewhere, true)
    }

    async fn own_statuses(&self, with_archived: bool) -> Vec<Status> {
        let refreshing = EndpointDir::all(&self.home)
            .into_iter()
            .map(async |(folder, record)| self.current(&folder).await.unwrap_or(record).status);
        let mut statuses = futures_util::future::join_all(refreshing).await;
        if with_archived {
            statuses.extend(
                EndpointDir::archived(&self.home)
                    .into_iter()
                    .map(|(_, record)| record.status),
            );
        }
        for (folder, error) in EndpointDir::unreadable(&self.home) {
            self.tell(Event::Warning(format!(
                "{error:#}; `llmjob stop {}` releases its jobs",
                folder.name()
            )));
        }
        statuses
    }
}

impl Site {
    /// Every endpoint on this target: those that this machine supervises, those that its login node does, and the
    /// [`orphans`](Self::orphans) that belong to neither.
    ///
    /// # Errors
    ///
    /// If the scheduler does not answer.
    pub async fn endpoints(&self, with_ended: bool) -> Result<Vec<Status>> {
        // A job is on record before it is submitted, so in this order no new one is taken for an orphan.
        let mut orphans = self.orphans().await?;
        let elsewhere = self
            .supervised_there(with_ended)
            .await
            .unwrap_or_else(|error| {
                self.client.tell(Event::Warning(format!(
                    "cannot list the endpoints of the login node: {error:#}"
                )));
                Vec::new()
            });
        let mut statuses = merged(
            self.client.own_statuses(with_ended).await,
            elsewhere,
            with_ended,
        );
        statuses.retain(|status| {
            status
                .target
                .split(", ")
                .any(|target| target == self.target())
        });
        let known: BTreeSet<_> = statuses
            .iter()
            .filter(|status| status.state != State::Ended)
            .flat_map(|status| status.jobs.iter().map(|job| job.name.clone()))
            .collect();
        orphans.retain(|orphan| orphan.jobs.iter().all(|job| !known.contains(&job.name)));
        statuses.extend(orphans);
        Ok(statuses)
    }

    /// `None` if the target has no login node other than this machine.
    pub(super) async fn ask_login_node<T: serde::de::DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<Option<T>> {
        let Some(host) = self.connection.transport.login_host() else {
            return Ok(None);
        };
        let mut session = Session::at(host).await?.asking(&request).await?;
        session
            .answer(|event| self.client.tell(event))
            .await
            .map(Some)
    }

    async fn supervised_there(&self, with_ended: bool) -> Result<Vec<Status>> {
        let from_here = |status: Status| {
            let pointer = self.client.pointer(&status.name).ok().flatten();
            let pointer =
                pointer.filter(|pointer| start_of(&pointer.last.status) == start_of(&status));
            let url = pointer
                .and_then(|pointer| pointer.forwarder())
                .map(|forwarder| forwarder.url);
            status.seen_through(&self.pool.target, &url.unwrap_or_default())
        };
        let statuses: Option<Vec<Status>> =
            self.ask_login_node(Request::List { with_ended }).await?;
        Ok(statuses.into_iter().flatten().map(from_here).collect())
    }
}
