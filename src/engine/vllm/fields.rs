//! What vLLM does with each field of a request. See `protocol.py` in each folder of `vllm/entrypoints/`.

use crate::translate::{Request, Rule, Table, items, shared, tools};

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
const LEAST_TEMPERATURE: f64 = 1e-5;
const CHOICES: Rule = Rule::translate(
    &["n"],
    "With `temperature` 0, each choice is a request of its own",
    |request| {
        let is_greedy = request
            .fields
            .get::<f64>("temperature")
            .is_some_and(|temperature| temperature < LEAST_TEMPERATURE);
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

const TOOLS_AS_IN_A_CHAT: Rule = Rule::translate(
    &["tools", "tool_choice", "parallel_tool_calls"],
    "A request with functions is restated as a chat",
    restate_if_it_has_functions,
);

pub(super) const TABLE: Table = Table {
    chat: &[
        SAMPLING,
        shared::STOP,
        CHOICES,
        Rule::translate(
            &["messages"],
            "It is told to carry on from a prefill of Anthropic's API",
            prefill,
        ),
        Rule::pass(&[
            "max_completion_tokens",
            "top_logprobs",
            "chat_template_kwargs",
        ]),
        REPEAT_PENALTY,
        shared::REASONING,
        tools::FUNCTIONS,
        tools::requiring(|request| tools::choose(request, true, NO_PARSER)),
        Rule::translate(
            &["response_format"],
            "`strict` is checked on the answer",
            shared::check_if_strict,
        ),
    ],
    completions: &[
        SAMPLING,
        shared::STOP,
        CHOICES,
        Rule::pass(&["prompt", "echo", "response_format"]),
        REPEAT_PENALTY,
        shared::BEST_OF,
    ],
    embeddings: &[
        Rule::pass(&["input", "encoding_format"]),
        shared::DIMENSIONS,
    ],
    responses: Some(&[
        Rule::pass(&[
            "input",
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "text",
            "reasoning",
            "include",
            "top_logprobs",
        ]),
        Rule::translate(
            &["previous_response_id", "background"],
            "Refused, unless it is served with `--env VLLM_ENABLE_RESPONSES_API_STORE=1`",
            check_kept,
        ),
        TOOLS_AS_IN_A_CHAT,
    ]),
    // Older versions pass over several of its fields, and do not tell of a stop sequence.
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

fn prefill(request: &mut Request) {
    if request.is_prefilled {
        request.fields.set("continue_final_message", &true);
        request.fields.set("add_generation_prompt", &false);
    }
}

/// Only a chat's calls are forced and checked. But a chat can have no other kind of tool, and is not kept.
fn restate_if_it_has_functions(request: &mut Request) {
    let tools = request.fields.value("tools");
    let are_functions = items(&tools).iter().all(|tool| tool["type"] == "function");
    let needs_own_route = request.abilities.keeps_responses || !are_functions;
    request.must_be_restated =
        request.asks_for("tools") && !(needs_own_route && request.abilities.takes_tools);
}
