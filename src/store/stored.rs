//! A model's files on this machine.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::documents::{self, Documents, is_document};
use super::gguf::Header;
use super::{Digest, FileKind, Outline};
use crate::error::{Context, Hint, Result};
use crate::os::files;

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

    fn read_as_document(&self) -> Result<(String, Vec<u8>)> {
        let mut bytes = Vec::new();
        let read = fs::File::open(&self.path)
            .and_then(|file| file.take(documents::LARGEST).read_to_end(&mut bytes));
        read.context(format!("cannot read {}", self.path.display()))
            .hint("check its permissions")?;
        Ok((self.name.clone(), bytes))
    }
}

/// A model whose files are all on this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub files: Vec<File>,
    pub outline: Outline,
}

impl Stored {
    /// Reads the headers, so that a corrupt model is found before a job is queued for it.
    pub(super) fn check(files: Vec<File>) -> Result<Self> {
        let ggufs = files.iter().filter(|file| file.role.is_gguf());
        let headers = ggufs
            .map(|file| Header::of_file(&file.path))
            .collect::<Result<Vec<_>>>()?;
        let documents = files
            .iter()
            .filter(|file| is_document(file.role, &file.name));
        let documents: Documents = documents
            .map(File::read_as_document)
            .collect::<Result<_>>()?;
        let names = files
            .iter()
            .map(|file| (file.role, file.name.clone()))
            .collect();
        let size = files.iter().map(|file| file.size).sum();
        let outline = Outline::of(names, headers.first(), &documents, size);
        let outline = outline.context(format!("cannot use {}", path_of(&files).display()))?;
        Ok(Self { files, outline })
    }

    pub fn file(&self, role: FileKind) -> Option<&File> {
        self.files.iter().find(|file| file.role == role)
    }

    pub fn file_named(&self, name: &str) -> Option<&File> {
        self.files.iter().find(|file| file.name == name)
    }

    /// Null if there is no such file, or it is damaged.
    pub fn json(&self, name: &str) -> serde_json::Value {
        let document = self
            .file_named(name)
            .and_then(|file| file.read_as_document().ok());
        Documents::from_iter(document).json(name)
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
            let written = fs::metadata(&file.path)
                .and_then(|file| file.modified())
                .ok();
            format!("{} {} {written:?}\n", file.path.display(), file.size)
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
