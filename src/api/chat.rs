//! A conversation with one of an endpoint's models.

use serde_json::{Value, json};

use super::client::Client;
use super::events::{self, BROKE_OFF};
use crate::error::{Context, Error, Hint, Result};
use crate::openai::{ApiError, TOO_LONG};
use crate::translate::text;

const STATUS_HINT: &str = "`llmjob status` and `llmjob logs` say how the endpoint is";

/// A conversation, from [`Client::chat`]. It is kept only in this value.
pub struct Chat {
    client: Client,
    endpoint: String,
    model: String,
    system: Option<Value>,
    turns: Vec<Value>,
}

/// Some more of an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ChatPiece<'a> {
    /// What a model that reasons thinks first.
    Reasoning(&'a str),
    /// What it says.
    Text(&'a str),
}

impl Client {
    /// Begins a conversation with a model of this endpoint. Unless it is named, that is the first that chats.
    ///
    /// # Errors
    ///
    /// If nothing answers at its URL, or it has no such model.
    pub fn chat(&self, name: &str, model: Option<&str>) -> Result<Chat> {
        let status = self.control(name)?.contact()?.status;
        let served = status.chat_model(model)?;
        Ok(Chat {
            client: self.clone(),
            endpoint: name.into(),
            model: model.unwrap_or(&served.name).into(),
            system: None,
            turns: Vec::new(),
        })
    }
}

impl Chat {
    /// With this system message.
    #[must_use]
    pub fn system(mut self, text: &str) -> Self {
        self.system = Some(json!({ "role": "system", "content": text }));
        self
    }

    /// The name that it asks for.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.turns.clear();
    }

    /// Has `show` see the answer as it is written. Only a question that gets a whole answer is remembered.
    ///
    /// # Errors
    ///
    /// If the question is refused, or the answer breaks off or is cut short.
    pub async fn ask(&mut self, question: &str, mut show: impl FnMut(ChatPiece<'_>)) -> Result<()> {
        let question = json!({ "role": "user", "content": question });
        let mut lines = events::lines_of(self.send(&question).await?);
        let mut answer = String::new();
        let mut finish = String::new();
        while let Some(line) = lines
            .next_line()
            .await
            .context(BROKE_OFF)
            .hint(STATUS_HINT)?
        {
            let Some(event) = events::event_in(&line).hint(STATUS_HINT)? else {
                continue;
            };
            let choice = &event["choices"][0];
            let delta = &choice["delta"];
            let thought = delta["reasoning_content"]
                .as_str()
                .unwrap_or(text(&delta["reasoning"]));
            if !thought.is_empty() {
                show(ChatPiece::Reasoning(thought));
            }
            let said = text(&delta["content"]);
            if !said.is_empty() {
                show(ChatPiece::Text(said));
            }
            answer += said;
            finish += text(&choice["finish_reason"]);
        }
        match finish.as_str() {
            "" => return Err(Error::new(BROKE_OFF).with_hint(STATUS_HINT)),
            "length" => {
                let error =
                    Error::new("the answer was cut short, since there was no more room for it");
                return Err(error.with_hint("start a new chat, or serve with a larger --context"));
            }
            _ => {}
        }
        self.turns
            .extend([question, json!({ "role": "assistant", "content": answer })]);
        Ok(())
    }

    async fn send(&self, question: &Value) -> Result<reqwest::Response> {
        // It may have ended since the last question, and its port may be anyone's by now.
        let contact = self.client.control(&self.endpoint)?.contact()?;
        let messages = Vec::from_iter(self.system.iter().chain(&self.turns).chain([question]));
        let request = contact
            .credentials
            .http_client()?
            .post(format!("{}/chat/completions", contact.status.url))
            .bearer_auth(&contact.credentials.api_key)
            .json(&json!({ "model": self.model, "messages": messages, "stream": true }));
        let response = request
            .send()
            .await
            .context("the endpoint does not answer")
            .hint(STATUS_HINT)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let refusal = ApiError::of_engine(status, &response.bytes().await.unwrap_or_default());
        let hint = if refusal.code() == TOO_LONG {
            "start a new chat, or ask something shorter"
        } else {
            STATUS_HINT
        };
        Err(Error::new(format!("{} does not answer that", self.model))
            .because(refusal.message())
            .with_hint(hint))
    }
}

impl std::fmt::Debug for Chat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Chat")
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}
