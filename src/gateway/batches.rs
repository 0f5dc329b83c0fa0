//! The gateway as the server of a batch that runs in this process.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;

use super::users::User;
use super::{Gateway, ServedModel, receive};
use crate::batch::{self, Answer, AnswerSource};
use crate::openai::{ApiError, Fields};
use crate::types::status::{BatchStatus, Status};

/// The gateway, as one person's batches use it.
pub(crate) struct BatchServer {
    gateway: Arc<Gateway>,
    person: Arc<User>,
}

impl BatchServer {
    pub fn for_owner(gateway: Arc<Gateway>) -> Self {
        let person = crate::os::lock(&gateway.users).owner.clone();
        Self { gateway, person }
    }

    pub fn new(gateway: Arc<Gateway>, person: Arc<User>) -> Self {
        Self { gateway, person }
    }

    /// Whether a request's model has left the endpoint, as one does that cannot be loaded in its turn.
    fn has_lost_model_of(&self, body: &Bytes) -> bool {
        let name: Option<String> = Fields::parse(body)
            .ok()
            .and_then(|fields| fields.get("model"));
        name.is_some() && self.gateway.model(name.as_deref()).is_err()
    }

    /// Works through what the person has sent to the Batch API, until the endpoint ends or their key is removed.
    pub async fn work(self) {
        let person = self.person.clone();
        person
            .removal
            .run_until_cancelled(person.batches.clone().work(self))
            .await;
    }
}

impl AnswerSource for BatchServer {
    async fn answer(&self, url: &str, request: Bytes, headers: http::HeaderMap) -> Option<Answer> {
        self.gateway.queue.check_open().ok()?;
        let (head, body) = receive::for_batch(
            self.gateway.clone(),
            self.person.clone(),
            url,
            request.clone(),
            headers,
        )
        .await
        .into_parts();
        if head.status.is_server_error() && self.gateway.queue.check_open().is_err() {
            return None;
        }
        if !head.status.is_success() && self.has_lost_model_of(&request) {
            let name = self.gateway.status.borrow().name.clone();
            let message = format!(
                "the model could not be served, or was removed: `llmjob status {name}` says why"
            );
            return Some(Answer::refusal(&ApiError::not_found(message)));
        }
        let body = body.collect().await.ok()?.to_bytes();
        Some(Answer::new(head.status, &head.headers, body))
    }

    fn served_models(&self) -> Vec<batch::BatchModel> {
        let describe = |model: &Arc<ServedModel>| batch::BatchModel {
            name: model.name.clone(),
            base: model.name.clone(),
            source: model.source.clone(),
            adapters: model.adapters.clone(),
        };
        self.gateway
            .models()
            .iter()
            .map(describe)
            .flat_map(batch::BatchModel::with_adapters)
            .collect()
    }

    fn status(&self) -> Status {
        self.gateway.status.borrow().clone()
    }

    async fn show(&self, batch: BatchStatus) {
        if self.person.is_owner() {
            self.gateway.batches.post(batch);
        }
    }
}
