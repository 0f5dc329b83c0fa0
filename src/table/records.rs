//! Cutting a file of JSON objects into its objects, however it is laid out: one to a line, indented, or in an array.
//!
//! Nothing is parsed here, so that one wrong object can be named by its line and the file need not fit in memory.

use std::io::{self, BufRead, Read};

pub(crate) struct JsonRecord {
    /// An object; or whatever else stands where one should, to the end of its line.
    pub bytes: Vec<u8>,
    /// The line that it starts on.
    pub line: u64,
}

pub(crate) struct Records<R> {
    reader: R,
    /// A record is cut off once it has this many bytes.
    longest: usize,
    line: u64,
    is_at_start: bool,
    is_in_array: bool,
}

/// How far into an object its bytes have led.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Returns whether the record ends with this byte. A string that runs past its line ends it too, badly.
    fn ends_with(&mut self, byte: u8) -> bool {
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return byte == b'\n';
        }
        match byte {
            b'"' => self.is_in_string = true,
            b'{' => self.depth += 1,
            b'}' => self.depth -= 1,
            _ => {}
        }
        self.depth == 0
    }
}

impl<R: BufRead> Records<R> {
    pub fn new(reader: R, longest: usize) -> Self {
        Self {
            reader,
            longest,
            line: 1,
            is_at_start: true,
            is_in_array: false,
        }
    }

    /// The line that reading has reached.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// At the end of the file, this means that the file has been cut short.
    pub fn is_in_array(&self) -> bool {
        self.is_in_array
    }

    pub fn read(&mut self) -> io::Result<Option<JsonRecord>> {
        let Some(first) = self.skip_separators()? else {
            return Ok(None);
        };
        self.is_at_start = false;
        let mut bytes = Vec::new();
        if first == b'{' {
            self.read_object(&mut bytes)?;
        } else {
            (&mut self.reader)
                .take(self.longest as u64)
                .read_until(b'\n', &mut bytes)?;
        }
        let line = self.line;
        self.line += memchr::memchr_iter(b'\n', &bytes).count() as u64;
        Ok(Some(JsonRecord { bytes, line }))
    }

    /// Returns the first byte of the next record.
    fn skip_separators(&mut self) -> io::Result<Option<u8>> {
        while let Some(&byte) = self.reader.fill_buf()?.first() {
            match byte {
                b'\n' => self.line += 1,
                // The last three are a byte order mark. Files that have been joined have one in the middle too.
                b' ' | b'\t' | b'\r' | b',' | 0xef | 0xbb | 0xbf => {}
                b'[' if self.is_at_start && !self.is_in_array => self.is_in_array = true,
                b']' if self.is_in_array => self.is_in_array = false,
                _ => return Ok(Some(byte)),
            }
            self.reader.consume(1);
        }
        Ok(None)
    }

    fn read_object(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut nesting = Nesting::default();
        loop {
            let piece = self.reader.fill_buf()?;
            let end = piece.iter().position(|byte| nesting.ends_with(*byte));
            let used = end.map_or(piece.len(), |at| at + 1);
            bytes.extend_from_slice(&piece[..used]);
            self.reader.consume(used);
            if end.is_some() || used == 0 || bytes.len() >= self.longest {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_layout_gives_the_same_objects(texts in prop::collection::vec(r#"[{}\[\]",\\\né]{0,6}"#, 1..5), size in 1..9usize) {
            let objects: Vec<_> = texts.iter().map(|text| json!({ text: [{ "a": text }] })).collect();
            let joined = |separator| objects.iter().map(Value::to_string).collect::<Vec<_>>().join(separator);
            let indented = objects.iter().map(|object| format!("{object:#}\n")).collect();
            for layout in [joined("\n"), joined(""), joined(",\r\n\u{feff}"), indented, format!("{:#}", json!(objects))] {
                let mut records = Records::new(io::BufReader::with_capacity(size, layout.as_bytes()), 1000);
                let read = std::iter::from_fn(|| records.read().unwrap());
                let read: Vec<Value> = read.map(|record| serde_json::from_slice(&record.bytes).unwrap()).collect();
                prop_assert_eq!(&read, &objects);
                prop_assert!(!records.is_in_array());
            }
        }
    }
}
