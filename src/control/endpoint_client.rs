//! An endpoint that another process supervises, as the server of a batch.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;

use super::contact::Contact;
use super::handle::Control;
use crate::batch::{self, Answer, AnswerSource};
use crate::error::{Context, Result};
use crate::gateway::{BACKGROUND_HEADER, BATCH_STATUS_ROUTE, max_connections};
use crate::os;
use crate::types::status::{BatchStatus, Event, Status};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const SHOW_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct EndpointClient {
    control: Control,
    /// As it was when the batch began.
    first: Contact,
    http: reqwest::Client,
    has_warned_of_overrun: AtomicBool,
}

impl EndpointClient {
    pub fn new(control: Control) -> Result<Self> {
        let first = control.contact()?;
        Ok(Self {
            control,
            http: first.credentials.http_client()?,
            has_warned_of_overrun: AtomicBool::new(false),
            first,
        })
    }

    fn request_to(&self, path: &str) -> reqwest::RequestBuilder {
        self.http
            .post(format!("{}{path}", self.first.status.origin()))
            .bearer_auth(&self.first.credentials.api_key)
    }

    async fn post(&self, path: &str, body: Bytes, headers: HeaderMap) -> Result<Answer> {
        let request = self
            .request_to(path)
            .header(BACKGROUND_HEADER, "1")
            .header("content-type", "application/json")
            .headers(headers)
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
    async fn answer(&self, url: &str, body: Bytes, headers: HeaderMap) -> Option<Answer> {
        loop {
            match self.post(url, body.clone(), headers.clone()).await {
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

    fn status(&self) -> Status {
        self.control.saved_status()
    }

    /// Each request takes a connection, and a batch keeps twice its slots under way.
    fn usable_slots(&self, slots: usize) -> usize {
        (max_connections(slots, os::spare_descriptors()) / 3).min(slots)
    }

    async fn show(&self, batch: BatchStatus) {
        let status = self.status();
        if status.pid != self.first.status.pid {
            return;
        }
        if let Some(warning) = status.overrun_warning(&batch, jiff::Timestamp::now())
            && !self.has_warned_of_overrun.swap(true, Ordering::Relaxed)
        {
            self.control.emit(Event::Warning(warning));
        }
        self.request_to(BATCH_STATUS_ROUTE)
            .json(&batch)
            .timeout(SHOW_TIMEOUT)
            .send()
            .await
            .ok();
    }
}
