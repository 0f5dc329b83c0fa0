//! Stopping the endpoints whose files are on this machine.

use super::calls::{StopEndpoints, StopReport};
use super::this_machine::ThisMachine;
use crate::error::{Context, Result};
use crate::registry::{EndpointDir, Stopping};
use crate::supervisor::detached;

/// What came of stopping one endpoint, or one job that had none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// The endpoint's name, or the job's id and name.
    pub what: String,
    /// `Ok` if its jobs are confirmed gone.
    pub outcome: Result<()>,
}

impl Stopped {
    pub(super) fn endpoint(name: String, outcome: Result<()>) -> Self {
        Self {
            outcome: outcome.context(format!("cannot stop {name}")),
            what: name,
        }
    }
}

impl ThisMachine {
    pub(super) async fn stop_matching(&self, call: &StopEndpoints) -> Vec<StopReport> {
        let is_meant = |dir: &EndpointDir| {
            let is_on_target = |endpoint: Stopping| {
                call.target
                    .as_ref()
                    .is_none_or(|target| endpoint.is_on(target))
            };
            call.name.as_ref().is_none_or(|name| dir.name() == *name)
                && Stopping::of(dir.clone()).is_none_or(is_on_target)
        };
        let dirs: Vec<_> = EndpointDir::every(&self.home)
            .into_iter()
            .filter(is_meant)
            .collect();
        let names: Vec<_> = dirs.iter().map(EndpointDir::name).collect();
        let stopped = self.stop(dirs).await;
        let describe = |name: String| StopReport {
            outcome: stopped
                .iter()
                .find(|one| one.what == name)
                .map(|one| one.outcome.clone()),
            last: self.saved_snapshot(&name).ok(),
            name,
        };
        names.into_iter().map(describe).collect()
    }

    /// An endpoint that has ended already is left out of the result.
    pub(super) async fn stop(&self, dirs: Vec<EndpointDir>) -> Vec<Stopped> {
        let (mut stopped, without_target) = self
            .stop_together(dirs.into_iter().filter_map(Stopping::of).collect())
            .await;
        for endpoint in without_target {
            stopped.push(Stopped::endpoint(
                endpoint.name(),
                Err(endpoint.target_is_lost()),
            ));
        }
        stopped
    }

    /// Also returns the endpoints whose files no longer say where their jobs are.
    pub(super) async fn stop_together(
        &self,
        mut endpoints: Vec<Stopping>,
    ) -> (Vec<Stopped>, Vec<Stopping>) {
        // All are asked first, so that they wind down at the same time.
        for endpoint in &mut endpoints {
            endpoint.ask_supervisor();
        }
        let mut stopped = Vec::new();
        let mut without_target = Vec::new();
        for mut endpoint in endpoints {
            endpoint.wait_for_supervisor().await;
            if endpoint.knows_its_target() {
                let released = detached::stop(&endpoint, &self.prompter, &*self.listener).await;
                stopped.push(Stopped::endpoint(endpoint.name(), released));
            } else {
                without_target.push(endpoint);
            }
        }
        (stopped, without_target)
    }
}
