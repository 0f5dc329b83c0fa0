//! A supervisor's life: taking the endpoint, preparing a plan, following it, and recording the end.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::claim::{self, Assignment};
use super::executor::Executor;
use super::key_store::KeyStore;
use super::placement::Placer;
use super::plan::Plan;
use super::planner::Outcome;
use super::publisher::Publisher;
use super::stop_requests::{StopRequests, Urgency};
use crate::config::Home;
use crate::error::{Error, Result};
use crate::gateway::dashboard::LastStatus;
use crate::gateway::queue::Routes;
use crate::gateway::server::{self, ServedPort};
use crate::logging::ThreadLog;
use crate::registry::mailbox::Amend;
use crate::registry::{Condition, Connections, Secrets, reservation};
use crate::transport::Prompter;
use crate::types::status::{EndReason, Event, State, Status};

/// How often requests from other processes are looked for, before the executor does so.
const CHECK_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Supervisor {
    home: Home,
    pub secrets: Secrets,
    prompter: Prompter,
    ports: Vec<ServedPort>,
    pub publisher: Publisher,
    stops: StopRequests,
    pub stop_sender: mpsc::UnboundedSender<Urgency>,
    /// About flags that mean nothing on its target.
    warnings: Vec<String>,
}

enum Preparation {
    Ready(Box<Plan>),
    Failed(Error),
    Interrupted,
}

impl Supervisor {
    /// Takes the endpoint's name and its port. Nothing is asked of the target yet.
    pub fn new(home: Home, assignment: Assignment, prompter: Prompter) -> Result<Self> {
        let claim = claim::claim(&home, assignment)?;
        let (stop_sender, stops) = StopRequests::new(claim.dir.clone());
        Ok(Self {
            publisher: Publisher::new(
                claim.dir,
                claim.lease,
                claim.record,
                &claim.secrets.api_key,
            )?,
            home,
            secrets: claim.secrets,
            prompter,
            ports: claim.ports,
            stops,
            stop_sender,
            warnings: claim.warnings,
        })
    }

    /// Runs to the endpoint's end. By the time that this returns, the port is free and no process of ours is left.
    pub async fn run(mut self, log: &ThreadLog) -> Result<EndReason> {
        let publisher = &mut self.publisher;
        let record = &publisher.record;
        info!(
            version = env!("CARGO_PKG_VERSION"),
            endpoint = record.desired.name,
            on = %record.desired.targets(),
            url = record.status.url,
            is_adopted = record.plan.is_some(),
            "supervising"
        );
        for warning in &self.warnings {
            publisher.warn_once(warning);
        }

        let gateway = publisher.gateway.clone();
        let closing = CancellationToken::new();
        let _renewing =
            AbortOnDropHandle::new(tokio::spawn(publisher.lease.clone().keep_renewed()));
        let keys = KeyStore::start(
            publisher.dir.clone(),
            gateway.clone(),
            publisher.event_sink(),
        );
        let _following_keys = AbortOnDropHandle::new(tokio::task::spawn_local(
            keys.follow(publisher.lease.clone()),
        ));
        let ports = std::mem::take(&mut self.ports);
        let serving = tokio::spawn(server::serve(gateway.clone(), ports, closing.clone()));

        let mut connections = Connections::default();
        let outcome = self.serve(&mut connections).await;

        let detail = match &outcome {
            Ok(outcome) => outcome.detail.clone(),
            Err(error) => error.to_string(),
        };
        gateway.queue.set(Routes {
            reason: format!("the endpoint has ended: {detail}"),
            is_closed: true,
            ..Routes::default()
        });
        let last = last_status(self.publisher.record.status.clone(), &outcome, &detail);
        gateway.audience.report_end(last).await;
        closing.cancel();
        serving.await.ok();
        match &outcome {
            Ok(outcome) => {
                reservation::cancel(&connections, &self.publisher.record).await;
                info!(reason = %outcome.reason, detail, "the endpoint has ended");
            }
            Err(error) => warn!(
                reason = format!("{error:#}"),
                "leaving the endpoint detached"
            ),
        }
        connections.close().await;
        tokio::join!(log.flush(), gateway.request_log.flush());
        record_end(self.publisher, outcome, detail).await
    }

    /// An error leaves jobs that may exist, and so leaves the endpoint detached.
    async fn serve(&mut self, connections: &mut Connections) -> Result<Outcome> {
        let preparation = self.prepare(connections).await;
        self.publisher.lease.check()?;
        let may_have_jobs = self.publisher.record.plan.is_some();
        match preparation {
            Preparation::Ready(plan) => {
                let keys = self.secrets.link.clone();
                let executor = Executor::new(
                    self.home.clone(),
                    keys,
                    &mut self.publisher,
                    connections.clone(),
                    *plan,
                    &mut self.stops,
                );
                executor.run().await
            }
            Preparation::Failed(error) if may_have_jobs => Err(error),
            Preparation::Failed(error) => {
                warn!(error = format!("{error:#}"), "no job can be submitted");
                Ok(Outcome::bad(EndReason::Failed, error))
            }
            Preparation::Interrupted if may_have_jobs => {
                Err(Error::new("interrupted before the target was reached")
                    .with_hint("`llmjob stop` releases its jobs"))
            }
            Preparation::Interrupted => Ok(Outcome::orderly(
                EndReason::Stopped,
                "it was stopped before any job was submitted",
            )),
        }
    }

    /// Reaches the targets, and makes a plan unless the endpoint was adopted with one.
    async fn prepare(&mut self, connections: &mut Connections) -> Preparation {
        let record = &self.publisher.record;
        let make_plan = async {
            let unreached = connections
                .open_for(&record.desired.pools, Some(record), &self.prompter)
                .await?;
            for error in unreached {
                self.publisher.emit(Event::Warning(format!(
                    "going on without a target that holds no job: {error:#}"
                )));
            }
            if let Some(saved) = &record.plan {
                return Ok(Plan::resume(saved.clone()));
            }
            let emit = self.publisher.event_sink();
            let placer = Placer::new(
                &self.home,
                &record.desired,
                connections,
                &self.secrets.link.agent,
                &emit,
            )
            .await?;
            placer.first_plan().await
        };
        tokio::select! {
            biased;
            () = refuse_changes_until_stopped(&self.publisher, &mut self.stops) => Preparation::Interrupted,
            plan = make_plan => match plan {
                Ok(plan) => Preparation::Ready(plan.into()),
                Err(error) => Preparation::Failed(error),
            },
        }
    }
}

/// Also returns if the lease is lost. An adopted endpoint's changes are left to wait for the executor.
async fn refuse_changes_until_stopped(publisher: &Publisher, stops: &mut StopRequests) {
    while stops.next_within(CHECK_EVERY).await.is_none() && publisher.lease.check().is_ok() {
        if publisher.record.plan.is_none()
            && let Some((ticket, _)) = publisher.dir.mailbox().take::<Amend>()
        {
            let error = Error::new("it is still getting its models and its engine");
            ticket.reply(Err(
                error.with_hint("run the command again once `llmjob status` shows a job")
            ));
        }
    }
}

/// What the record will say, once the port has closed.
fn last_status(mut status: Status, outcome: &Result<Outcome>, detail: &str) -> LastStatus {
    let (state, error) = match outcome {
        Ok(outcome) => (State::Ended, outcome.error.clone()),
        Err(error) => (State::Detached, Some(error.clone())),
    };
    status.end_reason = outcome.as_ref().ok().map(|outcome| outcome.reason);
    status.change(state, detail.into());
    status.warnings.clear();
    LastStatus { status, error }
}

async fn record_end(
    mut publisher: Publisher,
    outcome: Result<Outcome>,
    detail: String,
) -> Result<EndReason> {
    publisher.record.supervisor = None;
    publisher.record.status.pid = None;
    match outcome {
        Ok(Outcome { reason, error, .. }) => {
            publisher.record.status.end_reason = Some(reason);
            publisher.record.error.clone_from(&error);
            publisher.clear(Condition::TimeNearlyUp);
            publisher.clear(Condition::BudgetTooSmall);
            publisher.announce(State::Ended, detail).await?;
            error.map_or(Ok(reason), Err)
        }
        Err(error) => {
            publisher.announce(State::Detached, detail).await?;
            Err(error)
        }
    }
}
