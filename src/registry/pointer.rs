//! What this machine keeps of an endpoint whose supervisor runs on another: the way there, and how it last stood.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::endpoint_dir::EndpointDir;
use super::saved::Record;
use crate::config::{DesiredState, Home, PoolSpec};
use crate::error::{Context, Error, Hint, Result};
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};
use crate::scheduler::Target;
use crate::types;
use crate::types::status::{State, Status};

const VERSION: u32 = 1;
const CURRENT: &str = "elsewhere";
const ARCHIVE: &str = "elsewhere-archive";
const POINTER: &str = "pointer.json";
const FORWARDER: &str = "forwarder.json";

/// An endpoint as the machine of its supervisor sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub status: Status,
    pub desired: DesiredState,
    pub first_desired: Option<DesiredState>,
    pub error: Option<Error>,
    /// Empty if it cannot be read.
    pub api_key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pointer {
    version: u32,
    #[serde(skip)]
    folder: PathBuf,
    pub pool: PoolSpec,
    /// The one that it last had on this machine.
    pub port: Option<u16>,
    /// The shell line of `--on-ready`, which its supervisor does not have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_ready: Option<String>,
    pub last: Snapshot,
}

/// The process that holds its port on this machine.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Forwarder {
    pub process: Process,
    pub url: String,
    /// Each connection to it leads to a control process on the other machine, with no further login.
    pub socket: PathBuf,
}

impl Snapshot {
    pub fn of(dir: &EndpointDir, record: Record) -> Self {
        Self::with_key(
            record,
            dir.secrets()
                .map(|secrets| secrets.api_key)
                .unwrap_or_default(),
        )
    }

    fn with_key(record: Record, api_key: String) -> Self {
        Self {
            status: record.status,
            desired: record.desired,
            first_desired: record.first_desired,
            error: record.error,
            api_key,
        }
    }

    /// Of one that is about to be started.
    pub fn of_new(desired: &DesiredState) -> Self {
        Self::with_key(Record::new(desired.clone()), String::new())
    }

    pub fn is_meant_by(&self, desired: &DesiredState) -> bool {
        desired.means(&self.desired, self.first_desired.as_ref())
    }
}

impl Status {
    /// One from the machine that `there` leads to, in this machine's terms. `url` is empty if no port here leads to it.
    pub(crate) fn seen_through(mut self, there: &Target, url: &str) -> Self {
        let from_here = |name: &str| match name.parse::<Target>() {
            Ok(target) if target.address.is_none() && target.scheduler.is_reached_by_ssh() => {
                Target {
                    address: there.address.clone(),
                    ..target
                }
                .to_string()
            }
            _ => name.to_owned(),
        };
        self.target = self
            .target
            .split(", ")
            .map(from_here)
            .collect::<Vec<_>>()
            .join(", ");
        for job in &mut self.jobs {
            job.target = from_here(&job.target);
        }
        let remote_url = std::mem::replace(&mut self.url, url.into());
        if !remote_url.is_empty() {
            let place = format!("on {}", self.host.as_deref().unwrap_or("the login node"));
            self.detail = self
                .detail
                .replace(&remote_url, if url.is_empty() { &place } else { url });
        }
        self.remote_url = Some(remote_url);
        self
    }
}

impl Pointer {
    fn folder_of(home: &Home, name: &str) -> Result<PathBuf> {
        Ok(home
            .state
            .join(CURRENT)
            .join(types::checked_name(name.into())?))
    }

    /// It is not saved yet.
    pub fn new(home: &Home, pool: &PoolSpec, last: Snapshot) -> Result<Self> {
        Ok(Self {
            version: VERSION,
            folder: Self::folder_of(home, &last.desired.name)?,
            pool: pool.for_reaching(),
            port: None,
            on_ready: None,
            last,
        })
    }

    pub fn read(home: &Home, name: &str) -> Result<Option<Self>> {
        Self::read_from(Self::folder_of(home, name)?)
    }

    fn read_from(folder: PathBuf) -> Result<Option<Self>> {
        let name = files::name(&folder);
        let pointer: Option<Self> = files::read_versioned(&folder.join(POINTER), VERSION)
            .context(format!("this machine has lost track of {name}"))
            .hint(format!("name its target: `llmjob attach {name} --on TARGET`, or `llmjob stop {name} --on TARGET`"))?;
        Ok(pointer.map(|pointer| Self { folder, ..pointer }))
    }

    /// Each with its name, also those that cannot be read.
    pub fn every(home: &Home) -> Vec<(String, Result<Self>)> {
        let read =
            |folder: PathBuf| Some((files::name(&folder), Self::read_from(folder).transpose()?));
        files::entries(&home.state.join(CURRENT))
            .into_iter()
            .filter_map(read)
            .collect()
    }

    /// Those of ended endpoints whose names have been used again.
    pub fn archived(home: &Home) -> Vec<Self> {
        let folders = files::entries(&home.state.join(ARCHIVE)).into_iter();
        folders
            .filter_map(|folder| Self::read_from(folder).ok()?)
            .collect()
    }

    /// The ports that this machine keeps for such endpoints.
    pub fn ports(home: &Home) -> Vec<u16> {
        let pointers = Self::every(home)
            .into_iter()
            .filter_map(|(_, pointer)| pointer.ok());
        pointers
            .filter(|pointer| !pointer.has_ended())
            .filter_map(|pointer| pointer.port)
            .collect()
    }

    pub fn name(&self) -> &str {
        &self.last.desired.name
    }

    pub fn has_ended(&self) -> bool {
        self.last.status.state == State::Ended
    }

    pub fn save(&self) -> Result<()> {
        files::private_folder(&self.folder)?;
        files::write_json(&self.folder.join(POINTER), self, files::PRIVATE)
    }

    /// The endpoint goes on as well if this cannot be saved.
    pub fn update(&mut self, last: Snapshot) {
        // A forwarder may have taken another port while its machine was being asked.
        if let Ok(Some(saved)) = Self::read_from(self.folder.clone()) {
            if saved.last == last {
                *self = saved;
                return;
            }
            self.port = saved.port;
        }
        self.last = last;
        self.save().ok();
    }

    /// Frees the name, and keeps the record for `ls --all`.
    pub fn archive(self, home: &Home) -> Result<()> {
        let archive = home.state.join(ARCHIVE);
        files::private_folder(&archive)?;
        fs::rename(
            &self.folder,
            archive.join(format!("{}-{}", self.name(), os::random_hex(4)?)),
        )
        .context(format!("cannot move {}", self.folder.display()))
        .hint(files::SPACE_HINT)
    }

    pub fn forget(home: &Home, name: &str) {
        if let Ok(folder) = Self::folder_of(home, name) {
            fs::remove_dir_all(folder).ok();
        }
    }

    /// `None` unless it runs.
    pub fn forwarder(&self) -> Option<Forwarder> {
        let forwarder: Forwarder = files::read_json(&self.folder.join(FORWARDER)).ok()??;
        (forwarder.process.liveness() == Liveness::Alive).then_some(forwarder)
    }

    pub fn set_forwarder(&self, forwarder: &Forwarder) -> Result<()> {
        files::write_json(&self.folder.join(FORWARDER), forwarder, files::PRIVATE)
    }

    pub fn clear_forwarder(&self) {
        fs::remove_file(self.folder.join(FORWARDER)).ok();
    }

    /// How it last stood, in this machine's terms.
    pub fn status(&self) -> Status {
        let url = self
            .forwarder()
            .map(|forwarder| forwarder.url)
            .unwrap_or_default();
        self.last
            .status
            .clone()
            .seen_through(&self.pool.target, &url)
    }
}
