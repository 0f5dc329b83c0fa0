//! The inference servers that llmjob can run. Each has a folder, which knows everything that sets it apart.
//!
//! An [`EngineDefinition`] is what is known of an engine before it runs, and an [`EngineServer`] is one that does.

mod cache_owner;
mod client;
mod command;
mod connection;
mod definition;
#[cfg(test)]
mod fields_page;
pub(crate) mod fit;
mod framing;
pub(crate) mod install;
mod labels;
mod llamacpp;
mod ollama;
mod options;
pub(crate) mod process;
mod proof;
mod server;
mod suitability;
mod text;
mod unsupported;
mod version;
mod vllm;

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

pub(crate) use self::cache_owner::CacheOwner;
pub(crate) use self::client::EngineClient;
pub(crate) use self::definition::{Blame, Concurrency, EngineDefinition, Quirks, Split, Weights};
pub(crate) use self::labels::Labeller;
pub(crate) use self::ollama::convert;
pub(crate) use self::options::EngineOptions;
pub(crate) use self::server::{
    Adapter, DevicePlacement, EngineServer, Invocation, Launch, ListensOn, Load, Rank,
};
pub(crate) use self::suitability::{
    Waivers, check_adapter, check_servable, fit_for_workload, no_tools, with_required_tools,
};
pub(crate) use self::text::Preprocessor;
pub(crate) use self::version::Version;
use crate::types::options::items_from_text;
use crate::types::units::serde_as_text;

/// Every engine. Where several could serve a model, the first is preferred.
const ENGINES: &[Engine] = &[
    Engine(&llamacpp::LlamaCpp),
    Engine(&ollama::Ollama),
    Engine(&vllm::Vllm),
    Engine(&command::CommandEngine),
];

/// One of the engines. It is saved and sent as its name.
#[derive(Clone, Copy)]
pub(crate) struct Engine(&'static dyn EngineDefinition);

serde_as_text!(Engine);
items_from_text!(Engine);

impl Engine {
    /// The one that runs the user's own command.
    pub const COMMAND: Self = Self(&command::CommandEngine);
    /// The one that [`convert`] needs.
    pub const CONVERTER: Self = Self(&ollama::Ollama);

    /// The one that gets most out of a GPU when many requests come at once.
    pub const FOR_THROUGHPUT: Self = Self(&vllm::Vllm);

    /// The one that can serve a model across nodes.
    pub const FOR_SEVERAL_NODES: Self = Self(&vllm::Vllm);

    pub fn all() -> impl Iterator<Item = Self> {
        ENGINES.iter().copied()
    }

    pub fn names() -> Vec<&'static str> {
        ENGINES.iter().map(|engine| engine.name()).collect()
    }

    /// Those that may serve a model of which nothing is known, best first.
    pub fn usual() -> Vec<Self> {
        ENGINES
            .iter()
            .copied()
            .filter(|engine| engine.weights() == Weights::Gguf)
            .collect()
    }

    /// The engine whose executable this is, as far as its name tells.
    pub fn at_path(path: &str) -> Self {
        let named = ENGINES.iter().find(|engine| {
            engine
                .program()
                .is_some_and(|program| path.ends_with(program))
        });
        *named.unwrap_or(&ENGINES[0])
    }
}

/// `a or b`: the executables of these engines.
pub(crate) fn programs(engines: &[Engine]) -> String {
    engines
        .iter()
        .filter_map(|engine| engine.program())
        .collect::<Vec<_>>()
        .join(" or ")
}

impl Deref for Engine {
    type Target = dyn EngineDefinition;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Engine {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let named = ENGINES.iter().find(|engine| engine.name() == name);
        named
            .copied()
            .ok_or_else(|| format!("{name:?} is not one of {}", Self::names().join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Engine;
    use crate::openai::Fields;
    use crate::translate::{Api, Request};
    use crate::types::{Abilities, Reasoning};

    /// The budgets that the engine is sent, and whether the request is refused.
    fn with_budget(engine: &str, reasoning: Reasoning, budget: u64) -> (Value, bool) {
        let asked = json!({
            "messages": [{ "role": "user", "content": "Hi" }],
            "max_tokens": 4000,
            "thinking": { "type": "enabled", "budget_tokens": budget },
        });
        let fields = Fields::parse(&asked.to_string().into()).unwrap();
        let abilities = Abilities {
            reasoning,
            ..Abilities::default()
        };
        let table = engine.parse::<Engine>().unwrap().fields().unwrap();
        let request = Request::translated(Api::Messages, fields, abilities, table);
        let budgets = request
            .fields
            .names()
            .filter(|name| name.contains("budget"));
        let sent = budgets
            .map(|name| (name, request.fields.value(name)))
            .collect();
        (sent, !request.refusals.is_empty())
    }

    #[test]
    fn anthropics_thinking_budget_is_obeyed_or_refused_where_it_could_be_exceeded() {
        let outcome = |engine| with_budget(engine, Reasoning::OnOrOff, 1024);
        assert_eq!(
            outcome("llamacpp"),
            (json!({ "thinking_budget_tokens": 1024 }), false)
        );
        assert_eq!(
            outcome("vllm"),
            (json!({ "thinking_token_budget": 1024 }), false)
        );
        assert_eq!(outcome("ollama"), (json!({}), true));
        for engine in ["llamacpp", "vllm", "ollama"] {
            assert_eq!(
                with_budget(engine, Reasoning::Never, 1024),
                (json!({}), false)
            );
            assert_eq!(
                with_budget(engine, Reasoning::OnOrOff, 3999),
                (json!({}), false)
            );
        }
    }
}
