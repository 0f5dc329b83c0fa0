//! A plain HTTP client, and answers as a client reads them.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

pub type Response = ureq::http::Response<ureq::Body>;

pub fn address(url: &str) -> &str {
    url.trim_start_matches("http://").split('/').next().unwrap()
}

pub fn send(
    method: &str,
    url: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Response {
    let timeout = Some(std::time::Duration::from_secs(180));
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .timeout_global(timeout)
        .build()
        .new_agent();
    let request = ureq::http::Request::builder()
        .method(method)
        .uri(format!("http://{}{path}", address(url)));
    let request = headers.iter().fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    if method == "POST" {
        agent.run(request.body(body).unwrap())
    } else {
        agent.run(request.body(()).unwrap())
    }
    .unwrap()
}

pub fn read(mut response: Response) -> (u16, Value) {
    let text = response.body_mut().read_to_string().unwrap();
    (
        response.status().as_u16(),
        serde_json::from_str(&text).unwrap_or(text.into()),
    )
}

pub fn get(url: &str, path: &str) -> (u16, Value) {
    read(send("GET", url, path, &[], b""))
}

pub fn open(url: &str, path: &str, body: &Value) -> Response {
    send(
        "POST",
        url,
        path,
        &[("content-type", "application/json")],
        body.to_string().as_bytes(),
    )
}

pub fn post(url: &str, path: &str, body: &Value) -> (u16, Value) {
    read(open(url, path, body))
}

/// A chat request with these fields added or replaced.
pub fn request(fields: Value) -> Value {
    let mut request = json!({ "messages": [{ "role": "user", "content": "Hi" }], "temperature": 0, "max_tokens": 3 });
    request
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    request
}

pub fn chat(url: &str, fields: Value) -> (u16, Value) {
    post(url, "/v1/chat/completions", &request(fields))
}

/// What a chat is answered with.
#[track_caller]
pub fn content(url: &str, fields: Value) -> String {
    let (status, reply) = chat(url, fields);
    assert_eq!(status, 200, "{reply}");
    reply["choices"][0]["message"]["content"]
        .as_str()
        .unwrap()
        .into()
}

/// The stand-in's own `arguments` or `env`, with a space before and after each.
pub fn engine_has(url: &str, list: &str) -> String {
    let seen = post(url, "/v1/echo", &json!({})).1;
    let words = seen[list].as_array().unwrap().iter();
    words.fold(" ".to_owned(), |line, word| {
        line + word.as_str().unwrap() + " "
    })
}

#[track_caller]
pub fn assert_answers(url: &str) {
    let (status, reply) = chat(url, json!({}));
    assert_eq!(
        (status, &reply["choices"][0]["message"]["content"]),
        (200, &json!(" 0 1 2")),
        "{reply}"
    );
}

/// The stand-in's answer of `tokens` tokens.
pub fn counting(tokens: usize) -> String {
    (0..tokens).map(|n| format!(" {n}")).collect()
}

pub fn events(response: Response) -> impl Iterator<Item = Value> {
    assert_eq!(response.status(), 200);
    let lines = BufReader::new(response.into_body().into_reader())
        .lines()
        .map(Result::unwrap);
    lines.filter_map(|line| {
        line.strip_prefix("data: ")
            .map(|data| serde_json::from_str(data).unwrap_or(data.into()))
    })
}

pub fn stream(url: &str, mut fields: Value) -> impl Iterator<Item = Value> + use<> {
    fields["stream"] = true.into();
    events(open(url, "/v1/chat/completions", &request(fields)))
}

/// The text at `pointer` in each event's first choice, joined.
pub fn text(events: &[Value], pointer: &str) -> String {
    events
        .iter()
        .filter_map(|event| event["choices"][0].pointer(pointer)?.as_str())
        .collect()
}

/// The content of a stream that must have ended well, under one id.
#[track_caller]
pub fn whole(events: &[Value]) -> String {
    let (done, chunks) = events.split_last().unwrap();
    assert!(
        done == "[DONE]" && chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]),
        "{events:?}"
    );
    assert!(!text(events, "/finish_reason").is_empty(), "{events:?}");
    text(events, "/delta/content") + &text(events, "/text")
}
