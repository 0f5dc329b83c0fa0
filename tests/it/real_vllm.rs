//! vLLM itself, on the CPU. Each start takes a minute or more.

use std::collections::BTreeMap;

use crate::support::*;

fn serve(world: &World, models: &str) -> String {
    world.configure(&format!(
        "[profiles.local]\nengine-path = '{}'",
        testbed("vllm/bin/vllm")
    ));
    world.serve_models(&format!("{models} --on local --engine-arg=--enforce-eager"))
}

#[test]
#[ignore = "scripts/test --full"]
fn a_folder_chats_tokenizes_takes_tools_and_has_its_adapter() {
    let world = World::local();
    let _turn = engine_turn();
    world.save_spoiling_adapter("spoilt");
    let url = serve(
        &world,
        &format!(
            "{} --lora ./spoilt --context 512 --engine-arg=--tool-call-parser=hermes",
            testbed("models/chat")
        ),
    );
    crate::monitoring::assert_counts_are_the_engines_own(&url);
    let knows_paris = |model: &str| {
        let messages = json!([{ "role": "user", "content": "What is the capital of France?" }]);
        http::content(
            &url,
            json!({ "model": model, "messages": messages, "max_tokens": 12 }),
        )
        .contains("Paris")
    };
    assert_eq!(["chat", "spoilt"].map(knows_paris), [true, false]);
    assert_eq!(
        http::post(
            &url,
            "/tokenize",
            &json!({ "model": "chat", "prompt": "Hello world" })
        )
        .1["count"],
        2
    );
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": { "type": "object" } } }]);
    assert_eq!(
        http::chat(&url, json!({ "model": "chat", "tools": tools })).0,
        200
    );
    let model = &world.status()["models"][0];
    assert_eq!(
        (&model["engine"], &model["parallel"]),
        (&json!("vllm"), &json!(128))
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn base_embedding_and_reranking_models_become_ready() {
    let _turn = engine_turn();
    for (model, path, request, result) in [
        (
            "base",
            "/v1/completions",
            json!({ "prompt": "The sea", "max_tokens": 2 }),
            "/choices/0/text",
        ),
        (
            "embed",
            "/v1/embeddings",
            json!({ "input": "The sea" }),
            "/data/0/embedding/383",
        ),
        (
            "rerank",
            "/v1/rerank",
            json!({ "query": "sea", "documents": ["bread", "The sea is salty."] }),
            "/results/1/relevance_score",
        ),
    ] {
        let world = World::local();
        let (status, reply) = http::post(
            &serve(&world, &testbed(&format!("models/{model}"))),
            path,
            &request,
        );
        assert!(
            status == 200 && reply.pointer(result).is_some(),
            "{model}: {reply}"
        );
        world.llmjob("stop").ok();
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn on_two_slurm_nodes_it_answers_outlasts_a_killed_rank_and_ends_at_scancel() {
    let world = World::slurm();
    let _turn = engine_turn();
    // The nodes share this machine's cores, and on the CPU a pipeline fails with --enforce-eager.
    world.configure(&format!(
        "[profiles.p]\non = 'cluster'\nengine-path = '{}'\nengine-arg = ['-cc.mode=2', '-cc.backend=eager']\n\
         env = {{ VLLM_CPU_OMP_THREADS_BIND = 'nobind', VLLM_CPU_KVCACHE_SPACE = 1 }}",
        testbed("vllm/bin/vllm")
    ));
    let url = world.serve_models(&format!(
        "{} --on p --nodes 2 --trust-network --gpus 0 --cpus 1 --context 512 --for 20m",
        testbed("models/chat")
    ));
    let question = "from openai import OpenAI\n\
        messages = [{'role': 'user', 'content': 'What is the capital of France?'}]\n\
        print(OpenAI().chat.completions.create(model='chat', messages=messages, temperature=0, max_tokens=12).choices[0].message.content)";
    world.write("ask.py", question);
    let ask = || world.python(&world.path("ask.py"), &url).ok();
    assert_has(&ask(), &["Paris"]);

    world.kill("-KILL", |line| line.starts_with("VLLM::Worker_PP1"));
    wait_until("the restart", || {
        world
            .llmjob("logs")
            .ok()
            .contains("restarting: rank 1 on gpu02 failed first")
    });
    assert_has(&ask(), &["Paris"]);

    assert_eq!(world.jobs_ever(), 1);
    world.cluster.cancel(&world.status()["jobs"][0]["id"]);
    world.assert_ended("cancelled");
}

#[test]
#[ignore = "scripts/test --full"]
fn a_speech_model_and_a_vision_model_do_their_own_kind_of_work() {
    let _turn = engine_turn();
    let world = World::local();
    let url = serve(&world, &testbed("models/speech"));
    let script = "import io, wave\nfrom openai import OpenAI\nfile = io.BytesIO()\n\
        with wave.open(file, 'wb') as sound: sound.setparams((1, 2, 16000, 0, 'NONE', '')); sound.writeframes(bytes(64000))\n\
        print(type(OpenAI().audio.transcriptions.create(model='speech', file=('a.wav', file.getvalue())).text))";
    world.write("ask.py", script);
    assert_eq!(
        world.python(&world.path("ask.py"), &url).ok(),
        "<class 'str'>"
    );
    assert_has(&world.status()["history"].to_string(), &["starting vllm: "]);
    let pictures_and_sound = "import os, wave\nfrom PIL import Image\nos.mkdir('files')\n\
        for colour in ('red', 'blue'): Image.new('RGB', (64, 64), colour).save(f'files/{colour}.tif')\n\
        with wave.open('files/a.wav', 'wb') as sound: sound.setparams((2, 2, 44100, 0, 'NONE', '')); sound.writeframes(bytes(40 * 176400))";
    crate::python::python(&world, pictures_and_sound).ok();
    world
        .llmjob("batch files -o heard.jsonl --endpoint speech --transcribe --language en")
        .ok();
    let heard = world.json_lines("home/heard.jsonl");
    assert!(
        heard.len() == 1 && heard[0]["error"].is_null() && heard[0]["answer"].is_string(),
        "{heard:?}"
    );
    world.llmjob("stop").ok();

    // One tile for each picture, in place of seventeen.
    let url = serve(
        &world,
        &format!(
            r#"{} --context 512 --engine-arg=--mm-processor-kwargs.do_image_splitting=false"#,
            testbed("models/vision")
        ),
    );
    let red = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAFklEQVR42mP4z8BAEmIY1TCqYfhqAACQ+f8B8u7oVwAAAABJRU5ErkJggg==";
    let content = json!([{ "type": "image_url", "image_url": { "url": red } }, { "type": "text", "text": "What colour is this?" }]);
    let answer = http::content(
        &url,
        json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": 12 }),
    );
    assert_has(&answer.to_lowercase(), &["red"]);
    world.llmjob("batch files -o seen.jsonl --endpoint vision --prompt 'What colour is this?' --max-tokens 12 --temperature 0").ok();
    let seen = world.json_lines("home/seen.jsonl");
    for (row, colour) in [(0, "blue"), (1, "red")] {
        assert_has(&seen[row]["answer"].to_string().to_lowercase(), &[colour]);
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn labels_for_a_picture_have_the_probabilities_that_transformers_gives() {
    let _turn = engine_turn();
    let world = World::local();
    let oracle = world
        .command(testbed("vllm/bin/python"))
        .args([
            &repository("tests/conformance/picture_labels.py"),
            &testbed("models/vision"),
        ])
        .ok();
    let expected: BTreeMap<String, f64> = serde_json::from_str(&oracle).unwrap();
    let settings = "--context 512 --engine-arg=--dtype=float32 --engine-arg=--mm-processor-kwargs.do_image_splitting=false";
    serve(&world, &format!("{} {settings}", testbed("models/vision")));

    let line = "batch pictures --endpoint vision --prompt 'What colour is this?'";
    let labels = Vec::from_iter(expected.keys().map(|label| format!("--labels '{label}'")));
    world
        .llmjob(&format!("{line} -o out.jsonl {}", labels.join(" ")))
        .ok();
    let row = &world.json_lines("home/out.jsonl")[0];
    assert_eq!(row["answer"], " Red", "{row}");
    for (label, probability) in expected {
        let ours =
            row[format!("p_{label}")].as_f64().unwrap() * row["label_mass"].as_f64().unwrap();
        assert!(
            (ours / probability - 1.0).abs() < 0.01,
            "{label}: {ours}, not {probability}"
        );
    }

    // The template puts a space before an answer, so it cannot be made to start with these.
    world
        .llmjob(&format!(
            "{line} -o other.jsonl --labels 'Dark red,Light blue'"
        ))
        .outcome();
    assert_has(&world.read("home/other.jsonl"), &["labels of one token"]);
}

#[test]
#[ignore = "scripts/test --full"]
fn a_models_own_code_runs_only_when_trusted_and_the_error_says_so() {
    let _turn = engine_turn();
    let world = World::local();
    std::process::Command::new("cp")
        .args(["-rs", &testbed("models/chat"), &world.path("home/own")])
        .ok();
    let config = world.read("home/own/config.json").replace(
        r#""llama""#,
        r#""own", "auto_map": {"AutoConfig": "own.OwnConfig"}"#,
    );
    std::fs::remove_file(world.path("home/own/config.json")).unwrap();
    world.write("home/own/config.json", config);
    world.write("home/own/own.py", "from transformers import LlamaConfig\nclass OwnConfig(LlamaConfig):\n    model_type = 'own'\n");

    let url = serve(&world, "./own --context 256 --trust-remote-code");
    let messages = json!([{ "role": "user", "content": "What is the capital of France?" }]);
    assert_has(
        &http::content(&url, json!({ "messages": messages, "max_tokens": 12 })),
        &["Paris"],
    );
    world.llmjob("stop").ok();
    world
        .llmjob("serve ./own --on local --port auto")
        .fails(1, &["custom code", "--trust-remote-code"]);
}
