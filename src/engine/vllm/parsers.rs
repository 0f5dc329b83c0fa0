//! Which of vLLM's parsers read the tool calls and the reasoning of each family of models.

/// By the names that `--tool-call-parser` and `--reasoning-parser` take.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Parsers {
    pub tools: Option<&'static str>,
    pub reasoning: Option<&'static str>,
}

impl Parsers {
    /// A model writes as its template has taught it to, whatever it was tuned from. So the template decides, and
    /// `config.json`'s `model_type` only where templates are alike.
    pub fn of(model_type: &str, template: &str) -> Self {
        let has = |mark| template.contains(mark);
        let thinks = thinks(template);
        let (tools, reasoning) = match model_type {
            // vLLM reads its reasoning unasked.
            "gpt_oss" => (Some("openai"), None),
            _ if model_type.starts_with("gemma4") => (Some("gemma4"), Some("gemma4")),
            _ if has("<｜Assistant｜>") => (
                None,
                (has("</think>") && !has("thinking")).then_some("deepseek_r1"),
            ),
            // GLM-4.5 and 4.6 put each argument on a line of its own.
            _ if model_type.starts_with("glm4_moe") && has("</arg_key>\n") => {
                (Some("glm45"), Some("glm45"))
            }
            _ if model_type.starts_with("glm4_moe") => (Some("glm47"), Some("glm47")),
            _ if model_type.starts_with("qwen3_5") => (Some("qwen3_coder"), Some("qwen3")),
            _ if model_type.starts_with("qwen3") && has("<function=") => {
                (Some("qwen3_coder"), thinks.then_some("qwen3"))
            }
            _ if model_type.starts_with("qwen3") => (Some("hermes"), thinks.then_some("qwen3")),
            _ if has("<tool_call>")
                && has("arguments")
                && !has("<function=")
                && !has("<arg_key>") =>
            {
                (Some("hermes"), None)
            }
            "llama" if has("ipython") => (Some("llama3_json"), None),
            _ => (None, None),
        };
        Self { tools, reasoning }
    }
}

/// A parser of reasoning takes the whole answer of a model that never thinks for its thoughts. Such a model's template
/// may still mention them, but neither switches them nor opens them.
fn thinks(template: &str) -> bool {
    let opening = template
        .rsplit_once("add_generation_prompt")
        .map_or("", |(_, rest)| rest);
    template.contains("enable_thinking") || opening.contains("<think>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_gets_its_parsers() {
        let json_calls = r#"<tool_call>{"name": n, "arguments": a}</tool_call>"#;
        let mentions_thoughts =
            format!("{json_calls} split('<think>') add_generation_prompt assistant");
        let opens_thoughts = format!("{json_calls} add_generation_prompt assistant<think>");
        for (model_type, template, tools, reasoning) in [
            ("llama", "Environment: ipython", "llama3_json", ""),
            ("llama", "<|im_start|>", "", ""),
            ("llama", json_calls, "hermes", ""),
            ("qwen2", json_calls, "hermes", ""),
            ("qwen3", "enable_thinking", "hermes", "qwen3"),
            ("qwen3_moe", &mentions_thoughts, "hermes", ""),
            ("qwen3_moe", &opens_thoughts, "hermes", "qwen3"),
            ("qwen3_moe", "<tool_call><function=", "qwen3_coder", ""),
            (
                "qwen3_5_moe",
                "<function= enable_thinking",
                "qwen3_coder",
                "qwen3",
            ),
            ("glm4_moe_lite", "</arg_key><arg_value>", "glm47", "glm47"),
            ("gpt_oss", "", "openai", ""),
            ("gemma4", "", "gemma4", "gemma4"),
            ("qwen3", "<｜Assistant｜></think>", "", "deepseek_r1"),
        ] {
            let parsers = Parsers::of(model_type, template);
            let found = (
                parsers.tools.unwrap_or_default(),
                parsers.reasoning.unwrap_or_default(),
            );
            assert_eq!(found, (tools, reasoning), "{model_type}: {template}");
        }
    }
}
