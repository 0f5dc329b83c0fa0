//! The coding agents that llmjob knows how to point at an endpoint. The table is `coding_agents.toml`.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use super::spec::Spec;
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::types::status::Status;
use crate::{engine, types};

const PREFERRED_CONTEXT: u32 = 128 << 10;
/// For a server of the user's own, which does not tell.
const ASSUMED_CONTEXT: u32 = 32 << 10;
/// An agent is told to keep a quarter of the context for an answer, up to this.
const MAX_OUTPUT: u32 = 32_000;
/// An agent waits this many seconds for an answer. The endpoint's own `--wait` comes first.
const TIMEOUT: u32 = 7 * 24 * 3600;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Recipe {
    install: String,
    calls_tools: bool,
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

/// The tests show that it parses.
static RECIPES: LazyLock<BTreeMap<String, Recipe>> =
    LazyLock::new(|| toml::from_str(include_str!("coding_agents.toml")).unwrap_or_default());

/// A coding agent, for [`Program::of_agent`](crate::Program::of_agent). It is parsed from the name of its command.
#[derive(Clone, Copy, Debug)]
pub struct CodingAgent {
    name: &'static str,
    recipe: &'static Recipe,
}

/// What points an agent at one model.
pub(super) struct AgentSetup {
    /// They go before the user's own.
    pub arguments: Vec<String>,
    /// One that is empty is to be removed.
    pub variables: Vec<(&'static str, String)>,
    _files: TempDir,
}

impl FromStr for CodingAgent {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (name, recipe) = RECIPES
            .get_key_value(name)
            .ok_or_else(|| types::unknown("coding agent", name, Self::names()))?;
        Ok(Self { name, recipe })
    }
}

impl CodingAgent {
    /// Those of all that llmjob knows.
    pub fn names() -> impl Iterator<Item = &'static str> {
        RECIPES.keys().map(String::as_str)
    }

    /// That of its command.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(super) fn install_hint(self) -> String {
        format!(
            "install it with `{}`, and check that it is on PATH",
            self.recipe.install
        )
    }

    /// `model` is the first that chats, unless it is named.
    pub(super) fn set_up(
        self,
        status: &Status,
        model: Option<&str>,
        key: &str,
    ) -> Result<AgentSetup> {
        let served = status.chat_model(model)?;
        if self.recipe.calls_tools && served.takes_tools == Some(false) {
            return Err(engine::no_tools(&served.name));
        }
        let folder = tempfile::Builder::new().prefix("llmjob-").tempdir();
        let folder = folder
            .context("cannot make a temporary folder")
            .hint(files::SPACE_HINT)?;
        let context = served.context.unwrap_or(ASSUMED_CONTEXT);
        let facts = json!({
            "model": model.unwrap_or(&served.name),
            "context": context,
            "output": MAX_OUTPUT.min(context / 4),
            "url": status.url,
            "key": key,
            "wait": TIMEOUT,
            "folder": folder.path().to_string_lossy(),
        });
        let templates = minijinja::Environment::new();
        let render = |template: &String| {
            templates
                .render_str(template, Serde(&facts))
                .context(format!("cannot set {} up", self.name))
        };

        for (name, template) in &self.recipe.files {
            files::replace(
                &folder.path().join(name),
                render(template)?.as_bytes(),
                files::PRIVATE,
            )?;
        }
        let variable =
            |(name, template): (&'static String, _)| Ok((name.as_str(), render(template)?));
        Ok(AgentSetup {
            arguments: self
                .recipe
                .arguments
                .iter()
                .map(render)
                .collect::<Result<_>>()?,
            variables: self
                .recipe
                .variables
                .iter()
                .map(variable)
                .collect::<Result<_>>()?,
            _files: folder,
        })
    }
}

impl Spec {
    /// With the defaults that suit a working day with this agent: eight hours, GPUs given back after half an hour without
    /// requests, requests held through a queue, a long context, and a model that takes tools.
    pub fn for_agent(self, agent: CodingAgent) -> Self {
        self.default_option("for", "8h")
            .default_option("idle", "30m")
            .default_option("wait", "8h")
            .default_option("prefer-context", PREFERRED_CONTEXT)
            .default_option("require-tools", agent.recipe.calls_tools)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::types::status::ModelStatus;

    const MODEL: &str = "a \"b\" \\ {{ c }}";

    fn set_up(agent: &str) -> AgentSetup {
        let model = ModelStatus {
            name: MODEL.into(),
            context: Some(4096),
            ..ModelStatus::default()
        };
        let status = Status {
            models: vec![model],
            ..Status::default()
        };
        agent
            .parse::<CodingAgent>()
            .unwrap()
            .set_up(&status, None, "secret")
            .unwrap()
    }

    #[test]
    fn no_agent_gets_the_key_among_its_arguments() {
        assert_eq!(CodingAgent::names().count(), 4);
        for agent in CodingAgent::names() {
            assert!(!set_up(agent).arguments.concat().contains("secret"));
        }
    }

    #[test]
    fn a_models_name_stays_text_in_json_and_in_toml() {
        let settings = set_up("codex")
            .arguments
            .into_iter()
            .filter(|word| word != "-c");
        let config: toml::Table = Vec::from_iter(settings).join("\n").parse().unwrap();
        assert_eq!(config["model"].as_str(), Some(MODEL));

        let variables = BTreeMap::from_iter(set_up("opencode").variables);
        let config: Value = serde_json::from_str(&variables["OPENCODE_CONFIG_CONTENT"]).unwrap();
        assert_eq!(
            config["provider"]["llmjob"]["models"][MODEL]["limit"]["context"],
            4096
        );
    }
}
