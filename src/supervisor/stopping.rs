//! Ending an endpoint from outside. Its supervisor is asked first; whatever that leaves is released from here.
//!
//! No step needs a file to be readable or writable, beyond one that says where the jobs are.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::planner::Input;
use super::prepare::Teller;
use super::record::{Folder, Locator, Record};
use super::status::{EndReason, Event, State};
use super::{reservation, unattended};
use crate::backend::{self, Backend, JobRef};
use crate::error::{Error, Kind, Result};
use crate::host::Prompter;
use crate::logging::ThreadLog;
use crate::os::clock::Reading;
use crate::os::process::{self, Liveness, Process};
use crate::spec::{Options, Target};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A supervisor that has not taken the request by then hangs. Another machine may see the shared folder late.
const HEARING_TIMEOUT: Duration = Duration::from_secs(15);
const HEARING_TIMEOUT_ELSEWHERE: Duration = Duration::from_secs(90);
/// One that has taken it gives up sooner than this, unless its queries are rationed.
const STOPPING_TIMEOUT: Duration = Duration::from_secs(180);
/// For a supervisor's process to exit once its endpoint has ended. One that a program embeds lives on.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Stopping {
    folder: Folder,
    /// `None` if neither it nor the state can be read.
    locator: Option<Locator>,
    /// Whether a supervisor has been asked to stop, and may be doing so.
    was_asked: bool,
}

impl Stopping {
    /// `None` if the endpoint has ended.
    pub fn of(folder: Folder) -> Option<Self> {
        let locator = match folder.read() {
            Ok(None) => return None,
            Ok(Some(record)) if record.has_ended() => return None,
            Ok(Some(record)) => Some(Locator::of(&record)),
            Err(_) => folder.locator(),
        };
        Some(Self { folder, locator, was_asked: false })
    }

    pub fn name(&self) -> String {
        self.folder.name()
    }

    pub fn target(&self) -> Option<&Target> {
        self.locator.as_ref().map(|locator| &locator.target)
    }

    fn supervisor(&self) -> Option<&Process> {
        self.locator.as_ref()?.supervisor.as_ref()
    }

    fn is_supervised(&self) -> bool {
        match self.folder.read() {
            Ok(Some(record)) => record.is_supervised(),
            _ => {
                self.supervisor().is_some_and(|process| process.liveness() == Liveness::Alive)
                    || self.folder.is_locked()
            }
        }
    }

    pub fn ask_supervisor(&mut self) {
        if !self.is_supervised() {
            return;
        }
        self.was_asked = self.folder.ask_to_stop().is_ok();
        let Some(supervisor) = self.supervisor().filter(|process| process.liveness() == Liveness::Alive).cloned()
        else {
            return;
        };
        // The command takes TERM as the same request. A program that embeds the library might die of it.
        if !self.was_asked && supervisor.program().is_some_and(|program| program.starts_with("llmjob")) {
            supervisor.terminate();
            self.was_asked = true;
        }
        // One that was suspended with Ctrl-Z cannot hear.
        process::signal(supervisor.pid, Signal::CONT);
    }

    pub async fn wait_for_supervisor(&mut self) -> Result<()> {
        let asked_at = Instant::now();
        let is_elsewhere = self.supervisor().is_none_or(|process| process.liveness() == Liveness::Elsewhere);
        let hearing_timeout = if is_elsewhere { HEARING_TIMEOUT_ELSEWHERE } else { HEARING_TIMEOUT };
        let poll = self.locator.as_ref().map_or(Duration::ZERO, |locator| locator.options.poll());
        while self.was_asked && self.is_supervised() {
            let timeout = if self.folder.has_stop_request() { hearing_timeout } else { STOPPING_TIMEOUT + poll * 2 };
            if asked_at.elapsed() > timeout {
                return Ok(());
            }
            sleep(CHECK_EVERY).await;
        }
        let ended_at = Instant::now();
        let is_alive = || self.supervisor().is_some_and(|process| process.liveness() == Liveness::Alive);
        while self.was_asked && is_alive() && ended_at.elapsed() < EXIT_TIMEOUT {
            sleep(CHECK_EVERY / 5).await;
        }
        // A supervisor writes its state anew as it ends.
        if let Ok(Some(record)) = self.folder.read() {
            self.locator = Some(Locator::of(&record));
        }
        Ok(())
    }

    /// Releases whatever jobs are left, and records the end if that can be done.
    pub async fn release(&self, prompter: Prompter, tell: Teller<'_>) -> Result<()> {
        let Some(locator) = &self.locator else { return Err(self.target_is_lost()) };
        let has_supervisor = self.is_supervised();
        let _lock = if has_supervisor { None } else { self.folder.lock_patiently().ok().flatten() };
        let mut record = self.folder.read().ok().flatten();
        if record.as_ref().is_some_and(Record::has_ended) {
            return Ok(());
        }
        let log = ThreadLog::open(Some(self.folder.supervisor_log()));
        info!(reason = "no supervisor has done so", "`llmjob stop` is releasing the jobs");
        if let Some(record) = record.as_mut().filter(|_| !has_supervisor) {
            self.record_intent(record);
        }
        let mut released = Ok(());
        if let Some(stem) = &locator.stem {
            released = async {
                let backend = backend::connect(&locator.target, &locator.options, prompter).await?;
                let released = self.release_jobs(&*backend, stem, &locator.options, record.as_mut()).await;
                backend.close().await;
                released
            }
            .await;
        }
        log.flush().await;
        released?;
        if has_supervisor {
            return self.check_supervisor_follows().await;
        }
        self.close(record.unwrap_or_else(|| Record::in_place_of_damaged(self.name(), locator.target.clone())), tell);
        Ok(())
    }

    /// Should this command be interrupted, whoever adopts the endpoint goes on stopping it.
    fn record_intent(&self, record: &mut Record) {
        if let Some(plan) = &mut record.plan {
            plan.planner.resume(Reading::now());
            plan.planner.absorb(Input::Stop { force: false }, Reading::now());
            self.folder.save(record).ok();
        }
    }

    async fn release_jobs(
        &self,
        backend: &dyn Backend,
        stem: &str,
        options: &Options,
        record: Option<&mut Record>,
    ) -> Result<()> {
        let recorded = record.as_ref().and_then(|record| record.plan.as_ref()).map(unattended::live_jobs);
        let mut jobs: Vec<JobRef> = recorded.into_iter().flatten().map(|(_, job)| job).collect();
        let listed = match backend.list().await {
            Ok(listed) => listed,
            Err(error) if jobs.is_empty() => return Err(error),
            Err(_) => Vec::new(),
        };
        for job in listed {
            if job.name.starts_with(stem) && jobs.iter().all(|known| known.name != job.name) {
                jobs.push(job);
            }
        }
        let sightings = unattended::cancel_and_wait(backend, &jobs, options.poll()).await?;
        for job in &jobs {
            unattended::sweep(&self.folder, backend, job).await;
        }
        if let Some(record) = record {
            // The recorded jobs came first.
            unattended::take_in(record, sightings);
            reservation::cancel(backend, record).await;
        }
        Ok(())
    }

    /// A supervisor that could not be asked ends when it sees its jobs cancelled, unless it had none.
    async fn check_supervisor_follows(&self) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < HEARING_TIMEOUT / 3 {
            if !self.is_supervised() {
                return Ok(());
            }
            sleep(CHECK_EVERY).await;
        }
        let process = self.supervisor().map_or("it".into(), |one| format!("process {} on {}", one.pid, one.host));
        Err(Error::new("its jobs are released, but its supervisor does not answer")
            .with_hint(format!("kill {process}, and stop it again")))
    }

    pub fn target_is_lost(&self) -> Error {
        let damage = self.folder.read().err().map(|error| format!("{error:#}"));
        Error::new("its files no longer say where its jobs are, and they may still run")
            .because(damage.unwrap_or_default())
            .with_hint(format!("name their target: `llmjob stop {} --on TARGET`", self.name()))
    }

    /// Records the end of an endpoint whose target was lost, now that the user has named it and its jobs are gone.
    pub fn close_as_on(&self, target: &Target, tell: Teller<'_>) {
        self.close(Record::in_place_of_damaged(self.name(), target.clone()), tell);
    }

    fn close(&self, mut record: Record, tell: Teller<'_>) {
        record.supervisor = None;
        record.status.end_reason = Some(EndReason::Stopped);
        record.status.change(State::Ended, "it was stopped".into());
        let saved = match self.folder.read() {
            Err(error) if error.kind() == Kind::TooNew => Err(error),
            Err(_) => self.folder.set_damaged_state_aside().and_then(|()| self.folder.save(&record)),
            Ok(_) => self.folder.save(&record),
        };
        if let Err(error) = saved {
            tell(Event::Warning(format!("the jobs are gone, but that cannot be recorded: {error:#}")));
        }
    }
}
