//! The way of an engine's answer to its client: it is read, repaired where its request needs that, and checked against
//! what its API promises. The client gets the same content, or an error.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;

use super::Api;
use super::calls::ToolCall;
use super::content::{self, Content, Finish};
use super::promises::Promises;
use super::repair::Repairer;
use crate::openai::{self, ApiError};

/// The code of the error that takes the place of an answer which is not what was asked for.
pub(crate) const INVALID_ANSWER: &str = "invalid_answer";

pub(super) fn invalid_answer(fault: String) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, INVALID_ANSWER, fault)
}

pub(super) fn misfit(fault: String) -> ApiError {
    invalid_answer(format!(
        "{fault}; ask again, or use a simpler schema or a stronger model"
    ))
}

pub(crate) struct AnswerFilter {
    /// The one in which the engine answers.
    api: Api,
    promises: Promises,
    pub repairer: Option<Repairer>,
    /// Whether the events will be translated to another API, and so must all be understood.
    changes_api: bool,
    choices: BTreeMap<u64, Transcript>,
}

/// What has come of one choice so far.
#[derive(Default)]
struct Transcript {
    text: String,
    is_refusal: bool,
    has_ended: bool,
    whole_calls: Vec<ToolCall>,
    streamed_calls: BTreeMap<u64, ToolCall>,
}

impl AnswerFilter {
    pub(super) fn new(
        api: Api,
        promises: Promises,
        repairer: Option<Repairer>,
        changes_api: bool,
    ) -> Self {
        Self {
            api,
            promises,
            repairer,
            changes_api,
            choices: BTreeMap::new(),
        }
    }

    /// Whether this would treat a stream as another does.
    pub fn is_like(&self, other: &Self) -> bool {
        let repairs = |filter: &Self| filter.repairer.as_ref().map(Repairer::repairs).cloned();
        self.api == other.api && repairs(self) == repairs(other)
    }

    /// Returns the same bytes, unless they need a repair.
    pub fn whole(&mut self, answer: Bytes) -> Result<Bytes, ApiError> {
        let answer = openai::without_lone_surrogates(&answer).unwrap_or(answer);
        if self.api.embeds() {
            let vectors =
                content::vectors(&answer, self.promises.inputs).map_err(invalid_answer)?;
            return match &self.repairer {
                None if !self.changes_api => Ok(answer),
                repairer => {
                    let repairs = repairer.as_ref().map(Repairer::repairs).cloned();
                    let repaired = repairs
                        .unwrap_or_default()
                        .embeddings(parse(&answer)?, vectors)?;
                    Ok(repaired.to_string().into())
                }
            };
        }
        let repaired = self.pass(&answer, content::of_answer)?;
        Ok(repaired.map_or(answer, |json| json.to_string().into()))
    }

    /// Otherwise a stream needs no more than the gateway's look at its ending.
    pub fn reads_events(&self) -> bool {
        self.changes_api
            || self.repairer.is_some()
            || self.promises.offers_tools
            || self.promises.text.is_some()
    }

    /// Takes one event's data. Returns what is to stand in its place, if it needs a repair.
    pub fn event(&mut self, json: &[u8]) -> Result<Option<Value>, ApiError> {
        let Some(repaired) = openai::without_lone_surrogates(json) else {
            return self.pass(json, content::of_event);
        };
        match self.pass(&repaired, content::of_event)? {
            Some(event) => Ok(Some(event)),
            None => parse(&repaired).map(Some),
        }
    }

    fn pass(
        &mut self,
        json: &[u8],
        read: fn(Api, &[u8]) -> Result<Vec<Content>, String>,
    ) -> Result<Option<Value>, ApiError> {
        let mut contents = read(self.api, json).map_err(invalid_answer)?;
        let mut repaired = None;
        if let Some(repairer) = &mut self.repairer {
            let answer = repaired.insert(parse(json)?);
            repairer.repair(answer)?;
            contents = read(self.api, answer.to_string().as_bytes()).map_err(invalid_answer)?;
        }
        for content in contents {
            self.take(content)?;
        }
        Ok(repaired)
    }

    fn take(&mut self, content: Content) -> Result<(), ApiError> {
        let transcript = self.choices.entry(content.index).or_default();
        if transcript.has_ended && content.calls_tools() {
            return Err(invalid_answer(
                "the engine sent a tool call after the answer's end".into(),
            ));
        }
        transcript.is_refusal |= content.is_refusal;
        if self.promises.text.is_some() {
            transcript.text += &content.text;
        }
        for piece in content.calls {
            let call = match piece.index {
                Some(index) => transcript.streamed_calls.entry(index).or_default(),
                None => transcript.whole_calls.push_mut(ToolCall::default()),
            };
            call.add_to_name(&piece.name);
            call.arguments += &piece.arguments;
        }
        let Some(finish) = content.finish else {
            return Ok(());
        };
        let ended = Transcript {
            has_ended: true,
            ..Transcript::default()
        };
        let transcript = std::mem::replace(transcript, ended);
        let has_calls = !transcript.whole_calls.is_empty() || !transcript.streamed_calls.is_empty();
        match finish {
            // Some engines repeat the reason beside the usage.
            _ if transcript.has_ended => Ok(()),
            _ if content.ends_for_calls && !has_calls => Err(invalid_answer(
                "the engine announced a tool call, and sent none".into(),
            )),
            Finish::Whole if transcript.is_refusal => Ok(()),
            Finish::Whole => self.check(transcript).map_err(misfit),
            // The other APIs would report such an answer as whole.
            Finish::Other(reason) if self.changes_api => {
                Err(invalid_answer(content::ended_early(&reason)))
            }
            // The answer itself says that it is not whole.
            Finish::Cut | Finish::Other(_) => Ok(()),
        }
    }

    fn check(&self, transcript: Transcript) -> Result<(), String> {
        let mut calls = transcript.whole_calls;
        calls.extend(transcript.streamed_calls.into_values());
        if let Some(schema) = self.promises.text.as_ref().filter(|_| calls.is_empty()) {
            let checked = schema.check(&transcript.text);
            return checked.map_err(|fault| {
                format!("the answer does not fit the format that was asked for: {fault}")
            });
        }
        for call in &calls {
            let name = &call.name;
            if name.is_empty() {
                return Err("the model called a tool without naming it".into());
            }
            if call.arguments.trim().is_empty()
                && self.promises.with_required_arguments.contains(name)
            {
                return Err(format!("the model called {name} without its arguments"));
            }
            let Some(arguments) = call.parsed_arguments() else {
                return Err(format!(
                    "the model called {name} with arguments that are no JSON object: {:.300}",
                    call.arguments
                ));
            };
            if let Some(schema) = self.promises.calls.get(name) {
                let checked = schema.check(&arguments.to_string());
                checked.map_err(|fault| {
                    format!("the model's call of {name} does not fit its schema: {fault}")
                })?;
            }
        }
        Ok(())
    }
}

fn parse(json: &[u8]) -> Result<Value, ApiError> {
    serde_json::from_slice(json)
        .map_err(|error| invalid_answer(format!("the engine's answer cannot be read: {error}")))
}
