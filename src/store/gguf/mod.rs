//! Reading a GGUF file's header, in bounded time and memory whatever it claims.

mod edit;

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

pub(crate) use self::edit::{Metadata, copy_with};
use crate::error::{Context, Error, Result};
use crate::types::Sampling;

/// Real headers, whose bulk is the vocabulary, stay under 20 MiB.
pub(super) const MAX_HEADER_LENGTH: u64 = 128 << 20;
const MAX_KEYS: u64 = 4096;
const MAX_TENSORS: u64 = 1 << 17;
/// Longer strings and lists are skipped, and only their length is kept.
const MAX_KEPT: u64 = 512;

const MAX_TEMPLATE_LENGTH: u64 = 256 << 10;
const ARCHITECTURE: &str = "general.architecture";
const TEMPLATE: &str = "tokenizer.chat_template";
pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";
const UNSIGNED: u32 = 4;
const FLOAT: u32 = 6;
const BOOLEAN: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Debug)]
enum Value {
    Number(u64),
    Float(f32),
    Text(String),
    Numbers(Vec<u64>),
    Skipped { length: u64 },
}

#[derive(Debug)]
pub(crate) struct GgufHeader {
    values: BTreeMap<String, Value>,
    /// The bytes that each key takes in the file, with its value.
    places: BTreeMap<String, Range<u64>>,
    tensors: u64,
    /// The bytes of the list of tensors, which ends the header.
    tensor_list: Range<u64>,
    /// Where the tensors start.
    pub data_start: u64,
    alignment: u64,
    /// Whether it has the tensors that turn an embedding into a score.
    pub has_classifier: bool,
    /// The lowest layer that it has a tensor of.
    first_layer: Option<u64>,
}

impl GgufHeader {
    pub fn of_file(path: &Path) -> Result<Self> {
        let unusable = format!("cannot use {}", path.display());
        let file = std::fs::File::open(path)
            .context(&unusable)
            .map_err(|error| error.with_hint("check its permissions"))?;
        let size = file.metadata().context(&unusable)?.len();
        Self::read(file, size).context(unusable)
    }

    /// Reads the start of a file that is `size` bytes long.
    pub fn read(source: impl Read, size: u64) -> Result<Self> {
        let mut reader = Reader(BufReader::with_capacity(1 << 16, source).take(MAX_HEADER_LENGTH));
        reader.header(size).map_err(|error| {
            let problem = match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Error::new("it is cut short, or its header is corrupt")
                }
                _ => Error::new(error),
            };
            problem.with_hint("a model must be a whole GGUF file: download or copy it again")
        })
    }

    pub fn architecture(&self) -> &str {
        self.text(ARCHITECTURE).unwrap_or_default()
    }

    pub fn chat_template(&self) -> Option<&str> {
        self.text(TEMPLATE).filter(|template| !template.is_empty())
    }

    fn kind(&self) -> &str {
        self.text("general.type").unwrap_or("model")
    }

    /// llama.cpp's converter names each model, and Ollama's only this one.
    pub fn is_from_ollamas_converter(&self) -> bool {
        self.number("general.quantization_version").is_some()
            && self.text("general.type").is_none()
            && matches!(self.text("general.name"), None | Some("command-r"))
    }

    pub fn is_adapter(&self) -> bool {
        self.kind() == "adapter"
    }

    /// What the file is, if it only goes with a model.
    pub fn accessory(&self) -> Option<&'static str> {
        let architecture = self.architecture();
        // A multi-token head has its model's architecture, and only the layers that follow the model's.
        let extra_layers = self.number(&format!("{architecture}.nextn_predict_layers"));
        let is_only_head = extra_layers > Some(0)
            && self.first_layer > Some(0)
            && self.number("split.count") <= Some(1);
        match (self.kind(), architecture) {
            ("imatrix", _) => Some("an importance matrix"),
            ("mmproj" | "projector", _) | (_, "clip") => Some("a projector for images or sound"),
            (_, "eagle3" | "dflash" | "gemma4-assistant") => Some("a draft head"),
            _ if is_only_head && !self.is_adapter() => Some("a draft head"),
            _ => None,
        }
    }

    /// Each token's text, from the file that has this header.
    pub fn vocabulary(&self, path: &Path) -> Result<Vec<String>> {
        let place = self
            .places
            .get(TOKENS)
            .context("the model has no vocabulary")?;
        let read = || {
            let mut file = BufReader::new(std::fs::File::open(path)?);
            file.seek(SeekFrom::Start(place.start))?;
            let mut reader = Reader(file.take(place.end - place.start));
            reader.string(0)?;
            if [reader.integer(4)?, reader.integer(4)?] != [ARRAY, STRING].map(u64::from) {
                return corrupt("its vocabulary is no list of texts");
            }
            (0..reader.integer(8)?)
                .map(|_| match reader.string(MAX_TEMPLATE_LENGTH)? {
                    Value::Text(token) => Ok(token),
                    _ => corrupt("its vocabulary has an overlong token"),
                })
                .collect()
        };
        read().context(format!("cannot use {}", path.display()))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match self.values.get(key)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        match self.values.get(key)? {
            Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    /// llama.cpp's converter copies these from the model's `generation_config.json`.
    pub fn sampling(&self) -> Sampling {
        Sampling::from_fn(|name| {
            let key = match name {
                "temperature" => "temp",
                "repeat_penalty" => "penalty_repeat",
                same => same,
            };
            match self.values.get(&format!("general.sampling.{key}"))? {
                // By way of its text, it gains no digits.
                Value::Float(number) => number
                    .to_string()
                    .parse()
                    .ok()
                    .filter(|number: &f64| number.is_finite()),
                Value::Number(bits) => Some((*bits as i32).into()),
                _ => None,
            }
        })
    }

    /// One element of a list that has a value for each layer.
    pub fn element(&self, key: &str, index: u64) -> Option<u64> {
        match self.values.get(key)? {
            Value::Numbers(numbers) => numbers.get(usize::try_from(index).ok()?).copied(),
            _ => None,
        }
    }

    pub fn length(&self, key: &str) -> Option<u64> {
        match self.values.get(key)? {
            Value::Skipped { length } => Some(*length),
            _ => None,
        }
    }
}

struct Reader<R>(io::Take<R>);

fn corrupt<T>(problem: impl Into<String>) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, problem.into()))
}

impl<R: Read> Reader<R> {
    fn header(&mut self, size: u64) -> io::Result<GgufHeader> {
        if self.integer(4)? != u64::from(u32::from_le_bytes(*b"GGUF")) {
            return corrupt("it is not a GGUF file");
        }
        let version = self.integer(4)?;
        if !(2..=3).contains(&version) {
            return corrupt(format!(
                "it has GGUF version {version}, and engines read 2 and 3"
            ));
        }
        let tensors = self.integer(8)?;
        let keys = self.integer(8)?;
        if tensors > MAX_TENSORS || keys > MAX_KEYS {
            return corrupt(format!(
                "its header claims {tensors} tensors and {keys} keys"
            ));
        }
        let mut values = BTreeMap::new();
        let mut places = BTreeMap::new();
        for _ in 0..keys {
            let start = self.position();
            let Value::Text(key) = self.value(STRING)? else {
                return corrupt("its header has an overlong key");
            };
            let kind = self.integer(4)? as u32;
            let value = if key == TEMPLATE && kind == STRING {
                self.string(MAX_TEMPLATE_LENGTH)?
            } else {
                self.value(kind)?
            };
            places.insert(key.clone(), start..self.position());
            values.insert(key, value);
        }

        let tensor_list_start = self.position();
        let mut data_length = 0;
        let mut has_classifier = false;
        let mut first_layer: Option<u64> = None;
        for _ in 0..tensors {
            if let Value::Text(name) = self.value(STRING)? {
                let layer = name
                    .strip_prefix("blk.")
                    .and_then(|rest| rest.split('.').next()?.parse().ok());
                first_layer = first_layer.into_iter().chain(layer).min();
                has_classifier |= name.starts_with("cls.output.");
            }
            data_length = self.tensor_end()?.max(data_length);
        }
        let mut header = GgufHeader {
            values,
            has_classifier,
            first_layer,
            places,
            tensors,
            tensor_list: tensor_list_start..self.position(),
            data_start: 0,
            alignment: 0,
        };
        header.alignment = header
            .number("general.alignment")
            .unwrap_or(32)
            .clamp(1, 1 << 20);
        header.data_start = header.tensor_list.end.next_multiple_of(header.alignment);
        let needed = header.data_start.saturating_add(data_length);
        if tensors > 0 && size < needed {
            return corrupt(format!(
                "it is cut short: it has {size} bytes, and its header describes {needed}"
            ));
        }
        Ok(header)
    }

    fn position(&self) -> u64 {
        MAX_HEADER_LENGTH - self.0.limit()
    }

    fn integer(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > self.0.limit()
            || io::copy(&mut (&mut self.0).take(bytes), &mut io::sink())? < bytes
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    fn string(&mut self, longest_kept: u64) -> io::Result<Value> {
        let length = self.integer(8)?;
        if length > longest_kept {
            return self.skip(length).map(|()| Value::Skipped { length });
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes)?;
        Ok(Value::Text(String::from_utf8_lossy(&bytes).into()))
    }

    fn value(&mut self, kind: u32) -> io::Result<Value> {
        match kind {
            STRING => self.string(MAX_KEPT),
            ARRAY => match (self.integer(4)? as u32, self.integer(8)?) {
                (STRING, length) => (0..length)
                    .try_for_each(|_| self.value(STRING).map(drop))
                    .map(|()| Value::Skipped { length }),
                (kind, length @ ..=MAX_KEPT) => (0..length)
                    .map(|_| self.integer(width(kind)?))
                    .collect::<io::Result<_>>()
                    .map(Value::Numbers),
                (kind, length) => self
                    .skip(length.saturating_mul(width(kind)? as u64))
                    .map(|()| Value::Skipped { length }),
            },
            FLOAT => self
                .integer(4)
                .map(|bits| Value::Float(f32::from_bits(bits as u32))),
            _ => self.integer(width(kind)?).map(Value::Number),
        }
    }

    /// Reads what follows a tensor's name, and returns where its data ends.
    fn tensor_end(&mut self) -> io::Result<u64> {
        let dimensions = self.integer(4)?;
        if dimensions > 8 {
            return corrupt(format!(
                "its header has a tensor of {dimensions} dimensions"
            ));
        }
        let elements = (0..dimensions).try_fold(1, |product: u64, _| {
            self.integer(8).map(|n| product.saturating_mul(n))
        })?;
        let (per_block, block_bytes) = block(self.integer(4)?);
        Ok(self
            .integer(8)?
            .saturating_add((elements / per_block).saturating_mul(block_bytes)))
    }
}

fn width(kind: u32) -> io::Result<usize> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => corrupt(format!("its header has a value of type {kind}")),
    }
}

/// The elements and bytes in one block of a tensor type. For rarer types, a lower bound of one bit each.
fn block(kind: u64) -> (u64, u64) {
    match kind {
        0 => (1, 4),      // F32
        1 | 30 => (1, 2), // F16, BF16
        2 => (32, 18),    // Q4_0
        8 => (32, 34),    // Q8_0
        12 => (256, 144), // Q4_K
        13 => (256, 176), // Q5_K
        14 => (256, 210), // Q6_K
        _ => (8, 1),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text(text: &str) -> Vec<u8> {
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }

    /// A whole file with one small tensor.
    pub fn file(architecture: &str, numbers: &[(&str, u32)]) -> Vec<u8> {
        let mut bytes = [
            &b"GGUF\x03\0\0\0"[..],
            &1u64.to_le_bytes(),
            &(numbers.len() as u64 + 1).to_le_bytes(),
        ]
        .concat();
        bytes.extend(
            [
                text("general.architecture"),
                STRING.to_le_bytes().into(),
                text(architecture),
            ]
            .concat(),
        );
        for (key, number) in numbers {
            bytes.extend(
                [
                    &text(&format!("{architecture}.{key}"))[..],
                    &[4, 0, 0, 0],
                    &number.to_le_bytes(),
                ]
                .concat(),
            );
        }
        bytes.extend(
            [
                &text("t")[..],
                &[1, 0, 0, 0],
                &16u64.to_le_bytes(),
                &[0; 12],
            ]
            .concat(),
        );
        bytes.resize(bytes.len().next_multiple_of(32) + 64, 0);
        bytes
    }

    fn read(bytes: &[u8]) -> Result<GgufHeader> {
        GgufHeader::read(bytes, bytes.len() as u64)
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() {
        let bytes = file("llama", &[("block_count", 3)]);
        assert_eq!(read(&bytes).unwrap().number("llama.block_count"), Some(3));
        for length in 0..bytes.len() {
            assert!(
                read(&bytes[..length])
                    .unwrap_err()
                    .to_string()
                    .contains("cut short"),
                "{length}"
            );
        }
    }

    #[test]
    fn absurd_counts_are_refused_before_anything_is_allocated() {
        let mut bytes = file("llama", &[]);
        bytes[16..24].fill(0xff);
        assert_eq!(
            read(&bytes).unwrap_err().to_string(),
            format!("its header claims 1 tensors and {} keys", u64::MAX)
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_header_is_refused_or_gives_a_finite_estimate(damage in prop::collection::vec((0..260usize, 0..=255u8), 1..6)) {
            let keys = [("block_count", 3), ("embedding_length", 64), ("attention.head_count", 4), ("context_length", 99)];
            let mut bytes = file("llama", &keys);
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            prop_assert!(crate::testing::peak_memory(|| read(&bytes)) < 1 << 20);
            match read(&bytes) {
                Ok(header) => prop_assert!(crate::store::Shape::of_gguf(&header, 1).needs(1 << 24, 256).total() < u64::MAX),
                Err(error) => prop_assert!(error.hint().is_some()),
            }
        }
    }
}
