//! What vLLM is given, with the stand-in under its name.

use std::fs;

use crate::support::hub::Hub;
use crate::support::weights::repository;
use crate::support::*;

const HERMES: &str = r#"enable_thinking <tool_call>{"name": n, "arguments": a}</tool_call>"#;

fn with_vllm() -> World {
    let world = World::local();
    world.install(&example("stand-in"), "vllm");
    world.save_model("tuned", json!({}), Some("{{ messages }}"));
    world
}

fn tools() -> Value {
    json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] })
}

#[test]
fn it_chooses_its_own_concurrency_and_memory_unless_the_user_does() {
    let world = with_vllm();
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '48G'");
    for (options, flag, admitted) in [
        ("", None, 256),
        ("--parallel 2000", Some(" --max-num-seqs 2000 "), 2000),
        ("--engine-arg=--max-num-seqs=7", Some("--max-num-seqs=7"), 7),
    ] {
        let arguments = http::engine_has(
            &world.serve_models(&format!("./tuned {options}")),
            "arguments",
        );
        assert!(
            flag.map_or(!arguments.contains("--max-num-seqs"), |flag| arguments
                .contains(flag)),
            "{arguments}"
        );
        assert!(
            !arguments.contains("--gpu-memory-utilization"),
            "{arguments}"
        );
        assert_eq!(world.status()["models"][0]["parallel"], admitted);
        world.llmjob("stop").ok();
    }
}

#[test]
fn the_path_of_its_model_and_its_cache_last_between_jobs() {
    let world = with_vllm();
    let [first, second] = [(); 2].map(|()| {
        let url = world.serve_models("./tuned");
        let env = http::engine_has(&url, "env");
        let cache = env
            .split(' ')
            .find(|pair| pair.starts_with("VLLM_CACHE_ROOT="))
            .unwrap()
            .to_owned();
        let folder = world.status()["models"][0]["engine_arguments"][2]
            .as_str()
            .unwrap()
            .to_owned();
        world.llmjob("stop").ok();
        (folder, cache)
    });
    assert_eq!(first, second);
    assert!(fs::exists(format!("{}/config.json", first.0)).unwrap());
    assert_has(&first.1, &["llmjob/store/"]);
}

#[test]
fn tools_get_the_familys_parser_or_a_refusal_that_names_the_flag() {
    let world = with_vllm();
    world.save_model("qwen", json!({ "model_type": "qwen3" }), Some(HERMES));
    let url = world.serve_models("./qwen");
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "],
    );
    assert_eq!(http::chat(&url, tools()).0, 200);
    assert_eq!(
        http::post(&url, "/tokenize", &json!({ "prompt": "Hi" })).0,
        200
    );
    world.llmjob("stop").ok();

    let url = world.serve_models("./tuned");
    let (status, refusal) = http::chat(&url, tools());
    assert!(
        status == 400
            && refusal
                .to_string()
                .contains("--engine-arg=--tool-call-parser="),
        "{refusal}"
    );
    world.llmjob("stop").ok();
    let url = world.serve_models("./tuned --engine-arg=--tool-call-parser=hermes");
    assert_has(
        &http::engine_has(&url, "arguments"),
        &["--enable-auto-tool-choice"],
    );
    assert_eq!(http::chat(&url, tools()).0, 200);
}

#[test]
fn on_slurm_a_large_model_gets_a_count_of_gpus_that_divides_its_heads() {
    let world = World::slurm();
    world.install(&example("stand-in"), "vllm");
    for (name, bytes) in repository(
        json!({ "hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64 }),
        Some("{{ messages }}"),
    ) {
        world.write(&format!("notes/large/{name}"), bytes);
    }
    let weights = fs::File::options()
        .write(true)
        .open(world.path("notes/large/model.safetensors"));
    weights.unwrap().set_len(110 << 30).unwrap();
    world.configure("[profiles.'slurm:cluster']\ngpu-memory = '48G'");
    let url = world.serve_models(&format!(
        "{} {} --mem 1G",
        world.path("notes/large"),
        world.target
    ));
    assert_eq!(world.status()["jobs"][0]["gpus"], 4);
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --tensor-parallel-size 4 "],
    );
}

#[test]
fn a_catalogue_name_gets_its_safetensors() {
    let mut world = with_vllm();
    let hub = Hub::serving(&mut world);
    let files = repository(json!({}), Some(HERMES));
    hub.repository(
        "Qwen/Qwen3-4B-Instruct-2507",
        &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
    );
    http::assert_answers(&world.serve_models("qwen3:4b --engine vllm"));
    assert_eq!(
        world.status()["models"][0]["source"],
        "hf:Qwen/Qwen3-4B-Instruct-2507:safetensors"
    );
}

#[test]
fn a_large_batch_on_another_engine_mentions_it() {
    let world = with_vllm();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    for (model, lines, is_mentioned) in [
        ("m.gguf", 1000, true),
        ("m.gguf", 10, false),
        ("./tuned", 1000, false),
    ] {
        let line = |id| {
            json!({ "custom_id": format!("{id}"), "method": "POST", "url": "/v1/chat/completions", "body": http::request(json!({})) }).to_string() + "\n"
        };
        world.write("home/in.jsonl", (0..lines).map(line).collect::<String>());
        fs::remove_file(world.path("home/out.jsonl")).ok();
        let outcome = world
            .llmjob(&format!("batch in.jsonl {model} --output out.jsonl"))
            .outcome();
        assert_eq!(
            (outcome.code, outcome.stderr.contains("--engine vllm")),
            (Some(0), is_mentioned),
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn a_route_that_only_it_has_is_refused_with_its_name_on_another_engine() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    let url = world.serve_models("./m.gguf");
    for route in ["/v2/rerank", "/score", "/classify", "/pooling"] {
        let (status, refusal) = http::post(&url, route, &json!({ "model": "m" }));
        assert_eq!(status, 404);
        assert_has(&refusal.to_string(), &[route, "use --engine vllm"]);
    }
}

#[test]
fn a_table_names_the_commit_and_the_digest_of_a_hubs_safetensors() {
    let mut world = with_vllm();
    let hub = Hub::serving(&mut world);
    let files = repository(json!({}), Some("{{ messages }}"));
    hub.repository(
        "lab/m",
        &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
    );
    let commit = "c0ffee".repeat(7)[..40].to_owned();
    hub.put(
        "/api/models/lab/m/revision/main",
        json!({ "sha": commit }).to_string(),
    );
    world.write("home/in.csv", "text\nsay a\n");
    world
        .llmjob("batch in.csv -o out.csv hf:lab/m --engine vllm --on local --prompt {text}")
        .ok();
    let about: Value = serde_json::from_str(&world.read("home/out.csv.about.json")).unwrap();
    assert_eq!(about["answered_by"][0]["revision"], commit);
    assert!(
        about["answered_by"][0]["digest"]
            .as_str()
            .unwrap()
            .starts_with("sha256:"),
        "{about}"
    );
}
