//! A system message after a chat's first, for a template that refuses it, drops it or moves it to the start.
//!
//! Its text joins a neighbouring message instead. Which one depends on no later turn, so each turn's prompt still starts
//! with the one before it, and is found in the engine's cache.

use serde_json::{Value, json};

use super::tools::append;
use super::{items, put, text};

pub(super) fn is_system(role: &str) -> bool {
    role == "system" || role == "developer"
}

fn text_of(message: &Value) -> String {
    let content = &message["content"];
    let parts = items(content).iter().map(|part| text(&part["text"]));
    Vec::from_iter(content.as_str().into_iter().chain(parts)).join("\n")
}

fn prepend(message: &mut Value, earlier: &str) {
    match message.get_mut("content") {
        Some(Value::Array(parts)) => parts.insert(0, json!({ "type": "text", "text": earlier })),
        Some(Value::String(text)) => *text = format!("{earlier}\n\n{text}"),
        _ => put(message, "content", earlier),
    }
}

pub(super) fn fold(messages: Vec<Value>) -> Vec<Value> {
    let as_user = |notes: Vec<String>| json!({ "role": "user", "content": notes.join("\n\n") });
    let mut folded: Vec<Value> = Vec::new();
    // Those that follow the assistant's message, which they must not become a part of.
    let mut waiting = Vec::new();
    for mut message in messages {
        let role = text(&message["role"]);
        if let Some(previous) = folded.last_mut().filter(|_| is_system(role)) {
            let note = format!("<system>\n{}\n</system>", text_of(&message));
            match text(&previous["role"]) {
                "assistant" => waiting.push(note),
                role if is_system(role) => append(previous, &text_of(&message)),
                _ => append(previous, &note),
            }
            continue;
        }
        let notes = std::mem::take(&mut waiting);
        if !notes.is_empty() {
            if role == "assistant" {
                folded.push(as_user(notes));
            } else {
                prepend(&mut message, &notes.join("\n\n"));
            }
        }
        folded.push(message);
    }
    if !waiting.is_empty() {
        folded.push(as_user(waiting));
    }
    folded
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(turns: &str) -> String {
        let message = |turn: &str| {
            let (role, content) = turn.split_once(':').unwrap();
            json!({ "role": role, "content": content })
        };
        let turn =
            |message: &Value| format!("{}:{}", text(&message["role"]), text(&message["content"]));
        let messages = fold(turns.split(' ').map(message).collect());
        Vec::from_iter(messages.iter().map(turn))
            .join(" ")
            .replace('\n', "")
    }

    #[test]
    fn each_joins_a_neighbour_that_is_not_the_assistants() {
        for (given, expected) in [
            ("system:a developer:b user:c", "system:ab user:c"),
            ("user:a system:b", "user:a<system>b</system>"),
            (
                "assistant:a tool:b system:c",
                "assistant:a tool:b<system>c</system>",
            ),
            (
                "assistant:a system:b user:c",
                "assistant:a user:<system>b</system>c",
            ),
            (
                "assistant:a system:b",
                "assistant:a user:<system>b</system>",
            ),
            (
                "assistant:a system:b assistant:c",
                "assistant:a user:<system>b</system> assistant:c",
            ),
        ] {
            assert_eq!(folded(given), expected);
        }
    }

    #[test]
    fn a_later_turn_leaves_the_earlier_ones_as_they_were() {
        let turns = [
            "system:a",
            "user:b",
            "system:c",
            "assistant:d",
            "system:e",
            "tool:f",
            "system:g",
            "assistant:h",
        ];
        let whole = folded(&turns.join(" "));
        for before_answer in [3, 7] {
            assert!(whole.starts_with(&folded(&turns[..before_answer].join(" "))));
        }
    }
}
