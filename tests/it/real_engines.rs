//! llama-server and Ollama themselves, on this machine.

use std::fs;

use crate::support::hub::Hub;
use crate::support::*;

fn serve(world: &World, options: &str) -> String {
    world
        .llmjob(&format!(
            "serve {} --port auto --cpus 1 --detach {options}",
            testbed("models/chat.gguf")
        ))
        .ok()
}

fn is_engine(line: &str) -> bool {
    let program = line.split(' ').next().unwrap();
    program.ends_with("/llama-server") || program.ends_with("/ollama")
}

fn every_route_works_and_a_long_prompt_is_a_400(engine: &str) {
    let world = World::local();
    let _turn = engine_turn();
    world.provide(engine);
    let url = serve(
        &world,
        &format!(
            "{} --context 256 --parallel 2",
            testbed("models/embed.gguf")
        ),
    );
    world.assert_sdk_works(&url);
    let long = "word ".repeat(400);
    let message = |text: &str| json!([{ "role": "user", "content": text }]);
    let requests = |text: &str| {
        [
            (
                "/v1/chat/completions",
                json!({ "model": "chat", "messages": message(text), "max_tokens": 2 }),
            ),
            (
                "/v1/completions",
                json!({ "model": "chat", "prompt": text, "max_tokens": 2 }),
            ),
            (
                "/v1/messages",
                json!({ "model": "chat", "messages": message(text), "max_tokens": 2 }),
            ),
            (
                "/v1/responses",
                json!({ "model": "chat", "input": text, "max_output_tokens": 2 }),
            ),
            ("/v1/embeddings", json!({ "model": "embed", "input": text })),
        ]
    };
    for (path, request) in requests(&long) {
        let (status, reply) = http::post(&url, path, &request);
        assert!(
            status == 400 && reply.to_string().contains("256"),
            "{path}: {status} {reply}"
        );
    }
    // This is more bytes than the context has tokens, and yet it fits.
    for (path, mut request) in requests(&long[..500]) {
        request["stream"] = (path != "/v1/embeddings").into();
        let (status, reply) = http::post(&url, path, &request);
        assert!(
            status == 200 && !reply.to_string().contains("engine_failed"),
            "{path}: {status} {reply}"
        );
    }
    let chat = |fields| http::post(&url, "/v1/chat/completions", &fields);
    let limited = chat(
        json!({ "model": "chat", "messages": message("Tell a story."), "max_completion_tokens": 2 }),
    );
    assert_eq!(limited.1["usage"]["completion_tokens"], 2);
    let (status, two) =
        chat(json!({ "model": "chat", "messages": message("Hi"), "max_tokens": 2, "n": 2 }));
    assert!(status == 200 && two["choices"][1]["index"] == 1, "{two}");
    assert_eq!(two["usage"]["completion_tokens"], 4);
    let digest = format!(
        "sha256:{}",
        hub::sha256(&fs::read(testbed("models/chat.gguf")).unwrap())
    );
    let status = wait_for("the digest", || {
        Some(world.status()).filter(|status| status["models"][0]["digest"] == digest)
    });
    assert!(
        status["models"][0]["engine"] == engine
            && status["models"][0]["engine_version"].is_string(),
        "{status:#}"
    );
    assert_eq!(status["jobs"].as_array().unwrap().len(), 1);
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn llamacpp_answers_on_every_route() {
    every_route_works_and_a_long_prompt_is_a_400("llamacpp");
}

#[test]
fn ollama_answers_on_every_route() {
    every_route_works_and_a_long_prompt_is_a_400("ollama");
}

/// Returns how many of the streams came out as they do without a kill.
fn streams_survive_kills(engine: &str, kills: usize) -> usize {
    let world = World::local();
    let _turn = engine_turn();
    world.provide(engine);
    let url = serve(&world, "--context 256 --parallel 1");
    assert_has(&world.llmjob("logs").ok(), &["be continued"]);
    let topics = ["the sea", "bread", "trains", "winter", "music"];
    let fields = |round: usize| {
        let question = json!([{ "role": "user", "content": format!("Tell me all about {}.", topics[round % 5]) }]);
        json!({ "messages": question, "max_tokens": 40, "stream_options": { "include_usage": true } })
    };
    let calm: Vec<Vec<_>> = (0..kills.min(5))
        .map(|round| http::stream(&url, fields(round)).collect())
        .collect();
    let mut equal = 0;
    for round in 0..kills {
        let mut stream = http::stream(&url, fields(round));
        let mut events: Vec<_> = stream.by_ref().take(2 + round).collect();
        // Of Ollama, the runner and the server die in turn.
        world.kill("-9", |line| {
            is_engine(line) && (engine != "ollama" || line.contains(" runner ") == (round % 2 == 0))
        });
        events.extend(stream);
        let text = http::whole(&events);
        let calm = &calm[round % 5];
        assert_eq!(
            text.matches(&text[..30]).count(),
            http::whole(calm).matches(&text[..30]).count().max(1),
            "it repeats itself: {text}"
        );
        if text == http::whole(calm) {
            let usage = |events: &[Value]| {
                ["prompt_tokens", "completion_tokens"]
                    .map(|name| events[events.len() - 2]["usage"][name].clone())
            };
            assert_eq!(usage(&events), usage(calm));
            equal += 1;
        }
    }
    println!("{engine}: {equal} of {kills} equal the uninterrupted text");
    equal
}

#[test]
fn streams_survive_three_kills() {
    for engine in ["llamacpp", "ollama"] {
        assert!(streams_survive_kills(engine, 3) >= 2);
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn streams_survive_twenty_kills() {
    for engine in ["llamacpp", "ollama"] {
        assert!(streams_survive_kills(engine, 20) >= 17);
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn a_frozen_engine_is_restarted_under_load() {
    let _turn = engine_turn();
    for engine in ["llamacpp", "ollama"] {
        let world = World::local();
        world.provide(engine);
        let url = serve(&world, "--context 256 --parallel 2 --stall 6s");
        world.under_load(&url, false, || {
            world.kill("-STOP", |line| {
                is_engine(line) && !line.contains("ollama serve")
            });
            wait_until("the restart", || {
                world.llmjob("logs").ok().matches("chat is ready").count() == 2
            });
        });
        assert_eq!(
            world
                .llmjob("logs")
                .ok()
                .matches("made no progress")
                .count(),
            1
        );
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn the_estimate_is_within_a_tenth_of_the_buffers_that_llama_server_reports() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    for context in [512, 2048, 8192] {
        let stderr = world
            .llmjob(&format!(
                "serve {} --port auto --detach --parallel 2 --context {context}",
                testbed("models/chat.gguf")
            ))
            .outcome()
            .stderr;
        let mebibytes = |line: &str| {
            line.rsplit_once('=')
                .unwrap()
                .1
                .trim()
                .strip_suffix(" MiB")
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        let estimate = mebibytes(
            stderr
                .lines()
                .find(|line| line.contains("KV cache"))
                .unwrap(),
        );
        let reported: f64 = world
            .llmjob("logs")
            .ok()
            .lines()
            .filter(|line| line.contains(" buffer size = "))
            .map(mebibytes)
            .sum();
        println!("context {context}: estimated {estimate} MiB, reported {reported:.1} MiB");
        assert!((estimate / reported - 1.0).abs() < 0.1);
        world.llmjob("stop").ok();
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn a_model_from_ollamas_registry_is_one_file_for_both_engines_and_keeps_its_recipe() {
    let mut world = World::local();
    let _turn = engine_turn();
    let hub = Hub::serving(&mut world);
    let weights = fs::read(testbed("models/chat.gguf")).unwrap();
    let template = b"{{ range .Messages }}{{ .Content }}{{ end }}";
    hub.ollama_model(
        "tiny",
        "q8",
        &[
            ("model", &weights),
            ("template", template),
            ("params", br#"{"stop": ["3"]}"#),
            ("license", b"MIT"),
        ],
    );
    let mut paths = Vec::new();
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
        let url = world
            .llmjob(&format!(
                "serve ollama:tiny:q8 --engine {engine} --context 256 --cpus 1 --port auto --detach"
            ))
            .ok();
        paths.push(world.status()["models"][0]["path"].clone());
        if engine == "ollama" {
            let request = json!({ "model": "ollama:tiny:q8", "messages": [{ "role": "user", "content": "1, 2, 1, 2, 1," }], "options": { "num_predict": 4 }, "keep_alive": 0 });
            assert_has(
                http::post(&url, "/api/chat", &request).1.as_str().unwrap(),
                &["\"done\":true"],
            );
            assert_has(
                &http::post(&url, "/api/show", &json!({ "model": "ollama:tiny:q8" }))
                    .1
                    .to_string(),
                &["range .Messages", "stop"],
            );
            let unloads_at = http::get(&url, "/api/ps").1["models"][0]["expires_at"]
                .as_str()
                .unwrap()
                .to_owned();
            assert!(
                unloads_at.as_str() > "2200",
                "an idle model is dropped at {unloads_at}"
            );
            assert_eq!(
                http::get(&url, "/api/tags").1["models"][0]["name"],
                "ollama:tiny:q8"
            );
        }
        world.llmjob("stop").ok();
    }
    assert_eq!(paths[0], paths[1]);
}

#[test]
fn a_program_that_embeds_the_library_is_its_own_agent() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.configure("[profiles.local]\ncontext = 256\ncpus = 1");
    assert_has(
        &world
            .command(example("embed"))
            .arg(testbed("models/chat.gguf"))
            .ok(),
        &["Paris"],
    );
    world.assert_ended("stopped");
}
