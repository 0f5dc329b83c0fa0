//! Where models live on a machine, and how they get there.
//!
//! ```text
//! llmjob-store.json         the format's version
//! sha256/HEX                each file, once
//! models/NAME/record.json   a model's files, with a link to each beside it under its own name
//! partial/                  transfers under way
//! leases/                   which running job reads which file
//! engines/                  engines that llmjob installed
//! ```
//!
//! Nothing here takes a lock, since cluster file systems may have none. Everything lands by rename.

mod bare_word;
mod choice;
mod digest;
pub(crate) mod documents;
mod download;
mod elsewhere;
mod folder;
pub(crate) mod gguf;
mod hub;
pub(crate) mod modelfile;
mod outline;
pub(crate) mod partial;
mod pushed;
pub(crate) mod registry;
mod resolve;
pub(crate) mod sentence;
mod shape;
mod stored;
pub(crate) mod upkeep;
pub(crate) mod web;

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::bare_word::BareWord;
pub(crate) use self::choice::as_safetensors;
pub(crate) use self::digest::Digest;
pub(crate) use self::outline::{Outline, Setting};
pub(crate) use self::resolve::{Remote, Source};
#[cfg(test)]
pub(crate) use self::shape::tests::{of_config as shape_of_config, shape as shape_for_tests};
pub(crate) use self::shape::{Estimate, STEP, Shape};
pub(crate) use self::stored::{File, Provenance, Stored};
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::types::status::Event;
use crate::types::{Origins, Reference, StoreSettings, is_plain, slug};

const VERSION: u32 = 1;
const MARKER: &str = "llmjob-store.json";
const RECORD: &str = "record.json";
/// The name of the weights that a conversion makes.
pub(crate) const CONVERTED_WEIGHTS: &str = "model.gguf";
/// Holds what engines have compiled.
pub(crate) const CACHE_FOLDER: &str = "cache";
/// Where sites put large, shared space, best first. Homes have small quotas.
const ROOMY_FOLDERS: [&str; 6] = [
    "WORK",
    "WORKDIR",
    "SCRATCH",
    "PSCRATCH",
    "MYSCRATCH",
    "VSC_SCRATCH",
];

/// Tells a waiting user what is going on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub what: String,
    /// Bytes done, and in all.
    pub bytes: Option<(u64, u64)>,
}

pub(crate) type Reporter<'a> = &'a (dyn Fn(Progress) + Send + Sync);

impl Progress {
    pub fn step(what: String) -> Self {
        Self { what, bytes: None }
    }
}

impl From<Progress> for Event {
    fn from(Progress { what, bytes }: Progress) -> Self {
        match bytes {
            Some((done, total)) => Self::Transfer { what, done, total },
            None => Self::Note(what),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileKind {
    /// A GGUF file. A split model has several, in order.
    Weights,
    Projector,
    /// What Ollama's format adds to the weights.
    Template,
    System,
    Parameters,
    Config,
    Messages,
    Adapter,
    /// A file of a safetensors repository, which awaits conversion.
    Unconverted,
    /// A file of a safetensors repository that is loaded as it is.
    Safetensors,
    /// A small file of the safetensors that the weights were converted from. It says more than GGUF can.
    Original,
}

impl FileKind {
    pub fn is_gguf(self) -> bool {
        matches!(self, Self::Weights | Self::Projector | Self::Adapter)
    }
}

/// One file of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub role: FileKind,
    pub name: String,
    pub size: u64,
    pub digest: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct ModelRecord {
    reference: Reference,
    pieces: Vec<Blob>,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(Clone)]
pub(crate) struct Store {
    pub root: PathBuf,
    model_dirs: Vec<PathBuf>,
    origins: Origins,
}

impl Store {
    /// Writes nothing: a store comes to exist when something is first put in it.
    pub fn open(settings: &StoreSettings) -> Result<Self> {
        let writable = |folder: &String| {
            rustix::fs::access(folder.as_str(), rustix::fs::Access::WRITE_OK).is_ok()
        };
        let root = match (
            &settings.root,
            ROOMY_FOLDERS.into_iter().filter_map(os::var).find(writable),
        ) {
            (Some(root), _) => files::expand(root)?,
            (None, Some(folder)) => Path::new(&folder).join("llmjob"),
            (None, None) => {
                files::expand(&os::var("XDG_DATA_HOME").unwrap_or("~/.local/share".into()))?
                    .join("llmjob/store")
            }
        };
        files::read_versioned::<serde_json::Value>(&root.join(MARKER), VERSION)?;
        let model_dirs = settings
            .model_dirs
            .iter()
            .map(|folder| files::expand(folder))
            .collect::<Result<_>>()?;
        Ok(Self {
            root,
            model_dirs,
            origins: settings.origins.clone().or(Origins::from_environment()),
        })
    }

    /// One of the store's folders, ready to be written to.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(name);
        let marker = self.root.join(MARKER);
        let made =
            fs::create_dir_all(&folder).context(format!("cannot create {}", folder.display()));
        made.hint("choose a writable folder with --store")?;
        if !marker.exists() {
            files::write_json(
                &marker,
                &serde_json::json!({ "version": VERSION }),
                files::SHARED,
            )?;
        }
        Ok(folder)
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        blob_in(&self.root, digest)
    }

    fn model_folder(reference: &Reference) -> String {
        let text = reference.to_string();
        format!(
            "models/{}-{}",
            slug(text.rsplit('/').next().unwrap_or_default(), ".-_"),
            &Digest::of(&text).hex()[..8]
        )
    }

    /// Finds a model on this machine, in the store or outside it. `None` if it is absent, or partly purged.
    pub fn locate(&self, reference: &Reference) -> Result<Option<Stored>> {
        self.files_of(reference)?.map(Stored::check).transpose()
    }

    fn files_of(&self, reference: &Reference) -> Result<Option<Vec<File>>> {
        let Reference::Path(path) = reference else {
            return Ok(self
                .recorded(reference)
                .or_else(|| elsewhere::find(reference, &self.model_dirs)));
        };
        match folder::model_at(&files::expand(path)?)? {
            None => self.pushed(reference),
            found => Ok(found),
        }
    }

    /// In this store, or in another among the `model-dirs`.
    pub(crate) fn recorded(&self, reference: &Reference) -> Option<Vec<File>> {
        let is_wrong = |files: &[File]| {
            matches!(reference, Reference::Hub { .. }) && must_be_fetched_again(files)
        };
        let stores = std::iter::once(&self.root).chain(&self.model_dirs);
        stores
            .filter_map(|root| recorded_files(&root.join(Self::model_folder(reference))))
            .find(|files| !is_wrong(files))
    }

    /// Notes a model's files, before they arrive so that nobody prunes them meanwhile.
    pub fn record(
        &self,
        reference: &Reference,
        pieces: Vec<Blob>,
        provenance: Provenance,
    ) -> Result<()> {
        if let Some(piece) = pieces
            .iter()
            .find(|piece| !piece.name.split('/').all(is_plain))
        {
            let problem = format!(
                "{reference} has a file with the unsafe name {:?}",
                piece.name
            );
            return Err(Error::new(problem).with_hint("get the model from another source"));
        }
        let folder = self.folder(&Self::model_folder(reference))?;
        let earlier = read_record(&folder);
        for piece in &pieces {
            link(
                &Path::new("../../sha256").join(piece.digest.hex()),
                &link_path(&folder, piece),
            )?;
        }
        let record = ModelRecord {
            reference: reference.clone(),
            pieces,
            provenance,
        };
        files::write_json(&folder.join(RECORD), &record, files::SHARED)?;
        self.release(
            &folder,
            &earlier.map(|earlier| earlier.pieces).unwrap_or_default(),
            &record.pieces,
        );
        Ok(())
    }

    /// The model that was just recorded and filled. One that is corrupt is not kept.
    pub fn landed(&self, reference: &Reference) -> Result<Stored> {
        let folder = self.root.join(Self::model_folder(reference));
        let files = recorded_files(&folder)
            .context(format!("{reference} vanished from the store"))
            .hint("try again")?;
        Stored::check(files).inspect_err(|_| {
            self.discard(&folder).ok();
        })
    }
}

/// Earlier releases could take a repository's draft head for its model, and made conversions that lost some of its
/// settings.
fn must_be_fetched_again(files: &[File]) -> bool {
    let Some((weights, Ok(header))) = files
        .first()
        .map(|file| (file, gguf::GgufHeader::of_file(&file.path)))
    else {
        return false;
    };
    let is_converted = weights.name == CONVERTED_WEIGHTS && header.is_from_ollamas_converter();
    let has_originals = files.iter().any(|file| file.role == FileKind::Original);
    header.accessory().is_some() || (is_converted && !has_originals)
}

pub(crate) fn blob_in(root: &Path, digest: Digest) -> PathBuf {
    root.join("sha256").join(digest.hex())
}

fn read_record(folder: &Path) -> Option<ModelRecord> {
    files::read_json(&folder.join(RECORD)).ok()?
}

/// The files of a record, if all are there.
fn recorded_files(folder: &Path) -> Option<Vec<File>> {
    let present = |piece: Blob| {
        let file = File::at(piece.role, link_path(folder, &piece), Some(piece.digest))?;
        (file.size == piece.size).then_some(File {
            name: piece.name,
            ..file
        })
    };
    read_record(folder)?
        .pieces
        .into_iter()
        .map(present)
        .collect()
}

fn link_path(folder: &Path, piece: &Blob) -> PathBuf {
    folder.join(piece.name.replace('/', "--"))
}

/// Makes or replaces a symbolic link in one step.
pub(crate) fn link(target: &Path, path: &Path) -> Result<()> {
    let draft = path.with_file_name(format!(".{}", os::random_hex(8)?));
    let linked = std::os::unix::fs::symlink(target, &draft).and_then(|()| fs::rename(&draft, path));
    linked
        .context(format!("cannot write {}", path.display()))
        .hint(files::SPACE_HINT)
}

/// The error for a path that leads nowhere.
pub(crate) fn no_such_file(path: &str, host: &str) -> Error {
    Error::new(format!("there is no file {path} on {host}")).with_hint(format!(
        "give the path as it is on {host}; `llmjob models ls` lists what is stored"
    ))
}
