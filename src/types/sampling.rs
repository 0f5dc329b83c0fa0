//! How tokens are drawn where a request does not say.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Each setting is `None` where its source has no word on it. The names are Ollama's and llama.cpp's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sampling {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// 0 keeps every token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_penalty: Option<f64>,
}

impl Sampling {
    /// The defaults of OpenAI's and Anthropic's APIs, which draw from the model's whole distribution.
    pub const OPENAI: Self = Self {
        temperature: Some(1.0),
        top_k: Some(0),
        top_p: Some(1.0),
        min_p: Some(0.0),
        repeat_penalty: Some(1.0),
    };

    /// The defaults of Ollama's API, as of 0.32.
    pub const OLLAMA: Self = Self {
        temperature: Some(0.8),
        top_k: Some(40),
        top_p: Some(0.9),
        ..Self::OPENAI
    };

    pub fn or(self, defaults: Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty),
        }
    }

    /// Reads each setting from a source that has it by name.
    pub fn from_fn(number: impl Fn(&str) -> Option<f64>) -> Self {
        Self {
            temperature: number("temperature"),
            top_k: number("top_k").map(|count| count.max(0.0) as i64),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repeat_penalty: number("repeat_penalty").or_else(|| number("repetition_penalty")),
        }
    }

    /// The settings that it has, by name.
    pub fn to_map(self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(settings)) => settings,
            _ => Map::new(),
        }
    }
}
