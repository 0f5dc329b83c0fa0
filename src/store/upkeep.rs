//! Listing and removing models. Nothing in use, and nothing that llmjob did not put there, is ever deleted.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::stored::path_of;
use super::{
    Blob, Digest, File, ModelRecord, RECORD, Reference, Store, elsewhere, link_path, partial,
    read_record,
};
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;

/// A job renews its lease this often.
pub(crate) const LEASE_RENEWAL: Duration = Duration::from_secs(60);
const LEASE_LENGTH: Duration = Duration::from_secs(300);
const USED: &str = "used";
/// A file that no record names may belong to one that is about to be written.
const GRACE: Duration = Duration::from_secs(3600);

/// That an endpoint needs a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelUse {
    pub endpoint: String,
    pub reference: Reference,
}

/// An endpoint's uses, for the times when it has no job to hold leases.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reservation {
    /// Unique to the endpoint.
    pub holder: String,
    pub uses: Vec<ModelUse>,
    pub lasts: Duration,
}

/// A file in `leases/`.
#[derive(Serialize, Deserialize)]
struct Held {
    #[serde(flatten)]
    model_use: ModelUse,
    /// How long it holds beyond a lease's usual length, from when it was written.
    #[serde(default)]
    lasts: Duration,
}

/// Keeps a model from being removed, for as long as it is renewed.
pub(crate) struct ModelLease {
    file: PathBuf,
    model: PathBuf,
    model_use: ModelUse,
}

impl ModelLease {
    /// A read-only store takes no lease, and nothing can be removed from it either.
    pub fn renew(&self) {
        files::write_json(&self.file, &self.model_use, files::SHARED).ok();
        files::replace(&self.model.join(USED), b"", files::SHARED).ok();
    }
}

impl Drop for ModelLease {
    fn drop(&mut self) {
        fs::remove_file(&self.file).ok();
    }
}

/// In what way a target has a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Presence {
    /// Whole, in llmjob's store.
    Stored,
    /// Still arriving, or partly purged. The next use fetches what is missing.
    Incomplete,
    /// In another program's folder.
    External,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub reference: Reference,
    pub state: Presence,
    pub size: u64,
    pub path: PathBuf,
    pub last_used: Option<Timestamp>,
    pub used_by: Vec<String>,
}

/// What a clean-up removed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removed {
    /// Where each model had come from.
    pub models: Vec<String>,
    /// The space that was freed.
    pub bytes: u64,
}

pub(super) fn records_in(store: &Path) -> Vec<(PathBuf, ModelRecord)> {
    let folders = files::entries(&store.join("models")).into_iter();
    folders
        .filter_map(|folder| read_record(&folder).map(|record| (folder, record)))
        .collect()
}

impl Store {
    /// `None` for a model outside the store, which is never removed anyway.
    pub fn lease(&self, model_use: ModelUse, model: &Path) -> Option<ModelLease> {
        if !model.starts_with(self.root.join("models")) {
            return None;
        }
        let file = self
            .folder("leases")
            .ok()?
            .join(format!("{}.json", crate::os::random_hex(8).ok()?));
        Some(ModelLease {
            file,
            model: if model.is_dir() {
                model
            } else {
                model.parent()?
            }
            .into(),
            model_use,
        })
    }

    /// Replaces whatever its holder has reserved before.
    pub fn reserve(&self, reservation: &Reservation) -> Result<()> {
        let prefix = format!("{}-", reservation.holder);
        let mut earlier = files::entries(&self.root.join("leases"));
        earlier.retain(|path| files::name(path).starts_with(&prefix));
        for (position, model_use) in reservation.uses.iter().enumerate() {
            let reference = self.canonical_reference(&model_use.reference);
            if self.root.join(Self::model_folder(&reference)).exists() {
                let path = self
                    .folder("leases")?
                    .join(format!("{prefix}{position}.json"));
                let held = Held {
                    model_use: ModelUse {
                        reference,
                        ..model_use.clone()
                    },
                    lasts: reservation.lasts,
                };
                files::write_json(&path, &held, files::SHARED)?;
                earlier.retain(|other| *other != path);
            }
        }
        for path in earlier {
            fs::remove_file(path).ok();
        }
        Ok(())
    }

    /// The leases and reservations that hold now, each with its file.
    fn held(&self) -> Vec<(PathBuf, ModelUse)> {
        let read = |path: PathBuf| {
            let held: Held = files::read_json(&path).ok()??;
            (files::age(&path)? < LEASE_LENGTH.saturating_add(held.lasts))
                .then_some((path, held.model_use))
        };
        files::entries(&self.root.join("leases"))
            .into_iter()
            .filter_map(read)
            .collect()
    }

    fn records(&self) -> Vec<(PathBuf, ModelRecord)> {
        records_in(&self.root)
    }

    /// `uses` are those of the asker's own endpoints, which may have no lease or reservation here.
    pub fn list(&self, uses: &[ModelUse]) -> Vec<Listing> {
        let uses = self
            .held()
            .into_iter()
            .map(|(_, model_use)| model_use)
            .chain(uses.iter().cloned());
        let uses: Vec<_> = uses
            .map(|model_use: ModelUse| (self.canonical_reference(&model_use.reference), model_use))
            .collect();
        let used_by = |reference: &Reference| {
            let users = uses
                .iter()
                .filter(|(used, _)| used == reference)
                .map(|(_, model_use)| model_use.endpoint.clone());
            users
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect()
        };
        let ours = self.records().into_iter().map(|(folder, record)| Listing {
            state: if super::recorded_files(&folder).is_some() {
                Presence::Stored
            } else {
                Presence::Incomplete
            },
            size: record
                .pieces
                .iter()
                .fold(0, |sum, piece| sum.saturating_add(piece.size)),
            path: match record.pieces.first() {
                Some(piece) if piece.role.is_gguf() => link_path(&folder, piece),
                _ => folder.clone(),
            },
            last_used: fs::metadata(folder.join(USED))
                .and_then(|file| file.modified())
                .ok()
                .and_then(|at| at.try_into().ok()),
            used_by: used_by(&record.reference),
            reference: record.reference,
        });
        let mut listings: Vec<_> = ours.collect();
        let other_stores = self.model_dirs.iter().flat_map(|root| records_in(root));
        for reference in other_stores
            .map(|(_, record)| record.reference)
            .chain(elsewhere::all(&self.model_dirs))
        {
            let is_listed = listings
                .iter()
                .any(|listing| listing.reference == reference);
            if !is_listed && let Some(files) = self.servable_files(&reference) {
                listings.push(Listing {
                    state: Presence::External,
                    size: files.iter().map(|file| file.size).sum(),
                    path: path_of(&files),
                    last_used: None,
                    used_by: used_by(&reference),
                    reference,
                });
            }
        }
        listings
    }

    fn servable_files(&self, reference: &Reference) -> Option<Vec<File>> {
        Some(self.locate(reference).ok()??.files)
    }

    /// The name under which the store keeps a model that may have been named by its path.
    fn canonical_reference(&self, reference: &Reference) -> Reference {
        let Reference::Path(_) = reference else {
            return reference.clone();
        };
        let path = self
            .locate(reference)
            .ok()
            .flatten()
            .map(|stored| stored.path());
        let in_store = path.filter(|path| path.starts_with(&self.root));
        let record = in_store.and_then(|path| path.ancestors().take(2).find_map(read_record));
        record.map_or(reference.clone(), |record| record.reference)
    }

    pub fn remove(&self, reference: &Reference, uses: &[ModelUse]) -> Result<Removed> {
        let reference = self.canonical_reference(reference);
        let Some(listing) = self
            .list(uses)
            .into_iter()
            .find(|listing| listing.reference == reference)
        else {
            let problem = format!("{reference} is not in the store at {}", self.root.display());
            return Err(Error::new(problem)
                .with_hint("`llmjob models ls` lists what is; llmjob removes nothing else"));
        };
        if listing.state == Presence::External {
            let problem = format!("llmjob did not put {} there", listing.path.display());
            return Err(Error::new(problem).with_hint("remove it with the program that did"));
        }
        if let Some(endpoint) = listing.used_by.first() {
            let problem = format!("the endpoint {endpoint} uses {reference}");
            let mut hint = format!("run `llmjob stop {endpoint}` first");
            let is_askers = uses.iter().any(|model_use| model_use.endpoint == *endpoint);
            if let Some((file, _)) = self
                .held()
                .iter()
                .find(|(_, model_use)| model_use.endpoint == *endpoint && !is_askers)
            {
                hint += &format!(
                    ", where it was started; if it is gone, remove {}",
                    file.display()
                );
            }
            return Err(Error::new(problem).with_hint(hint));
        }
        self.measure(|| {
            self.discard(&self.root.join(Self::model_folder(&reference)))
                .map(|()| vec![reference])
        })
    }

    /// Removes what interrupted transfers left, and the models that nobody has used for `unused`.
    pub fn prune(&self, unused: Option<Duration>, uses: &[ModelUse]) -> Result<Removed> {
        self.measure(|| {
            let transfers = self.root.join("partial");
            for folder in files::entries(&transfers)
                .iter()
                .filter(|folder| partial::is_abandoned(folder))
            {
                fs::remove_dir_all(folder)
                    .context(format!("cannot remove {}", folder.display()))
                    .hint(files::SPACE_HINT)?;
            }
            let quiet = files::entries(&transfers).is_empty();
            let mut removed = Vec::new();
            for listing in self
                .list(uses)
                .into_iter()
                .filter(|listing| listing.used_by.is_empty())
            {
                let folder = self.root.join(Self::model_folder(&listing.reference));
                let idle = [USED, RECORD]
                    .iter()
                    .filter_map(|name| files::age(&folder.join(name)))
                    .min();
                let stale = match listing.state {
                    Presence::Stored => unused.is_some_and(|unused| idle >= Some(unused)),
                    Presence::Incomplete => quiet,
                    Presence::External => false,
                };
                if stale {
                    self.discard(&folder)?;
                    removed.push(listing.reference);
                }
            }
            for kernels in files::entries(&self.root.join(super::CACHE_FOLDER)) {
                if unused.is_some_and(|unused| files::age(&kernels) >= Some(unused)) {
                    fs::remove_file(kernels).ok();
                }
            }
            let old = files::entries(&self.root.join("sha256"))
                .into_iter()
                .filter(|path| files::age(path) > Some(GRACE));
            self.drop_unrecorded(
                old.filter_map(|path| files::name(&path).parse().ok())
                    .collect(),
            );
            Ok(removed)
        })
    }

    fn measure(&self, clean: impl FnOnce() -> Result<Vec<Reference>>) -> Result<Removed> {
        let size = || {
            let transfers = files::entries(&self.root.join("partial"))
                .into_iter()
                .flat_map(|folder| files::entries(&folder));
            let paths = transfers.chain(files::entries(&self.root.join("sha256")));
            paths
                .filter_map(|path| path.symlink_metadata().ok())
                .map(|file| file.len())
                .sum::<u64>()
        };
        let before = size();
        let models = clean()?.iter().map(ToString::to_string).collect();
        Ok(Removed {
            models,
            bytes: before.saturating_sub(size()),
        })
    }

    pub(super) fn discard(&self, folder: &Path) -> Result<()> {
        let Some(record) = read_record(folder) else {
            return Ok(());
        };
        fs::remove_file(folder.join(RECORD))
            .context(format!("cannot remove {}", folder.display()))
            .hint(files::SPACE_HINT)?;
        fs::remove_file(folder.join(USED)).ok();
        self.release(folder, &record.pieces, &[]);
        // This fails, as it should, if someone keeps files of their own there.
        fs::remove_dir(folder).ok();
        Ok(())
    }

    /// Lets go of the pieces that a record had and no longer `keeps`.
    pub(super) fn release(&self, folder: &Path, had: &[Blob], keeps: &[Blob]) {
        for piece in had
            .iter()
            .filter(|piece| keeps.iter().all(|kept| kept.name != piece.name))
        {
            fs::remove_file(link_path(folder, piece)).ok();
        }
        self.drop_unrecorded(had.iter().map(|piece| piece.digest).collect());
    }

    /// Closes a file that has been pushed again from a private one, unless a download has the same contents.
    pub fn make_private(&self, digest: Digest) {
        let is_download = |record: &ModelRecord| !matches!(record.reference, Reference::Path(_));
        let mut records = self.records().into_iter().map(|(_, record)| record);
        let is_public = records.any(|record| {
            is_download(&record) && record.pieces.iter().any(|piece| piece.digest == digest)
        });
        if !is_public && !self.blob(digest).is_symlink() {
            fs::set_permissions(
                self.blob(digest),
                std::os::unix::fs::PermissionsExt::from_mode(files::PRIVATE),
            )
            .ok();
        }
    }

    /// Removes those of these files that no model needs. Of a file outside the store, only our link to it goes.
    pub fn drop_unrecorded(&self, mut digests: HashSet<Digest>) {
        for piece in self
            .records()
            .into_iter()
            .flat_map(|(_, record)| record.pieces)
        {
            digests.remove(&piece.digest);
        }
        for digest in digests {
            fs::remove_file(self.blob(digest)).ok();
        }
    }
}
