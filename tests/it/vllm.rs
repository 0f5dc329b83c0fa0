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
fn on_slurm_it_compiles_on_the_node_and_a_later_job_finds_the_result_at_the_same_path() {
    let world = World::slurm();
    world.install(&example("stand-in"), "vllm");
    for (name, bytes) in repository(json!({}), Some("{{ messages }}")) {
        world.write(&format!("notes/tuned/{name}"), bytes);
    }
    let published = world.path("notes/store/cache");
    let [first, second] = [(); 2].map(|()| {
        let notes = world.path("notes");
        let url = world.serve_models(&format!(
            "{notes}/tuned {} --mem 1G --store {notes}/store --env COMPILES=1 --env NOTES={notes}",
            world.target
        ));
        let env = http::engine_has(&url, "env");
        let cache = env
            .split(' ')
            .find(|pair| pair.starts_with("VLLM_CACHE_ROOT="))
            .unwrap()
            .to_owned();
        let folder = world.status()["models"][0]["engine_arguments"][2].clone();
        wait_until("the cache in the store", || {
            let mut entries = fs::read_dir(&published).into_iter().flatten();
            entries.any(|entry| {
                entry
                    .unwrap()
                    .path()
                    .extension()
                    .is_some_and(|ending| ending == "zst")
            })
        });
        world.llmjob("stop").ok();
        (folder, cache)
    });
    assert_eq!(first, second);
    assert!(!first.1.contains("/store/"), "{}", first.1);
    assert_eq!(world.notes("compiled").len(), 1);
    assert_eq!(fs::read_dir(published).unwrap().count(), 1);
}

#[test]
fn on_gpus_it_takes_the_longest_context_and_its_own_threads_and_never_the_users_key() {
    let mut world = with_vllm();
    world.set("VLLM_API_KEY", "for another server");
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '48G'");
    let url = world.serve_models("./tuned");
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --max-model-len auto "],
    );
    let env = http::engine_has(&url, "env");
    assert_has(&env, &[" VLLM_ENGINE_READY_TIMEOUT_S=3600 "]);
    assert!(
        !env.contains("OMP_NUM_THREADS") && !env.contains("VLLM_API_KEY"),
        "{env}"
    );
    world.llmjob("stop").ok();
    let url = world.serve_models("./tuned --context 4096 --gpus 0");
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --max-model-len 4096 "],
    );
    assert_has(&http::engine_has(&url, "env"), &["OMP_NUM_THREADS"]);
}

#[test]
fn a_repository_without_gguf_goes_to_it_on_gpus_and_a_quantised_one_is_never_converted() {
    let mut world = with_vllm();
    let hub = Hub::serving(&mut world);
    world.install(&example("stand-in"), "llama-server");
    for (name, fields) in [
        ("o/plain", json!({})),
        (
            "o/awq",
            json!({ "quantization_config": { "quant_method": "awq" } }),
        ),
    ] {
        let files = repository(fields, Some("{{ messages }}"));
        hub.repository(
            name,
            &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
        );
    }
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '48G'");
    http::assert_answers(&world.serve_models("hf:o/plain"));
    assert_eq!(world.status()["models"][0]["engine"], "vllm");
    world.llmjob("stop").ok();
    for (options, program) in [
        ("hf:o/plain --allow-cpu", "llama-server"),
        ("hf:o/plain --gpus 0", "llama-server"),
        ("hf:o/awq --allow-cpu", "vllm"),
    ] {
        let plan = world
            .llmjob(&format!("serve {options} --port auto --dry-run"))
            .outcome();
        assert_has(
            &plan.stderr,
            &[&format!(
                "will run on {}",
                world.path(&format!("bin/{program}"))
            )],
        );
    }
}

#[test]
fn tools_get_the_familys_parser_or_a_refusal_that_names_the_flag() {
    let world = with_vllm();
    world.save_model(
        "qwen",
        json!({ "architectures": ["Qwen3ForCausalLM"] }),
        Some(HERMES),
    );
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

#[test]
fn a_text_model_that_is_sent_a_picture_is_not_said_to_need_another_engine() {
    let world = with_vllm();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    let picture =
        json!([{ "type": "image_url", "image_url": { "url": "data:image/png;base64,AAAA" } }]);
    for model in ["./tuned", "m.gguf"] {
        let url = world.serve_models(model);
        let (status, refusal) = http::chat(
            &url,
            json!({ "messages": [{ "role": "user", "content": picture }] }),
        );
        assert_eq!(status, 400, "{model}: {refusal}");
        assert_has(&refusal.to_string(), &["cannot see images"]);
        assert!(!refusal.to_string().contains("--engine"), "{refusal}");
        world.llmjob("stop").ok();
    }
}

#[test]
fn a_speech_model_gets_the_context_that_it_allows_and_is_ready_once_it_transcribes() {
    let world = with_vllm();
    let whisper = json!({ "architectures": ["WhisperForConditionalGeneration"], "max_position_embeddings": null, "max_target_positions": 448 });
    world.save_model("whisper", whisper, None);
    let url = world.serve_models("./whisper --env ONLY=/v1/audio/transcriptions");
    let model = &world.status()["models"][0];
    assert_eq!(
        (&model["context"], &model["task"]),
        (&json!(448), &json!("transcription"))
    );
    assert_has(
        &http::chat(&url, json!({})).1.to_string(),
        &["a speech model", "/v1/audio/transcriptions"],
    );
}

#[test]
fn a_command_is_ready_once_it_does_its_own_kind_of_work() {
    let world = World::local();
    for (route, task) in [
        ("/v1/audio/transcriptions", "transcription"),
        ("/v1/rerank", "reranking"),
    ] {
        world.serve(&format!("--env ONLY={route}"));
        assert_eq!(world.status()["models"][0]["task"], task);
        world.llmjob("stop").ok();
    }
}

#[test]
fn a_slow_stage_of_loading_is_named_and_an_exit_gives_its_cause() {
    let mut world = with_vllm();
    world.set("PRINT", "INFO Starting to load model /m...\n");
    let outcome = world
        .llmjob("serve ./tuned --env LOAD_MS=9000 --port auto --detach")
        .outcome();
    assert_has(
        &outcome.stderr,
        &["starting vllm: reading the weights", "ready"],
    );
    world.llmjob("stop").ok();

    let traceback = "  File \"api_server.py\", line 1\n".repeat(40);
    let cause = "(EngineCore pid=7) ValueError: There is no module named 'lm_head.x'";
    world.set("PRINT", &format!("{cause}\n{traceback}RuntimeError: Engine core initialization failed. See root cause above.\n"));
    world
        .llmjob("serve ./tuned --env CRASH=1 --port auto")
        .fails(1, &["exited with status", cause]);
}

#[test]
fn a_repositorys_code_runs_only_when_trusted_and_only_at_the_commit_that_was() {
    let mut world = with_vllm();
    let hub = Hub::serving(&mut world);
    let mut files = repository(
        json!({ "auto_map": { "AutoConfig": "own.Config" } }),
        Some("{{ messages }}"),
    );
    files.push(("own.py", b"trusted".into()));
    let publish = |files: &[(&str, Vec<u8>)]| {
        hub.repository(
            "lab/m",
            &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
        )
    };
    publish(&files);
    world
        .llmjob("serve hf:lab/m --trust-remote-code")
        .fails(1, &["cannot tell which commit", "hf:lab/m@COMMIT"]);
    world
        .llmjob("serve hf:lab/m --trust-remote-code --engine llamacpp")
        .fails(2, &["only for vLLM"]);

    let commit = "c0ffee".repeat(7)[..40].to_owned();
    hub.put(
        "/api/models/lab/m/revision/main",
        json!({ "sha": commit }).to_string(),
    );
    let url = world.serve_models("hf:lab/m --engine vllm");
    assert!(!http::engine_has(&url, "arguments").contains("--trust-remote-code"));
    world.llmjob("stop").ok();

    let url = world.serve_models("hf:lab/m --trust-remote-code --for 10m --idle 1s");
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --trust-remote-code "],
    );
    world.wait_for("idle");

    // The branch moves on, and a purge takes the stored copy.
    let published = hub.contents().files.clone();
    for (path, bytes) in published {
        hub.put(&path.replace("/main", &format!("/{commit}")), bytes);
    }
    files.last_mut().unwrap().1 = b"pushed later".into();
    publish(&files);
    hub.put(
        "/api/models/lab/m/revision/main",
        json!({ "sha": "0".repeat(40) }).to_string(),
    );
    fs::remove_dir_all(world.path("home/.local/share/llmjob/store/sha256")).unwrap();

    http::assert_answers(&url);
    let folder = world.status()["models"][0]["engine_arguments"][2]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        fs::read_to_string(format!("{folder}/own.py")).unwrap(),
        "trusted"
    );
}

#[test]
fn only_the_files_that_transformers_would_read_are_given_to_it() {
    let world = with_vllm();
    world.save_spoiling_adapter("tuned");
    world.write("home/tuned/train.py", "a script");
    world.write(
        "home/tuned/model.safetensors.index.json",
        r#"{"weight_map": {"a": "model-00001-of-00002.safetensors"}}"#,
    );
    world.serve_models("./tuned");
    let folder = world.status()["models"][0]["engine_arguments"][2]
        .as_str()
        .unwrap()
        .to_owned();
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    names.sort();
    assert_eq!(
        names,
        [
            "config.json",
            "model.safetensors",
            "tokenizer.json",
            "tokenizer_config.json"
        ]
    );
}

#[test]
fn a_setting_that_no_engine_applies_is_refused_unless_the_user_waives_it() {
    let world = with_vllm();
    world.write(
        "home/tuned/generation_config.json",
        r#"{"num_beams": 1, "no_repeat_ngram_size": 3, "bad_words_ids": []}"#,
    );
    world.llmjob("serve ./tuned").fails(
        1,
        &[
            "generation_config.json",
            "--ignore-setting no_repeat_ngram_size",
        ],
    );

    world.save_spoiling_adapter("dora");
    world.write(
        "home/dora/adapter_config.json",
        r#"{"peft_type": "LORA", "r": 8, "use_dora": true}"#,
    );
    let waived = "./tuned --ignore-setting no_repeat_ngram_size";
    world
        .llmjob(&format!("serve {waived} --lora ./dora"))
        .fails(1, &["`use_dora`", "merge_and_unload"]);
    http::assert_answers(&world.serve_models(waived));
}

#[test]
fn no_client_may_send_a_template_where_an_adapter_has_its_own() {
    let world = with_vllm();
    world.save_spoiling_adapter("own");
    world.write("home/own/chat_template.jinja", "{{ messages[0] }}");
    let url = world.serve_models("./tuned --lora ./own");
    assert_eq!(http::chat(&url, json!({ "model": "own" })).0, 200);
    for fields in [
        json!({ "model": "tuned", "chat_template": "x" }),
        json!({ "model": "own", "chat_template_kwargs": { "chat_template": "x" } }),
    ] {
        let (status, refusal) = http::chat(&url, fields);
        assert!(
            status == 400
                && refusal
                    .to_string()
                    .contains("--trust-request-chat-template"),
            "{refusal}"
        );
    }
}
