//! What a client meets first: base URLs, names, encodings, variables, and a refusal's words.

use std::io::Write;

use crate::support::*;

/// The stand-in in the place of llama-server, whose table then applies.
fn serve_as_llamacpp(world: &World, options: &str) -> String {
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    world.serve_models(&format!("m.gguf --on local --context 2k {options}"))
}

#[test]
fn a_base_url_works_with_v1_twice_or_not_at_all_and_the_ready_line_names_the_model() {
    let world = World::local();
    let url = world.serve("");
    for path in [
        "/chat/completions",
        "/v1/v1/chat/completions",
        "/v1//chat/completions/?a=b",
    ] {
        let (status, answer) =
            http::post(&url, path, &http::request(json!({ "model": "M:latest" })));
        assert_eq!(
            (status, &answer["choices"][0]["message"]["content"]),
            (200, &json!(" 0 1 2")),
            "{path}"
        );
    }
    assert_eq!(http::get(&url, "/models").1["data"][0]["id"], "m");
    assert_eq!(http::get(&url, "/v1/api/tags").1["models"][0]["name"], "m");
    assert_has(world.status()["detail"].as_str().unwrap(), &[", model m"]);
}

#[test]
fn a_compressed_body_is_read_within_the_same_limits() {
    let world = World::local();
    let url = world.serve("");
    let post = |encoding, body: &[u8]| {
        let headers = [
            ("content-encoding", encoding),
            ("content-type", "application/json"),
        ];
        http::read(http::send(
            "POST",
            &url,
            "/v1/chat/completions",
            &headers,
            body,
        ))
    };
    let request = http::request(json!({})).to_string();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(request.as_bytes()).unwrap();
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    assert_eq!(post("gzip", &gzip.finish().unwrap()).0, 200);
    assert_eq!(post("zstd", &zstd(request.as_bytes())).0, 200);
    assert_eq!(post("zstd", &zstd(&vec![b' '; 65 << 20])).0, 413);
    assert_eq!(post("br", b"{}").0, 415);
    let (status, error) = post("gzip", request.as_bytes());
    assert!(
        status == 400 && error.to_string().contains("Content-Encoding"),
        "{error}"
    );
}

#[test]
fn text_that_was_cut_inside_an_emoji_is_served_also_in_a_batch() {
    let world = World::local();
    let url = world.serve("");
    let body = br#"{"messages": [{"role": "user", "content": "Hello \ud83d"}], "max_tokens": 2}"#;
    let json = [("content-type", "application/json")];
    assert_eq!(
        http::send("POST", &url, "/v1/chat/completions", &json, body).status(),
        200
    );
    world.write(
        "home/in.jsonl",
        br#"{"prompt": "Hello \ud83d", "max_tokens": 2}"#,
    );
    world
        .llmjob("batch in.jsonl -o out.jsonl --endpoint m")
        .ok();
    assert_has(&world.read("home/out.jsonl"), &[" 0 1"]);
}

#[test]
fn an_origin_with_a_star_lets_in_web_views_and_nothing_else() {
    let world = World::local();
    let url =
        world.serve("--allow-origin 'vscode-webview://*' --allow-origin 'https://*.example.org'");
    let status =
        |origin| http::send("GET", &url, "/v1/models", &[("origin", origin)], b"").status();
    assert_eq!(
        ["vscode-webview://0a1b", "https://a.example.org"].map(status),
        [200; 2]
    );
    assert_eq!(
        ["https://example.com", "https://a.example.org.com", "null"].map(status),
        [403; 3]
    );
}

#[test]
fn env_sets_each_clients_variables_but_those_that_are_kept() {
    let world = World::local();
    let url = world.serve("");
    let root = url.trim_end_matches("/v1");
    let ours = world.llmjob("env --json").json();
    assert_eq!(
        [
            "OPENAI_API_BASE",
            "OLLAMA_HOST",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_API_KEY"
        ]
        .map(|name| &ours[name]),
        [
            &json!(url),
            &json!(root),
            &json!(root),
            &ours["OPENAI_API_KEY"]
        ]
    );
    for name in ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"] {
        assert_eq!(world.llmjob("env --json").env(name, "theirs").json(), ours);
        let printed = world.llmjob(&format!("env --keep-env {name}")).ok();
        assert!(!printed.contains(name), "{printed}");
    }
    let earlier = ours
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| (name, value.as_str().unwrap()));
    assert_eq!(world.llmjob("env --json").envs(earlier).json(), ours);
}

#[test]
fn an_upload_goes_to_the_model_that_its_form_names() {
    let world = World::local();
    let url = world.serve_models("a b --command 'stand-in --port {port}' --on local");
    let form = "--x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\nRIFF\r\n\
                --x\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nb\r\n--x--\r\n";
    let kind = [("content-type", "multipart/form-data; boundary=x")];
    http::send(
        "POST",
        &url,
        "/v1/audio/transcriptions",
        &kind,
        form.as_bytes(),
    );
    wait_until("the request's line", || {
        world
            .llmjob("logs --requests")
            .ok()
            .contains("transcriptions model=b ")
    });
}

#[test]
fn a_refusal_names_the_field_and_an_engine_and_wakes_nothing() {
    let world = World::local();
    let url = serve_as_llamacpp(&world, "--for 1h --idle 2s");
    assert_eq!(
        http::get(&url, "/v1/models").1["data"][0]["max_model_len"],
        2048
    );
    world.wait_for("idle");
    let (status, answer) = http::chat(&url, json!({ "min_tokens": 5 }));
    assert_eq!(
        (status, &answer["error"]["param"]),
        (400, &json!("min_tokens"))
    );
    assert_has(
        &answer.to_string(),
        &[
            "llama.cpp cannot obey `min_tokens`; --engine vllm would",
            "--lenient",
        ],
    );
    let shown = http::post(&url, "/api/show", &json!({ "model": "", "name": "m" })).1;
    assert_eq!(shown["model_info"]["llama.context_length"], 2048);
    let error = http::post(&url, "/api/pull", &json!({})).1;
    assert_has(error["error"].as_str().unwrap(), &["llmjob set"]);
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 1);
}

#[test]
fn lenient_answers_all_the_same_and_warns_once_for_each_field() {
    let world = World::local();
    let url = serve_as_llamacpp(&world, "--lenient");
    for fields in [
        json!({ "min_tokens": 5 }),
        json!({ "min_tokens": 6, "audio": { "voice": "a" } }),
    ] {
        assert_eq!(http::content(&url, fields), " 0 1 2");
    }
    let warnings = wait_for("the warnings", || {
        Some(world.status()["warnings"].to_string()).filter(|text| text.contains("`audio`"))
    });
    assert_eq!(warnings.matches("`min_tokens`").count(), 1, "{warnings}");
}

#[test]
fn a_translated_stream_is_recovered_like_any_other() {
    let world = World::local();
    let url = serve_as_llamacpp(&world, &format!("--env NOTES={}", world.path("notes")));
    let request = json!({ "input": "Hi", "max_output_tokens": 30, "stream": true, "temperature": 0, "hold_after": 15 });
    let mut stream = http::events(http::open(&url, "/v1/responses", &request));
    let mut events: Vec<_> = stream.by_ref().take(8).collect();
    world.kill("-9", |line| {
        line.split(' ').next().unwrap().ends_with("/llama-server")
    });
    world.write("notes/go", "");
    events.extend(stream);
    let last = &events.last().unwrap()["response"];
    assert_eq!(last["output"][0]["content"][0]["text"], http::counting(30));
    assert_eq!(
        (&last["status"], &last["usage"]["output_tokens"]),
        (&json!("incomplete"), &json!(30))
    );
    assert_eq!(world.status()["models"][0]["counts"]["recoveries"], 1);
}
