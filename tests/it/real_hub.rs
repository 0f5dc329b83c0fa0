//! Models from the real hub, and an engine from conda-forge.

use std::process::Command;

use crate::support::*;

/// In a whole run of `scripts/test`, the release archive's binary.
fn installed() -> Option<String> {
    std::env::var("LLMJOB_BUILDS")
        .ok()
        .map(|builds| builds + "/archive/llmjob")
}

/// The README's first command, from an empty home, with no conda client and no route to upstream's archives.
#[test]
fn one_command_installs_an_engine_downloads_a_model_and_serves_it() {
    let world = World::local().online();
    let _turn = engine_turn();

    let outcome = world
        .command(installed().unwrap_or(LLMJOB.into()))
        .args([
            "serve",
            "smollm2:135m",
            "--port",
            "auto",
            "--detach",
            "--cpus",
            "1",
        ])
        .outcome();
    assert_has(
        &outcome.stderr,
        &[
            "no GPU",
            "installing llamacpp-9222-cpu from conda-forge",
            "installing ollama-0.24.0-cpu",
            "converting",
            "ready",
        ],
    );
    world.assert_sdk_works(outcome.stdout.trim());
    world.llmjob("stop").ok();
    assert_has(&world.llmjob("models ls").ok(), &["smollm2:135m"]);
}

#[test]
#[ignore = "scripts/test --full"]
fn a_slurm_cluster_with_no_route_out_gets_the_model_through_this_machine_once() {
    let world = World::slurm().online();
    let _turn = engine_turn();
    world.provide("llamacpp");
    let serve = || {
        let mut command = world.command(installed().unwrap_or(LLMJOB.into()));
        command.args(
            "serve smollm2:135m --on cluster --allow-cpu --cpus 1 --port auto --detach".split(' '),
        );
        command
            .env(
                "PATH",
                format!(
                    "{}:{}:/usr/bin:/bin",
                    world.path("cluster/bin"),
                    testbed("ollama/bin")
                ),
            )
            .outcome()
    };
    let first = serve();
    assert_has(
        &first.stderr,
        &["download", "converting", "upload", "ready"],
    );
    world.assert_sdk_works(first.stdout.trim());
    assert!(
        world.status()["models"][0]["path"]
            .as_str()
            .unwrap()
            .starts_with(&world.path("cluster/work/alice/"))
    );
    // The agent is nearly all of it, and a debug build is several times the size of what users run.
    let measure = if installed().is_some() {
        "du -sm ~ | cut -f1"
    } else {
        "du -sm --exclude bin ~ | cut -f1"
    };
    let home: u64 = world
        .cluster
        .on("login alice", measure)
        .ok()
        .parse()
        .unwrap();
    assert!(home < 50, "{home} MB");
    world.llmjob("stop").ok();
    let second = serve();
    assert!(
        second.code == Some(0) && !second.stderr.contains("load "),
        "{}",
        second.stderr
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_safetensors_that_reach_a_login_node_are_converted_in_the_job() {
    let world = World::slurm().online();
    let _turn = engine_turn();
    let store = world.path("notes/store");
    // With no converter here, the download stays as a login node would leave it.
    world
        .llmjob(&format!(
            "models pull all-minilm --on local --store {store} --no-install"
        ))
        .fails(1, &["cannot convert"]);
    Command::new("chmod").args(["-R", "a+rwX", &store]).ok();
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
    }
    let url = world
        .llmjob(&format!(
            "serve all-minilm --on cluster --store {store} --gpus 0 --port auto --detach"
        ))
        .ok();
    assert_has(
        &world.status()["history"].to_string(),
        &["on gpu01, CPU: converting"],
    );
    assert_eq!(
        http::post(&url, "/v1/embeddings", &json!({ "input": "Hi" })).1["data"][0]["embedding"]
            .as_array()
            .unwrap()
            .len(),
        384
    );
}
