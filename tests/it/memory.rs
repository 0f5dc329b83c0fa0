//! What happens when an engine takes more memory than was estimated.

use crate::support::weights::gguf;
use crate::support::*;

fn with_engine(world: &World) {
    world.install(&example("stand-in"), "llama-server");
    world.write("notes/m.gguf", gguf(4096));
}

fn serve(world: &World, options: &str) -> std::process::Command {
    world.llmjob(&format!(
        "serve {} {} --port auto --detach {options}",
        world.path("notes/m.gguf"),
        world.target
    ))
}

fn size(world: &World) -> Value {
    let model = &world.status()["models"][0];
    json!([model["parallel"], model["context"]])
}

#[test]
fn on_slurm_an_engine_that_runs_out_of_memory_gets_less_in_the_same_job() {
    let world = World::slurm();
    with_engine(&world);
    let outcome = serve(&world, "--env MOST_TOKENS=20000").outcome();
    http::assert_answers(outcome.stdout.trim());
    assert_has(&outcome.stderr, &["ran out of memory, so it now has"]);
    assert_eq!(
        (size(&world)[0].as_u64() <= Some(2), world.jobs_ever()),
        (true, 1)
    );
}

#[test]
fn slots_go_first_then_context_and_never_what_the_user_asked_for() {
    let world = World::local();
    with_engine(&world);
    for (options, expected) in [
        ("--env MOST_TOKENS=20000", [2, 16_384]),
        ("--env MOST_TOKENS=5000", [1, 4096]),
        ("--env MOST_TOKENS=20000 --parallel 4", [4, 16_384]),
    ] {
        http::assert_answers(&serve(&world, options).ok());
        assert_eq!(size(&world), json!(expected), "{options}");
        assert_has(
            &world.status()["warnings"].to_string(),
            &["ran out of memory"],
        );
        world.llmjob("stop").ok();
    }
    serve(&world, "--env MOST_TOKENS=5000 --context 6000").fails(
        1,
        &[
            "out of memory, even with 1 slot of 6000 tokens",
            "cudaMalloc",
            "--context",
        ],
    );
    world.assert_ended("failed");
}

#[test]
fn a_large_gpu_gets_more_than_sixteen_slots_and_few_checkpoints() {
    let world = World::local();
    with_engine(&world);
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '141G'");
    let url = world.serve_models(&format!("{} --context 4096", world.path("notes/m.gguf")));
    assert_eq!(size(&world), json!([128, 4096]));
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --kv-unified ", " -b 2048 -ub 2048 "],
    );
    assert_has(
        &http::engine_has(&url, "env"),
        &[" LLAMA_ARG_CTX_CHECKPOINTS=4 "],
    );
}
