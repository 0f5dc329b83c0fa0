//! The command that asked for an endpoint, so that a hint can suggest one like it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layer::{self, Layer};
use crate::text::quote_all;
use crate::types::options::{Arity, Key, ModelSetting};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CommandLine {
    models: Vec<String>,
    /// Each option's key, and the words that give it.
    flags: Vec<(String, Vec<String>)>,
    /// Where its supervisor runs, and so where its relative paths start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

impl CommandLine {
    pub fn of(models: &[String], flags: &Layer) -> Self {
        let mut line = Self {
            models: models.into(),
            flags: Vec::new(),
            folder: crate::os::files::current_folder(),
        };
        for (key, value) in flags.edits() {
            let values = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            line.flags.extend(
                values
                    .iter()
                    .map(|value| (key.name.into(), words(key, value))),
            );
        }
        line
    }

    /// With these options in place of any that it has. An empty value is for a switch.
    pub fn with(&self, options: &[(&str, &str)]) -> String {
        let mut line = vec!["llmjob".to_owned(), "serve".into()];
        line.extend(self.models.iter().cloned());
        for (key, words) in &self.flags {
            if options.iter().all(|(name, _)| name != key) {
                line.extend(words.iter().cloned());
            }
        }
        for (name, value) in options {
            line.push(format!("--{name}"));
            line.extend(Some(value.to_string()).filter(|value| !value.is_empty()));
        }
        quote_all(&line)
    }
}

fn words(key: &Key, value: &Value) -> Vec<String> {
    let flag = format!(
        "--{}",
        if key.name == layer::ALSO_ON {
            "on"
        } else {
            key.name
        }
    );
    if value.is_null() {
        vec!["--unset".into(), key.name.into()]
    } else if *value == false {
        vec![format!("{flag}=false")]
    } else if key.arity == Arity::Switch {
        vec![flag]
    } else if key.is_argument {
        vec![format!("{flag}={}", without_secrets(key, value))]
    } else {
        vec![flag, without_secrets(key, value)]
    }
}

pub(crate) fn without_secrets(key: &Key, value: &Value) -> String {
    let hidden = |pair: &str| format!("{}=...", pair.split('=').next().unwrap_or_default());
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), String::from);
    if key.is_secret {
        return hidden(&text);
    }
    match text.parse::<ModelSetting>() {
        Ok(setting) if layer::keys().any(|key| key.name == setting.key && key.is_secret) => {
            ModelSetting {
                value: hidden(&setting.value),
                ..setting
            }
            .to_string()
        }
        _ => text,
    }
}
