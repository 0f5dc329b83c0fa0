//! Listing endpoints, and finding the one that is meant when none is named.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::calls::ListEndpoints;
use super::machines::{Machines, connect_to};
use super::this_machine::ThisMachine;
use crate::error::{Context, Error, Hint, Result};
use crate::registry::{NO_ENDPOINT_HINT, Pointer, endpoints};
use crate::scheduler::Target;
use crate::transport::Host;
use crate::types::status::{Event, State, Status};

/// When each endpoint ended, by its name. It is `None` for one that may still run.
type Ends = BTreeMap<String, Option<Timestamp>>;

impl ThisMachine {
    /// Oldest first. An endpoint whose state cannot be read gets a warning instead.
    pub(super) async fn list(&self, with_ended: bool) -> Vec<Status> {
        let mut refreshing = Vec::new();
        for (dir, saved) in endpoints::readable(&self.home) {
            refreshing.push(async move {
                self.current(&dir.name())
                    .await
                    .map_or(saved, |(_, record)| record)
                    .status
            });
        }
        let statuses = futures_util::future::join_all(refreshing).await;
        let archived = if with_ended {
            endpoints::archived(&self.home)
        } else {
            Vec::new()
        };
        for (dir, error) in endpoints::unreadable(&self.home) {
            self.emit(Event::Warning(format!(
                "{error:#}; `llmjob stop {}` releases its jobs",
                dir.name()
            )));
        }
        merged(
            statuses,
            archived
                .into_iter()
                .map(|(_, record)| record.status)
                .collect(),
            with_ended,
        )
    }

    pub(super) fn default_name(&self) -> Result<String> {
        only_or_latest(&self.ends())
    }

    fn ends(&self) -> Ends {
        let unreadable = endpoints::unreadable(&self.home)
            .into_iter()
            .map(|(dir, _)| (dir.name(), None));
        let readable = endpoints::readable(&self.home)
            .into_iter()
            .map(|(dir, record)| (dir.name(), end_of(&record.status)));
        unreadable.chain(readable).collect()
    }
}

impl Machines {
    pub fn default_name(&self) -> Result<String> {
        let mut ends = self.here.ends();
        for (name, pointer) in Pointer::every(&self.here.home) {
            ends.insert(
                name,
                pointer
                    .ok()
                    .and_then(|pointer| end_of(&pointer.last.status)),
            );
        }
        only_or_latest(&ends)
    }

    /// Lists this machine's endpoints, and those that it has a pointer to.
    pub async fn list(&self, with_ended: bool) -> Vec<Status> {
        let mut elsewhere = self.list_pointers().await;
        if with_ended {
            elsewhere.extend(
                Pointer::archived(&self.here.home)
                    .iter()
                    .map(Pointer::status),
            );
        }
        merged(self.here.list(with_ended).await, elsewhere, with_ended)
    }

    /// Lists the endpoints on one target: those that this machine supervises, and those that its login node does.
    pub async fn list_on(
        &self,
        target: &Target,
        login_node: Option<&Host>,
        with_ended: bool,
    ) -> Vec<Status> {
        let mut elsewhere = Vec::new();
        if let Some(host) = login_node {
            match self.list_at(host, target, with_ended).await {
                Ok(statuses) => elsewhere = statuses,
                Err(error) => self.here.emit(Event::Warning(format!(
                    "cannot list the endpoints of the login node: {error:#}"
                ))),
            }
        }
        let mut statuses = merged(self.here.list(with_ended).await, elsewhere, with_ended);
        statuses.retain(|status| {
            status
                .target
                .split(", ")
                .any(|name| name == target.to_string())
        });
        statuses
    }

    async fn list_at(&self, host: &Host, target: &Target, with_ended: bool) -> Result<Vec<Status>> {
        let from_here = |status: Status| {
            let pointer = Pointer::read(&self.here.home, &status.name).ok().flatten();
            let pointer =
                pointer.filter(|pointer| pointer.last.status.started_at() == status.started_at());
            let url = pointer
                .and_then(|pointer| pointer.forwarder())
                .map(|forwarder| forwarder.url);
            status.seen_through(target, &url.unwrap_or_default())
        };
        let statuses = connect_to(host)
            .await?
            .call(ListEndpoints { with_ended }, &*self.here.listener)
            .await?;
        Ok(statuses.into_iter().map(from_here).collect())
    }

    /// An endpoint whose host cannot be asked is shown as it last stood.
    async fn list_pointers(&self) -> Vec<Status> {
        let mut statuses = Vec::new();
        // To try a refused login again could lock the account.
        let mut failures: Vec<(Target, Error)> = Vec::new();
        for (name, pointer) in Pointer::every(&self.here.home) {
            let mut pointer = match pointer {
                Ok(pointer) if pointer.has_ended() => {
                    statuses.push(pointer.status());
                    continue;
                }
                Ok(pointer) => pointer,
                Err(error) => {
                    self.here.emit(Event::Warning(format!(
                        "{error:#}; {}",
                        error.hint().unwrap_or_default()
                    )));
                    continue;
                }
            };
            let refreshed = match failures
                .iter()
                .find(|(target, _)| *target == pointer.pool.target)
            {
                Some((_, error)) if pointer.forwarder().is_none() => Err(error.clone()),
                _ => self.refresh_in_passing(&mut pointer).await,
            };
            let mut status = pointer.status();
            if let Err(error) = refreshed {
                self.here.emit(Event::Warning(format!(
                    "{error:#}; `llmjob status {name}` asks again"
                )));
                status.detail = format!("it cannot be asked, and was last {}", status.state);
                status.state = State::Reconnecting;
                failures.push((pointer.pool.target, error));
            }
            statuses.push(status);
        }
        statuses
    }
}

/// Oldest first. With a home that two machines share, an endpoint is in both lists, and the second counts.
fn merged(mut first: Vec<Status>, second: Vec<Status>, with_ended: bool) -> Vec<Status> {
    first.retain(|one| {
        second
            .iter()
            .all(|other| other.name != one.name || other.started_at() != one.started_at())
    });
    first.extend(second);
    first.retain(|status| with_ended || status.state != State::Ended);
    first.sort_by_key(Status::started_at);
    first
}

fn end_of(status: &Status) -> Option<Timestamp> {
    let last_change = status.history.last().map(|change| change.at);
    (status.state == State::Ended).then(|| last_change.unwrap_or_default())
}

fn only_or_latest(ends: &Ends) -> Result<String> {
    let live: Vec<_> = ends
        .iter()
        .filter(|(_, end)| end.is_none())
        .map(|(name, _)| name.as_str())
        .collect();
    if live.len() > 1 {
        return Err(Error::usage("there are several endpoints")
            .with_hint(format!("name one of {}", live.join(", "))));
    }

    let latest = ends
        .iter()
        .max_by_key(|(_, end)| end.unwrap_or(Timestamp::MAX));
    latest
        .map(|(name, _)| name.clone())
        .context("there is no endpoint")
        .hint(NO_ENDPOINT_HINT)
}
