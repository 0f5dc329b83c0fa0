//! Any OpenAI-compatible server, from the user's command line.

use std::time::Duration;

use async_trait::async_trait;
use http::StatusCode;

use super::proof::{self, Proof};
use super::{Client, Engine, Invocation, Launch, Placement};
use crate::error::{Context, Hint, Result};
use crate::os::sockets::Address;

pub(super) struct Custom(pub Launch);

#[async_trait]
impl Engine for Custom {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let port = match listen {
            Address::Tcp { port, .. } => port.to_string(),
            Address::Unix(_) => String::new(),
        };
        let words = shlex::split(&self.0.program).context("--command has an unclosed quote")?;
        Ok(Invocation { argv: words.iter().map(|word| word.replace("{port}", &port)).collect(), env: Vec::new() })
    }

    async fn load(&self, client: &Client) -> Result<Proof> {
        let name = &self.0.name;
        client.wait_for("/v1/models").await?;
        // Some servers list their models while they are still loading them.
        let nothing =
            serde_json::json!({ "model": name, "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 1 });
        while client.post("/v1/chat/completions", &nothing).await?.status == StatusCode::SERVICE_UNAVAILABLE {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        match proof::chats(client, name).await {
            Ok(proof) => Ok(proof),
            Err(error) => match proof::embeds(client, name).await {
                Ok(proof) => Ok(proof),
                Err(_) => proof::completes(client, name).await.map_err(|_| error),
            },
        }
        .hint(format!("the command must serve chats, completions or embeddings for a model called {name}"))
    }

    async fn placement(&self, client: &Client) -> Result<Placement> {
        client.get("/v1/models").await.map(|_| Placement::Unknown)
    }
}
