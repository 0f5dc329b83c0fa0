//! Ending an endpoint from outside. Its supervisor is asked first; whatever that leaves is released from here.
//!
//! No step needs a file to be readable or writable, beyond one that says where the jobs are.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::connections::Connections;
use super::endpoint_dir::EndpointDir;
use super::mailbox::{PICKUP_TIMEOUT, pickup_timeout};
use super::record::{JobAddress, Locator};
use super::saved::Record;
use super::{release, reservation};
use crate::config::PoolSpec;
use crate::error::{Error, Kind, Result};
use crate::logging::ThreadLog;
use crate::os::process::{self, Liveness, Process};
use crate::scheduler::Observation;
use crate::scheduler::{Scheduler, Target};
use crate::transport::Prompter;
use crate::types::status::{EndReason, Event, EventSink, State};
use crate::types::{JobId, JobRef};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A supervisor that has taken the request gives up sooner than this, unless its queries are rationed.
const STOPPING_TIMEOUT: Duration = Duration::from_secs(180);
/// For a supervisor's process to exit once its endpoint has ended. One that a program embeds lives on.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Stopping {
    dir: EndpointDir,
    /// `None` if neither it nor the state can be read.
    locator: Option<Locator>,
    /// Whether a supervisor has been asked to stop, and may be doing so.
    was_asked: bool,
}

/// The right to release an endpoint's jobs in its supervisor's stead.
pub(crate) struct Takeover<'a> {
    stopping: &'a Stopping,
    locator: &'a Locator,
    /// `None` if the state cannot be read.
    pub record: Option<Record>,
    rival: Rival,
    _lock: Option<File>,
    _renewing_lease: Option<AbortOnDropHandle<()>>,
}

/// A supervisor that has not stopped when it was asked to.
#[derive(Clone, Copy, PartialEq)]
enum Rival {
    None,
    OnRecord,
    /// It has only just come, or its node's clock is far from this one's.
    HoldsLease,
}

impl Stopping {
    /// `None` if the endpoint has ended.
    pub fn of(dir: EndpointDir) -> Option<Self> {
        let locator = match dir.read() {
            Ok(None) => return None,
            Ok(Some(record)) if record.has_ended() => return None,
            Ok(Some(record)) => Some(Locator::of(&record)),
            Err(_) => dir.locator(),
        };
        Some(Self {
            dir,
            locator,
            was_asked: false,
        })
    }

    pub fn name(&self) -> String {
        self.dir.name()
    }

    fn pools(&self) -> impl Iterator<Item = &PoolSpec> {
        self.locator
            .iter()
            .flat_map(|locator| locator.pools.values())
    }

    pub fn knows_its_target(&self) -> bool {
        self.pools().next().is_some()
    }

    pub fn is_on(&self, target: &Target) -> bool {
        self.pools().any(|pool| pool.target == *target)
    }

    /// The least time between queries.
    fn poll(&self) -> Duration {
        self.pools()
            .map(|pool| pool.options.common.poll())
            .max()
            .unwrap_or_default()
    }

    fn supervisor(&self) -> Option<&Process> {
        self.locator.as_ref()?.supervisor.as_ref()
    }

    fn live_supervisor(&self) -> Option<&Process> {
        self.supervisor()
            .filter(|process| process.liveness() == Liveness::Alive)
    }

    fn is_supervised(&self) -> bool {
        match self.dir.read() {
            Ok(Some(record)) => record.is_supervised(),
            _ => self.live_supervisor().is_some() || self.dir.is_leased(),
        }
    }

    fn has_ended(&self) -> bool {
        matches!(self.dir.read(), Ok(Some(record)) if record.has_ended())
    }

    pub fn ask_supervisor(&mut self) {
        if !self.is_supervised() {
            return;
        }
        self.was_asked = self.dir.request_stop().is_ok();
        let Some(supervisor) = self.live_supervisor().cloned() else {
            return;
        };
        // The command takes TERM as the same request. A program that embeds the library might die of it.
        if !self.was_asked
            && supervisor
                .program()
                .is_some_and(|program| program.starts_with("llmjob"))
        {
            supervisor.terminate();
            self.was_asked = true;
        }
        // One that was suspended with Ctrl-Z could not answer.
        process::signal(supervisor.pid, Signal::CONT);
    }

    pub async fn wait_for_supervisor(&mut self) {
        let asked_at = Instant::now();
        let pickup_timeout = pickup_timeout(self.supervisor());
        let stopping_timeout = STOPPING_TIMEOUT + self.poll() * 2;
        while self.was_asked && self.is_supervised() {
            let timeout = if self.dir.has_stop_request() {
                pickup_timeout
            } else {
                stopping_timeout
            };
            if asked_at.elapsed() > timeout {
                return;
            }
            sleep(CHECK_EVERY).await;
        }
        let ended_at = Instant::now();
        while self.was_asked
            && self.live_supervisor().is_some()
            && ended_at.elapsed() < EXIT_TIMEOUT
        {
            sleep(CHECK_EVERY / 5).await;
        }
        // A supervisor writes its state anew as it ends.
        if let Ok(Some(record)) = self.dir.read() {
            self.locator = Some(Locator::of(&record));
        }
    }

    /// Returns `None` if the endpoint has ended by now, which leaves nothing to release.
    pub async fn take_over(&self) -> Result<Option<Takeover<'_>>> {
        let Some(locator) = self.locator.as_ref().filter(|_| self.knows_its_target()) else {
            return Err(self.target_is_lost());
        };
        let mut takeover = Takeover {
            stopping: self,
            locator,
            record: None,
            rival: Rival::None,
            _lock: None,
            _renewing_lease: None,
        };
        if self.is_supervised() {
            takeover.rival = Rival::OnRecord;
        } else if !self.has_ended() {
            takeover._lock = self.dir.wait_for_lock().ok().flatten();
            // A supervisor that only stood still on another node must not go on. A full disk stops nothing.
            match self.dir.take_lease() {
                Ok(Some(lease)) => {
                    let renewing = tokio::spawn(Arc::new(lease).keep_renewed());
                    takeover._renewing_lease = Some(AbortOnDropHandle::new(renewing));
                }
                Ok(None) => {
                    takeover.rival = Rival::HoldsLease;
                    self.dir.request_stop().ok();
                }
                Err(_) => {}
            }
        }
        takeover.record = self.dir.read().ok().flatten();
        if takeover.record.as_ref().is_some_and(Record::has_ended) {
            return Ok(None);
        }
        Ok(Some(takeover))
    }

    /// Returns the last observation of each job that is on record.
    async fn release_in(
        &self,
        scheduler: &dyn Scheduler,
        recorded: Vec<&JobAddress>,
        stem: &str,
    ) -> Result<Vec<(JobId, Observation)>> {
        let (ids, mut jobs): (Vec<_>, Vec<_>) = recorded
            .into_iter()
            .map(|address| (address.id, address.job.clone()))
            .unzip();
        add_unrecorded(&mut jobs, scheduler, stem).await?;
        let observations = release::cancel_and_wait(scheduler, &jobs, self.poll()).await?;
        for job in &jobs {
            release::clean_up(&self.dir, scheduler, job).await;
        }
        Ok(ids.into_iter().zip(observations).collect())
    }

    /// A supervisor that could not be asked ends when it sees its jobs cancelled, unless it had none.
    /// Unless it `was_seen` in the record, only the record's end shows that it has gone.
    async fn check_supervisor_follows(&self, was_seen: bool) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < PICKUP_TIMEOUT / 3 {
            if self.has_ended() || (was_seen && !self.is_supervised()) {
                return Ok(());
            }
            sleep(CHECK_EVERY).await;
        }
        let process = self.supervisor().map_or("it".into(), |one| {
            format!("process {} on {}", one.pid, one.host)
        });
        Err(
            Error::new("its jobs are released, but its supervisor does not answer")
                .with_hint(format!("kill {process}, and stop it again")),
        )
    }

    pub fn target_is_lost(&self) -> Error {
        let damage = self.dir.read().err().map(|error| format!("{error:#}"));
        Error::new("its files no longer say where its jobs are, and they may still run")
            .because(damage.unwrap_or_default())
            .with_hint(format!(
                "name their target: `llmjob stop {} --on TARGET`",
                self.name()
            ))
    }

    /// Records the end of an endpoint whose target was lost, now that the user has named it and its jobs are gone.
    pub fn close_as_on(&self, target: &Target, emit: EventSink<'_>) {
        self.close(
            Record::in_place_of_damaged(self.name(), target.clone()),
            emit,
        );
    }

    fn close(&self, mut record: Record, emit: EventSink<'_>) {
        record.supervisor = None;
        record.status.end_reason = Some(EndReason::Stopped);
        record.status.change(State::Ended, "it was stopped".into());
        let saved = match self.dir.read() {
            Err(error) if error.kind() == Kind::TooNew => Err(error),
            Err(_) => self
                .dir
                .set_damaged_state_aside()
                .and_then(|()| self.dir.save(&record)),
            Ok(_) => self.dir.save(&record),
        };
        if let Err(error) = saved {
            emit(Event::Warning(format!(
                "the jobs are gone, but that cannot be recorded: {error:#}"
            )));
        }
    }
}

impl Takeover<'_> {
    /// Saves a change to the record, unless a supervisor may be writing it.
    pub fn amend_record(&mut self, amend: impl FnOnce(&mut Record)) {
        if let (Rival::None, Some(record)) = (self.rival, &mut self.record) {
            amend(record);
            self.stopping.dir.save(record).ok();
        }
    }

    /// Returns the last observation of each job that is on record.
    pub async fn release_jobs(&self, prompter: &Prompter) -> Result<BTreeMap<JobId, Observation>> {
        let log = ThreadLog::open(Some(self.stopping.dir.supervisor_log()));
        info!(
            reason = "no supervisor has done so",
            "`llmjob stop` is releasing the jobs"
        );
        let mut connections = Connections::default();
        let released = self.release_through(&mut connections, prompter).await;
        connections.close().await;
        log.flush().await;
        released
    }

    async fn release_through(
        &self,
        connections: &mut Connections,
        prompter: &Prompter,
    ) -> Result<BTreeMap<JobId, Observation>> {
        let mut observations = BTreeMap::new();
        let Some(stem) = &self.locator.stem else {
            return Ok(observations);
        };
        // A target that is out of reach must not keep the others' jobs running.
        let mut outcome = connections
            .open_for(&self.locator.pools, self.record.as_ref(), prompter)
            .await
            .map(drop);
        let recorded = self
            .record
            .as_ref()
            .map(Record::live_jobs)
            .unwrap_or_default();
        for (pool, connection) in connections.iter() {
            let in_pool: Vec<_> = recorded
                .iter()
                .filter(|address| address.pool == pool)
                .collect();
            match self
                .stopping
                .release_in(&*connection.scheduler, in_pool, stem)
                .await
            {
                Ok(released) => observations.extend(released),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome?;
        if let Some(record) = &self.record {
            reservation::cancel(connections, record).await;
        }
        Ok(observations)
    }

    /// Records the end if that can be done, or waits for a supervisor to do so.
    pub async fn finish(self, emit: EventSink<'_>) -> Result<()> {
        if self.rival != Rival::None {
            return self
                .stopping
                .check_supervisor_follows(self.rival == Rival::OnRecord)
                .await;
        }
        match (self.record, self.stopping.pools().next()) {
            (Some(record), _) => self.stopping.close(record, emit),
            (None, Some(pool)) => self.stopping.close_as_on(&pool.target, emit),
            (None, None) => {}
        }
        Ok(())
    }
}

/// Adds the endpoint's jobs that the scheduler knows of and the record does not.
async fn add_unrecorded(
    jobs: &mut Vec<JobRef>,
    scheduler: &dyn Scheduler,
    stem: &str,
) -> Result<()> {
    let listed = match scheduler.list().await {
        Ok(listed) => listed,
        Err(error) if jobs.is_empty() => return Err(error),
        Err(_) => Vec::new(),
    };
    for job in listed {
        if job.name.starts_with(stem) && jobs.iter().all(|known| known.name != job.name) {
            jobs.push(job);
        }
    }
    Ok(())
}
