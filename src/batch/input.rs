//! A batch's input: JSON lines in OpenAI's batch format, or plain ones with a `prompt`, `messages` or `input`.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::error::{Context, Error, Hint, Kind, Result};
use crate::openai::Fields;

const LONGEST_LINE: u64 = 64 << 20;
const CHAT: &str = "/v1/chat/completions";
const NUMBERS: [&str; 6] = ["max_tokens", "max_completion_tokens", "n", "seed", "temperature", "top_p"];
const FORMAT_HINT: &str =
    r#"each line is {"custom_id", "url", "body"} as in OpenAI's batch format, or has "prompt" or "messages""#;

pub(crate) struct Item {
    pub custom_id: String,
    pub url: String,
    pub body: Fields,
}

/// Stands for a `custom_id`, so that a million of them take little memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64, u64);

impl Key {
    pub fn of(custom_id: &str) -> Self {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, custom_id).hash(&mut hasher);
            hasher.finish()
        };
        Self(half(0), half(1))
    }
}

pub(super) struct Items {
    path: PathBuf,
    reader: BufReader<File>,
    line: u64,
    /// Of lines that are not blank.
    count: u64,
}

impl Items {
    pub fn open(path: &Path) -> Result<Self> {
        let file =
            File::open(path).context(format!("cannot read {}", path.display())).hint("check the input's path")?;
        if !file.metadata().is_ok_and(|file| file.is_file()) {
            let problem = format!("{} is not a plain file", path.display());
            return Err(Error::usage(problem).with_hint("the input is read twice, so save it to a file first"));
        }
        Ok(Self { path: path.into(), reader: BufReader::new(file), line: 0, count: 0 })
    }

    fn at_line(&self, error: Error) -> Error {
        error.of_kind(Kind::Usage).during(format!("cannot use line {} of {}", self.line, self.path.display()))
    }

    fn parse(&mut self, bytes: &[u8]) -> Result<Item> {
        self.count += 1;
        if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
            return Err(Error::new("the file is UTF-16").with_hint("save it as UTF-8"));
        }
        let mut fields: Fields = serde_json::from_slice(bytes).map_err(|error| {
            Error::new("it is not a JSON object")
                .because(error.to_string().replace(" at line 1 ", " at "))
                .with_hint(FORMAT_HINT)
        })?;
        let wrong = |problem: &str| Error::new(problem).with_hint(FORMAT_HINT);
        let custom_id = match fields.get::<Value>("custom_id") {
            None => format!("request-{}", self.count),
            Some(Value::String(id)) if !id.is_empty() => id,
            Some(Value::Number(id)) => id.to_string(),
            Some(_) => return Err(wrong("its custom_id is empty, or is not text")),
        };
        let (url, mut body) = if fields.has("body") {
            let url =
                fields.get::<String>("url").filter(|url| url.starts_with("/v1/") && url.parse::<http::Uri>().is_ok());
            let body = fields.get::<Fields>("body").ok_or_else(|| wrong("its body is not a JSON object"))?;
            if fields.get::<String>("method").is_some_and(|method| method != "POST") {
                return Err(wrong("its method is not POST"));
            }
            (url.ok_or_else(|| wrong("its url does not start with /v1/"))?, body)
        } else {
            fields.remove("custom_id");
            if let Some(prompt) = fields.get::<String>("prompt").filter(|_| !fields.has("messages")) {
                fields.remove("prompt");
                fields.set("messages", &json!([{ "role": "user", "content": prompt }]));
            }
            match (fields.raw("messages"), fields.has("input")) {
                (Some(messages), _) if messages.starts_with('[') => (CHAT.into(), fields),
                (None, true) => ("/v1/embeddings".into(), fields),
                _ => return Err(wrong("it has no body, no prompt text and no list of messages")),
            }
        };
        // Engines ignore a value of the wrong type, which would spoil a whole run without a word.
        for name in NUMBERS.into_iter().filter(|name| body.has(name)).collect::<Vec<_>>() {
            let not_a_number =
                || Error::new(format!("its {name} is not a number")).with_hint("write it without quotes");
            let number: f64 = body.get(name).ok_or_else(not_a_number)?;
            if number.fract() == 0.0 && body.get::<i128>(name).is_none() {
                body.set(name, &(number as i64));
            }
        }
        if body.has("stream") {
            return Err(Error::new("it asks for a stream").with_hint("a batch holds whole answers: leave `stream` out"));
        }
        Ok(Item { custom_id, url, body })
    }
}

impl Iterator for Items {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Result<Item>> {
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            self.line += 1;
            let item = match (&mut self.reader).take(LONGEST_LINE).read_until(b'\n', &mut bytes) {
                Ok(0) => return None,
                Ok(length) if length as u64 == LONGEST_LINE => {
                    Err(Error::new("it is longer than 64 MiB").with_hint(FORMAT_HINT))
                }
                // Files that have been joined have a byte order mark in the middle too.
                Ok(_) => match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
                    [] => continue,
                    line => self.parse(line),
                },
                Err(error) => Err(Error::new(error)),
            };
            return Some(item.map_err(|error| self.at_line(error)));
        }
    }
}

/// Reads a whole input, and returns how many items it has. `check` may refuse any of them.
pub(crate) fn validate(path: &Path, mut check: impl FnMut(&Item) -> Result<()>) -> Result<u64> {
    let (mut items, mut ids) = (Items::open(path)?, HashSet::new());
    while let Some(item) = items.next().transpose()? {
        if !ids.insert(Key::of(&item.custom_id)) {
            let problem = format!("an earlier line has the custom_id {:?} too", item.custom_id);
            return Err(items
                .at_line(Error::new(problem).with_hint("results are matched by custom_id, so each must be unique")));
        }
        check(&item).map_err(|error| items.at_line(error))?;
    }
    match ids.len() {
        0 => Err(Error::usage(format!("{} has no requests", path.display())).with_hint(FORMAT_HINT)),
        count => Ok(count as u64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(String, String, Value)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut items = Vec::new();
        validate(file.path(), |item| {
            items.push((
                item.custom_id.clone(),
                item.url.clone(),
                serde_json::from_slice(&item.body.to_bytes()).unwrap(),
            ));
            Ok(())
        })?;
        Ok(items)
    }

    #[test]
    fn a_bom_crlf_blank_lines_and_a_missing_last_newline_change_nothing() {
        let lines = [
            r#"{"custom_id":"a","url":"/v1/completions","body":{"prompt":"x"}}"#,
            r#"{"custom_id":7,"prompt":"y","seed":1.0}"#,
        ];
        let plain = read(&format!("{}\n{}\n", lines[0], lines[1])).unwrap();
        assert_eq!(
            plain[1],
            ("7".into(), CHAT.into(), json!({ "messages": [{ "role": "user", "content": "y" }], "seed": 1 }))
        );
        assert_eq!(read(&format!("\u{feff}{}\r\n\r\n  \r\n{}", lines[0], lines[1])).unwrap(), plain);
    }

    #[test]
    fn a_bad_line_is_named() {
        let bad =
            ["{\"prompt\":", "[1]", "{}", r#"{"custom_id":"a","prompt":"again"}"#, r#"{"prompt":"x","stream":true}"#];
        for line in bad
            .into_iter()
            .chain([r#"{"prompt":"x","max_tokens":"9"}"#, r#"{"url":"http://other/v1/x","body":{"a":1}}"#])
        {
            let error = read(&format!("{{\"custom_id\":\"a\",\"prompt\":\"x\"}}\n\n{line}\n")).unwrap_err();
            assert!(error.to_string().starts_with("cannot use line 3 of") && error.is_usage(), "{line}: {error:#}");
        }
    }

    #[test]
    fn lines_withstand_damage() {
        let lines =
            [r#"{"custom_id":7,"url":"/v1/x","body":{"n":2.0}}"#, "{\"prompt\":\"a\",\"seed\":1}\r\n{\"input\":[1]}"];
        crate::testing::withstands_damage(&lines, |text| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            validate(file.path(), |_| Ok(()))
        });
    }
}
