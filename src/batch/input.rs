//! A batch's input: JSON objects in OpenAI's batch format, or plain ones with a `prompt`, `messages` or `input`.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::input_table::InputTable;
use super::mistakes::{self, FORMAT_HINT};
use super::origin::Origin;
use super::providers;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::openai::{self, Fields};
use crate::store::Digest;
use crate::table::Rows;
use crate::table::records::Records;
use std::sync::Arc;

const MAX_LINE_LENGTH: usize = 64 << 20;
pub(super) const CHAT: &str = "/v1/chat/completions";
pub(super) const EMBEDDINGS: &str = "/v1/embeddings";
const NUMBERS: [&str; 6] = [
    "max_tokens",
    "max_completion_tokens",
    "n",
    "seed",
    "temperature",
    "top_p",
];

/// Where a batch's requests come from.
#[derive(Clone)]
pub(crate) enum Input {
    Lines {
        path: PathBuf,
        /// For the lines that name none.
        model: Option<String>,
    },
    Table(Arc<InputTable>),
}

impl Input {
    pub fn lines(path: impl Into<PathBuf>) -> Self {
        Self::Lines {
            path: path.into(),
            model: None,
        }
    }

    pub fn check_readable(&self) -> Result<()> {
        Items::open(self).map(drop)
    }

    pub fn input_table(&self) -> Option<&InputTable> {
        match self {
            Self::Lines { .. } => None,
            Self::Table(input_table) => Some(input_table),
        }
    }
}

pub(crate) struct Item {
    pub custom_id: String,
    pub url: String,
    pub body: Fields,
    pub(super) is_row: bool,
    /// Why it gets an error without being asked.
    pub(super) refusal: Option<&'static str>,
}

impl Item {
    pub fn model(&self) -> Option<String> {
        self.body.get("model")
    }

    pub(super) fn fall_back_on(&mut self, model: &str) {
        if self.model().is_none() {
            self.body.set("model", &model);
        }
    }

    /// Its fingerprint, as a result records it.
    pub(super) fn request_id(&self) -> String {
        format!("{:016x}", self.fingerprint())
    }

    /// The limit that a table's rows are given.
    pub(super) fn max_tokens(&self) -> Option<u64> {
        self.body.get("max_tokens").filter(|_| self.is_row)
    }

    /// Whether a result is for this request, or for the same with another limit of tokens.
    pub(super) fn is_answered_by(&self, origin: &Origin) -> bool {
        let is_recorded = |fingerprint: u64| origin.request == Some(format!("{fingerprint:016x}"));
        is_recorded(self.fingerprint()) || is_recorded(self.fingerprint_under(origin.max_tokens))
    }

    pub(super) fn fingerprint_under(&self, max_tokens: Option<u64>) -> u64 {
        let mut body = self.body.clone();
        match max_tokens {
            Some(limit) => body.set("max_tokens", &limit),
            None => body.remove("max_tokens"),
        }
        Self {
            body,
            url: self.url.clone(),
            custom_id: String::new(),
            ..*self
        }
        .fingerprint()
    }

    /// Stands for what is asked, whatever its spacing or the order of its keys. The model is recorded beside it.
    pub(super) fn fingerprint(&self) -> u64 {
        let value = |name: &str| {
            self.body
                .get(name)
                .unwrap_or_else(|| json!(self.body.raw(name)))
        };
        let asked = self
            .body
            .names()
            .filter(|name| *name != "model")
            .map(|name| (name.to_owned(), value(name)));
        let mut request = json!([self.url, Value::Object(asked.collect())]);
        request.sort_all_objects();
        u64::from_str_radix(&Digest::of(request.to_string()).hex()[..16], 16).unwrap_or_default()
    }
}

/// Stands for a `custom_id`, so that a million of them take little memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key([u64; 2]);

impl Key {
    pub fn of(custom_id: &str) -> Self {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, custom_id).hash(&mut hasher);
            hasher.finish()
        };
        Self([half(0), half(1)])
    }
}

pub(super) enum Items {
    Lines(Lines),
    Rows {
        input_table: Arc<InputTable>,
        rows: Rows,
        count: u64,
    },
}

impl Items {
    pub fn open(input: &Input) -> Result<Self> {
        Ok(match input {
            Input::Lines { path, model } => Self::Lines(Lines::open(path, model.clone())?),
            Input::Table(input_table) => Self::Rows {
                rows: input_table.rows()?,
                input_table: input_table.clone(),
                count: 0,
            },
        })
    }

    /// Says which item an error is about.
    fn at_latest(&self, error: Error) -> Error {
        match self {
            Self::Lines(lines) => lines.at_line(error),
            Self::Rows {
                input_table, count, ..
            } => {
                let path = input_table.table.path.display();
                error
                    .of_kind(Kind::Usage)
                    .during(format!("cannot use row {count} of {path}"))
            }
        }
    }
}

impl Iterator for Items {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Result<Item>> {
        match self {
            Self::Lines(lines) => lines
                .read()
                .map_err(|error| lines.at_line(error))
                .transpose(),
            Self::Rows {
                input_table,
                rows,
                count,
            } => {
                *count += 1;
                Some(rows.next()?.map(|cells| input_table.item(*count, &cells)))
            }
        }
    }
}

pub(super) struct Lines {
    path: PathBuf,
    model: Option<String>,
    records: Records<BufReader<File>>,
    /// Where the latest item starts.
    line: u64,
    count: u64,
}

impl Lines {
    fn open(path: &Path, model: Option<String>) -> Result<Self> {
        let file = File::open(path)
            .context(format!("cannot read {}", path.display()))
            .hint("check the input's path")?;
        if !file.metadata().is_ok_and(|file| file.is_file()) {
            let problem = format!("{} is not a plain file", path.display());
            return Err(Error::usage(problem)
                .with_hint("the input is read twice, so save it to a file first"));
        }
        Ok(Self {
            path: path.into(),
            model,
            records: Records::new(BufReader::new(file), MAX_LINE_LENGTH),
            line: 0,
            count: 0,
        })
    }

    fn at_line(&self, error: Error) -> Error {
        error.of_kind(Kind::Usage).during(format!(
            "cannot use line {} of {}",
            self.line,
            self.path.display()
        ))
    }

    fn read(&mut self) -> Result<Option<Item>> {
        let record = self
            .records
            .read()
            .context("it cannot be read")
            .hint("check the disk that it is on")?;
        self.line = record
            .as_ref()
            .map_or(self.records.line(), |record| record.line);
        let Some(record) = record else {
            if self.records.is_in_array() {
                return Err(Error::new("the file's array is never closed")
                    .with_hint("check whether it was cut short"));
            }
            return Ok(None);
        };
        self.count += 1;
        let json = openai::without_lone_surrogates(&record.bytes).unwrap_or(record.bytes.into());
        let mut item = match Fields::parse(&json) {
            Ok(fields) => item(fields, self.count),
            Err(_) if json.len() >= MAX_LINE_LENGTH => Err(wrong("it has no end within 64 MiB")),
            Err(error) => Err(mistakes::explain(&json, &error)),
        }?;
        if let Some(model) = &self.model {
            item.fall_back_on(model);
        }
        Ok(Some(item))
    }
}

pub(super) fn wrong(problem: &str) -> Error {
    Error::new(problem).with_hint(FORMAT_HINT)
}

/// `position` counts from 1.
fn item(mut fields: Fields, position: u64) -> Result<Item> {
    let custom_id = match fields.get::<Value>(providers::id_field(&fields)) {
        None => format!("request-{position}"),
        Some(Value::String(id)) if !id.is_empty() => id,
        Some(Value::Number(id)) => id.to_string(),
        Some(_) => return Err(wrong("its custom_id is empty, or is not text")),
    };
    fields.remove("custom_id");
    let (url, mut body) = if fields.has("body") {
        in_batch_format(&fields)?
    } else if let Some(request) = providers::request(&fields) {
        request?
    } else {
        plain(fields)?
    };
    // Engines ignore a value of the wrong type, which would spoil a whole run without a word.
    for name in NUMBERS {
        if !body.has(name) {
            continue;
        }
        let number: f64 = body
            .get(name)
            .context(format!("its {name} is not a number"))
            .hint("write it without quotes")?;
        if number.fract() == 0.0 && body.get::<i128>(name).is_none() {
            body.set(name, &(number as i64));
        }
    }
    if body.has("stream") {
        return Err(Error::new("it asks for a stream")
            .with_hint("a batch holds whole answers: leave `stream` out"));
    }
    Ok(Item {
        custom_id,
        url,
        body,
        is_row: false,
        refusal: None,
    })
}

fn in_batch_format(fields: &Fields) -> Result<(String, Fields)> {
    let Some(body) = fields.object("body") else {
        let is_text = fields.get::<String>("body").is_some();
        return Err(wrong(if is_text {
            "its body is in quotes, and must be an object"
        } else {
            "its body is not an object"
        }));
    };
    if let Some(method) = fields
        .get::<String>("method")
        .filter(|method| !method.trim().eq_ignore_ascii_case("POST"))
    {
        return Err(
            Error::new(format!("its method is {method:?}")).with_hint("a batch takes only POST")
        );
    }
    let url = match fields.get::<String>("url") {
        Some(url) => providers::route(&url)
            .ok_or_else(|| wrong("its url is no path that starts with /v1/"))?,
        None => providers::route_for(&body)
            .ok_or_else(|| wrong("it has no url"))?
            .into(),
    };
    Ok((url, body))
}

fn plain(mut fields: Fields) -> Result<(String, Fields)> {
    if let Some(prompt) = fields
        .get::<String>("prompt")
        .filter(|_| !fields.has("messages"))
    {
        fields.remove("prompt");
        fields.set("messages", &json!([{ "role": "user", "content": prompt }]));
    }
    match fields.raw("messages") {
        Some([b'[', ..]) if fields.has("prompt") => Err(wrong("it has both a prompt and messages")),
        Some([b'[', ..]) => {
            open_with_system(&mut fields)?;
            Ok((CHAT.into(), fields))
        }
        Some(_) => Err(wrong("its messages are not a list")),
        None if fields.has("input") => Ok((EMBEDDINGS.into(), fields)),
        None if fields.raw("prompt").is_some() => Err(wrong("its prompt is empty, or is not text")),
        None => {
            let names: Vec<_> = fields.names().take(8).collect();
            let others = if names.is_empty() {
                String::new()
            } else {
                format!(", only {}", names.join(", "))
            };
            Err(wrong(&format!(
                "it has no body, prompt, messages or input{others}"
            )))
        }
    }
}

fn open_with_system(chat: &mut Fields) -> Result<()> {
    let system = match chat.value("system") {
        Value::Null => return Ok(()),
        Value::String(text) if text.is_empty() => return Ok(()),
        system @ (Value::String(_) | Value::Array(_)) => system,
        _ => return Err(wrong("its system is not text")),
    };
    let mut messages: Vec<Value> = chat
        .get("messages")
        .ok_or_else(|| wrong("its messages cannot be read"))?;
    messages.insert(0, json!({ "role": "system", "content": system }));
    chat.remove("system");
    chat.set("messages", &messages);
    Ok(())
}

/// Requests and results are taken under any name.
pub(crate) fn starts_like_json(path: &Path) -> bool {
    let mut first = [0];
    let read =
        File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut first));
    read.is_ok() && first == *b"{"
}

/// Reads a whole input, and returns how many items it has. `check` may refuse any of them.
pub(crate) fn validate(input: &Input, mut check: impl FnMut(&Item) -> Result<()>) -> Result<u64> {
    let mut items = Items::open(input)?;
    let mut ids = BTreeSet::new();
    let mut count = 0;
    while let Some(item) = items.next().transpose()? {
        // Rows are numbered, and so cannot share an id.
        if input.input_table().is_none() && !ids.insert(Key::of(&item.custom_id)) {
            let problem = format!("an earlier line has the custom_id {:?} too", item.custom_id);
            return Err(items.at_latest(
                Error::new(problem)
                    .with_hint("results are matched by custom_id, so each must be unique"),
            ));
        }
        check(&item).map_err(|error| items.at_latest(error))?;
        count += 1;
    }
    match input {
        _ if count > 0 => Ok(count),
        Input::Lines { path, .. } => {
            Err(Error::usage(format!("{} has no requests", path.display())).with_hint(FORMAT_HINT))
        }
        Input::Table(input_table) => {
            let problem = format!("{} has no rows", input_table.table.path.display());
            Err(Error::usage(problem).with_hint("a table has a header, and rows beneath it"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(String, String, Value)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut items = Vec::new();
        validate(&Input::lines(file.path()), |item| {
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
            (
                "7".into(),
                CHAT.into(),
                json!({ "messages": [{ "role": "user", "content": "y" }], "seed": 1 })
            )
        );
        assert_eq!(
            read(&format!("\u{feff}{}\r\n\r\n  \r\n{}", lines[0], lines[1])).unwrap(),
            plain
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        let bad = [
            "{\"prompt\":",
            "[1]",
            "{}",
            r#"{"custom_id":"a","prompt":"again"}"#,
            r#"{"prompt":"x","stream":true}"#,
        ];
        for line in bad.into_iter().chain([
            r#"{"prompt":"x","max_tokens":"9"}"#,
            r#"{"url":"http://other/v1/x","body":{"a":1}}"#,
        ]) {
            let error = read(&format!(
                "{{\"custom_id\":\"a\",\"prompt\":\"x\"}}\n\n{line}\n"
            ))
            .unwrap_err();
            assert!(
                error.to_string().starts_with("cannot use line 3 of") && error.is_usage(),
                "{line}: {error:#}"
            );
        }
    }

    #[test]
    fn what_is_unambiguous_is_accepted() {
        let line = |method: &str, url: &str| {
            format!(r#"{{"method":"{method}",{url}"body":{{"messages":[{{}}]}}}}"#)
        };
        let usual = line("POST", r#""url":"/v1/chat/completions","#);
        let twice = read(&format!("{usual}\n{usual}")).unwrap();
        let urls = [
            r#""url":"v1/chat/completions","#,
            r#""url":"/chat/completions/","#,
            "",
        ];
        for other in urls.map(|url| line("post", url)) {
            assert_eq!(
                read(&format!("[\n  {usual},\n  {other}\n]")).unwrap(),
                twice
            );
        }
    }

    #[test]
    fn the_cause_of_each_usual_mistake_is_named() {
        let cases = [
            (r#"{"prompt": "NaN", "seed": NaN}"#, "NaN"),
            (
                r#"{"prompt": "it's", "echo": False}"#,
                "Python's True, False or None",
            ),
            ("{'prompt': 'a'}", "single quotes"),
            ("{\u{201c}prompt\u{201d}: 1}", "curly quotes"),
            (r#"{"prompt": "a", }"#, "a comma after"),
            ("{\"prompt\": \"a\nb\"}", "line break"),
            ("{\"prompt\": \"a\"\n{\"prompt\": \"b\"}", "no end"),
            (r#"[{"prompt": "a"},"#, "never closed"),
            ("id,prompt\n1,a", "a table's row"),
            ("# prompts", "comment"),
            (r#"{"text": "a", "id": 1}"#, "only id, text"),
            (r#"{"prompt": null}"#, "prompt is empty"),
            (r#"{"url": "/v1/x", "body": "{}"}"#, "in quotes"),
            (
                r#"{"method": "GET", "url": "/v1/x", "body": {"a": 1}}"#,
                "\"GET\"",
            ),
        ];
        for (text, cause) in cases {
            let error = read(text).unwrap_err();
            assert!(
                format!("{error:#}").contains(cause) && error.hint().is_some(),
                "{text}: {error:#}"
            );
        }
    }

    #[test]
    fn other_providers_lines_are_understood() {
        let read = |line: Value| {
            let item = item(Fields::parse(&line.to_string().into()).unwrap(), 1)?;
            let body: Value = serde_json::from_slice(&item.body.to_bytes()).unwrap();
            Ok::<_, Error>((item.custom_id, item.url, body))
        };
        let chat = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 5 });
        let mut for_bedrock = chat.clone();
        for_bedrock["anthropic_version"] = json!("bedrock-2023-05-31");
        let contents = json!([{ "parts": [{ "text": "Hi" }] }]);
        let azure = "https://a.example/openai/deployments/d/chat/completions?api-version=1";
        for (line, url) in [
            (
                json!({ "custom_id": "a", "url": azure, "body": chat }),
                CHAT,
            ),
            (json!({ "custom_id": "a", "body": chat }), CHAT),
            (json!({ "custom_id": "a", "params": chat }), "/v1/messages"),
            (
                json!({ "recordId": "a", "modelInput": for_bedrock }),
                "/v1/messages",
            ),
            (
                json!({ "key": "a", "request": { "contents": contents, "generation_config": { "maxOutputTokens": 5 } } }),
                CHAT,
            ),
            (
                json!({ "key": "a", "request": { "contents": { "parts": { "text": "Hi" } }, "generationConfig": { "max_output_tokens": 5 } } }),
                CHAT,
            ),
        ] {
            assert_eq!(read(line).unwrap(), ("a".into(), url.into(), chat.clone()));
        }
        assert_eq!(
            read(json!({ "body": { "input": "Hi" } })).unwrap().1,
            EMBEDDINGS
        );
        assert!(read(json!({ "body": { "input": "Hi", "instructions": "x" } })).is_err());
        assert!(read(json!({ "request": { "contents": contents, "tools": [] } })).is_err());
    }

    #[test]
    fn a_fingerprint_follows_what_is_asked_and_not_how_it_is_written() {
        let of = |line: &'static str| {
            item(Fields::parse(&line.into()).unwrap(), 1)
                .unwrap()
                .fingerprint()
        };
        let france = of(r#"{"prompt":"France","seed":1}"#);
        // Outputs hold this, so it must be the same in every release.
        assert_eq!(format!("{france:016x}"), "438088dc5340a916");
        assert_eq!(
            of(
                r#"{"seed": 1.0, "model": "m", "messages": [ {"content": "Fr\u0061nce", "role": "user"} ]}"#
            ),
            france
        );
        assert_ne!(of(r#"{"prompt":"Japan","seed":1}"#), france);
        assert_ne!(of(r#"{"prompt":"France","seed":2}"#), france);
    }

    #[test]
    fn lines_withstand_damage() {
        let lines = [
            r#"{"custom_id":7,"url":"/v1/x","body":{"n":2.0}}"#,
            "{\"prompt\":\"a\",\"seed\":1}\r\n{\"input\":[1]}",
        ];
        crate::testing::withstands_damage(&lines, |text| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            validate(&Input::lines(file.path()), |_| Ok(()))
        });
    }
}
