//! Transcribing a recording of any length: its clips are asked side by side, and their segments put on one clock.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use serde_json::Value;
use tokio::sync::mpsc;

use super::answer::Answer;
use super::attachment::{self, Attachment};
use super::item::{Item, TRANSCRIPTIONS};
use super::source::{AnswerSource, Setback, post, refusal};
use super::transcript::Transcript;
use crate::error::Result;
use crate::media::{self, Clip};
use crate::openai::Fields;

/// What Whisper hears at once.
const CLIP_SECONDS: usize = 30;
const CLIPS_AT_ONCE: usize = 8;

fn form(fields: &Fields, wav: &[u8]) -> Result<(Bytes, HeaderMap)> {
    let boundary = crate::os::random_hex(16)?;
    let head =
        |name: &str| format!("--{boundary}\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
    let mut body = String::new();
    for name in fields.names().filter(|name| {
        name.chars()
            .all(|letter| letter.is_alphanumeric() || letter == '_')
    }) {
        let value = fields.value(name);
        if !matches!(value, Value::Null | Value::Array(_) | Value::Object(_)) {
            body += &format!(
                "{}{}\r\n",
                head(&format!("\"{name}\"")),
                value.as_str().map_or(value.to_string(), String::from)
            );
        }
    }
    body += &head("\"file\"; filename=\"clip.wav\"");
    let body = [
        body.as_bytes(),
        wav,
        format!("\r\n--{boundary}--\r\n").as_bytes(),
    ]
    .concat();
    let content_type = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
    Ok((
        body.into(),
        content_type
            .into_iter()
            .map(|value| (CONTENT_TYPE, value))
            .collect(),
    ))
}

fn decode(attachment: Attachment) -> impl futures_util::Stream<Item = Result<Clip>> {
    let (sender, mut clips) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let take = |clip| sender.blocking_send(Ok(clip)).is_ok();
        if let Err(error) =
            media::guarded(|| media::audio::clips(attachment.open()?, CLIP_SECONDS, take))
        {
            sender.blocking_send(Err(error)).ok();
        }
    });
    futures_util::stream::poll_fn(move |context| clips.poll_recv(context))
}

pub(super) async fn transcribe(
    source: &impl AnswerSource,
    item: &Item,
    attachment: &Attachment,
) -> Result<Answer, Setback> {
    let mut fields = item.body_to_send();
    fields.set("response_format", &"verbose_json");
    let fields = &fields;
    let ask = |clip: Result<Clip>| async move {
        let unusable = |error| refusal(&attachment::unusable(&error));
        let Clip {
            start_seconds,
            seconds,
            wav,
        } = clip.map_err(unusable)?;
        let (body, headers) = form(fields, &wav).map_err(unusable)?;
        drop(wav);
        Ok::<_, Setback>((
            post(source, TRANSCRIPTIONS, body, headers).await?,
            (start_seconds, seconds),
        ))
    };
    let mut answers = std::pin::pin!(decode(attachment.clone()).map(ask).buffered(CLIPS_AT_ONCE));
    let mut transcript = Transcript::default();
    let mut last = None;
    while let Some((answer, times)) = answers.try_next().await? {
        transcript.append(
            serde_json::from_slice(&answer.body)
                .map_err(|_| refusal("the engine's answer holds no transcript"))?,
            times,
        );
        last = Some(answer);
    }
    let body = serde_json::to_vec(&transcript).unwrap_or_default().into();
    Ok(Answer {
        body,
        ..last.ok_or_else(|| refusal("the recording has no sound"))?
    })
}
