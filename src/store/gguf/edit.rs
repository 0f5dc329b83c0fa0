//! Copying a GGUF file with some of its metadata changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use super::{ARRAY, BOOLEAN, FLOAT, GgufHeader, STRING, UNSIGNED};
use crate::error::{Context, Hint, Result};
use crate::os::files;

/// The new value of a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Metadata {
    Number(u32),
    Float(f32),
    Switch(bool),
    Text(String),
    Texts(Vec<String>),
    /// The key is left out.
    Absent,
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

impl Metadata {
    /// The key, the value's type and the value, as the file has them.
    fn entry(&self, key: &str) -> Option<Vec<u8>> {
        let mut value = Vec::new();
        let kind = match self {
            Self::Absent => return None,
            Self::Number(number) => {
                value.extend(number.to_le_bytes());
                UNSIGNED
            }
            Self::Float(number) => {
                value.extend(number.to_le_bytes());
                FLOAT
            }
            Self::Switch(is_on) => {
                value.push(u8::from(*is_on));
                BOOLEAN
            }
            Self::Text(text) => {
                put_text(&mut value, text);
                STRING
            }
            Self::Texts(texts) => {
                value.extend(STRING.to_le_bytes());
                value.extend((texts.len() as u64).to_le_bytes());
                for text in texts {
                    put_text(&mut value, text);
                }
                ARRAY
            }
        };

        let mut entry = Vec::new();
        put_text(&mut entry, key);
        entry.extend(kind.to_le_bytes());
        entry.extend(value);
        Some(entry)
    }
}

pub(crate) fn copy_with(
    source: &Path,
    changes: &BTreeMap<String, Metadata>,
    copy: &Path,
) -> Result<()> {
    let header = GgufHeader::of_file(source)?;
    let kept: Vec<_> = header
        .places
        .iter()
        .filter(|(key, _)| !changes.contains_key(*key))
        .collect();
    let added: Vec<_> = changes
        .iter()
        .filter_map(|(key, value)| value.entry(key))
        .collect();

    let write = || {
        let mut source = File::open(source)?;
        let mut copy = File::create(copy)?;
        copy.write_all(b"GGUF\x03\0\0\0")?;
        copy.write_all(&header.tensors.to_le_bytes())?;
        copy.write_all(&((kept.len() + added.len()) as u64).to_le_bytes())?;
        for (_, place) in kept {
            copy_range(&mut source, place, &mut copy)?;
        }
        copy.write_all(&added.concat())?;
        copy_range(&mut source, &header.tensor_list, &mut copy)?;

        let data_start = copy.stream_position()?.next_multiple_of(header.alignment);
        copy.seek(SeekFrom::Start(data_start))?;
        copy_range(&mut source, &(header.data_start..u64::MAX), &mut copy)?;
        copy.sync_all()
    };
    write()
        .context(format!("cannot write {}", copy.display()))
        .hint(files::SPACE_HINT)
}

fn copy_range(source: &mut File, range: &Range<u64>, copy: &mut File) -> io::Result<u64> {
    source.seek(SeekFrom::Start(range.start))?;
    io::copy(&mut source.take(range.end - range.start), copy)
}
