//! What an engine sends that is no good answer is an error, in each API.

use crate::support::*;

const CHAT_ROUTES: [&str; 4] = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
];

/// The stand-in as llama.cpp, for which every other API is translated.
fn serve_translated(world: &World, options: &str) -> String {
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    world.serve_models(&format!("./m.gguf --on local {options}"))
}

fn ask(url: &str, route: &str, prompt: &str, is_streamed: bool) -> (u16, String) {
    let input = if route == "/v1/responses" {
        "input"
    } else {
        "messages"
    };
    let mut request = json!({ "model": "m", input: [{ "role": "user", "content": prompt }], "stream": is_streamed });
    if route == "/v1/messages" {
        request["max_tokens"] = 9.into();
    }
    let (status, answer) = http::post(url, route, &request);
    (
        status,
        answer.as_str().map_or(answer.to_string(), String::from),
    )
}

#[test]
fn half_a_tool_call_is_an_error_unless_the_answer_says_that_it_was_cut() {
    let world = World::local();
    let url = serve_translated(&world, "");
    let ending_with = |reason: &str| {
        let call =
            json!({ "id": "a", "function": { "name": "remove", "arguments": "{\"path\": \"/a" } });
        format!(
            "reply {}",
            json!({ "choices": [{ "message": { "tool_calls": [call] }, "finish_reason": reason }] })
        )
    };
    for (route, cut) in
        CHAT_ROUTES
            .into_iter()
            .zip(["length", "incomplete", "max_tokens", "length"])
    {
        let (status, answer) = ask(&url, route, &ending_with("tool_calls"), false);
        assert!(
            status == 502 && answer.contains("remove"),
            "{route}: {answer}"
        );

        let (status, answer) = ask(&url, route, &ending_with("length"), false);
        assert!(
            status == 200 && answer.contains(cut) && !answer.contains(r#""input":{}"#),
            "{route}: {answer}"
        );
    }
}

#[test]
fn a_success_that_holds_no_answer_is_an_error_in_the_engines_words() {
    let world = World::local();
    let url = serve_translated(&world, "--embeddings");
    for (body, words) in [
        (r#"{"error":{"message":"no memory"}}"#, "no memory"),
        (r#"{"choices":[],"data":[]}"#, "has no"),
    ] {
        let prompt = format!("reply {body}");
        let chats = CHAT_ROUTES.map(|route| ask(&url, route, &prompt, false));
        let embeddings = ["/v1/embeddings", "/api/embed"].map(|route| {
            let (status, answer) =
                http::post(&url, route, &json!({ "model": "m", "input": prompt }));
            (status, answer.to_string())
        });
        for (status, answer) in chats.into_iter().chain(embeddings) {
            assert!(status == 502 && answer.contains(words), "{status} {answer}");
        }
    }
}

#[test]
fn an_event_that_is_not_json_ends_a_translated_stream_with_an_error() {
    let world = World::local();
    let url = serve_translated(&world, "");
    let chunks = [
        r#"{"choices":[{"delta":{"content":"I do"}}]}"#,
        r#"{"choices":[{"delta":{"content":" not"#,
        r#"{"choices":[{"delta":{"content":" agree"},"finish_reason":"stop"}]}"#,
        "[DONE]",
    ];
    let prompt =
        json!({ "raw": chunks.map(|data| hex::encode(format!("data: {data}\n\n"))) }).to_string();
    for route in &CHAT_ROUTES[1..] {
        let (_, stream) = ask(&url, route, &prompt, true);
        let last_line = stream.trim_end().lines().last().unwrap();
        assert!(
            last_line.contains("\"error\"") && !stream.contains("agree"),
            "{route}: {stream}"
        );
    }
}

#[test]
fn a_tools_argument_does_not_end_a_stream_of_ollamas() {
    let world = World::local();
    let url = world.serve("--no-recover");
    let call = json!({ "function": { "name": "tick", "arguments": { "done": true } } });
    let line = json!({ "message": { "content": "", "tool_calls": [call] }, "done": false });
    let (_, stream) = http::post(
        &url,
        "/api/chat",
        &json!({ "messages": [{ "role": "user", "content": "Hi" }], "raw": [hex::encode(format!("{line}\n"))] }),
    );
    let stream = stream.as_str().map_or(stream.to_string(), String::from);
    let last: Value = serde_json::from_str(stream.lines().last().unwrap()).unwrap();
    assert!(last["error"].is_string(), "{stream}");
}

#[test]
fn an_answer_that_was_promised_to_fit_is_checked_on_any_engine() {
    let world = World::local();
    let url = world.serve("");
    let status = |(pattern, answer): (&str, &str)| {
        let schema = json!({ "type": "string", "pattern": pattern });
        let format = json!({ "type": "json_schema", "json_schema": { "name": "a", "strict": true, "schema": schema } });
        let messages = json!([{ "role": "user", "content": format!("say \"{answer}\"") }]);
        http::chat(
            &url,
            json!({ "messages": messages, "response_format": format }),
        )
        .0
    };
    let cases = [
        ("^[a-z]+$", "guest"),
        ("^[a-z]+$", "Guest"),
        ("^(?!admin)[a-z]+$", "admin"),
    ];
    assert_eq!(cases.map(status), [200, 502, 400]);
}

#[test]
fn a_chat_model_gives_no_vectors_unless_it_is_served_for_that() {
    let world = World::local();
    let url = serve_translated(&world, "");
    for route in ["/v1/embeddings", "/api/embed"] {
        let (status, answer) = http::post(&url, route, &json!({ "model": "m", "input": "cat" }));
        assert!(
            status == 400 && answer.to_string().contains("--embeddings"),
            "{answer}"
        );
    }
}
