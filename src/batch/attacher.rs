//! Putting a picture, a page or a recording into its chat, just before that is sent.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use super::attachment::{self, Attachment, LastFile};
use super::item::{CHAT, Item};
use super::source::{AnswerSource, Setback, post_json, refusal};
use crate::error::{Error, Result};
use crate::media;
use crate::openai::Fields;
use crate::os;

/// A longer recording would not fit a chat model's context.
const MAX_CHAT_SECONDS: usize = 600;
const MAX_DECODERS: usize = 8;
/// For the endpoint's status to tell of a replica that has just answered.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// One core is left to the gateway, whose streams must not stall.
static DECODERS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(
        std::thread::available_parallelism()
            .map_or(1, |cores| (cores.get() - 1).clamp(1, MAX_DECODERS)),
    )
});

/// For the requests to one model.
pub(super) struct Attacher {
    model: String,
    sees: OnceCell<bool>,
    last_file: Arc<LastFile>,
}

fn part_of(attachment: &Attachment, last_file: &LastFile) -> Result<Value> {
    let bytes = attachment.read(last_file)?;
    let picture = match attachment.page {
        Some(page) if attachment.is_pdf => media::pdf::render(bytes, page)?,
        _ if bytes.starts_with(b"%PDF") => {
            return Err(Error::new(
                "it is a PDF: give its folder as the input, for a row for each page",
            ));
        }
        page if attachment.is_from_folder || media::picture::is_one(&bytes) => {
            media::picture::prepare(&bytes, page)?
        }
        _ => return recording_part(attachment),
    };
    let url = format!(
        "data:{};base64,{}",
        picture.media_type,
        STANDARD.encode(picture.bytes)
    );
    Ok(json!({ "type": "image_url", "image_url": { "url": url } }))
}

fn recording_part(attachment: &Attachment) -> Result<Value> {
    let mut clips = Vec::new();
    let take = |clip| {
        clips.push(clip);
        clips.len() < 2
    };
    media::audio::clips(attachment.open()?, MAX_CHAT_SECONDS, take)
        .map_err(|error| error.during("it is no picture"))?;
    match &clips[..] {
        [whole] => Ok(
            json!({ "type": "input_audio", "input_audio": { "data": STANDARD.encode(&whole.wav), "format": "wav" } }),
        ),
        _ => Err(Error::new(format!(
            "it is longer than {} minutes: use --transcribe, and ask about its text",
            MAX_CHAT_SECONDS / 60
        ))),
    }
}

/// It comes before the text of the first message of the user's, so that the questions about it share a cache.
fn insert(chat: &mut Fields, part: Value) {
    let mut messages: Vec<Value> = chat.get("messages").unwrap_or_default();
    if let Some(message) = messages
        .iter_mut()
        .find(|message| message["role"] == "user")
    {
        let rest = match message["content"].take() {
            Value::Array(parts) => parts,
            text => vec![json!({ "type": "text", "text": text })],
        };
        message["content"] = [part].into_iter().chain(rest).collect();
    }
    chat.set("messages", &messages);
}

impl Attacher {
    pub fn new(model: &str) -> Self {
        Self {
            model: model.into(),
            sees: OnceCell::new(),
            last_file: Arc::default(),
        }
    }

    /// The item's request with its attachment. `None` if it has none, or has to do without.
    pub async fn attach(
        &self,
        source: &impl AnswerSource,
        item: &Item,
    ) -> Result<Option<Fields>, Setback> {
        let Some(attachment) = item.attachment.clone() else {
            return Ok(None);
        };
        let sees = *self
            .sees
            .get_or_try_init(|| self.find_whether_it_sees(source))
            .await?;
        if !sees && attachment.is_optional {
            return Ok(None);
        }
        let blind = || {
            refusal(
                "this model does not see, and there is no {text} of this picture or page in the prompt: name a model that sees",
            )
        };
        if !sees && attachment.is_from_folder {
            return Err(blind());
        }

        let decoder = DECODERS.acquire().await;
        let last_file = self.last_file.clone();
        let part = os::blocking(move || media::guarded(|| part_of(&attachment, &last_file))).await;
        drop(decoder);
        let part = part.map_err(|error| refusal(&attachment::unusable(&error)))?;
        if !sees && part["type"] == "image_url" {
            return Err(blind());
        }
        let mut chat = item.body_to_send();
        insert(&mut chat, part);
        Ok(Some(chat))
    }

    /// Only an engine that runs can tell, and a short question waits for one. The user's own command is taken to see.
    async fn find_whether_it_sees(&self, source: &impl AnswerSource) -> Result<bool, Setback> {
        let served = || {
            source
                .status()
                .models
                .into_iter()
                .find(|model| model.name == self.model && model.replicas > 0)
        };
        if served().is_none() {
            post_json(source, CHAT, &json!({ "model": self.model, "messages": [{ "role": "user", "content": "a" }], "max_tokens": 1 })).await?;
        }
        let started = tokio::time::Instant::now();
        while served().is_none() && started.elapsed() < STATUS_TIMEOUT {
            tokio::time::sleep(STATUS_TIMEOUT / 200).await;
        }
        Ok(served().and_then(|model| model.sees).unwrap_or(true))
    }
}
