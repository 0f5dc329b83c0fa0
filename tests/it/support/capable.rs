//! The test model with a template that takes tools and can think, on each real engine, beside a model that embeds.

use std::fs;

use super::hub::Hub;
use super::{World, repository, testbed};

impl World {
    /// Serves `chat` and `embed`, and returns the URL.
    pub fn serve_capable(&mut self, engine: &str) -> String {
        let template = repository("tests/fixtures/tools.jinja");
        let of_chat = |argument: &str| format!("--model-option chat.engine-arg={argument}");
        let chat = testbed("models/chat.gguf");
        let embed = testbed("models/embed.gguf");
        let mut _registry = None;
        let models = match engine {
            "llamacpp" => {
                self.provide(engine);
                format!(
                    "{chat} {embed} {}",
                    of_chat(&format!("--chat-template-file={template}"))
                )
            }
            "ollama" => {
                self.provide(engine);
                let template = fs::read(repository("tests/fixtures/tools.gotmpl")).unwrap();
                let layers = [
                    ("model", &fs::read(chat).unwrap()[..]),
                    ("template", &template),
                ];
                _registry
                    .insert(Hub::serving(self))
                    .ollama_model("chat", "q8", &layers);
                format!("chat=ollama:chat:q8 {embed}")
            }
            _ => {
                self.configure(&format!(
                    "[profiles.local]\nengine-path = '{}'",
                    testbed("vllm/bin/vllm")
                ));
                format!(
                    "{} {} --engine-arg=--enforce-eager {} {}",
                    testbed("models/chat"),
                    testbed("models/embed"),
                    of_chat(&format!("--chat-template={template}")),
                    of_chat("--tool-call-parser=hermes"),
                )
            }
        };
        self.serve_models(&format!(
            "{models} --on local --engine {engine} --name capable --model-option chat.context=1k --parallel 2"
        ))
    }
}
