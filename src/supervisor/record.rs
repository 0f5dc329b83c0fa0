//! What is saved of each endpoint, in a private folder of its own.
//!
//! The folder is also how other commands reach a supervisor. That works from any login node that shares the home,
//! and takes no second ssh login.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::blueprint::Blueprint;
use super::history::{self, History};
use super::planner::Planner;
use super::status::{State, Status};
use crate::error::{Context, Error, Hint, Result};
use crate::link::tls::Keys;
use crate::os::log_writer::LogFile;
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};
use crate::spec::config::Home;
use crate::spec::{self, Options, Resolved, Target};

const VERSION: u32 = 1;
/// A supervisor saves at least this often, which is how other machines know that it lives.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(30);
const NO_ENDPOINT_HINT: &str = "start one with `llmjob serve MODEL`";
const BATCHES: &str = "batches";
const STATE: &str = "state.json";
const LOCATOR: &str = "target.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub spec: Resolved,
    pub supervisor: Option<Process>,
    pub port: u16,
    pub status: Status,
    /// `None` until the target has been prepared.
    pub plan: Option<Plan>,
    /// Why it failed, if it did.
    pub error: Option<Error>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub blueprint: Blueprint,
    pub planner: Planner,
    /// For each job, how many lines of its log have been copied here.
    pub logged: BTreeMap<u32, u64>,
}

/// Where an endpoint's jobs are. It is saved apart from the state, so that they can be released if that is lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Locator {
    version: u32,
    pub target: Target,
    pub options: Options,
    /// Starts the name of each job. `None` until one could be submitted.
    pub stem: Option<String>,
    pub supervisor: Option<Process>,
}

impl Locator {
    pub fn of(record: &Record) -> Self {
        Self {
            version: VERSION,
            target: record.spec.target.clone(),
            options: record.spec.options.for_reaching(),
            stem: record.plan.as_ref().map(|plan| plan.blueprint.stem.clone()),
            supervisor: record.supervisor.clone(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secrets {
    version: u32,
    pub api_key: String,
    pub link: Keys,
}

impl Secrets {
    pub fn generate() -> Result<Self> {
        let api_key =
            os::var("LLMJOB_API_KEY").map_or_else(|| os::random_hex(24).map(|hex| format!("llmjob-{hex}")), Ok)?;
        Ok(Self { version: VERSION, api_key, link: Keys::generate()? })
    }
}

impl Record {
    pub fn new(spec: Resolved) -> Self {
        let status = Status::new(&spec);
        Self { version: VERSION, spec, supervisor: None, port: 0, status, plan: None, error: None }
    }

    /// All that can still be said of an endpoint whose state is lost.
    pub fn in_place_of_damaged(name: String, target: Target) -> Self {
        let mut record = Self::new(Resolved { name, target, models: Vec::new(), options: Options::default() });
        record.status.warnings.push("its state was damaged, so its jobs and their cost are not known".into());
        record
    }

    pub fn has_ended(&self) -> bool {
        self.status.state == State::Ended
    }

    pub fn check_supervised(&self) -> Result<()> {
        let problem = format!("{} is {}, so nothing answers at its URL", self.spec.name, self.status.state);
        let hint = if self.has_ended() { "serve it again" } else { "run `llmjob attach`" };
        self.is_supervised().then_some(()).context(problem).hint(hint)
    }

    /// Whether a supervisor has it, as of when it was read.
    pub fn is_supervised(&self) -> bool {
        !matches!(self.status.state, State::Ended | State::Detached)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub fn of(home: &Home, name: &str) -> Result<Self> {
        Ok(Self(home.state.join("endpoints").join(spec::checked_name(name.into())?)))
    }

    pub fn name(&self) -> String {
        files::name(&self.0)
    }

    /// Every endpoint's folder, whatever it holds.
    pub fn every(home: &Home) -> Vec<Self> {
        files::entries(&home.state.join("endpoints")).into_iter().filter(|path| path.is_dir()).map(Self).collect()
    }

    /// The endpoints whose state cannot be read. Any of them may have jobs.
    pub fn unreadable(home: &Home) -> Vec<(Self, Error)> {
        Self::every(home).into_iter().filter_map(|folder| folder.read().err().map(|error| (folder, error))).collect()
    }

    /// Every endpoint that can be read, oldest first.
    pub fn all(home: &Home) -> Vec<(Self, Record)> {
        Self::read_all(home.state.join("endpoints"))
    }

    /// Ended endpoints whose names have been used again.
    pub fn archived(home: &Home) -> Vec<(Self, Record)> {
        Self::read_all(home.state.join("archive"))
    }

    fn read_all(parent: PathBuf) -> Vec<(Self, Record)> {
        let folders = files::entries(&parent).into_iter().map(Self);
        let mut all: Vec<_> = folders.filter_map(|folder| folder.read().ok()?.map(|record| (folder, record))).collect();
        all.sort_by_key(|(_, record)| record.status.history.first().map(|change| change.at));
        all
    }

    /// The endpoint with this name; else the only one that is not known to have ended; else the one that ended last.
    pub fn choose(home: &Home, name: Option<&str>) -> Result<Self> {
        let all = Self::all(home);
        if let Some(name) = name {
            let folder = Self::of(home, name)?;
            if matches!(folder.read(), Ok(None)) {
                let known = all.iter().map(|(_, record)| record.spec.name.as_str());
                return Err(spec::unknown("endpoint", name, known).of_kind(crate::error::Kind::Failed));
            }
            return Ok(folder);
        }
        let (ended, live): (Vec<_>, Vec<_>) = all.into_iter().partition(|(_, record)| record.has_ended());
        let unreadable = Self::unreadable(home).into_iter().map(|(folder, _)| folder);
        let mut live: Vec<_> = live.into_iter().map(|(folder, _)| folder).chain(unreadable).collect();
        if live.len() > 1 {
            let names: Vec<_> = live.iter().map(Self::name).collect();
            return Err(
                Error::usage("there are several endpoints").with_hint(format!("name one of {}", names.join(", ")))
            );
        }
        let latest = ended.into_iter().max_by_key(|(_, record)| record.status.history.last().map(|change| change.at));
        live.pop().or(latest.map(|(folder, _)| folder)).context("there is no endpoint").hint(NO_ENDPOINT_HINT)
    }

    /// As [`Self::choose`], for an endpoint whose state must be readable.
    pub fn find(home: &Home, name: Option<&str>) -> Result<(Self, Record)> {
        let folder = Self::choose(home, name)?;
        let record = folder.read()?.context("there is no endpoint").hint(NO_ENDPOINT_HINT)?;
        Ok((folder, record))
    }

    fn read_as_saved(&self) -> Result<Option<Record>> {
        let path = self.0.join(STATE);
        // The locator is written after the state, and removed before it.
        let had_state = self.0.join(LOCATOR).exists();
        match files::read_versioned::<Record>(&path, VERSION)? {
            None if had_state && self.0.join(LOCATOR).exists() => {
                Err(Error::new(format!("{} is missing", path.display())))
            }
            Some(Record { plan: Some(plan), .. }) if !plan.planner.is_sound(plan.blueprint.lanes.len()) => {
                Err(Error::new(format!("{} contradicts itself", path.display())))
            }
            record => Ok(record),
        }
    }

    /// An endpoint whose supervisor has died reads as detached.
    pub fn read(&self) -> Result<Option<Record>> {
        let (path, name) = (self.0.join(STATE), self.name());
        let saved = self.read_as_saved().context(format!("the state of {name} is unusable"));
        let Some(mut record) = saved.hint(format!("`llmjob stop {name}` releases its jobs, and frees the name"))?
        else {
            return Ok(None);
        };
        let alive = match record.supervisor.as_ref().map(Process::liveness) {
            Some(Liveness::Alive) => true,
            Some(Liveness::Elsewhere) => files::age(&path).is_some_and(|age| age < HEARTBEAT * 4),
            Some(Liveness::Gone) | None => false,
        };
        if !alive && !record.has_ended() {
            // It may have ended in good order between the reading and the check.
            record = files::read_versioned(&path, VERSION)?.filter(Record::has_ended).unwrap_or(record);
            if !record.has_ended() {
                record.status.detach();
            }
        }
        Ok(Some(record))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        files::write_json(&self.0.join(STATE), record, files::PRIVATE)
    }

    pub fn set_damaged_state_aside(&self) -> Result<()> {
        let path = self.0.join(STATE);
        match fs::rename(&path, self.0.join("state.json.damaged")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.context(format!("cannot rename {}", path.display())),
        }
    }

    /// The state says all of this too, so the endpoint can do without.
    pub fn save_locator(&self, record: &Record) {
        files::write_json(&self.0.join(LOCATOR), &Locator::of(record), files::PRIVATE).ok();
    }

    pub fn locator(&self) -> Option<Locator> {
        files::read_versioned(&self.0.join(LOCATOR), VERSION).ok()?
    }

    pub fn secrets(&self) -> Result<Secrets> {
        let path = self.0.join("secrets.json");
        let secrets = files::read_versioned(&path, VERSION);
        let secrets = secrets.and_then(|secrets| secrets.context(format!("{} is missing", path.display())));
        secrets.hint(format!("end the endpoint with `llmjob stop {}`, and serve again", self.name()))
    }

    /// Makes room for a new endpoint under this name, and keeps the last one's record. Its batches carry over.
    pub fn begin(&self, home: &Home, secrets: &Secrets) -> Result<()> {
        fs::remove_file(self.0.join(LOCATOR)).ok();
        if self.0.join(STATE).exists() {
            let archive = home.state.join("archive").join(format!("{}-{}", files::name(&self.0), os::random_hex(4)?));
            files::private_folder(&archive)?;
            for path in
                files::entries(&self.0).iter().filter(|path| !["lock", BATCHES].contains(&files::name(path).as_str()))
            {
                let moved = if files::name(path) == "state.json" {
                    fs::rename(path, archive.join("state.json"))
                } else {
                    fs::remove_file(path)
                };
                moved.context(format!("cannot remove {}", path.display())).hint(files::SPACE_HINT)?;
            }
        }
        files::write_json(&self.0.join("secrets.json"), secrets, files::PRIVATE)
    }

    /// Keeps two commands from taking one endpoint at the same moment. `None` if another holds it.
    /// Where the file system has no locks, the supervisor's process in the record and the port still guard it.
    pub fn lock(&self) -> Result<Option<File>> {
        files::private_folder(&self.0)?;
        let path = self.0.join("lock");
        let file = File::create(&path)
            .context(format!("cannot write {}", path.display()))
            .hint("set LLMJOB_HOME to a writable folder")?;
        Ok((!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then_some(file))
    }

    /// Whether some process holds the lock. To find out takes no writing.
    pub fn is_locked(&self) -> bool {
        File::open(self.0.join("lock"))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Blocks while the holder is no supervisor: it may be a `status` that is asking the target.
    pub fn lock_patiently(&self) -> Result<Option<File>> {
        let started = std::time::Instant::now();
        loop {
            let lock = self.lock()?;
            if lock.is_some()
                || started.elapsed() > HEARTBEAT
                || self.read()?.is_some_and(|record| record.is_supervised())
            {
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub fn ask_to_stop(&self) -> Result<()> {
        files::replace(&self.0.join("stop"), b"", files::PRIVATE)
    }

    pub fn has_stop_request(&self) -> bool {
        self.0.join("stop").exists()
    }

    pub fn take_stop_request(&self) -> bool {
        self.has_stop_request() && fs::remove_file(self.0.join("stop")).is_ok()
    }

    /// Charts can do without a history that cannot be read.
    pub fn history(&self) -> History {
        files::read_versioned(&self.0.join("history.json"), history::VERSION).ok().flatten().unwrap_or_default()
    }

    pub fn save_history(&self, history: &History) -> Result<()> {
        files::replace(&self.0.join("history.json"), &serde_json::to_vec(history).unwrap_or_default(), files::PRIVATE)
    }

    pub fn batches(&self) -> PathBuf {
        self.0.join(BATCHES)
    }

    /// The jobs' output.
    pub fn job_log(&self) -> LogFile {
        LogFile::at(self.0.join("log"))
    }

    pub fn supervisor_log(&self) -> LogFile {
        LogFile::at(self.0.join("supervisor.log"))
    }

    pub fn request_log(&self) -> LogFile {
        LogFile::at(self.0.join("requests.log"))
    }
}
