//! Starting a new turn after a chat's last message, where that is the assistant's. Most of Ollama's templates leave
//! such a message open, and no field of a request closes it.

use serde_json::{Value, json};

use crate::engine::EngineClient;
use crate::error::Result;
use crate::openai::{ApiError, Fields};
use crate::translate::{put, text};

const QUESTION: &str = "llmjobquestion";
const ANSWER: &str = "llmjobanswer";

/// What the template puts after the last message that has this text. `None` if this Ollama does not show its prompts.
async fn after(
    mark: &str,
    turns: &[&str],
    chat: &Fields,
    client: &EngineClient,
) -> Result<Option<String>> {
    let message = |(content, role)| json!({ "role": role, "content": content });
    let messages: Vec<_> = turns
        .iter()
        .zip(["user", "assistant", "user"])
        .map(message)
        .collect();
    let request = json!({
        "model": chat.value("model"), "messages": messages, "think": chat.value("think"),
        "stream": false, "shift": false, "options": { "num_predict": 1 }, "_debug_render_only": true,
    });
    let reply = client.post("/api/chat", &request).await?.json();
    let prompt = reply["_debug_info"]["rendered_template"].as_str();
    Ok(prompt.and_then(|prompt| Some(prompt.rsplit_once(mark)?.1.into())))
}

/// `chat` is in Ollama's own API. Returns the client's error, if no new turn can be had.
pub(super) async fn close_last(
    chat: &mut Fields,
    client: &EngineClient,
) -> Result<Option<ApiError>> {
    let after_answer = after(ANSWER, &[QUESTION, ANSWER], chat, client).await?;
    if after_answer.is_none_or(|rest| !rest.trim().is_empty()) {
        return Ok(None);
    }
    // What follows a question ends its turn and opens the assistant's. It can follow an answer too, if both kinds of
    // turn end with the same token.
    let opening = after(QUESTION, &[QUESTION], chat, client)
        .await?
        .unwrap_or_default();
    let closing = after(ANSWER, &[QUESTION, ANSWER, "?"], chat, client)
        .await?
        .unwrap_or_default();
    let end_token = opening
        .split_inclusive('>')
        .next()
        .filter(|token| token.ends_with('>'));
    let mut messages: Vec<Value> = chat.get("messages").unwrap_or_default();
    match messages.last_mut() {
        Some(last)
            if end_token.is_some_and(|token| closing.starts_with(token))
                && last["tool_calls"] == json!([]) =>
        {
            let closed = format!("{}{opening}", text(&last["content"]));
            put(last, "content", closed);
            chat.set("messages", &messages);
            Ok(None)
        }
        _ => {
            let message = "Ollama's template for this model cannot start a new turn after the assistant's last message: \
                end `messages` with the user's, set `continue_final_message`, or use --engine llamacpp";
            Ok(Some(ApiError::invalid(message).of_field("messages")))
        }
    }
}
