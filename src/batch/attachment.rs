//! A picture, a page or a recording that goes with a request. It is named while the batch is planned, and read when it is sent.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::media::{self, Medium};
use crate::os::lock;
use crate::os::readers::Readers;
use crate::store::Digest;
use crate::table::{Cell, FileRow};

/// In a planned request, this field stands for the attachment. It is never sent.
pub(super) const FIELD: &str = "llmjob_attachment";

/// A row's error, for what is wrong with its file.
pub(super) fn unusable(error: &Error) -> String {
    format!("the file cannot be used: {error:#}")
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attachment {
    contents: Contents,
    digest: Digest,
    /// It counts from 1.
    pub page: Option<usize>,
    pub is_pdf: bool,
    /// It is then known to be of the kind that the question is for.
    pub is_from_folder: bool,
    /// Whether the prompt has the page's text, so that a model which does not see can do without it.
    pub is_optional: bool,
}

#[derive(Clone, Serialize, Deserialize)]
enum Contents {
    /// An `OsString` is written even if it is not UTF-8.
    Path(std::ffi::OsString),
    Base64(String),
}

/// Finds the attachments that cells name. It hashes each file once, however often the table is read.
pub(crate) struct AttachmentFinder {
    /// Where a relative path starts. `None` if that is not clear.
    folder: Option<PathBuf>,
    digests: Mutex<HashMap<PathBuf, Digest>>,
}

impl AttachmentFinder {
    /// Paths start at the folder that was `named`, or else at that of the `inputs`.
    pub fn new(named: Option<&Path>, inputs: &[PathBuf]) -> Self {
        let folders = BTreeSet::from_iter(inputs.iter().map(|input| input.with_file_name("")));
        let common = (folders.len() <= 1).then(|| folders.first().cloned().unwrap_or_default());
        Self {
            folder: named.map(Into::into).or(common),
            digests: Mutex::default(),
        }
    }

    /// The cell holds a path, a `data:` URL, or bytes: alone, or with a `path` as in Hugging Face's data sets.
    pub(super) fn find(&self, cell: &Cell) -> Result<Attachment> {
        let fields: Value = serde_json::from_str(cell.text()).unwrap_or_default();
        let text = ["bytes", "path"]
            .iter()
            .find_map(|key| fields[key].as_str())
            .unwrap_or(cell.text());
        if text.trim().is_empty() {
            return Err(Error::new("the row's cell is empty"));
        }
        if let Some(attachment) = Attachment::of_data_url(text) {
            return attachment;
        }
        // Parquet's bytes come in hexadecimal. No file's name is that long without a dot.
        if let Some(bytes) = hex::decode(text).ok().filter(|bytes| bytes.len() > 32) {
            return Ok(Attachment::new(
                Contents::Base64(STANDARD.encode(&bytes)),
                Digest::of(bytes),
            ));
        }
        if text.contains("://") {
            return Err(Error::new(
                "it is a URL, which llmjob never fetches: download it, and give its path",
            ));
        }
        let path = self.locate(Path::new(text.trim()))?;
        let digest = self.digest_of(&path)?;
        Ok(Attachment::new(Contents::Path(path.into()), digest))
    }

    /// Those of `readers` who may also read each file that it has found.
    pub(super) fn narrow(&self, readers: Readers) -> Readers {
        lock(&self.digests)
            .keys()
            .fold(readers, |readers, path| readers.and(path))
    }

    fn locate(&self, path: &Path) -> Result<PathBuf> {
        match &self.folder {
            Some(folder) => Ok(folder.join(path)),
            None if path.is_absolute() => Ok(path.into()),
            None => Err(Error::new(
                "its path could start at any of the inputs' folders: give --paths-from, or run each folder by itself",
            )),
        }
    }

    fn digest_of(&self, path: &Path) -> Result<Digest> {
        if let Some(digest) = lock(&self.digests).get(path) {
            return Ok(*digest);
        }
        media::open(path)?;
        let digest = Digest::of_file(path)?;
        lock(&self.digests).insert(path.into(), digest);
        Ok(digest)
    }
}

/// The file that was read last. Each page of a PDF needs all of it.
#[derive(Default)]
pub(super) struct LastFile(Mutex<Option<(Digest, Arc<Vec<u8>>)>>);

impl Attachment {
    fn new(contents: Contents, digest: Digest) -> Self {
        Self {
            contents,
            digest,
            page: None,
            is_pdf: false,
            is_from_folder: false,
            is_optional: false,
        }
    }

    /// `None` for a file that is only text.
    pub fn of_file(file: &FileRow, has_text_in_prompt: bool) -> Result<Option<Self>> {
        let digest = file.digest.clone().map_err(Error::new)?;
        Ok((file.medium != Medium::Text).then(|| Self {
            page: file.page,
            is_pdf: file.medium == Medium::Pdf,
            is_from_folder: true,
            is_optional: has_text_in_prompt && file.has_text(),
            ..Self::new(Contents::Path(file.path.clone().into()), digest)
        }))
    }

    pub fn of_data_url(text: &str) -> Option<Result<Self>> {
        let (_, encoded) = text.strip_prefix("data:")?.split_once(";base64,")?;
        let bytes = STANDARD.decode(encoded).context("its data is not base64");
        Some(bytes.map(|bytes| Self::new(Contents::Base64(encoded.into()), Digest::of(bytes))))
    }

    /// What tells it from any other.
    pub fn id(&self) -> String {
        format!("{}#{}", self.digest, self.page.unwrap_or(0))
    }

    /// For the user.
    pub fn describe(&self) -> String {
        match (&self.contents, self.page) {
            (Contents::Path(path), None) => path.to_string_lossy().into(),
            (Contents::Path(path), Some(page)) => {
                format!("page {page} of {}", path.to_string_lossy())
            }
            (Contents::Base64(_), _) => "the bytes in its cell".into(),
        }
    }

    pub fn size(&self) -> usize {
        match &self.contents {
            Contents::Path(path) => std::fs::metadata(path).map_or(0, |file| file.len() as usize),
            Contents::Base64(text) => text.len(),
        }
    }

    fn check(&self, digest: Digest) -> Result<()> {
        if digest == self.digest {
            Ok(())
        } else {
            Err(Error::new("it has changed while the batch ran"))
        }
    }

    pub fn read(&self, last: &LastFile) -> Result<Arc<Vec<u8>>> {
        if let Some((_, bytes)) = lock(&last.0)
            .as_ref()
            .filter(|(digest, _)| *digest == self.digest)
        {
            return Ok(bytes.clone());
        }
        let bytes = Arc::new(match &self.contents {
            Contents::Path(path) => media::read(path.as_ref())?,
            Contents::Base64(text) => STANDARD.decode(text).context("its data is not base64")?,
        });
        self.check(Digest::of(&*bytes))?;
        *lock(&last.0) = Some((self.digest, bytes.clone()));
        Ok(bytes)
    }

    /// For a recording, which may be too large to hold.
    pub fn open(&self) -> Result<File> {
        if let Contents::Path(path) = &self.contents {
            self.check(Digest::of_file(path.as_ref())?)?;
            return media::open(path.as_ref());
        }
        let bytes = self.read(&LastFile::default())?;
        let spool = || {
            let mut file = tempfile::tempfile()?;
            file.write_all(&bytes)?;
            file.rewind().map(|()| file)
        };
        spool().context("it cannot be put in TMPDIR")
    }
}
