//! A model's files on this machine.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::documents::{
    self, ADAPTER_CONFIG, CONFIG, Documents, GENERATION_CONFIG, MODULES, SENTENCE_CONFIG,
    is_document,
};
use super::gguf::GgufHeader;
use super::modelfile::Modelfile;
use super::{Digest, FileKind, Outline, read_record};
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::types::{Sampling, is_commit};

/// A file that is on this machine. Its digest is unknown only if it is the user's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct File {
    pub role: FileKind,
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub digest: Option<Digest>,
}

impl File {
    pub(super) fn at(role: FileKind, path: PathBuf, digest: Option<Digest>) -> Option<Self> {
        Some(Self {
            role,
            name: files::name(&path),
            size: fs::metadata(&path).ok()?.len(),
            path,
            digest,
        })
    }

    /// Whether other users are kept from reading it.
    pub fn is_private(&self) -> bool {
        !fs::metadata(&self.path).is_ok_and(|file| file.permissions().mode() & 0o004 != 0)
    }

    /// Notes and results may be saved in a model's folder, and are no part of it.
    fn defines_model(&self) -> bool {
        let starts = [
            "tokenizer",
            "special_tokens",
            "added_tokens",
            "vocab",
            "merges",
        ];
        let settings = [
            CONFIG,
            ADAPTER_CONFIG,
            GENERATION_CONFIG,
            MODULES,
            SENTENCE_CONFIG,
        ];
        settings.contains(&self.name.as_str())
            || self.name.starts_with("chat_template.")
            || self.name.ends_with(".safetensors")
            || self.name.ends_with("/config.json")
            || starts.iter().any(|start| self.name.starts_with(start))
    }

    pub(super) fn read_as_document(&self) -> Result<(String, Vec<u8>)> {
        let mut bytes = Vec::new();
        let read = fs::File::open(&self.path)
            .and_then(|file| file.take(documents::LARGEST).read_to_end(&mut bytes));
        read.context(format!("cannot read {}", self.path.display()))
            .hint("check its permissions")?;
        Ok((self.name.clone(), bytes))
    }
}

/// Where a copy of a model came from, beyond its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Provenance {
    /// The commit of the hub's repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Whether the hub shows that repository only to its members.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_private: bool,
    /// The fingerprint of the files that were pushed, on their own machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pushed_from: Option<String>,
    /// Their path there, if they are the user's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<PathBuf>,
}

impl Provenance {
    /// From the store's record beside a file, or from its place in the hub's cache.
    fn of(file: &File) -> Self {
        if let Some(record) = file.path.parent().and_then(read_record) {
            return record.provenance;
        }
        let snapshot = file.path.ancestors().find(|folder| {
            folder
                .parent()
                .is_some_and(|all| all.ends_with("snapshots"))
        });
        Self {
            revision: snapshot.map(files::name).filter(|name| is_commit(name)),
            ..Self::default()
        }
    }
}

/// A model whose files are all on this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub files: Vec<File>,
    pub outline: Outline,
    pub provenance: Provenance,
}

impl Stored {
    /// Reads the headers, so that a corrupt model is found before a job is queued for it.
    pub(super) fn check(mut files: Vec<File>) -> Result<Self> {
        let ggufs = files.iter().filter(|file| file.role.is_gguf());
        let headers = ggufs
            .map(|file| GgufHeader::of_file(&file.path))
            .collect::<Result<Vec<_>>>()?;
        let documents = files
            .iter()
            .filter(|file| is_document(file.role, &file.name));
        let documents: Documents = documents
            .map(File::read_as_document)
            .collect::<Result<_>>()?;
        if let Some(missing) = documents
            .shards()
            .into_iter()
            .find(|shard| files.iter().all(|file| file.name != *shard))
        {
            return Err(
                Error::new(format!("{} lacks {missing}", path_of(&files).display()))
                    .with_hint("save or copy the model again"),
            );
        }
        let is_used = documents.usage();
        files.retain(|file| is_used(&file.name));

        let names = files
            .iter()
            .map(|file| (file.role, file.name.clone()))
            .collect();
        let size = files.iter().map(|file| file.size).sum();
        let outline = Outline::of(names, headers.first(), &documents, size);
        let outline = outline.context(format!("cannot use {}", path_of(&files).display()))?;
        let provenance = files.first().map(Provenance::of).unwrap_or_default();
        Ok(Self {
            files,
            outline,
            provenance,
        })
    }

    pub fn file(&self, role: FileKind) -> Option<&File> {
        self.files.iter().find(|file| file.role == role)
    }

    pub fn file_named(&self, name: &str) -> Option<&File> {
        self.files.iter().find(|file| file.name == name)
    }

    /// How its own files say that tokens are to be drawn.
    pub fn sampling(&self) -> Result<Sampling> {
        let generation = self.outline.configs.generation();
        let mut sampling = Sampling::from_fn(|name| generation[name].as_f64());
        if self.outline.configs.get(GENERATION_CONFIG)["do_sample"] == false {
            sampling.temperature = Some(0.0);
        }
        if let Some(weights) = self.file(FileKind::Weights) {
            sampling = sampling.or(GgufHeader::of_file(&weights.path)?.sampling());
        }
        let parameters = Modelfile::of(self)?.parameters;
        Ok(Sampling::from_fn(|name| parameters.get(name)?.as_f64()).or(sampling))
    }

    /// That of its first GGUF file. For safetensors, that of the list which `sha256sum` prints for the files that
    /// define the model, sorted by name. `None` if the files would have to be read.
    pub fn digest(&self) -> Option<Digest> {
        self.digest_by(|file| file.digest.ok_or(())).ok()
    }

    /// Its [`digest`](Self::digest), reading the files that it takes.
    pub fn hash(&self) -> Result<Digest> {
        self.digest_by(|file| file.digest.map_or_else(|| Digest::of_file(&file.path), Ok))
    }

    fn digest_by<E>(&self, digest_of: impl Fn(&File) -> Result<Digest, E>) -> Result<Digest, E> {
        if let Some(weights) = self.file(FileKind::Weights) {
            return digest_of(weights);
        }
        let mut files: Vec<_> = self
            .files
            .iter()
            .filter(|file| file.defines_model())
            .collect();
        files.sort_by_key(|file| &file.name);
        let line = |file: &File| Ok(format!("{}  {}\n", digest_of(file)?.hex(), file.name));
        Ok(Digest::of(
            files.into_iter().map(line).collect::<Result<String, E>>()?,
        ))
    }

    /// The path to give an engine.
    pub fn path(&self) -> PathBuf {
        path_of(&self.files)
    }

    /// It stays the same for as long as the files do, without their being read.
    pub fn fingerprint(&self) -> String {
        fingerprint_of(self.files.iter())
    }

    /// The same for its weights alone. Notes and results may be saved beside them.
    pub fn stamp(&self) -> String {
        let is_weights = |file: &&File| file.role.is_gguf() || file.name.ends_with(".safetensors");
        fingerprint_of(self.files.iter().filter(is_weights))
    }
}

fn fingerprint_of<'a>(files: impl Iterator<Item = &'a File>) -> String {
    let describe = |file: &File| match file.digest {
        Some(digest) => format!("{} {digest}\n", file.name),
        None => {
            // Other contents may have the same size and the same `mtime`, which anyone can set. Nobody can set this.
            let changed = fs::metadata(&file.path)
                .map(|file| (file.ctime(), file.ctime_nsec()))
                .ok();
            format!("{} {} {changed:?}\n", file.path.display(), file.size)
        }
    };
    Digest::of(files.map(describe).collect::<String>()).hex()[..12].into()
}

/// That of the first GGUF file, or else of the folder.
pub(super) fn path_of(files: &[File]) -> PathBuf {
    if let Some(weights) = files.iter().find(|file| file.role == FileKind::Weights) {
        return weights.path.clone();
    }
    let at_top = files.iter().find(|file| !file.name.contains('/'));
    at_top
        .and_then(|file| file.path.parent())
        .map(PathBuf::from)
        .unwrap_or_default()
}
