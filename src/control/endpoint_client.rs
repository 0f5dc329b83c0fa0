//! An endpoint that another process supervises, as the server of a batch.

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;

use super::contact::Contact;
use super::handle::Control;
use crate::batch::{self, Answer, AnswerSource};
use crate::error::{Context, Result};
use crate::gateway::queue::ASSUMED_SLOTS;
use crate::gateway::{BACKGROUND_HEADER, max_connections};

use crate::os::{self, lock};

use crate::types::status::{ModelStatus, Status};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct EndpointClient {
    control: Control,
    /// As it was when the batch began.
    first: Contact,
    http: reqwest::Client,
    latest: Mutex<Status>,
}

impl EndpointClient {
    pub fn new(control: Control) -> Result<Self> {
        let first = control.contact()?;
        Ok(Self {
            control,
            http: first.credentials.http_client()?,
            latest: first.status.clone().into(),
            first,
        })
    }

    pub fn status(&self) -> Status {
        let status = self.control.saved_status();
        lock(&self.latest).clone_from(&status);
        status
    }

    async fn post(&self, path: &str, body: Bytes) -> Result<Answer> {
        let request = self
            .http
            .post(format!("{}{path}", self.first.status.origin()))
            .bearer_auth(&self.first.credentials.api_key)
            .header(BACKGROUND_HEADER, "1")
            .header("content-type", "application/json")
            .body(body);
        let response = request.send().await.context("no answer")?;
        let status = response.status();
        let headers = response.headers().clone();
        let body = response.bytes().await.context("no answer")?;
        Ok(Answer::new(status, &headers, body))
    }
}

/// Whether the gateway itself turned a request away for now, so that no engine has seen it.
fn was_turned_away(answer: &Answer) -> bool {
    let code = || {
        serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap_or_default()["error"]["code"].take()
    };
    matches!(answer.status.as_u16(), 429 | 503)
        && matches!(
            code().as_str(),
            Some("unavailable" | "queue_full" | "too_many_connections")
        )
}

impl AnswerSource for EndpointClient {
    async fn answer(&self, url: &str, body: Bytes) -> Option<Answer> {
        loop {
            match self.post(url, body.clone()).await {
                Ok(answer) if !was_turned_away(&answer) => return Some(answer),
                // Once its supervisor has gone, the port may be anyone's.
                _ if self.status().pid != self.first.status.pid => return None,
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    fn served_models(&self) -> Vec<batch::BatchModel> {
        self.control
            .contact()
            .as_ref()
            .unwrap_or(&self.first)
            .desired
            .models_for_batches()
    }

    fn digest(&self, model: &str) -> Option<String> {
        self.status()
            .models
            .into_iter()
            .find(|known| known.answers_to(model))?
            .digest
    }

    fn gpu_hours(&self) -> f64 {
        lock(&self.latest).gpu_hours
    }

    fn slots(&self) -> usize {
        let slots = |model: &ModelStatus| {
            model.replicas * model.parallel.map_or(ASSUMED_SLOTS, |slots| slots as usize)
        };
        let slots = self.status().models.iter().map(slots).sum();
        // Each request takes a connection, and a batch keeps twice its slots under way.
        (max_connections(slots, os::spare_descriptors()) / 3).min(slots)
    }
}
