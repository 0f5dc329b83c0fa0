//! Text files whose names end in `.gz` or `.zst`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;

/// A file may unpack to this many times its size, or to a GiB if that is more. Text shrinks to about a fifth.
const MAX_RATIO: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "gz" => Some(Self::Gzip),
            "zst" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// The path whose extension tells the format.
    pub fn without(path: &Path) -> &Path {
        path.file_stem()
            .filter(|_| Self::of(path).is_some())
            .map_or(path, Path::new)
    }

    /// What the `file` at this path holds.
    pub fn unpacked(path: &Path, file: File) -> io::Result<Box<dyn Read + Send>> {
        let left = file
            .metadata()?
            .len()
            .saturating_mul(MAX_RATIO)
            .max(1 << 30);
        Ok(match Self::of(path) {
            None => Box::new(file),
            Some(Self::Gzip) => Box::new(Limited {
                text: MultiGzDecoder::new(BufReader::new(file)),
                left,
            }),
            Some(Self::Zstd) => Box::new(Limited {
                text: zstd::Decoder::new(file)?,
                left,
            }),
        })
    }

    pub fn pack(self, mut text: impl Read, target: &File) -> io::Result<()> {
        match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(target, flate2::Compression::default());
                io::copy(&mut text, &mut encoder)?;
                encoder.try_finish()
            }
            Self::Zstd => zstd::stream::copy_encode(text, target, zstd::DEFAULT_COMPRESSION_LEVEL),
        }
    }
}

struct Limited<R> {
    text: R,
    left: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        let too_large = || {
            io::Error::other(format!(
                "it unpacks to over {MAX_RATIO} times its size: unpack it yourself"
            ))
        };
        self.left = self.left.checked_sub(count as u64).ok_or_else(too_large)?;
        Ok(count)
    }
}
