//! What vLLM does with each field of a request. See `protocol.py` in each folder of `vllm/entrypoints/`.

use serde_json::{Value, json};

use crate::translate::formats::{self, Grammar};
use crate::translate::{Request, Rule, RuleTable, extensions, items, shared, text, tools};

const NO_PARSER: &str = "llmjob knows no parser for this model's tool calls: serve it with \
    --engine-arg=--tool-call-parser=NAME, where NAME is one of vLLM's, such as hermes";
const NOT_KEPT: &str = "it keeps no responses unless it is served with --env VLLM_ENABLE_RESPONSES_API_STORE=1, \
    and then only until its job ends";

const SAMPLING: Rule = Rule::pass(&[
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "logprobs",
    "min_tokens",
    "ignore_eos",
    "stream_options",
]);

/// Below this vLLM takes the likeliest token, and refuses to give several choices.
const MIN_TEMPERATURE: f64 = 1e-5;
const CHOICES: Rule = Rule::translate(
    &["n"],
    "With `temperature` 0, each choice is a request of its own",
    |request| {
        let is_greedy = request
            .fields
            .get::<f64>("temperature")
            .is_some_and(|temperature| temperature < MIN_TEMPERATURE);
        request.repairs.is_split = is_greedy && request.fields.get::<u64>("n") > Some(1);
    },
);
const REPEAT_PENALTY: Rule = Rule::translate(
    &["repeat_penalty"],
    "Sent as `repetition_penalty`",
    |request| {
        request
            .fields
            .rename("repeat_penalty", "repetition_penalty")
    },
);

/// It refuses a budget itself, where it has no parser for the model's reasoning.
const REASONING_BUDGET: Rule = Rule::translate(
    &shared::REASONING_BUDGET_FIELDS,
    shared::REASONING_BUDGET_SUMMARY,
    |request| {
        if let Some((_, tokens)) = shared::take_reasoning_budget(request) {
            request.fields.set("thinking_token_budget", &tokens);
        }
    },
);

const RESPONSE_FORMAT: Rule = Rule::translate(
    &["response_format"],
    "The schema's descriptions go in the prompt, and the answer is checked",
    |request| formats::response_format(request, Grammar::Complete),
);

const STRUCTURED_OUTPUTS: Rule = Rule::translate(
    &[
        "structured_outputs",
        "guided_json",
        "guided_choice",
        "guided_regex",
        "guided_grammar",
    ],
    "The `guided_` fields, which it has dropped, are sent as `structured_outputs`",
    structured_outputs,
);

const AS_IN_A_CHAT: Rule = Rule::translate(
    &[
        "input",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "text",
    ],
    "A request with tools, system messages or a schema is translated to a chat. So is any for a model that would get another prompt here, such as Llama 3",
    translate_unless_plain,
);

pub(super) const TABLE: RuleTable = RuleTable {
    chat: &[
        SAMPLING,
        shared::STOP,
        CHOICES,
        shared::ROLES,
        shared::MEDIA,
        Rule::pass(&["add_generation_prompt"]),
        Rule::translate(
            &["continue_final_message"],
            "It turns `add_generation_prompt` off",
            shared::continuation,
        ),
        STRUCTURED_OUTPUTS,
        Rule::pass(&[
            "echo",
            "max_completion_tokens",
            "top_logprobs",
            "chat_template_kwargs",
        ]),
        REPEAT_PENALTY,
        shared::REASONING,
        REASONING_BUDGET,
        tools::FUNCTIONS,
        tools::requiring(|request| tools::choose(request, true, NO_PARSER)),
        RESPONSE_FORMAT,
    ],
    completions: &[
        SAMPLING,
        shared::STOP,
        CHOICES,
        Rule::pass(&["prompt", "echo"]),
        RESPONSE_FORMAT,
        STRUCTURED_OUTPUTS,
        REPEAT_PENALTY,
        shared::BEST_OF,
    ],
    embeddings: &[
        Rule::pass(&["encoding_format"]),
        shared::EMBEDDING_INPUT,
        shared::DIMENSIONS,
    ],
    extensions: extensions::VLLM,
    responses: Some(&[
        Rule::pass(&[
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "reasoning",
            "include",
            "top_logprobs",
        ]),
        // Beyond OpenAI's API.
        Rule::pass(&[
            "top_k",
            "min_p",
            "seed",
            "stop",
            "logit_bias",
            "ignore_eos",
            "presence_penalty",
            "frequency_penalty",
            "repetition_penalty",
            "chat_template_kwargs",
            "structured_outputs",
            "stream_options",
        ]),
        Rule::translate(
            &["previous_response_id", "background"],
            "Refused, unless it is served with `--env VLLM_ENABLE_RESPONSES_API_STORE=1`",
            check_kept,
        ),
        AS_IN_A_CHAT,
    ]),
    // Older versions skip several of its fields, and do not tell of a stop sequence.
    messages: None,
    speaks_ollama: false,
    missing_routes: &["/completion", "/infill", "/apply-template"],
};

fn check_kept(request: &mut Request) {
    for name in ["previous_response_id", "background"] {
        if request.asks_for(name) && !request.abilities.keeps_responses {
            request.refuse(name, NOT_KEPT);
        }
    }
}

fn structured_outputs(request: &mut Request) {
    for kind in ["json", "choice", "regex", "grammar"] {
        // Versions before 0.11 know only the older field, so it stays.
        if let Some(constraint) = request
            .fields
            .get::<Option<Value>>(&format!("guided_{kind}"))
            .flatten()
        {
            request
                .fields
                .set("structured_outputs", &json!({ kind: constraint }));
        }
    }
    // It would skip a lookahead, with no more than a line in its log.
    let outputs = request.fields.value("structured_outputs");
    let schema = json!({ "allOf": [{ "pattern": outputs["regex"] }] });
    for schema in [&outputs["json"], &schema] {
        formats::check_enforceable(request, "structured_outputs", schema);
    }
}

/// Only in a chat are calls forced, all kinds of tool served and a schema's descriptions shown. But a chat is not kept.
fn translate_unless_plain(request: &mut Request) {
    let abilities = request.abilities;
    let has_schema = request.fields.value("text")["format"]["type"] == "json_schema";
    let input = request.fields.value("input");
    let is_for_chat = |item: &Value| match text(&item["type"]) {
        "" | "message" => item["role"] == "system" || item["role"] == "developer",
        kind => kind.starts_with("custom_tool_call") || item["namespace"].is_string(),
    };
    request.must_change_api = if abilities.misprompts_responses {
        true
    } else if request.asks_for("tools") {
        !(abilities.keeps_responses && abilities.takes_tools)
    } else {
        (has_schema || items(&input).iter().any(is_for_chat)) && !abilities.keeps_responses
    };
}
