//! One request of a batch, and the fingerprints that tie a result to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::attachment::{self, Attachment};
use super::origin::Origin;
use super::row_id::RowId;
use crate::openai::{Fields, LABELS_ROUTE};
use crate::store::Digest;

pub(super) const CHAT: &str = "/v1/chat/completions";
pub(super) const EMBEDDINGS: &str = "/v1/embeddings";

pub(super) const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";

/// The most memory that a picture and a recording are counted as taking while they are sent.
const PICTURE_MEMORY: usize = 512 << 10;
const RECORDING_MEMORY: usize = 8 << 20;
/// Roughly, the text that is as much work as an attachment.
const ATTACHMENT_BYTES: usize = 4096;
/// For an estimate. It fits English, and other languages have shorter tokens.
pub(super) const BYTES_PER_TOKEN: u64 = 4;
/// An engine reads at least this many tokens in the time in which it writes one.
pub(super) const WRITING_COST: u64 = 8;
/// What a prompt is made of, in the order in which a model reads it.
const PROMPT_FIELDS: [&str; 6] = [
    "tools",
    "system",
    "instructions",
    "messages",
    "prompt",
    "input",
];
const LIMIT_FIELDS: [&str; 3] = ["max_completion_tokens", "max_output_tokens", "max_tokens"];
/// Any of these in a prompt means that its length says nothing of its tokens.
const MEDIA_MARKS: [&str; 4] = [
    "\"image_url\"",
    "\"input_audio\"",
    "\"base64\"",
    "\"video_url\"",
];

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Item {
    pub custom_id: String,
    pub url: String,
    #[serde(skip)]
    pub body: Fields,
    pub(super) is_row: bool,
    /// Why it gets an error without being asked.
    pub(super) refusal: Option<String>,
    /// The texts of its row's cells, if a long one may be cut or split.
    pub(super) cells: Vec<String>,
    pub(super) attachment: Option<Attachment>,
    /// The ids of the equal items that get the same answer.
    #[serde(skip)]
    pub(super) copies: Vec<String>,
}

impl Item {
    /// Gives it an attachment, or else the reason why it cannot be asked.
    pub(super) fn attach(&mut self, found: crate::error::Result<Attachment>) {
        match found {
            Ok(attachment) => {
                self.body.set(attachment::FIELD, &attachment.id());
                self.attachment = Some(attachment);
            }
            Err(error) => self.refusal = Some(attachment::unusable(&error)),
        }
    }

    pub(super) fn body_to_send(&self) -> Fields {
        let mut body = self.body.clone();
        body.remove(attachment::FIELD);
        body
    }

    pub(super) fn embeds(&self) -> bool {
        self.url == EMBEDDINGS
    }

    /// Whether asking again would give the same answer.
    pub(super) fn is_settled(&self) -> bool {
        let writes_nothing = self.embeds() || self.url == LABELS_ROUTE;
        self.refusal.is_none()
            && (writes_nothing || self.body.get::<f64>("temperature") == Some(0.0))
    }

    /// The pieces of a long row depend on the question, and on the row's other cells.
    pub(super) fn question_of_long_row(&self) -> Option<(&str, &[String])> {
        let id = RowId::parse(&self.custom_id).filter(|_| !self.cells.is_empty())?;
        Some((id.question, &self.cells))
    }

    /// The most tokens that the model writes for it.
    pub(super) fn answer_limit(&self) -> Option<u64> {
        if self.embeds() || self.url == LABELS_ROUTE {
            return Some(0);
        }
        LIMIT_FIELDS.iter().find_map(|name| self.body.get(name))
    }

    /// The bytes of its request, with an attachment counted as text that is as much work.
    pub(super) fn size(&self) -> usize {
        self.body.size() + self.attachment.as_ref().map_or(0, |_| ATTACHMENT_BYTES)
    }

    /// Roughly, what it takes while it is asked. A recording grows as it is decoded.
    pub(super) fn memory(&self) -> usize {
        let most = if self.url == TRANSCRIPTIONS {
            RECORDING_MEMORY
        } else {
            PICTURE_MEMORY
        };
        self.body.size()
            + self.attachment.as_ref().map_or(0, |attachment| {
                attachment.size().saturating_mul(2).min(most)
            })
    }

    /// Roughly, the work that it is, in tokens to read.
    pub(super) fn weight(&self) -> u32 {
        let writing = self
            .answer_limit()
            .unwrap_or(0)
            .saturating_mul(WRITING_COST);
        (self.size() as u64 / BYTES_PER_TOKEN)
            .saturating_add(writing)
            .try_into()
            .unwrap_or(u32::MAX)
    }

    fn prompt_parts(&self) -> impl Iterator<Item = &[u8]> {
        PROMPT_FIELDS.iter().filter_map(|name| self.body.raw(name))
    }

    /// The bytes of its prompt, if that is all text.
    pub(super) fn text_length(&self) -> Option<usize> {
        if self.attachment.is_some() {
            return None;
        }
        let has_media = |part: &[u8]| {
            MEDIA_MARKS
                .iter()
                .any(|mark| memchr::memmem::find(part, mark.as_bytes()).is_some())
        };
        self.prompt_parts()
            .map(|part| (!has_media(part)).then_some(part.len()))
            .sum()
    }

    /// Two items share a cache as far as these start alike. A vector is computed without one.
    pub(super) fn cacheable_prompt(&self) -> Vec<u8> {
        if self.embeds() || self.url == TRANSCRIPTIONS || self.refusal.is_some() {
            return Vec::new();
        }
        let attachment = self
            .attachment
            .as_ref()
            .map(Attachment::id)
            .unwrap_or_default();
        let attachment = Vec::from_iter(attachment.bytes().cycle().take(ATTACHMENT_BYTES));
        Vec::from_iter(
            self.body
                .raw("model")
                .into_iter()
                .chain([&attachment[..]])
                .chain(self.prompt_parts()),
        )
        .concat()
    }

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
            ..Self::default()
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

/// Stands for an item's id or its request, so that a million of them take little memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ItemKey([u64; 2]);

impl ItemKey {
    pub fn of(value: impl Hash) -> Self {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, &value).hash(&mut hasher);
            hasher.finish()
        };
        Self([half(0), half(1)])
    }
}
