//! Modelfiles, templates, adapters and folders, on llama-server and Ollama themselves.

use std::fs;

use crate::support::hub::Hub;
use crate::support::weights::spoiling_gguf_adapter;
use crate::support::*;

const SMALL: &str = "--context 256 --parallel 1 --cpus 1";

/// From the test model's own repository.
fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(testbed(&format!("models/chat/{name}"))).unwrap()).unwrap()
}

fn ask(question: &str) -> Value {
    json!({ "messages": [{ "role": "user", "content": question }], "max_tokens": 12 })
}

#[test]
#[ignore = "scripts/test --full"]
fn all_of_a_modelfile_takes_effect_on_either_engine() {
    let mut world = World::local();
    let _turn = engine_turn();
    let hub = Hub::serving(&mut world);
    let weights = fs::read(testbed("models/chat.gguf")).unwrap();
    let system = "You are a parrot called Captain Flint.";
    let earlier = json!([{ "role": "user", "content": "Hello." }, { "role": "assistant", "content": "Squawk!" }]);
    let layers: [(&str, &[u8]); 4] = [
        ("model", &weights),
        ("system", system.as_bytes()),
        ("messages", &earlier.to_string().into_bytes()),
        ("params", br#"{"temperature": 0, "stop": [" is"]}"#),
    ];
    hub.ollama_model("parrot", "latest", &layers);
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
        let url = world.serve_models(&format!(
            "parrot plain={} --engine {engine} {SMALL}",
            testbed("models/chat.gguf")
        ));
        for question in ["What is the capital of France?", "Invent a word."] {
            let question = json!({ "role": "user", "content": question });
            let reply = |request: Value| http::post(&url, "/v1/chat/completions", &request).1;
            let got = reply(json!({ "model": "parrot", "messages": [question], "max_tokens": 12 }));
            let messages =
                json!([{ "role": "system", "content": system }, earlier[0], earlier[1], question]);
            let expected = reply(
                json!({ "model": "plain", "messages": messages, "max_tokens": 12, "temperature": 0, "stop": [" is"] }),
            );
            for pointer in ["/choices/0/message/content", "/usage/prompt_tokens"] {
                assert_eq!(
                    got.pointer(pointer).unwrap(),
                    expected.pointer(pointer).unwrap(),
                    "{engine}"
                );
            }
        }
        let own_system =
            json!([{ "role": "system", "content": "Hi" }, { "role": "user", "content": "Hi" }]);
        let prompt_tokens = |messages: Value| {
            http::chat(&url, json!({ "model": "parrot", "messages": messages })).1["usage"]["prompt_tokens"].as_u64().unwrap()
        };
        assert!(
            prompt_tokens(own_system.clone()) < prompt_tokens(json!([own_system[1]])),
            "{engine}"
        );
        for (path, field, limit) in [
            ("/v1/responses", "input", "max_output_tokens"),
            ("/v1/messages", "messages", "max_tokens"),
        ] {
            let (status, reply) = http::post(
                &url,
                path,
                &json!({ "model": "parrot", field: [own_system[1]], limit: 2 }),
            );
            let usage = |name: &str| reply["usage"][name].as_u64().unwrap_or(0);
            assert_eq!(
                (
                    status,
                    usage("input_tokens") + usage("cache_read_input_tokens")
                ),
                (200, prompt_tokens(json!([own_system[1]]))),
                "{engine} {path}: {reply}"
            );
        }
        world.llmjob("stop").ok();
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn an_adapter_changes_only_the_requests_that_name_it() {
    let world = World::local();
    let _turn = engine_turn();
    world.write("home/a,b:c.gguf", spoiling_gguf_adapter());
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
        let url = world.serve_models(&format!(
            "{} --lora spoilt=./a,b:c.gguf --engine {engine} {SMALL}",
            testbed("models/chat.gguf")
        ));
        let knows_paris = |model: &str| {
            let mut request = ask("What is the capital of France?");
            request["model"] = model.into();
            http::content(&url, request).contains("Paris")
        };
        assert_eq!(
            ["chat", "spoilt", "chat"].map(knows_paris),
            [true, false, true],
            "{engine}"
        );
        assert!(!knows_paris("spoilt"));
        let mut request = http::request(ask("What is the capital of France?"));
        request["model"] = "chat".into();
        assert_has(
            &http::post(&url, "/v1/messages", &request).1.to_string(),
            &["Paris"],
        );
        assert_eq!(
            http::post(
                &url,
                "/tokenize",
                &json!({ "model": "chat", "content": "Hi" })
            )
            .1["tokens"]
                .is_array(),
            engine == "llamacpp"
        );
        world.llmjob("stop").ok();
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn an_old_ollama_gets_a_models_own_template_or_is_not_given_the_model() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("ollama");
    let save_with = |source: &str| {
        let mut weights = fs::read(testbed("models/chat.gguf")).unwrap();
        let tokenizer = read_json("tokenizer_config.json");
        let template = tokenizer["chat_template"].as_str().unwrap();
        let start = memchr::memmem::find(&weights, template.as_bytes()).unwrap();
        let padded = format!(
            "{source}{{#{}#}}",
            " ".repeat(template.len() - source.len() - 4)
        );
        weights.splice(start..start + template.len(), padded.bytes());
        world.write("home/m.gguf", weights);
    };

    save_with("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}");
    world
        .llmjob("serve m.gguf --no-install --port auto")
        .fails(1, &["Ollama 0.24.0", "would be lost"]);
    assert_eq!(world.status()["jobs"], json!([]));

    save_with("{% for m in messages %}{{ m.content }} {{ m.content }}{{ eos_token }}{% endfor %}");
    let url = world.serve_models(&format!("m.gguf --no-install {SMALL}"));
    assert_eq!(
        http::chat(&url, ask("Hello world")).1["usage"]["prompt_tokens"],
        5
    );
}

/// Transformers 5 puts the template in a file of its own, and the positions' settings under a new key.
#[test]
#[ignore = "scripts/test --full"]
fn a_fine_tune_is_converted_once_with_its_template_and_left_as_it_was() {
    let world = World::local();
    let _turn = engine_turn();
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
    }
    let mut config = read_json("config.json");
    let mut tokenizer = read_json("tokenizer_config.json");
    let theta = config.as_object_mut().unwrap().remove("rope_theta");
    config["rope_parameters"] = json!({ "rope_theta": theta, "rope_type": "default" });
    let template = tokenizer
        .as_object_mut()
        .unwrap()
        .remove("chat_template")
        .unwrap();
    world.write("home/tuned-v1.5/config.json", config.to_string());
    world.write(
        "home/tuned-v1.5/tokenizer_config.json",
        tokenizer.to_string(),
    );
    world.write(
        "home/tuned-v1.5/chat_template.jinja",
        template.as_str().unwrap(),
    );
    for name in ["model.safetensors", "tokenizer.json"] {
        std::os::unix::fs::symlink(
            testbed(&format!("models/chat/{name}")),
            world.path(&format!("home/tuned-v1.5/{name}")),
        )
        .unwrap();
    }
    for is_first in [true, false] {
        let outcome = world
            .llmjob(&format!("serve ./tuned-v1.5 {SMALL} --port auto --detach"))
            .outcome();
        assert_eq!(
            (outcome.code, outcome.stderr.contains("converting")),
            (Some(0), is_first),
            "{}",
            outcome.stderr
        );
        let mut request = ask("What is the capital of France?");
        request["model"] = "tuned-v1.5".into();
        assert_has(&http::content(outcome.stdout.trim(), request), &["Paris"]);
        assert_has(
            &world.llmjob("logs").ok(),
            &["freq_base_train       = 100000.0"],
        );
        world.llmjob("stop").ok();
    }
    assert_eq!(
        fs::read_dir(world.path("home/tuned-v1.5")).unwrap().count(),
        5
    );
}
