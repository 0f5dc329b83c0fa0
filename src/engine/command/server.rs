//! A running command, of which nothing is known but that it speaks OpenAI's API.

use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::StatusCode;
use http::{Request, Response};

use crate::engine::proof::{self, Prober, Proof};
use crate::engine::{CacheOwner, DevicePlacement, EngineClient, EngineServer, Invocation};
use crate::error::{Context, Hint, Result};
use crate::os::sockets::Address;

pub(super) struct CommandServer {
    /// The name that clients ask for.
    pub name: String,
    pub line: String,
}

#[async_trait]
impl EngineServer for CommandServer {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let port = match listen {
            Address::Tcp { port, .. } => port.to_string(),
            Address::Unix(_) => String::new(),
        };
        let words = shlex::split(&self.line).context("--command has an unclosed quote")?;
        Ok(Invocation {
            argv: words
                .iter()
                .map(|word| word.replace("{port}", &port))
                .collect(),
            env: Vec::new(),
        })
    }

    async fn load(&self, client: &EngineClient) -> Result<Proof> {
        let name = &self.name;
        client.wait_for("/v1/models").await?;
        // Some servers list their models while they are still loading them.
        let nothing = serde_json::json!({ "model": name, "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 1 });
        while client.post("/v1/chat/completions", &nothing).await?.status
            == StatusCode::SERVICE_UNAVAILABLE
        {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let prober = Prober::new(self, client, name);
        let error = match proof::chats(prober).await {
            Ok(proof) => return Ok(proof),
            Err(error) => error,
        };
        let other_work = proof::embeds(prober)
            .or_else(|_| proof::completes(prober))
            .or_else(|_| proof::ranks(prober))
            .or_else(|_| proof::transcribes(prober));
        let hint = format!(
            "the command must serve chats, completions, embeddings, scores or transcriptions for a model called {name}"
        );
        other_work.await.map_err(|_| error).hint(hint)
    }

    async fn placement(&self, client: &EngineClient) -> Result<DevicePlacement> {
        client
            .get("/v1/models")
            .await
            .map(|_| DevicePlacement::Unknown)
    }

    /// vLLM and SGLang know the salt, and llama.cpp the switch.
    async fn forward(
        &self,
        client: &EngineClient,
        mut request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response<Body>> {
        owner.salt(&mut request, |fields| fields.set("cache_prompt", &false));
        Ok(client.send(request).await?.map(Body::new))
    }
}
