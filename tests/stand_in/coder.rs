//! With `CODER=1`, the stand-in plays a model that a coding agent has been pointed at.
//!
//! It adds two lines to `edited.txt`, each by a call of the agent's shell. It dies in the middle of its first call, and
//! makes the second only once the note `go` exists. aider has no tools, and gets the whole file at once. With
//! `CODER=full`, it refuses the agent's second turn as too long, once.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{events, note, note_path, var, wait_for_go};

/// Each agent's tool for the shell, and its parameter for the command.
const SHELLS: [(&str, &str); 3] = [
    ("Bash", "command"),
    ("exec_command", "cmd"),
    ("bash", "command"),
];
const LINES: [&str; 2] = ["one", "two"];
/// As Qwen3.5's is reported to, it refuses a system message after the first.
pub const TEMPLATE: &str = "{{ tools }}{% for m in messages %}\
    {% if m.role == 'system' and not loop.first %}{{ raise_exception('System message must be at the beginning.') }}{% endif %}\
    {{ m.content }}{% endfor %}";

fn is_first_time(event: &str) -> bool {
    let is_first = !note_path(event).exists();
    note(event, "");
    is_first
}

fn refusal(error: &Value) -> Response {
    (StatusCode::BAD_REQUEST, Json(json!({ "error": error }))).into_response()
}

/// `None` for a request that is no agent's, such as llmjob's own first.
pub async fn answer(request: &Value) -> Option<Response> {
    let messages = request["messages"].as_array()?;
    if var("CODER").is_empty() || request["stream"] != true {
        return None;
    }
    if messages
        .iter()
        .skip(1)
        .any(|message| message["role"] == "system" || message["role"] == "developer")
    {
        return Some(refusal(
            &json!({ "message": "System message must be at the beginning." }),
        ));
    }
    note("asked", request);
    let offers = |name: &str| {
        request["tools"]
            .as_array()
            .is_some_and(|tools| tools.iter().any(|tool| tool["function"]["name"] == name))
    };
    let shell = SHELLS.into_iter().find(|(name, _)| offers(name));
    let turn = messages
        .iter()
        .filter(|message| message["role"] == "tool")
        .count();
    if var("CODER") == "full" && turn == 1 && is_first_time("refused") {
        return Some(refusal(
            &json!({ "type": "exceed_context_size_error", "n_prompt_tokens": 140_000 }),
        ));
    }

    let is_aider = messages[0]["content"].to_string().contains("file listing");
    let (deltas, finish) = match (shell, LINES.get(turn)) {
        (Some((name, parameter)), Some(line)) if !note_path("refused").exists() => {
            let arguments = json!({ parameter: format!("echo {line} >>edited.txt"), "description": "Add a line" }).to_string();
            let (start, rest) = arguments.split_at(10);
            let first = json!({ "index": 0, "id": format!("call_{line}"), "type": "function", "function": { "name": name, "arguments": start } });
            let second = json!({ "index": 0, "function": { "arguments": rest } });
            (
                [first, second].map(|piece| json!({ "tool_calls": [piece] })),
                "tool_calls",
            )
        }
        _ if is_aider => (
            ["edited.txt\n```\none\n", "two\n```\n"].map(|text| json!({ "content": text })),
            "stop",
        ),
        _ => (
            ["All", " done."].map(|text| json!({ "content": text })),
            "stop",
        ),
    };
    let is_working = var("CODER") == "1" && (shell.is_some() || is_aider);
    let dies = is_working && is_first_time("died");
    if is_working && !dies && (turn == 1 || is_aider) {
        note("waiting", "");
        wait_for_go().await;
    }

    let chunk = |choices: Value, usage: Value| json!({ "id": "c", "object": "chat.completion.chunk", "created": 1, "model": request["model"], "choices": choices, "usage": usage });
    let choice = |delta: &Value, finish: Option<&str>| {
        chunk(
            json!([{ "index": 0, "delta": delta, "finish_reason": finish }]),
            Value::Null,
        )
    };
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 102 });
    let chunks = [
        choice(&deltas[0], None),
        choice(&deltas[1], None),
        choice(&json!({}), Some(finish)),
        chunk(json!([]), usage),
    ];
    let lines = chunks
        .map(|chunk| chunk.to_string())
        .into_iter()
        .chain(["[DONE]".into()]);
    Some(events(stream::iter(lines.enumerate()).then(
        move |(at, line)| async move {
            if dies && at == 1 {
                // What has been written must reach the client first.
                tokio::time::sleep(Duration::from_millis(200)).await;
                std::process::exit(1);
            }
            format!("data: {line}\n\n").into()
        },
    )))
}
