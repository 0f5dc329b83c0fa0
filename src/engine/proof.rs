//! Showing that an engine works, by making it work.

use async_openai::types::chat::{
    ChatCompletionRequestAssistantMessage, ChatCompletionRequestMessage,
    ChatCompletionRequestUserMessage, CreateChatCompletionRequest,
};
use async_openai::types::embeddings::CreateEmbeddingRequest;
use serde_json::{Value, json};

use super::client::{EngineClient, EngineReply};
use super::{CacheOwner, EngineServer};
use crate::error::{Context, Error, Kind, Result};
use crate::store::Outline;
use crate::types::status::Task;

const QUESTION: &str = "Name the days of the week.";
const TOKENS: u32 = 8;
/// A grey square of 64 by 64 pixels.
const PICTURE: &str = "data:image/png;base64,\
    iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAKUlEQVR42u3MQREAAAwCIKMb3RD77SAA6VEEAoFAIBAIBAKBQCAQfA8G320AeXC6efoAAAAASUVORK5CYII=";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Proof {
    pub task: Task,
    /// Whether the engine carries on from a trailing assistant message.
    pub continues: bool,
}

/// Asks one model of an engine, in the way in which a client's request goes.
#[derive(Clone, Copy)]
pub(super) struct Prober<'a> {
    server: &'a dyn EngineServer,
    client: &'a EngineClient,
    model: &'a str,
}

impl<'a> Prober<'a> {
    pub fn new(server: &'a dyn EngineServer, client: &'a EngineClient, model: &'a str) -> Self {
        Self {
            server,
            client,
            model,
        }
    }

    async fn post(self, path: &str, body: &Value) -> Result<EngineReply> {
        let request = EngineClient::request(http::Method::POST, path, body.to_string().into())?;
        EngineReply::of(
            self.server
                .forward(self.client, request, CacheOwner::default())
                .await?,
        )
        .await
    }

    /// Names the model in a request that must succeed.
    pub async fn ask(self, path: &str, mut request: Value) -> Result<Value> {
        request["model"] = self.model.into();
        Ok(self.post(path, &request).await?.success()?.json())
    }
}

impl Proof {
    fn of_task(task: Task) -> Self {
        Self {
            task,
            continues: false,
        }
    }
}

/// Makes the model do what it is for. `can_chat` is false for a base model.
pub(super) async fn of(prober: Prober<'_>, model: &Outline, can_chat: bool) -> Result<Proof> {
    let shape = &model.shape;
    if can_chat && !shape.embeds && model.sees() {
        sees(prober).await?;
    }
    if shape.transcribes {
        transcribes(prober).await
    } else if shape.ranks {
        ranks(prober).await
    } else if shape.embeds {
        embeds(prober).await
    } else if can_chat {
        chats(prober).await
    } else {
        completes(prober).await
    }
}

/// The part that reads pictures may fail where the rest works. A refusal shows no fault: the user may have turned that
/// part off, or given it too little context for a picture.
async fn sees(prober: Prober<'_>) -> Result<()> {
    let content = json!([{ "type": "image_url", "image_url": { "url": PICTURE } }, { "type": "text", "text": "What is this?" }]);
    let request = json!({ "model": prober.model, "messages": [{ "role": "user", "content": content }], "max_tokens": 1 });
    let reply = prober.post("/v1/chat/completions", &request).await?;
    if reply.status.is_client_error() || reply.text().contains("not supported") {
        return Ok(());
    }
    reply
        .success()
        .context("the model cannot read a picture")
        .map(drop)
}

/// A WAV file with a second of silence: one channel, 16,000 samples of 16 bits.
fn recording() -> Vec<u8> {
    const RATE: u32 = 16_000;
    const BYTES: u32 = RATE * 2;
    let number = u32::to_le_bytes;
    let format = [
        number(16),
        [1, 0, 1, 0],
        number(RATE),
        number(BYTES),
        [2, 0, 16, 0],
    ]
    .concat();
    [
        b"RIFF",
        &number(36 + BYTES)[..],
        b"WAVEfmt ",
        &format,
        b"data",
        &number(BYTES),
        &[0; BYTES as usize],
    ]
    .concat()
}

pub(super) async fn transcribes(prober: Prober<'_>) -> Result<Proof> {
    const BOUNDARY: &str = "llmjob-proof";
    let part =
        |name: &str| format!("--{BOUNDARY}\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
    let head = format!(
        "{}{}\r\n{}",
        part("\"model\""),
        prober.model,
        part("\"file\"; filename=\"silence.wav\"")
    );
    let body = [
        head.into_bytes(),
        recording(),
        format!("\r\n--{BOUNDARY}--\r\n").into_bytes(),
    ]
    .concat();
    let request = http::Request::post("/v1/audio/transcriptions")
        .header(
            http::header::CONTENT_TYPE,
            format!("multipart/form-data; boundary={BOUNDARY}"),
        )
        .body(body.into())
        .context("cannot build a request")?;

    let response = prober
        .server
        .forward(prober.client, request, CacheOwner::default())
        .await?;
    let reply = EngineReply::of(response).await?;
    if reply.status == http::StatusCode::BAD_REQUEST {
        let error = Error::new("the engine cannot read a recording")
            .because(reply.text())
            .of_kind(Kind::Unsuitable);
        return Err(error.with_hint("install its decoders, as `pip install 'vllm[audio]'` does"));
    }
    reply.success()?.json()["text"]
        .as_str()
        .context("the engine's reply holds no transcript")?;
    Ok(Proof::of_task(Task::Transcription))
}

/// A classifier with several labels gives no single score to rank by.
pub(super) async fn ranks(prober: Prober<'_>) -> Result<Proof> {
    let request = json!({ "model": prober.model, "query": QUESTION, "documents": ["Monday"] });
    let ranked = prober.post("/v1/rerank", &request).await?;
    if ranked.json()["results"][0]["relevance_score"].is_number() {
        return Ok(Proof::of_task(Task::Reranking));
    }
    let classified = prober
        .post(
            "/classify",
            &json!({ "model": prober.model, "input": QUESTION }),
        )
        .await?;
    if classified.json()["data"][0]["probs"][0].is_number() {
        return Ok(Proof::of_task(Task::Reranking));
    }
    Err(Error::new("the engine's reply holds no score").because(ranked.success()?.text()))
}

pub(super) async fn embeds(prober: Prober<'_>) -> Result<Proof> {
    let request = CreateEmbeddingRequest {
        model: prober.model.into(),
        input: QUESTION.into(),
        ..Default::default()
    };
    let reply = prober
        .post("/v1/embeddings", &json!(request))
        .await?
        .success()?
        .json();
    reply["data"][0]["embedding"][0]
        .as_f64()
        .context("the engine's reply holds no embedding")?;
    Ok(Proof::of_task(Task::Embedding))
}

pub(super) async fn completes(prober: Prober<'_>) -> Result<Proof> {
    let request = json!({ "model": prober.model, "prompt": QUESTION, "max_tokens": 1 });
    let reply = prober
        .post("/v1/completions", &request)
        .await?
        .success()?
        .json();
    reply["choices"][0]["text"]
        .as_str()
        .context("the engine's reply holds no text")?;
    Ok(Proof::of_task(Task::Completion))
}

/// Gets a short answer, then cuts it in two and sees whether the engine gives the second half after the first.
/// An engine that starts again, or echoes the first half, fails that test.
pub(super) async fn chats(prober: Prober<'_>) -> Result<Proof> {
    let whole = answer(prober).await?;
    let mut continues = false;
    if let Some((cut, _)) = whole.trim_end().rmatch_indices(' ').nth(1) {
        let (first, second) = whole.split_at(cut);
        let rest = continuation(prober, first).await.unwrap_or_default();
        continues = rest.starts_with(second) && !rest.trim_start().starts_with(first.trim());
    }
    Ok(Proof {
        task: Task::Chat,
        continues,
    })
}

fn question(model: &str, begun: Option<&str>) -> Value {
    let question =
        ChatCompletionRequestMessage::from(ChatCompletionRequestUserMessage::from(QUESTION));
    let begun = begun.map(|text| ChatCompletionRequestAssistantMessage::from(text).into());
    let messages = std::iter::once(question).chain(begun).collect();
    let request = CreateChatCompletionRequest {
        model: model.into(),
        messages,
        temperature: Some(0.0),
        ..Default::default()
    };
    let mut request = json!(request);
    // Ollama knows only this older name for the limit.
    request["max_tokens"] = TOKENS.into();
    request
}

/// This is streamed, as a recovery is: llama.cpp repeats the first half in a plain reply, but not in a stream.
async fn continuation(prober: Prober<'_>, begun: &str) -> Result<String> {
    let mut request = question(prober.model, Some(begun));
    request["stream"] = true.into();
    request["continue_final_message"] = true.into();
    request["add_generation_prompt"] = false.into();
    let reply = prober
        .post("/v1/chat/completions", &request)
        .await?
        .success()?;
    let piece = |line: &str| {
        let event: Value = serde_json::from_str(line.strip_prefix("data:")?).ok()?;
        event["choices"][0]["delta"]["content"]
            .as_str()
            .map(String::from)
    };
    Ok(reply.text().lines().filter_map(piece).collect())
}

async fn answer(prober: Prober<'_>) -> Result<String> {
    let reply = prober
        .post("/v1/chat/completions", &question(prober.model, None))
        .await?
        .success()?
        .json();
    let message = &reply["choices"][0]["message"];
    let said = |field: &str| message[field].as_str().is_some_and(|text| !text.is_empty());
    let counted = reply["usage"]["completion_tokens"]
        .as_u64()
        .is_some_and(|tokens| tokens > 0);
    if !(counted
        || ["content", "reasoning_content", "reasoning"]
            .into_iter()
            .any(said))
    {
        return Err(Error::new("the engine's reply holds no token").because(reply));
    }
    Ok(message
        .get("content")
        .and_then(Value::as_str)
        .unwrap_or_default()
        .into())
}
