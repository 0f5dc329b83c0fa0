//! Finding endpoints among all that this machine keeps, and the names and ports that they have taken.

use jiff::Timestamp;

use super::endpoint_dir::EndpointDir;
use super::pointer::Pointer;
use super::saved::Record;
use crate::config::Home;
use crate::error::{Error, Kind, Result};
use crate::types;

/// Every endpoint that can be read, oldest first.
pub(crate) fn readable(home: &Home) -> Vec<(EndpointDir, Record)> {
    read_all(EndpointDir::every(home))
}

/// The endpoints whose state cannot be read. Any of them may have jobs.
pub(crate) fn unreadable(home: &Home) -> Vec<(EndpointDir, Error)> {
    let with_error = |dir: EndpointDir| dir.read().err().map(|error| (dir, error));
    EndpointDir::every(home)
        .into_iter()
        .filter_map(with_error)
        .collect()
}

/// The records of the endpoints that have not ended.
pub(crate) fn live(home: &Home) -> impl Iterator<Item = Record> {
    readable(home)
        .into_iter()
        .map(|(_, record)| record)
        .filter(|record| !record.has_ended())
}

/// Ended endpoints whose names have been used again.
pub(crate) fn archived(home: &Home) -> Vec<(EndpointDir, Record)> {
    read_all(EndpointDir::in_archive(home))
}

fn read_all(dirs: Vec<EndpointDir>) -> Vec<(EndpointDir, Record)> {
    let mut all = Vec::new();
    for dir in dirs {
        if let Ok(Some(record)) = dir.read() {
            all.push((dir, record));
        }
    }

    all.sort_by_key(|(_, record)| record.status.started_at());
    all
}

/// The directory of an endpoint that exists, even if its state is damaged.
pub(crate) fn find(home: &Home, name: &str) -> Result<EndpointDir> {
    let dir = EndpointDir::of(home, name)?;
    if !matches!(dir.read(), Ok(None)) {
        return Ok(dir);
    }

    let mut known: Vec<_> = readable(home)
        .into_iter()
        .map(|(_, record)| record.desired.name)
        .collect();
    known.extend(Pointer::every(home).into_iter().map(|(name, _)| name));
    let error =
        types::unknown("endpoint", name, known.iter().map(String::as_str)).of_kind(Kind::Failed);
    if known.is_empty() {
        return Err(error.with_hint(
            "there is no endpoint yet; `llmjob ls --on TARGET` finds any on a login node",
        ));
    }

    Err(error)
}

/// Whether an endpoint that has not ended has this name, here or on a login node.
pub(crate) fn is_name_taken(home: &Home, name: &str) -> Result<bool> {
    let is_here = EndpointDir::of(home, name)?
        .read()?
        .is_some_and(|record| !record.has_ended());
    Ok(is_here || Pointer::read(home, name)?.is_some_and(|pointer| !pointer.has_ended()))
}

pub(crate) fn name_taken(name: &str, how: &str) -> Error {
    Error::new(format!("an endpoint called {name} {how}")).with_hint(format!(
        "choose another --name, or end it with `llmjob stop {name}`"
    ))
}

/// When the latest endpoint of this name that this machine knows of was started, here or on a login node.
pub(crate) fn latest_start(home: &Home, name: &str) -> Timestamp {
    let here = EndpointDir::of(home, name)
        .and_then(|dir| dir.record())
        .ok()
        .map(|record| record.status);
    let pointers = Pointer::read(home, name)
        .ok()
        .flatten()
        .into_iter()
        .chain(Pointer::archived(home));
    let elsewhere = pointers
        .filter(|pointer| pointer.name() == name)
        .map(|pointer| pointer.last.status);
    let starts = here
        .into_iter()
        .chain(elsewhere)
        .filter_map(|status| status.started_at());
    starts.max().unwrap_or_default()
}

/// The ports that this machine keeps for endpoints that have not ended, whether or not they are open now.
pub(crate) fn ports_of_others(home: &Home, own_name: Option<&str>) -> Vec<u16> {
    let others = live(home).filter(|other| own_name != Some(&other.desired.name));
    others
        .map(|other| other.port)
        .chain(Pointer::ports(home))
        .collect()
}
