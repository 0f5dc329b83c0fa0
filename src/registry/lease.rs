//! The right to supervise an endpoint, among login nodes that share a home.
//!
//! From another node a dead supervisor looks like an unreachable one, and `flock` may exclude nobody. So each term of
//! the lease is a numbered file, which only one process can create. Its holder touches it to show that it lives. Anyone
//! may begin the next term once that has stopped, and a holder that finds a later term leaves without another step.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::error::{Error, Result};
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};

const RENEWAL: Duration = Duration::from_secs(2);
/// A term that has not been renewed for this long is over.
const EXPIRY: Duration = Duration::from_secs(20);
/// In this time a holder that lives has renewed its term, whatever the nodes' clocks say.
const WATCH: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Lease {
    folder: PathBuf,
    number: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Term {
    number: u64,
    /// `None` once it has been given back.
    pub holder: Option<Process>,
    renewed_at: SystemTime,
}

fn latest_number(folder: &Path) -> Option<u64> {
    files::entries(folder)
        .iter()
        .filter_map(|path| files::name(path).parse().ok())
        .max()
}

impl Term {
    pub fn latest(folder: &Path) -> Option<Self> {
        let number = latest_number(folder)?;
        // NFS gives a file's current time only to those who open it.
        let mut file = File::open(folder.join(number.to_string())).ok()?;
        let mut contents = Vec::new();
        file.read_to_end(&mut contents).ok()?;
        Some(Self {
            number,
            holder: serde_json::from_slice(&contents).ok(),
            renewed_at: file.metadata().ok()?.modified().ok()?,
        })
    }

    fn age(&self) -> Duration {
        self.renewed_at.elapsed().unwrap_or_default()
    }

    fn is_elsewhere(&self) -> bool {
        self.holder.as_ref().map(Process::liveness) == Some(Liveness::Elsewhere)
    }

    pub fn is_held(&self) -> bool {
        match self.holder.as_ref().map(Process::liveness) {
            Some(Liveness::Alive) => true,
            Some(Liveness::Elsewhere) => self.age() < EXPIRY,
            Some(Liveness::Gone) | None => false,
        }
    }

    /// Whether it is held on another node, by a process that is late to renew it.
    pub fn is_in_doubt(&self) -> bool {
        self.is_elsewhere() && (WATCH..EXPIRY).contains(&self.age())
    }
}

impl Lease {
    /// `None` if another process holds it. It blocks for some seconds if the last holder was on another node.
    pub fn take(folder: PathBuf) -> Result<Option<Self>> {
        files::private_folder(&folder)?;
        let number = latest_number(&folder).map_or(1, |last| last.saturating_add(1));
        let last = Term::latest(&folder);
        if last.as_ref().is_some_and(Term::is_held) {
            return Ok(None);
        }
        if last.as_ref().is_some_and(Term::is_elsewhere) {
            std::thread::sleep(WATCH);
            if Term::latest(&folder) != last {
                return Ok(None);
            }
        }
        if !files::create_json(
            &folder.join(number.to_string()),
            &Process::of(std::process::id()),
        )? {
            return Ok(None);
        }
        let lease = Self { folder, number };
        // A process that was slow may have made again a term that is long over.
        if lease.check().is_err() {
            return Ok(None);
        }
        for path in files::entries(&lease.folder) {
            if files::name(&path)
                .parse()
                .is_ok_and(|earlier: u64| earlier < number)
            {
                fs::remove_file(path).ok();
            }
        }
        Ok(Some(lease))
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.number.to_string())
    }

    /// A home that cannot be read loses nobody the lease: only a later term does.
    pub fn check(&self) -> Result<()> {
        if latest_number(&self.folder) <= Some(self.number) {
            return Ok(());
        }
        let holder = Term::latest(&self.folder).and_then(|term| term.holder);
        let place = holder
            .map(|process| format!(" on {}", process.host))
            .unwrap_or_default();
        Err(Error::new(format!(
            "a process{place} has taken the endpoint over, while this one stood still"
        ))
        .with_hint("`llmjob status` shows how it stands"))
    }

    pub async fn keep_renewed(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RENEWAL).await;
            let path = self.path();
            let touch = move || {
                File::options()
                    .write(true)
                    .open(path)?
                    .set_modified(SystemTime::now())
            };
            os::blocking(|| Ok(touch())).await.ok();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The file stays, so that its number is not used again.
        File::options()
            .write(true)
            .truncate(true)
            .open(self.path())
            .ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held_elsewhere(folder: &Path, age: Duration) -> File {
        let holder = Process::on_another_machine("another-node");
        assert!(files::create_json(&folder.join("7"), &holder).unwrap());
        let file = File::options().write(true).open(folder.join("7")).unwrap();
        file.set_modified(SystemTime::now() - age).unwrap();
        file
    }

    #[test]
    fn of_many_who_try_at_once_one_gets_it_until_it_is_given_back() {
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..20 {
            let leases: Vec<_> = std::thread::scope(|scope| {
                let take = || Lease::take(folder.path().into()).unwrap();
                let threads: Vec<_> = (0..8).map(|_| scope.spawn(take)).collect();
                threads
                    .into_iter()
                    .filter_map(|thread| thread.join().unwrap())
                    .collect()
            });
            assert_eq!(leases.len(), 1);
            assert!(Term::latest(folder.path()).unwrap().is_held());
        }
    }

    #[test]
    fn a_term_on_another_node_is_taken_only_once_it_has_stopped_being_renewed() {
        let fresh = tempfile::tempdir().unwrap();
        held_elsewhere(fresh.path(), Duration::ZERO);
        assert!(Lease::take(fresh.path().into()).unwrap().is_none());

        let expired = tempfile::tempdir().unwrap();
        held_elsewhere(expired.path(), EXPIRY * 2);
        let slow_clock = tempfile::tempdir().unwrap();
        let renewed = held_elsewhere(slow_clock.path(), EXPIRY * 2);
        std::thread::scope(|scope| {
            let of_expired = scope.spawn(|| Lease::take(expired.path().into()).unwrap());
            let of_renewed = scope.spawn(|| Lease::take(slow_clock.path().into()).unwrap());
            while !of_renewed.is_finished() {
                renewed
                    .set_modified(SystemTime::now() - EXPIRY * 2)
                    .unwrap();
                std::thread::sleep(RENEWAL / 10);
            }
            assert!(of_renewed.join().unwrap().is_none());
            assert_eq!(of_expired.join().unwrap().unwrap().number, 8);
        });
    }

    #[test]
    fn a_holder_learns_of_a_later_term() {
        let folder = tempfile::tempdir().unwrap();
        let lease = Lease::take(folder.path().into()).unwrap().unwrap();
        assert!(lease.check().is_ok());
        held_elsewhere(folder.path(), Duration::ZERO);
        assert!(
            lease
                .check()
                .unwrap_err()
                .to_string()
                .contains("on another-node")
        );
    }
}
