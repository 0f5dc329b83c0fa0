//! What a job is doing and what it costs; `gpus`, `doctor` and `init`.

use std::fs;

use crate::support::*;

/// For a model called `chat` that has had no request yet.
pub fn assert_counts_are_the_engines_own(url: &str) {
    let usage = http::chat(url, json!({ "model": "chat" })).1["usage"].clone();
    // The same request twice more, as streams with and without the usage.
    for (options, usage_events) in [
        (json!({ "model": "chat" }), 0),
        (
            json!({ "model": "chat", "stream_options": { "include_usage": true } }),
            1,
        ),
    ] {
        assert_eq!(
            http::stream(url, options)
                .filter(|event| event["usage"].is_object())
                .count(),
            usage_events
        );
    }
    let line = |name, field| {
        format!(
            "llmjob_{name}_tokens_total{{model=\"chat\"}} {}\n",
            usage[field].as_u64().unwrap() * 3
        )
    };
    let lines = [
        line("input", "prompt_tokens"),
        line("output", "completion_tokens"),
        "llmjob_first_token_seconds_count{model=\"chat\"} 2".into(),
    ];
    wait_until(&lines.concat(), || {
        lines.iter().all(|line| {
            http::get(url, "/metrics")
                .1
                .as_str()
                .unwrap()
                .contains(line)
        })
    });
}

#[test]
#[ignore = "scripts/test --full"]
fn real_engines_token_counts_are_their_own_usage() {
    let _turn = engine_turn();
    for engine in ["llamacpp", "ollama"] {
        let world = World::local();
        world.provide(engine);
        let url = world
            .llmjob(&format!(
                "serve {} --context 256 --cpus 1 --port auto --detach",
                testbed("models/chat.gguf")
            ))
            .ok();
        assert_counts_are_the_engines_own(&url);
    }
}

#[test]
fn top_shows_the_figures_and_no_escape_from_the_log() {
    let world = World::local();
    http::assert_answers(&world.serve(""));
    let mut terminal = world.on_terminal("top");
    for text in ["REQUESTS", "running", "MiB", "<b>bold</b>"] {
        terminal.expect(text);
    }
    assert!(!terminal.screen().contains("[31m<b>"));
    terminal.type_in("q");
    assert_eq!(terminal.exit_code(), Some(0));
    world.llmjob("top").fails(2, &["needs a terminal"]);
}

#[test]
fn on_slurm_the_charge_is_the_jobs_real_duration_times_the_multiplier() {
    let world = World::slurm();
    world.configure("[profiles.'slurm:cluster']\ncharges = { devel = 1.7 }");
    world
        .spawn(&format!("serve {}", world.stand_in("--time 15s --mem 4M")))
        .exits(0, &["charged as", "idle 100%", "ask for more --mem"]);
    let status = world.assert_ended("walltime");
    let elapsed = world
        .cluster
        .on("login root", "squeue -h -t all -o %M")
        .ok();
    let seconds: f64 = elapsed.strip_prefix("0:").unwrap().parse().unwrap();
    assert!(
        (status["charge"].as_f64().unwrap() * 3600.0 - seconds * 1.7).abs() < 1e-6,
        "{elapsed} {status:#}"
    );
}

#[test]
fn on_slurm_gpus_lists_the_partitions_and_one_is_chosen_when_the_default_cannot_serve() {
    let world = World::slurm_with("PartitionName=cheap Nodes=gpu02 PreemptMode=OFF");
    world.configure("[profiles.'slurm:cluster']\ncharges = { cheap = 0.5 }");
    let chosen = |options| {
        world
            .llmjob(&format!("serve --dry-run {}", world.stand_in(options)))
            .outcome()
            .stderr
    };
    assert_has(
        &chosen("--time 2h"),
        &["the default partition cannot serve this, so cheap is chosen"],
    );
    world
        .cluster
        .on(
            "login bob",
            "sbatch -p cheap --gres=gpu:4 -t 60 -o /dev/null --wrap 'sleep 600'",
        )
        .ok();
    wait_until("bob's job", || {
        world.cluster.on("login bob", "squeue -h -o %T").ok() == "RUNNING"
    });
    assert_has(&chosen("-p auto"), &["so gpu is chosen"]);
    let listed = world.llmjob("gpus --json --on slurm:cluster").json();
    let row = |name: &str| {
        ["gpu", "free", "total", "time_limit", "charge"].map(|field| {
            listed
                .as_array()
                .unwrap()
                .iter()
                .find(|row| row["pool"] == name)
                .unwrap()[field]
                .clone()
        })
    };
    assert_eq!(
        json!([row("cheap"), row("devel"), row("gpu")]),
        json!([
            ["a100", 0, 4, "1d", 0.5],
            ["a100", 4, 8, "30m", null],
            ["a100", 4, 8, "1d", 6.0]
        ])
    );
}

#[test]
fn on_kubernetes_gpus_shows_the_quota_and_the_nodes_where_they_may_be_read() {
    let world = World::kubernetes();
    world
        .cluster
        .admin("create quota q --hard=requests.nvidia.com/gpu=3")
        .ok();
    let listed = world.llmjob("gpus --json").json();
    assert_eq!(
        (
            listed.as_array().unwrap().len(),
            &listed[0]["pool"],
            &listed[0]["free"]
        ),
        (1, &json!("quota q"), &json!(3))
    );
    let as_admin = world
        .llmjob("gpus")
        .env(
            "KUBECONFIG",
            format!("{}/admin.kubeconfig", cluster::kube_folder()),
        )
        .ok();
    assert_has(&as_admin, &["gpu.nvidia.com/class=A100_NVLINK_80GB"]);
}

#[test]
fn on_slurm_doctor_checks_each_step_and_init_writes_a_profile_that_works() {
    let mut world = World::slurm();
    let hub = hub::Hub::serving(&mut world);
    hub.repository(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        &[("m.gguf", &weights::gguf(4096))],
    );
    let outcome = world.llmjob("doctor --on cluster --job").outcome();
    assert_has(
        &outcome.stdout,
        &[
            "ok    login",
            "ok    request",
            "warn  hub",
            "it ran on gpu01",
            "FAIL  gpu",
            "fix: ",
            "ok    isolation",
            "/work/USER/",
        ],
    );
    assert!(
        outcome.code == Some(1)
            && !outcome.stdout.contains("alice")
            && world.cluster.jobs().is_empty()
    );

    world.llmjob("init --on cluster --name hpc").ok();
    assert_has(
        &world
            .llmjob("init --on cluster --name hpc")
            .outcome()
            .stderr,
        &["has a profile hpc already"],
    );
    assert_has(
        &fs::read_to_string(world.path("state/config.toml")).unwrap(),
        &["# partition = \"gpu\"", "# account = "],
    );
    world.target = String::new();
    world.serve("");
    assert_eq!(world.status()["target"], "slurm:cluster");
}

#[test]
fn the_example_profiles_are_valid() {
    let world = World::local();
    world.configure(&fs::read_to_string(repository("examples/config.toml")).unwrap());
    assert_has(
        &world
            .llmjob(&format!("serve --dry-run {}", world.stand_in("")))
            .ok(),
        &["--llmjob-role job"],
    );
}

#[test]
fn on_slurm_a_job_keeps_its_own_partitions_charge_when_its_successors_move() {
    let world = World::slurm();
    world.serve("");
    assert_eq!(world.status()["charge"], Value::Null);
    let said = world.llmjob("set m --for 2h").outcome().stderr;
    assert_has(&said, &["so gpu is chosen"]);
    let status = world.status();
    assert_eq!(status["jobs"][0]["hourly_charge"], Value::Null);
    assert_eq!(status["charge"], 0.0);
}

#[test]
fn on_kubernetes_the_charge_is_the_profiles() {
    let world = World::kubernetes();
    let config = world.read("state/config.toml");
    world.configure(&config.replace("[profiles.k]\n", "[profiles.k]\ncharge = 2.5\n"));
    world.serve("");
    assert_eq!(world.status()["jobs"][0]["hourly_charge"], 2.5);
}
