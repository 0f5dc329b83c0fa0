//! Several replicas on one machine: pinning, routing and vLLM.

use std::collections::BTreeSet;

use crate::support::hub::Hub;
use crate::support::*;

fn served_by(url: &str, prompt: &str) -> String {
    http::chat(
        url,
        json!({ "messages": [{ "role": "user", "content": prompt }] }),
    )
    .1["system_fingerprint"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_long_prefix_stays_with_its_replica_and_short_prompts_go_round() {
    let world = World::local();
    let url = world.serve("--gpu-ids 5,GPU-7 --replicas 2");
    wait_until("both replicas", || {
        world.status()["models"][0]["replicas"] == 2
    });
    let replicas = |prefix: &str| {
        (0..6)
            .map(|n| served_by(&url, &format!("{prefix}{n}")))
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(Vec::from_iter(replicas("")), ["/5", "/GPU-7"]);
    let a = replicas(&"a".repeat(2000));
    let b = replicas(&"b".repeat(2000));
    assert!(a.len() == 1 && b.len() == 1 && a != b, "{a:?} {b:?}");
}

#[test]
fn a_gpu_that_is_in_use_is_taken_only_by_name() {
    let world = World::local();
    write_script(
        world.path("bin/nvidia-smi"),
        "printf '%s\\n' 'GPU-a, 81920, 70000, 97, 300.5, 60, Busy' 'GPU-b, 81920, 10, 0, [N/A], 30, Free'",
    );
    assert_eq!(served_by(&world.serve(""), ""), "/1");
    let gpus = wait_for("a sample", || {
        world.status()["jobs"][0]["usage"]["gpus"]
            .as_array()
            .cloned()
    });
    assert_eq!(
        (
            gpus.len(),
            &gpus[0]["name"],
            &gpus[0]["utilisation"],
            &gpus[0]["power"]
        ),
        (1, &json!("Free"), &json!(0.0), &Value::Null)
    );
    assert_eq!(world.llmjob("gpus --on local --json").json()[0]["free"], 0);
    assert_has(
        &world
            .llmjob(&format!(
                "serve --dry-run {}",
                world.stand_in("--gpu-ids 0")
            ))
            .outcome()
            .stderr,
        &["GPU 0 is in use"],
    );
    world
        .llmjob(&format!(
            "serve {}",
            world.stand_in("--name n --replicas 2")
        ))
        .fails(1, &["GPU 0 is in use", "--gpu-ids"]);
    world
        .llmjob(&format!(
            "serve {}",
            world.stand_in("--name n --replicas 3")
        ))
        .fails(1, &["3 GPUs are needed"]);
}

#[test]
fn on_slurm_replicas_follow_the_queue() {
    let world = World::slurm();
    let url = world.serve("--replicas 1..2 --parallel 1");
    let long = || http::stream(&url, json!({ "max_tokens": 100_000, "pace_ms": 100 }));
    let mut first = long();
    let busy = first.next().unwrap()["system_fingerprint"].clone();
    assert_ne!(
        long().next().unwrap()["system_fingerprint"],
        busy,
        "the new replica takes the waiting request"
    );
    assert_eq!(world.cluster.jobs().lines().count(), 2);
}

#[test]
fn vllm_gets_safetensors_from_the_store_offline() {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    let config =
        json!({ "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 4096 })
            .to_string();
    hub.repository(
        "o/r",
        &[
            ("config.json", config.as_bytes()),
            ("model.safetensors", b"weights"),
            ("tokenizer.json", b"{}"),
            ("modeling.py", b"code"),
        ],
    );
    let serve = |model| {
        world.llmjob(&format!(
            "serve {model} --engine vllm --gpu-ids 0,1 --port auto --detach"
        ))
    };
    serve("hf:o/r:Q8_0").fails(2, &["vLLM loads safetensors"]);
    serve("hf:o/r").fails(1, &["there is no suitable vllm", "engine-path"]);
    world.install(&example("stand-in"), "vllm");
    let seen = http::post(&serve("hf:o/r").ok(), "/v1/echo", &json!({})).1;
    let arguments: Vec<_> = seen["arguments"]
        .as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap())
        .collect();
    assert_has(
        &arguments.join(" "),
        &[
            "--served-model-name hf:o/r --max-model-len auto",
            "--tensor-parallel-size 2",
        ],
    );
    assert_has(
        &seen["env"].to_string(),
        &["HF_HUB_OFFLINE=1", "CUDA_VISIBLE_DEVICES=0,1"],
    );
    assert_eq!(
        std::fs::read(format!("{}/model.safetensors", arguments[2])).unwrap(),
        b"weights"
    );
    assert_eq!(std::fs::read_dir(arguments[2]).unwrap().count(), 3);
}
