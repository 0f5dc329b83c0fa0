//! The options of a model's engine.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Engine;
use crate::error::{Error, Result};
use crate::os;
use crate::types::options::{Key, OptionItem, option_group};
use crate::types::units::{Pair, Span, Tokens};

const DEFAULT_STALL: Duration = Duration::from_secs(5 * 60);
const MAX_CONTEXT: u32 = 1 << 24;
const MAX_SLOTS: u32 = 16_384;

option_group! {
    /// Which engine serves a model, and how.
    struct EngineOptions under "Engine" {
        /// The inference server [default: one that is installed, llama.cpp first]
        engine: Option<Engine> = Key::flag("engine", "ENGINE").choices(Engine::names),
        /// Any OpenAI-compatible server, with {port} where its port goes
        command: Option<String> = Key::flag("command", "'PROG ... {port}'"),
        /// One more argument for the engine
        engine_arg: Vec<String> = Key::flag("engine-arg", "ARG").argument(),
        /// A variable in the engine's environment. A name alone takes your own value, which keeps a secret out of `ps`
        env: Vec<Variable> = Key::flag("env", "NAME[=VALUE]").secret(),
        /// A LoRA adapter on the model. Clients ask for it by its own name
        lora: Vec<String> = Key::flag("lora", "[ALIAS=]REF"),
        /// Let a model that writes text answer /v1/embeddings too, on llama.cpp or Ollama
        embeddings: bool = Key::switch("embeddings"),
        /// Let vLLM run the Python code that comes with the model, at the revision that it has now
        trust_remote_code: bool = Key::switch("trust-remote-code"),
        /// Serve the model without this setting in its own files, which no engine applies
        ignore_setting: Vec<String> = Key::flag("ignore-setting", "KEY"),
        /// Tokens of context for each request, such as 8192 or 8k [default: chosen to fill the GPU]
        context: Option<Tokens> = Key::flag("context", "N"),
        /// As much context as the model and the GPUs allow, up to this, before any memory goes to more requests at once
        prefer_context: Option<Tokens> = Key::flag("prefer-context", "N"),
        /// Refuse a model that takes no tools, before the queue
        require_tools: bool = Key::switch("require-tools"),
        /// Requests that one engine serves at once [default: chosen to fill the GPU]
        parallel: Option<u32> = Key::flag("parallel", "N"),
        /// The container image; off Kubernetes, an Apptainer image that holds the engine
        image: Option<String> = Key::flag("image", "IMAGE"),
        /// Serve even if the model did not land wholly on the GPUs
        allow_cpu: bool = Key::switch("allow-cpu"),
        /// Run the engine on a loopback port that other users of the node can reach
        no_isolate: bool = Key::switch("no-isolate"),
        /// Restart an engine that has work and makes no progress [default: 5m]
        stall: Option<Span> = Key::flag("stall", "T"),
        /// The engine's executable on the target
        engine_path: Option<String> = Key::site("engine-path"),
    }
}

impl EngineOptions {
    /// The engine that the user has asked for: by its name, by giving a command, or by what only it can do.
    pub fn asked_engine(&self) -> Option<Engine> {
        let by_command = self.command.as_ref().map(|_| Engine::COMMAND);
        self.engine
            .or(by_command)
            .or(self.trust_remote_code.then_some(Engine::FOR_THROUGHPUT))
    }

    /// Whether the user's own arguments may change what a chat template prints.
    pub(super) fn changes_template(arguments: &[String]) -> bool {
        let flags = ["--chat-template", "--reasoning", "-rea", "--no-jinja"];
        arguments
            .iter()
            .any(|argument| flags.iter().any(|flag| argument.starts_with(flag)))
    }

    /// Whether the user's own arguments give the engine a chat template.
    pub(super) fn gives_template(arguments: &[String]) -> bool {
        let is_template = |argument: &String| {
            let flag = argument
                .split('=')
                .next()
                .unwrap_or_default()
                .replace('_', "-");
            ["--chat-template", "--chat-template-file"].contains(&flag.as_str())
        };
        arguments.iter().any(is_template)
    }

    /// The last value that an engine's arguments give a flag. Engines take `_` for `-`.
    pub(super) fn value_of<'a>(flag: &str, arguments: &'a [String]) -> Option<&'a str> {
        let value_at = |(at, argument): (usize, &'a String)| {
            let (name, value) = match argument.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (argument.as_str(), arguments.get(at + 1).map(String::as_str)),
            };
            value.filter(|_| name.replace('_', "-") == flag)
        };
        arguments.iter().enumerate().rev().find_map(value_at)
    }

    pub fn context(&self) -> Option<u32> {
        self.context.map(|tokens| tokens.0)
    }

    pub fn preferred_context(&self) -> Option<u32> {
        self.prefer_context.map(|tokens| tokens.0)
    }

    pub fn stall(&self) -> Duration {
        self.stall.map_or(DEFAULT_STALL, |span| span.0)
    }

    /// Refuses values and combinations that cannot work on any target.
    pub fn check(&self) -> Result<()> {
        let refuse = |problem: &str, hint: &str| Err(Error::usage(problem).with_hint(hint));
        if self.context() > Some(MAX_CONTEXT) || self.parallel > Some(MAX_SLOTS) {
            let limits = format!("the limits are {MAX_CONTEXT} and {MAX_SLOTS}");
            return refuse(
                "--context or --parallel is beyond what engines accept",
                &limits,
            );
        }
        if self.trust_remote_code && self.asked_engine() != Some(Engine::FOR_THROUGHPUT) {
            return refuse(
                "--trust-remote-code is only for vLLM",
                "leave out --engine and --command, or this flag",
            );
        }

        let example = "for example --command 'python -m my_server --port {port}'";
        let runs_command = self.asked_engine() == Some(Engine::COMMAND);
        match &self.command {
            None if runs_command => refuse("--engine command needs --command", example),
            None => Ok(()),
            Some(_) if !self.lora.is_empty() => refuse(
                "--lora cannot go with --command",
                "have the command load the adapter itself",
            ),
            Some(_) if !runs_command => refuse(
                "--command cannot go with another --engine",
                "leave --engine out",
            ),
            Some(line) if !line.contains("{port}") => {
                refuse("--command does not say where the port goes", example)
            }
            Some(line) if shlex::split(line).is_none() => {
                refuse("--command has an unclosed quote", example)
            }
            Some(_) => Ok(()),
        }
    }
}

/// A variable for an engine, with its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Variable(pub Pair);

impl OptionItem for Variable {
    fn read(value: &Value) -> Result<Self, String> {
        let text = String::read(value)?;
        if text.contains('=') {
            return text.parse().map(Self);
        }
        let value = os::var(&text).ok_or_else(|| {
            format!("there is no variable {text} here: export it, or give NAME=VALUE")
        })?;
        Ok(Self(Pair { key: text, value }))
    }
}
