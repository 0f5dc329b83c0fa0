//! The gateway as the server of a batch that runs in this process.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;

use super::users::User;
use super::{Gateway, ServedModel, receive};
use crate::batch::{self, Answer, AnswerSource};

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
    async fn answer(&self, url: &str, body: Bytes) -> Option<Answer> {
        self.gateway.queue.check_open().ok()?;
        let (head, body) = receive::for_batch(self.gateway.clone(), self.person.clone(), url, body)
            .await
            .into_parts();
        if head.status.is_server_error() && self.gateway.queue.check_open().is_err() {
            return None;
        }
        let body = body.collect().await.ok()?.to_bytes();
        Some(Answer::new(head.status, &head.headers, body))
    }

    fn served_models(&self) -> Vec<batch::BatchModel> {
        let describe = |model: &Arc<ServedModel>| batch::BatchModel {
            name: model.name.clone(),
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

    fn gpu_hours(&self) -> f64 {
        self.gateway.status.borrow().gpu_hours
    }

    fn slots(&self) -> usize {
        self.gateway.queue.slots()
    }

    fn digest(&self, model: &str) -> Option<String> {
        self.gateway
            .status
            .borrow()
            .models
            .iter()
            .find(|known| known.answers_to(model))?
            .digest
            .clone()
    }
}
