//! A file of requests: JSON objects in OpenAI's batch format, or plain ones with a `prompt`, `messages` or `input`.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use super::attachment::{Attachment, AttachmentFinder};
use super::item::{CHAT, EMBEDDINGS, Item, TRANSCRIPTIONS};
use super::mistakes::{self, wrong};
use super::providers;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::openai::{self, Fields};
use crate::table::records::Records;
use crate::table::{Cell, Compression};

const MAX_LINE_LENGTH: usize = 64 << 20;
const NUMBERS: [&str; 6] = [
    "max_tokens",
    "max_completion_tokens",
    "n",
    "seed",
    "temperature",
    "top_p",
];

type LineRecords = Records<BufReader<Box<dyn Read + Send>>>;

fn open_records(path: &Path) -> Result<LineRecords> {
    let unreadable = format!("cannot read {}", path.display());
    let file = File::open(path)
        .context(&unreadable)
        .hint("check the input's path")?;
    if !file.metadata().is_ok_and(|file| file.is_file()) {
        let problem = format!("{} is not a plain file", path.display());
        return Err(Error::usage(problem).with_hint(
            "the input is read twice, so save it to a file first; - stands for a pipe",
        ));
    }
    Ok(Records::new(
        BufReader::new(Compression::unpacked(path, file).context(unreadable)?),
        MAX_LINE_LENGTH,
    ))
}

pub(super) struct RequestLines {
    path: PathBuf,
    /// The files that come after that one, the next last.
    later: Vec<PathBuf>,
    model: Option<String>,
    /// Set if a line may name a file of this machine.
    attachments: Option<Arc<AttachmentFinder>>,
    records: LineRecords,
    /// Where the latest item starts.
    line: u64,
    count: u64,
}

impl RequestLines {
    pub fn open(
        paths: &[PathBuf],
        model: Option<String>,
        attachments: Option<Arc<AttachmentFinder>>,
    ) -> Result<Self> {
        let (path, later) = paths.split_first().context("there is no input")?;
        Ok(Self {
            path: path.clone(),
            later: later.iter().rev().cloned().collect(),
            model,
            attachments,
            records: open_records(path)?,
            line: 0,
            count: 0,
        })
    }

    /// Where the latest item starts.
    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn at_line(&self, error: Error) -> Error {
        error.of_kind(Kind::Usage).during(format!(
            "cannot use line {} of {}",
            self.line,
            self.path.display()
        ))
    }

    pub fn read(&mut self) -> Result<Option<Item>> {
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
            let Some(next) = self.later.pop() else {
                return Ok(None);
            };
            (self.records, self.path) = (open_records(&next)?, next);
            return self.read();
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
        if item.url == TRANSCRIPTIONS {
            self.attach_recording(&mut item)?;
        }
        Ok(Some(item))
    }

    /// It is under OpenAI's name for it, or under that of vLLM's batches.
    fn attach_recording(&self, item: &mut Item) -> Result<()> {
        let named = ["file", "file_url"]
            .into_iter()
            .find_map(|name| item.body.take(name));
        let named = named
            .as_ref()
            .and_then(Value::as_str)
            .ok_or_else(|| wrong("it has no `file`, as a path or a data: URL"))?;
        let refused = || {
            Err(Error::new(
                "an uploaded batch must hold its recordings, as data: URLs",
            ))
        };
        item.attach(match &self.attachments {
            Some(finder) => finder.find(&Cell::Text(named.into())),
            None => Attachment::of_data_url(named).unwrap_or_else(refused),
        });
        Ok(())
    }
}

/// `position` counts from 1.
pub(super) fn item(mut fields: Fields, position: u64) -> Result<Item> {
    let custom_id = match fields.get::<Value>(providers::id_field(&fields)) {
        None => format!("request-{position}"),
        Some(Value::String(id)) if !id.is_empty() => id,
        Some(Value::Number(id)) => id.to_string(),
        Some(_) => return Err(wrong("its custom_id is empty, or is not text")),
    };
    fields.remove("custom_id");
    let (url, mut body) = if fields.has("body") {
        check_has_no_stray_setting(&fields)?;
        in_batch_format(&fields)?
    } else if let Some(request) = providers::request(&fields) {
        check_has_no_stray_setting(&fields)?;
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
        ..Item::default()
    })
}

/// For a line that holds its request under one key. Its other keys may be the user's own notes.
fn check_has_no_stray_setting(line: &Fields) -> Result<()> {
    let mut settings = NUMBERS
        .into_iter()
        .filter(|name| *name != "n")
        .chain(["response_format", "reasoning_effort"]);
    match settings.find(|name| line.has(name)) {
        Some(name) => Err(Error::new(format!("its {name} stands beside its request"))
            .with_hint("move it inside, next to the messages")),
        None => Ok(()),
    }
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
