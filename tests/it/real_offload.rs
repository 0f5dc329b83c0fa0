//! llama-server's Vulkan back end on Mesa's software device: real offloading, without a GPU.

use std::process::Command;

use crate::support::*;

fn with_software_device() -> World {
    let mut world = World::local();
    world.provide("llamacpp");
    world.set("GGML_VK_VISIBLE_DEVICES", "0");
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '2G'");
    world
}

/// What the engine's log says that it has put on the device.
fn mebibytes_on_device(log: &str) -> f64 {
    let size = |line: &str| {
        let (_, size) = line
            .split_once(" Vulkan0 ")?
            .1
            .split_once(" buffer size = ")?;
        size.trim().strip_suffix(" MiB")?.parse::<f64>().ok()
    };
    log.lines().filter_map(size).sum()
}

#[test]
fn a_model_lands_on_the_device_and_fills_the_memory_that_is_usable() {
    let world = with_software_device();
    let _turn = engine_turn();
    world.serve_models(&format!(
        "{} --engine-arg=--device=Vulkan0",
        testbed("models/chat.gguf")
    ));
    let log = world.llmjob("logs").ok();
    assert_has(&log, &["offloaded 31/31 layers"]);
    let usable = 2048.0 * 0.95 - 768.0;
    let used = mebibytes_on_device(&log);
    assert!((0.9 * usable..=usable).contains(&used), "{used} MiB");
    assert_eq!(world.status()["warnings"], json!([]));
}

/// The software device takes whatever memory it is asked for, so the back end is told of a limit. The cache of one slot
/// takes 180 MiB.
#[test]
#[ignore = "scripts/test --full"]
fn an_engine_that_the_device_refuses_gets_fewer_slots_in_the_same_job() {
    let world = with_software_device();
    let _turn = engine_turn();
    let limit = "--env GGML_VK_FORCE_MAX_BUFFER_SIZE=400000000";
    world.serve_models(&format!("{} {limit}", testbed("models/chat.gguf")));
    assert_has(
        &world.llmjob("logs").ok(),
        &[
            "ErrorOutOfDeviceMemory",
            "out of memory with 20 slots that share 40960 tokens",
        ],
    );
    let status = world.status();
    assert_has(
        &status["warnings"].to_string(),
        &["it now has 2 slots of 8192 tokens"],
    );
    assert_eq!(status["jobs"].as_array().unwrap().len(), 1);
}

/// Speed is for benchmarks to judge, so that row need only be there.
#[test]
#[ignore = "scripts/test --full"]
fn gpu_check_passes_its_rehearsal() {
    let _turn = engine_turn();
    let built = tempfile::tempdir().unwrap();
    let outcome = Command::new(repository("scripts/gpu-check"))
        .arg("--software")
        .env("LLMJOB_BINARY", LLMJOB)
        .env("CARGO_TARGET_DIR", built.path())
        .outcome();
    let table = outcome
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        + &outcome.stderr;
    assert_has(
        &table,
        &[
            "placement, 4M ok",
            "estimate, 4M ok",
            "placement, 16M ok",
            "estimate, 16M ok",
            "of the engine by itself",
            "at its best flags clients: 3",
            "at its best flags reading a prompt",
            "passes in a step ok",
            "at its best flags empty after stop",
            "stream recovery ok",
            "empty after stop ok",
        ],
    );
}
