//! Which of vLLM's parsers read the tool calls and the reasoning of each family of models. The table is `parsers.toml`.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::engine::Version;

/// By the names that `--tool-call-parser` and `--reasoning-parser` take.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Parsers {
    pub tools: Option<&'static str>,
    pub reasoning: Option<&'static str>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ParserTable {
    family: Vec<ParserRow>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ParserRow {
    architectures: Vec<String>,
    marks: Vec<String>,
    tools: Option<String>,
    reasoning: Option<String>,
    may_not_reason: bool,
    since: Option<Version>,
    built_in_format: bool,
}

/// The tests show that it parses.
static TABLE: LazyLock<ParserTable> =
    LazyLock::new(|| toml::from_str(include_str!("parsers.toml")).unwrap_or_default());

impl ParserRow {
    fn fits(&self, architecture: &str, template: &str) -> bool {
        let is_of_family = self.architectures.is_empty()
            || self
                .architectures
                .iter()
                .any(|start| architecture.starts_with(start));
        is_of_family && self.marks.iter().all(|mark| template.contains(mark))
    }
}

pub(super) fn has_built_in_format(architecture: &str) -> bool {
    TABLE
        .family
        .iter()
        .any(|row| row.built_in_format && row.fits(architecture, ""))
}

impl Parsers {
    /// A version that is unknown is taken to be recent.
    pub fn of(architecture: &str, template: &str, version: Option<Version>) -> Self {
        let row = TABLE
            .family
            .iter()
            .find(|row| row.fits(architecture, template));
        let Some(row) = row.filter(|row| version.is_none() || version >= row.since) else {
            return Self::default();
        };
        Self {
            tools: row.tools.as_deref(),
            reasoning: row
                .reasoning
                .as_deref()
                .filter(|_| !row.may_not_reason || thinks(template)),
        }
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

    const JSON_CALLS: &str = r#"<tool_call>{"name": n, "arguments": a}</tool_call>"#;
    const XML_CALLS: &str = "<tool_call><function=";
    const KIMI_CALLS: &str = "<|tool_calls_section_begin|>";

    /// The recipes in vllm-project/recipes (August 2026) that name a tool parser: how many are alike, their architecture,
    /// how their template writes a call where that matters, and that parser. `qwen3_xml` is `qwen3_coder` by another name.
    const RECIPES: [(usize, &str, &str, &str); 45] = [
        (1, "AfmoeForCausalLM", XML_CALLS, "qwen3_coder"),
        (1, "BailingMoeV3ForCausalLM", "", "ling3"),
        (2, "DeepseekV3ForCausalLM", "<｜Assistant｜>", "deepseek_v3"),
        (
            1,
            "DeepseekV3ForCausalLM",
            "<｜Assistant｜> thinking",
            "deepseek_v31",
        ),
        (2, "DeepseekV3ForCausalLM", KIMI_CALLS, "kimi_k2"),
        (2, "DeepseekV32ForCausalLM", "", "deepseek_v32"),
        (2, "DeepseekV4ForCausalLM", "", "deepseek_v4"),
        (1, "DiffusionGemmaForBlockDiffusion", "", "gemma4"),
        (1, "Dots3NoteForCausalLM", "", "dots"),
        (4, "Gemma4ForConditionalGeneration", "", "gemma4"),
        (1, "Gemma4UnifiedForConditionalGeneration", "", "gemma4"),
        (2, "Glm4MoeForCausalLM", "</arg_key>\n", "glm45"),
        (1, "Glm4MoeForCausalLM", "</arg_key><arg_value>", "glm47"),
        (1, "Glm4vForConditionalGeneration", "<arg_key>", "glm45"),
        (2, "Glm4vMoeForConditionalGeneration", "<arg_key>", "glm45"),
        (4, "GlmMoeDsaForCausalLM", "", "glm47"),
        (2, "GptOssForCausalLM", "", "openai"),
        (2, "HYV3ForCausalLM", "", "hy_v3"),
        (2, "InklingForConditionalGeneration", "", "inkling"),
        (1, "InternS1ForConditionalGeneration", "", "internlm"),
        (
            1,
            "InternS2PreviewForConditionalGeneration",
            "",
            "qwen3_coder",
        ),
        (3, "KimiK25ForConditionalGeneration", KIMI_CALLS, "kimi_k2"),
        (1, "KimiK3ForConditionalGeneration", "", "kimi_k3"),
        (4, "LagunaForCausalLM", "", "poolside_v1"),
        (6, "Lfm2ForCausalLM", "", "lfm2"),
        (
            1,
            "LlamaForCausalLM",
            "<function name= <param name=",
            "minicpm5",
        ),
        (2, "MellumForCausalLM", JSON_CALLS, "hermes"),
        (1, "MiMoV2FlashForCausalLM", "", "qwen3_xml"),
        (2, "MiMoV2ForCausalLM", "", "mimo"),
        (
            1,
            "MiniCPMV4_6ForConditionalGeneration",
            XML_CALLS,
            "qwen3_coder",
        ),
        (4, "MiniMaxM2ForCausalLM", "", "minimax_m2"),
        (1, "MiniMaxM3SparseForCausalLM", "", "minimax_m3"),
        (
            4,
            "Mistral3ForConditionalGeneration",
            "[TOOL_CALLS]",
            "mistral",
        ),
        (1, "MistralLarge3ForCausalLM", "[TOOL_CALLS]", "mistral"),
        (1, "MuseGlimmerForConditionalGeneration", "", "muse_glimmer"),
        (5, "NemotronHForCausalLM", XML_CALLS, "qwen3_coder"),
        (1, "NemotronHForCausalLM", "<TOOLCALL>", "nemotron_json"),
        (
            1,
            "NemotronH_Nano_Omni_Reasoning_V3",
            XML_CALLS,
            "qwen3_coder",
        ),
        (6, "Qwen3ForCausalLM", JSON_CALLS, "hermes"),
        (1, "Qwen3MoeForCausalLM", XML_CALLS, "qwen3_coder"),
        (1, "Qwen3NextForCausalLM", JSON_CALLS, "hermes"),
        (
            12,
            "Qwen3_5ForConditionalGeneration",
            XML_CALLS,
            "qwen3_coder",
        ),
        (1, "SeedOssForCausalLM", "", "seed_oss"),
        (1, "Step3p5ForCausalLM", "", "step3p5"),
        (1, "Step3p7ForConditionalGeneration", "", "step3p5"),
    ];

    #[test]
    fn nine_in_ten_recipes_get_their_tool_parser_and_none_gets_another() {
        let (mut all, mut covered) = (0, 0);
        for (count, architecture, template, parser) in RECIPES {
            all += count;
            if let Some(chosen) = Parsers::of(architecture, template, None).tools {
                assert_eq!(chosen, parser, "{architecture}");
                covered += count;
            }
        }
        assert_eq!((covered, all), (94, 98));
    }

    #[test]
    fn the_template_decides_whether_a_model_reasons_and_how_it_calls() {
        let mentions_thoughts =
            format!("{JSON_CALLS} split('<think>') add_generation_prompt assistant");
        let opens_thoughts = format!("{JSON_CALLS} add_generation_prompt assistant<think>");
        for (architecture, template, tools, reasoning) in [
            (
                "LlamaForCausalLM",
                "Environment: ipython",
                "llama3_json",
                "",
            ),
            ("LlamaForCausalLM", "<|im_start|>", "", ""),
            ("LlamaForCausalLM", JSON_CALLS, "hermes", ""),
            ("Qwen2ForCausalLM", JSON_CALLS, "hermes", ""),
            ("Qwen3ForCausalLM", "enable_thinking", "hermes", "qwen3"),
            ("Qwen3MoeForCausalLM", &mentions_thoughts, "hermes", ""),
            ("Qwen3MoeForCausalLM", &opens_thoughts, "hermes", "qwen3"),
            ("Qwen3MoeForCausalLM", XML_CALLS, "qwen3_coder", ""),
            (
                "Qwen3_5MoeForConditionalGeneration",
                "<function= enable_thinking",
                "qwen3_coder",
                "qwen3",
            ),
            (
                "Glm4MoeLiteForCausalLM",
                "</arg_key><arg_value>",
                "glm47",
                "glm45",
            ),
            (
                "Qwen3ForCausalLM",
                "<｜Assistant｜></think>",
                "",
                "deepseek_r1",
            ),
        ] {
            let parsers = Parsers::of(architecture, template, None);
            let found = (
                parsers.tools.unwrap_or_default(),
                parsers.reasoning.unwrap_or_default(),
            );
            assert_eq!(found, (tools, reasoning), "{architecture}: {template}");
        }
    }

    #[test]
    fn an_old_vllm_is_given_no_parser_that_it_lacks() {
        let tools = |version: &str| Parsers::of("Lfm2ForCausalLM", "", version.parse().ok()).tools;
        assert_eq!([tools("0.22.0"), tools("0.23.0")], [None, Some("lfm2")]);
    }
}
