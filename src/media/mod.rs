//! Pictures, PDFs and recordings, in the forms that engines read. All of it blocks, and none of it fetches anything.

#[cfg(feature = "media")]
mod decoding;
#[cfg(not(feature = "media"))]
#[path = "no_decoding.rs"]
mod decoding;

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

pub(crate) use self::decoding::{audio, pdf, picture};
use crate::error::{Context, Error, Result};

/// A picture or a PDF is held in memory whole.
const MAX_FILE_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Medium {
    Picture,
    /// A picture that may have several pages.
    Tiff,
    Pdf,
    Recording,
    Text,
}

impl Medium {
    pub fn of_name(path: &Path) -> Option<Self> {
        Some(
            match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
                "png" | "jpg" | "jpeg" | "webp" | "gif" | "bmp" => Self::Picture,
                "tif" | "tiff" => Self::Tiff,
                "pdf" => Self::Pdf,
                "wav" | "mp3" | "m4a" | "flac" | "ogg" | "oga" => Self::Recording,
                "txt" | "md" => Self::Text,
                _ => return None,
            },
        )
    }
}

/// A picture in a format that every engine reads.
pub(crate) struct Picture {
    pub media_type: &'static str,
    pub bytes: Vec<u8>,
}

/// A part of a recording, as a WAV file of one channel.
pub(crate) struct Clip {
    pub start_seconds: f64,
    pub seconds: f64,
    pub wav: Vec<u8>,
}

pub(crate) fn open(path: &Path) -> Result<File> {
    if !std::fs::metadata(path)
        .context("it cannot be opened")?
        .is_file()
    {
        return Err(Error::new("it is not a plain file"));
    }
    File::open(path).context("it cannot be opened")
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut file = open(path)?;
    if file
        .metadata()
        .is_ok_and(|file| file.len() > MAX_FILE_BYTES)
    {
        return Err(Error::new(format!(
            "it is larger than {} GiB",
            MAX_FILE_BYTES >> 30
        )));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).context("it cannot be read")?;
    Ok(bytes)
}

/// A decoder that panics on a damaged file must cost only that file.
pub(crate) fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(Error::new("it is damaged")))
}
