//! The private directory in which one endpoint is saved, and each of its files.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use super::lease::{Lease, Term};
use super::record::{Locator, SIDE_FILE_VERSION, Secrets};
use super::saved::{self, Record};
use super::trust::Trust;
use crate::config::Home;
use crate::error::{Context, Error, Hint, Result};
use crate::os::log_writer::LogFile;
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};
use crate::rpc::Mailbox;
use crate::types;
use crate::types::history::{self, History};

/// A supervisor saves at least this often. So a crash loses few of its counts.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(30);
pub(crate) const NO_ENDPOINT_HINT: &str = "start one with `llmjob serve MODEL`";
const BATCHES: &str = "batches";
const HISTORY: &str = "history.json";
const KEYS: &str = "keys";
const PEOPLE: &str = "people";
const LEASE: &str = "lease";
const TLS: &str = "tls";
const LOCATOR: &str = "target.json";
const LOCK: &str = "lock";
const SECRETS: &str = "secrets.json";
const STATE: &str = "state.json";
const STOP_REQUEST: &str = "stop";

#[derive(Clone, Debug)]
pub(crate) struct EndpointDir {
    path: PathBuf,
}

impl EndpointDir {
    pub fn of(home: &Home, name: &str) -> Result<Self> {
        let name = types::checked_name(name.into())?;
        Ok(Self {
            path: home.state.join("endpoints").join(name),
        })
    }

    pub fn name(&self) -> String {
        files::name(&self.path)
    }

    /// Every endpoint's folder, whatever it holds.
    pub fn every(home: &Home) -> Vec<Self> {
        Self::inside(home, "endpoints")
    }

    pub fn in_archive(home: &Home) -> Vec<Self> {
        Self::inside(home, "archive")
    }

    fn inside(home: &Home, parent: &str) -> Vec<Self> {
        let paths = files::entries(&home.state.join(parent)).into_iter();
        paths
            .filter(|path| path.is_dir())
            .map(|path| Self { path })
            .collect()
    }

    /// The record of an endpoint that is known to exist.
    pub fn record(&self) -> Result<Record> {
        self.read()?
            .context("the endpoint's state has vanished")
            .hint(NO_ENDPOINT_HINT)
    }

    /// An endpoint whose supervisor has died reads as detached.
    pub fn read(&self) -> Result<Option<Record>> {
        let Some(record) = self.read_as_saved()? else {
            return Ok(None);
        };
        if record.has_ended() || self.has_live_supervisor(&record) {
            return Ok(Some(record));
        }
        // It may have ended in good order between the reading and the check.
        let mut record = self
            .read_as_saved()?
            .filter(Record::has_ended)
            .unwrap_or(record);
        if !record.has_ended() {
            record.status.detach();
        }
        Ok(Some(record))
    }

    fn read_as_saved(&self) -> Result<Option<Record>> {
        let path = self.path.join(STATE);
        // The locator is written after the state, and removed before it.
        let has_locator = || self.path.join(LOCATOR).exists();
        let had_state = has_locator();
        let state = match saved::read(&path) {
            Ok(None) if had_state && has_locator() => {
                Err(Error::new(format!("{} is missing", path.display())))
            }
            state => state,
        };
        let name = self.name();
        state
            .context(format!("the state of {name} is unusable"))
            .hint(format!(
                "`llmjob stop {name}` releases its jobs, and frees the name"
            ))
    }

    fn has_live_supervisor(&self, record: &Record) -> bool {
        match record.supervisor.as_ref().map(Process::liveness) {
            Some(Liveness::Alive) => true,

            Some(Liveness::Elsewhere) => self.is_leased(),
            Some(Liveness::Gone) | None => false,
        }
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        saved::write(&self.path.join(STATE), record)
    }

    pub fn set_damaged_state_aside(&self) -> Result<()> {
        let path = self.path.join(STATE);
        match fs::rename(&path, self.path.join("state.json.damaged")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.context(format!("cannot rename {}", path.display())),
        }
    }

    /// The state says all of this too, so the endpoint can do without.
    pub fn save_locator(&self, record: &Record) {
        files::write_json(
            &self.path.join(LOCATOR),
            &Locator::of(record),
            files::PRIVATE,
        )
        .ok();
    }

    pub fn locator(&self) -> Option<Locator> {
        files::read_versioned(&self.path.join(LOCATOR), SIDE_FILE_VERSION).ok()?
    }

    pub fn secrets(&self) -> Result<Secrets> {
        let path = self.path.join(SECRETS);
        let secrets = files::read_versioned(&path, SIDE_FILE_VERSION);
        let secrets =
            secrets.and_then(|secrets| secrets.context(format!("{} is missing", path.display())));
        secrets.hint(format!(
            "end the endpoint with `llmjob stop {}`, and serve again",
            self.name()
        ))
    }

    /// Makes room for a new endpoint under this name, and archives the last one's record. Its certificate and its
    /// owner's batches carry over. So do other people's keys and batches, if the new one `inherits` them.
    pub fn begin(&self, home: &Home, secrets: &Secrets, inherits: bool) -> Result<()> {
        fs::remove_file(self.path.join(LOCATOR)).ok();
        self.clear_requests();
        if self.path.join(STATE).exists() {
            let archive =
                home.state
                    .join("archive")
                    .join(format!("{}-{}", self.name(), os::random_hex(4)?));
            files::private_folder(&archive)?;
            let personal = [self.keys(), self.batches().join(PEOPLE)];
            for path in personal.iter().filter(|path| !inherits && path.exists()) {
                let moved = fs::rename(path, archive.join(files::name(path)));
                moved
                    .context(format!("cannot move {}", path.display()))
                    .hint(files::SPACE_HINT)?;
            }
            for path in files::entries(&self.path) {
                let moved = match files::name(&path).as_str() {
                    LOCK | LEASE | BATCHES | KEYS | TLS => continue,
                    STATE => fs::rename(&path, archive.join(STATE)),
                    _ => fs::remove_file(&path),
                };
                moved
                    .context(format!("cannot remove {}", path.display()))
                    .hint(files::SPACE_HINT)?;
            }
        }
        files::write_json(&self.path.join(SECRETS), secrets, files::PRIVATE)
    }

    /// `None` if another process holds it. It may block for some seconds.
    pub fn take_lease(&self) -> Result<Option<Lease>> {
        Lease::take(self.path.join(LEASE))
    }

    pub fn is_leased(&self) -> bool {
        Term::latest(&self.path.join(LEASE)).is_some_and(|term| term.is_held())
    }

    /// Waits until a supervisor on another node that has fallen silent has either spoken or lost its lease.
    pub async fn settle(&self) {
        let latest = || Term::latest(&self.path.join(LEASE));
        let first = latest();
        while first.as_ref().is_some_and(Term::is_in_doubt) && latest() == first {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Has commands take turns at an endpoint that has no supervisor, where the file system has locks. `None` if
    /// another holds it.
    pub fn lock(&self) -> Result<Option<File>> {
        files::private_folder(&self.path)?;
        let path = self.path.join(LOCK);
        let file = File::create(&path)
            .context(format!("cannot write {}", path.display()))
            .hint("set LLMJOB_HOME to a writable folder")?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(None);
        }
        Ok(Some(file))
    }

    /// Blocks while the holder is no supervisor: it may be a `status` that is asking the target.
    pub fn wait_for_lock(&self) -> Result<Option<File>> {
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

    /// Carries the calls to its supervisor.
    pub fn mailbox(&self) -> Mailbox {
        Mailbox::at(self.path.join("control"))
    }

    /// The request is a file with nothing in it, which even a full disk can take.
    pub fn request_stop(&self) -> Result<()> {
        files::replace(&self.path.join(STOP_REQUEST), b"", files::PRIVATE)
    }

    pub fn has_stop_request(&self) -> bool {
        self.path.join(STOP_REQUEST).exists()
    }

    pub fn take_stop_request(&self) -> bool {
        self.has_stop_request() && fs::remove_file(self.path.join(STOP_REQUEST)).is_ok()
    }

    /// Drops what was meant for an earlier supervisor.
    pub fn clear_requests(&self) {
        self.mailbox().clear();
        self.take_stop_request();
    }

    pub fn keys(&self) -> PathBuf {
        self.path.join(KEYS)
    }

    /// `None` unless it serves HTTPS.
    pub fn trust_for(&self, record: &Record) -> Option<Trust> {
        record.desired.endpoint().uses_tls().then(|| self.trust())
    }

    pub fn trust(&self) -> Trust {
        Trust {
            folder: self.path.join(TLS),
        }
    }

    /// Charts can do without a history that cannot be read.
    pub fn history(&self) -> History {
        files::read_versioned(&self.path.join(HISTORY), history::VERSION)
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    pub fn save_history(&self, history: &History) -> Result<()> {
        files::replace(
            &self.path.join(HISTORY),
            &serde_json::to_vec(history).unwrap_or_default(),
            files::PRIVATE,
        )
    }

    pub fn batches(&self) -> PathBuf {
        self.path.join(BATCHES)
    }

    pub fn batches_of(&self, person: &str) -> PathBuf {
        self.batches().join(PEOPLE).join(person.to_lowercase())
    }

    /// The jobs' output.
    pub fn job_log(&self) -> LogFile {
        LogFile::at(self.path.join("log"))
    }

    pub fn supervisor_log(&self) -> LogFile {
        LogFile::at(self.path.join("supervisor.log"))
    }

    pub fn request_log(&self) -> LogFile {
        LogFile::at(self.path.join("requests.log"))
    }
}
