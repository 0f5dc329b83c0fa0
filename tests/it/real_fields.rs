//! Every cell of `docs/requests.md`, which the engines' tables generate, against the real engine.

use std::collections::HashMap;
use std::fs;

use crate::support::*;

const QUESTION: &str = "Tell me about the sea.";
/// One transparent pixel.
const IMAGE: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYAAAAAYAAjCB0C8AAAAASUVORK5CYII=";

/// What a note of the page, or the table of the chat that it becomes, says is refused with this model.
const REFUSED_ALL_THE_SAME: [(&str, &str); 9] = [
    ("llamacpp", "add_generation_prompt"),
    ("ollama", "add_generation_prompt"),
    ("ollama", "continue_final_message"),
    ("any", "best_of"),
    ("any", "images"),
    ("llamacpp", "suffix"),
    ("vllm", "suffix"),
    ("vllm", "previous_response_id"),
    ("vllm", "background"),
];

/// A value for a field, and how its effect shows.
struct Probe {
    /// In the request both with the field and without it.
    beside: Value,
    value: Value,
    /// These are in the answer only with the field. In any case the two answers differ.
    marks: &'static [&'static str],
}

fn probe(route: &str, field: &str) -> Probe {
    let schema = json!({ "type": "object", "properties": { "city": { "enum": ["Oslo"] } }, "required": ["city"], "additionalProperties": false });
    let function = json!({ "name": "visit", "description": "Goes there", "parameters": schema, "strict": true });
    let other = json!({ "name": "wait", "description": "Waits", "parameters": { "type": "object", "properties": {} } });
    let nested = |function: &Value| json!({ "type": "function", "function": function });
    let tool = |function: &Value| match route {
        "/v1/responses" => merged(function, &json!({ "type": "function" })),
        "/v1/messages" => {
            json!({ "name": function["name"], "input_schema": function["parameters"], "strict": function["strict"] == true })
        }
        _ => nested(function),
    };
    // This model does not really think, and engines wait for that before they hold it to a schema.
    let without_thought = match route {
        "/v1/chat/completions" => json!({ "reasoning_effort": "none" }),
        "/v1/responses" => json!({ "reasoning": { "effort": "none" } }),
        "/v1/messages" => json!({ "thinking": { "type": "disabled" } }),
        "/v1/completions" => json!({}),
        _ => json!({ "think": false }),
    };
    let room = merged(&limit(route, 40), &without_thought);
    let with_tools = merged(&room, &json!({ "tools": [tool(&other), tool(&function)] }));
    let hot = json!({ "temperature": 2, "seed": 1 });
    let repetitive = json!({ "prompt": "One, two, three,", "messages": [{ "role": "user", "content": QUESTION }], "max_tokens": 24 });
    // The token that ends an answer is all but certain.
    let brief = json!({ "logit_bias": { "2": 100 }, "max_tokens": 40 });
    let said = json!([{ "role": "user", "content": "Name a colour that is dark." }]);
    let begun = json!([{ "role": "user", "content": "Count to ten" }, { "role": "assistant", "content": "One, two," }]);
    let none = json!({});
    let (beside, value, marks): (Value, Value, &[&str]) = match (route, field) {
        (_, "messages") => (none, said, &[]),
        ("/v1/responses", "prompt") => (none, json!({ "id": "stored" }), &[]),
        (_, "prompt" | "input") => (none, json!("Name a colour that is dark."), &[]),
        (_, "system" | "instructions") => (none, json!("You are a pirate."), &[]),
        (_, "max_tokens") if route == "/v1/messages" => (none, json!(2), &["\"output_tokens\":2"]),
        (_, "max_output_tokens") => (none, json!(2), &["\"output_tokens\":2"]),
        (_, "max_tokens" | "max_completion_tokens") => {
            (none, json!(2), &["\"completion_tokens\":2"])
        }
        (_, "temperature") => (json!({ "seed": 1 }), json!(2), &[]),
        (_, "seed") => (hot, json!(2), &[]),
        (_, "top_p") => (hot, json!(0.01), &[]),
        (_, "top_k") => (hot, json!(1), &[]),
        (_, "min_p") => (hot, json!(0.99), &[]),
        (_, "typical_p") => (hot, json!(0.01), &[]),
        (_, "options") => (
            none,
            json!({ "num_predict": 2, "temperature": 0 }),
            &["\"eval_count\":2"],
        ),
        (_, "stop") => (none, json!(["e"]), &["\"stop\""]),
        (_, "stop_sequences") => (
            none,
            json!(["zz", "e"]),
            &[
                "\"stop_reason\":\"stop_sequence\"",
                "\"stop_sequence\":\"e\"",
            ],
        ),
        (_, "n") => (none, json!(2), &["\"index\":1", "\"completion_tokens\":16"]),
        (_, "frequency_penalty" | "presence_penalty") => (repetitive, json!(-2), &[]),
        (_, "repetition_penalty" | "repeat_penalty") => (repetitive, json!(2), &[]),
        (_, "logit_bias") => (none, json!({ "100": 100 }), &["tttt"]),
        (_, "min_tokens") => (brief, json!(40), &["\"completion_tokens\":40"]),
        (_, "ignore_eos") => (brief, json!(true), &["\"completion_tokens\":40"]),
        ("/v1/completions", "logprobs") => {
            (none, json!(2), &["\"token_logprobs\":[-", "text_offset"])
        }
        (_, "logprobs") => (none, json!(true), &["\"logprob\":-"]),
        ("/v1/responses", "include") => (
            none,
            json!(["message.output_text.logprobs"]),
            &["\"logprob\":-"],
        ),
        (_, "top_logprobs") => (
            if route == "/v1/responses" {
                json!({ "include": ["message.output_text.logprobs"] })
            } else {
                json!({ "logprobs": true })
            },
            json!(2),
            &["\"top_logprobs\":[{"],
        ),
        (_, "stream_options") => (
            json!({ "stream": true }),
            json!({ "include_usage": true }),
            &[],
        ),
        (_, "echo") => (none, json!(true), &[QUESTION]),
        (_, "suffix") => (none, json!("That is all."), &[]),
        (_, "best_of") => (none, json!(3), &[]),
        (_, "response_format") => (
            room,
            json!({ "type": "json_schema", "json_schema": { "name": "a", "schema": schema, "strict": true } }),
            &["Oslo"],
        ),
        (_, "text") => (
            room,
            json!({ "format": { "type": "json_schema", "name": "a", "schema": schema } }),
            &["Oslo"],
        ),
        (_, "output_config") => (
            room,
            json!({ "format": { "type": "json_schema", "schema": schema } }),
            &["Oslo"],
        ),
        (_, "output_format") => (
            room,
            json!({ "type": "json_schema", "schema": schema }),
            &["Oslo"],
        ),
        (_, "format") => (room, schema.clone(), &["Oslo"]),
        (_, "tools") => (none, json!([tool(&function)]), &[]),
        ("/v1/messages", "tool_choice") => (
            with_tools,
            json!({ "type": "tool", "name": "visit" }),
            &["\"input\":{\"city\":\"Oslo\"}"],
        ),
        ("/v1/responses", "tool_choice") => (
            with_tools,
            json!({ "type": "function", "name": "visit" }),
            &["\"name\":\"visit\""],
        ),
        (_, "tool_choice") => (
            with_tools,
            nested(&json!({ "name": "visit" })),
            &["\"name\":\"visit\"", "\"finish_reason\":\"tool_calls\""],
        ),
        (_, "functions") => (none, json!([function]), &[]),
        (_, "function_call") => (
            merged(&room, &json!({ "functions": [function] })),
            json!({ "name": "visit" }),
            &["\"function_call\":{\"name\":\"visit\""],
        ),
        (_, "reasoning_effort") => (none, json!("none"), &[]),
        // The template opens a thought after this message, since the model would not.
        _ if field.contains("budget") => (
            json!({ "messages": [{ "role": "user", "content": "Think of the sea." }], "max_tokens": 16 }),
            json!(2),
            &[],
        ),
        (_, "reasoning") => (none, json!({ "effort": "none" }), &[]),
        (_, "thinking") => (none, json!({ "type": "disabled" }), &[]),
        (_, "think") => (none, json!(false), &[]),
        (_, "continue_final_message") => (json!({ "messages": begun }), json!(true), &[]),
        (_, "add_generation_prompt") => (json!({ "messages": begun }), json!(false), &[]),
        (_, "chat_template_kwargs") => (none, json!({ "enable_thinking": false }), &[]),
        (_, "raw" | "background") => (none, json!(true), &[]),
        (_, "template") => (none, json!("{{ .Prompt }}"), &[]),
        (_, "context") => (none, json!([100, 200, 300]), &[]),
        (_, "images") => (none, json!([IMAGE]), &[]),
        (_, "dimensions") => (none, json!(1), &[]),
        (_, "encoding_format") => (none, json!("base64"), &["\"embedding\":\""]),
        (_, "modalities") => (none, json!(["text", "audio"]), &[]),
        (_, "previous_response_id" | "conversation" | "container") => (none, json!("an_id"), &[]),
        (_, "mcp_servers") => (none, json!([{ "name": "a" }]), &[]),
        (_, "audio" | "web_search_options" | "moderation") => (none, json!({ "a": "b" }), &[]),
        _ => panic!("there is no probe for {field} of {route}"),
    };
    Probe {
        beside,
        value,
        marks,
    }
}

fn merged(base: &Value, more: &Value) -> Value {
    let fields = [base, more]
        .into_iter()
        .flat_map(|one| one.as_object().unwrap().clone());
    Value::Object(fields.collect())
}

fn limit(route: &str, tokens: u32) -> Value {
    match route {
        "/v1/responses" => json!({ "max_output_tokens": tokens }),
        "/api/chat" | "/api/generate" => {
            json!({ "options": { "num_predict": tokens, "temperature": 0 } })
        }
        _ => json!({ "max_tokens": tokens }),
    }
}

/// `more` may hold the input of several routes, and only this one's is taken.
fn request(route: &str, more: &Value) -> Value {
    let messages = json!([{ "role": "user", "content": QUESTION }]);
    let (input, value) = match route {
        "/v1/embeddings" | "/api/embed" => {
            return merged(&json!({ "model": "embed", "input": QUESTION }), more);
        }
        "/v1/completions" | "/api/generate" => ("prompt", json!(QUESTION)),
        "/v1/responses" => ("input", json!(QUESTION)),
        _ => ("messages", messages),
    };
    let base = json!({ "model": "chat", input: value, "temperature": 0, "stream": false });
    let mut request = merged(&merged(&base, &limit(route, 8)), more);
    if more["messages"].is_array() && more["prompt"].is_string() {
        let foreign = if input == "prompt" {
            "messages"
        } else {
            "prompt"
        };
        request.as_object_mut().unwrap().remove(foreign);
    }
    request
}

/// An answer without what differs between two runs, or only repeats the request.
fn gist(answer: &Value) -> Value {
    const KEPT: [&str; 17] = [
        "choices",
        "output",
        "content",
        "message",
        "response",
        "data",
        "embeddings",
        "logprobs",
        "usage",
        "status",
        "stop_reason",
        "stop_sequence",
        "done_reason",
        "eval_count",
        "prompt_eval_count",
        "thinking",
        "error",
    ];
    fn steady(value: &Value) -> Value {
        let varies = |name: &str| {
            name.ends_with("id") || name.ends_with("_details") || name.starts_with("cache")
        };
        match value {
            Value::Object(fields) if fields.contains_key("cache_read_input_tokens") => {
                let count = |name: &str| fields[name].as_u64().unwrap();
                json!({ "in": count("input_tokens") + count("cache_read_input_tokens"), "output_tokens": count("output_tokens") })
            }
            Value::Object(fields) => {
                let kept = fields.iter().filter(|(name, _)| !varies(name));
                kept.map(|(name, value)| (name.clone(), steady(value)))
                    .collect()
            }
            Value::Array(items) => items.iter().map(steady).collect(),
            Value::Number(number) if number.is_f64() => {
                json!(number.as_f64().unwrap().signum() * 0.5)
            }
            other => other.clone(),
        }
    }
    match answer {
        Value::Object(fields) => {
            let kept = fields
                .iter()
                .filter(|(name, _)| KEPT.contains(&name.as_str()));
            steady(&Value::Object(
                kept.map(|(name, value)| (name.clone(), value.clone()))
                    .collect(),
            ))
        }
        // Of a stream, how many events it has, and how many of them tell the usage.
        stream => {
            let text = stream.as_str().unwrap();
            json!([
                text.matches("data: ").count(),
                text.matches("\"total_tokens\"").count()
            ])
        }
    }
}

/// The route, the field and the first word of its cell, for each row of the page.
fn cells(column: usize) -> Vec<(String, String, String)> {
    let page = fs::read_to_string(repository("docs/requests.md")).unwrap();
    let mut route = "";
    let mut cells = Vec::new();
    let (_, tables) = page.split_once("## Fields on each engine").unwrap();
    for line in tables.lines() {
        route = line.strip_prefix("### ").unwrap_or(route);
        if let Some((field, rest)) = line
            .strip_prefix("| `")
            .and_then(|row| row.split_once("` | "))
        {
            let word = rest
                .split(" | ")
                .nth(column)
                .unwrap()
                .split(' ')
                .next()
                .unwrap();
            cells.push((route.into(), field.into(), word.into()));
        }
    }
    assert!(cells.len() > 100, "{cells:?}");
    cells
}

fn every_cell_holds(engine: &str, column: usize) {
    let mut world = World::local();
    let _turn = engine_turn();
    let url = world.serve_capable(engine);
    let mut controls = HashMap::new();
    let mut faults = Vec::new();
    // This model never makes two calls. The unit tests of `translate` show that a second is dropped.
    for (route, field, word) in cells(column)
        .into_iter()
        .filter(|cell| cell.1 != "parallel_tool_calls")
    {
        let Probe {
            beside,
            value,
            marks,
        } = probe(&route, &field);
        let without = request(&route, &beside);
        let (status, answer) =
            http::post(&url, &route, &merged(&without, &json!({ &field: value })));
        let is_excused = |name| REFUSED_ALL_THE_SAME.contains(&(name, &field));
        // vLLM has no parser for this model's reasoning, and says so of the budget under its own name.
        let is_refused_budget = field.contains("budget") && engine != "llamacpp";
        if word == "refused" || is_excused(engine) || is_excused("any") || is_refused_budget {
            let text = answer.to_string().replace("multimodal", "image");
            let names_it = text.contains(field.trim_end_matches('s'))
                || (field == "continue_final_message" && text.contains("carry on"))
                || (is_refused_budget
                    && engine == "vllm"
                    && text.contains("thinking_token_budget"));
            if status != 400 || !names_it {
                faults.push(format!(
                    "{route} {field} is not refused: {status} {answer:.300}",
                    answer = answer.to_string()
                ));
            }
            continue;
        }
        let control = controls
            .entry(format!("{route} {without}"))
            .or_insert_with(|| {
                let ask = || gist(&http::post(&url, &route, &without).1).to_string();
                let first = ask();
                // Unless the same request gives the same answer twice, a mere difference shows nothing.
                if marks.is_empty() && ask() != first {
                    faults.push(format!("{route} {without} is not steady"));
                }
                first
            });
        let answer = gist(&answer).to_string();
        // llama.cpp ends every streamed completion with its usage.
        if field == "stream_options" && answer.ends_with(",1]") {
            continue;
        }
        let shows = |mark: &&str| answer.contains(mark) && !control.contains(mark);
        if status != 200 || answer == *control || !marks.iter().all(shows) {
            faults.push(format!(
                "{route} {field} has no effect: {status} {answer:.400} against {control:.300}"
            ));
        }
    }
    faults.extend(check_the_answers_own_fields(&url).err());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn check_the_answers_own_fields(url: &str) -> Result<(), String> {
    let ask = |route, more| http::post(url, route, &request(route, &more)).1;
    let alone = |prompt| ask("/v1/completions", json!({ "prompt": prompt }));
    let (counting, letters) = (alone("One, two, three, four,"), alone("a b c"));
    let both = ask(
        "/v1/completions",
        json!({ "prompt": ["One, two, three, four,", "a b c"], "n": 2, "temperature": 1, "top_k": 1 }),
    );
    let tokens_in = |answer: &Value| answer["usage"]["prompt_tokens"].as_u64();
    let cut = ask("/v1/responses", json!({}));
    let object = ask(
        "/v1/chat/completions",
        json!({ "response_format": { "type": "json_object" }, "reasoning_effort": "none", "max_tokens": 24 }),
    );
    let short = ask("/v1/embeddings", json!({ "dimensions": 1 }));
    let counted = |stop| {
        ask(
            "/v1/completions",
            json!({ "prompt": "One, two, three, four,", "stop": stop }),
        )
    };
    let (stopped, unstopped) = (counted(" six"), counted(""));
    let turns = json!([{ "role": "user", "content": "Count to ten" }, { "role": "assistant", "content": "One, two," }]);
    let prefilled = ask(
        "/v1/messages",
        json!({ "messages": turns, "thinking": { "type": "disabled" } }),
    );
    let too_long = ask("/api/generate", json!({ "prompt": "a ".repeat(5000) }));
    let facts = [
        (stopped["choices"][0]["text"] == " five,", &stopped),
        (
            unstopped["choices"][0]["text"] == counting["choices"][0]["text"],
            &unstopped,
        ),
        (
            prefilled["content"][0]["text"]
                .as_str()
                .is_some_and(|text| text.starts_with(" three"))
                || prefilled.to_string().contains("cannot carry on"),
            &prefilled,
        ),
        (too_long["error"].is_string(), &too_long),
        (
            counting["choices"][0]["text"]
                .as_str()
                .is_some_and(|text| text.starts_with(" five")),
            &counting,
        ),
        (
            both["choices"][3]["text"] == letters["choices"][0]["text"],
            &both,
        ),
        (
            tokens_in(&both)
                == tokens_in(&counting)
                    .zip(tokens_in(&letters))
                    .map(|(a, b)| a + b),
            &both,
        ),
        (both["usage"]["completion_tokens"] == 32, &both),
        (
            cut["status"] == "incomplete"
                && cut["incomplete_details"]["reason"] == "max_output_tokens",
            &cut,
        ),
        (
            object["choices"][0]["message"]["content"]
                .as_str()
                .is_some_and(|text| text.trim().trim_start_matches("```json\n").starts_with('{')),
            &object,
        ),
        (
            short["data"][0]["embedding"][0].as_f64().map(f64::abs) == Some(1.0),
            &short,
        ),
    ];
    let wrong: Vec<_> = facts
        .iter()
        .enumerate()
        .filter(|(_, (holds, _))| !holds)
        .collect();
    if wrong.is_empty() {
        Ok(())
    } else {
        Err(format!("{wrong:?}"))
    }
}

#[test]
fn llamacpp_obeys_or_refuses_as_the_page_says() {
    every_cell_holds("llamacpp", 0);
}

#[test]
fn ollama_obeys_or_refuses_as_the_page_says() {
    every_cell_holds("ollama", 1);
}

#[test]
#[ignore = "scripts/test --full"]
fn vllm_obeys_or_refuses_as_the_page_says() {
    every_cell_holds("vllm", 2);
}
