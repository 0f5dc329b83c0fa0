//! Which engine is found or installed, against stand-ins for conda-forge and upstream's releases.

use crate::support::hub::Hub;
use crate::support::packages::{CUDA_FLAVOUR, Package, stand_in_as};
use crate::support::weights::{Gguf, gguf};
use crate::support::*;

fn with_model() -> (World, Hub) {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    world.write("home/m.gguf", gguf(4096));
    (world, hub)
}

fn publish_llamacpp(world: &World, hub: &Hub) {
    let package = |build, depends| Package {
        name: "llama.cpp",
        version: "9222",
        build,
        depends,
        program: "llama-server",
        script: format!("BUILD={build} exec {} \"$@\"", world.path("bin/stand-in")),
    };
    hub.conda_channel(&[
        package("cpu_mkl_h1", &[]),
        package("cuda129_h1", &["__cuda >=12"]),
        package("cuda130_h1", &["__cuda >=13"]),
    ]);
}

/// Returns what it printed.
#[track_caller]
fn serve(world: &World, options: &str) -> Outcome {
    let outcome = world
        .llmjob(&format!("serve {options} --port auto --detach"))
        .outcome();
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    outcome
}

#[test]
fn conda_forges_llamacpp_is_installed_once_as_the_build_for_the_gpus_with_no_client() {
    let (world, hub) = with_model();
    publish_llamacpp(&world, &hub);
    hub.ollama_release();
    world.with_gpus("nvidia", "");
    world
        .llmjob("serve m.gguf --port auto --no-install")
        .fails(1, &["no llama-server or ollama", "--no-install"]);
    for (gpus, label, build) in [(0, "cpu", "cpu_mkl"), (1, "cuda", "cuda129")] {
        let first = serve(&world, &format!("m.gguf --gpus {gpus}"));
        assert_has(
            &first.stderr,
            &[&format!(
                "installing llamacpp-9222-{label} from conda-forge"
            )],
        );
        assert_has(
            &http::engine_has(first.stdout.trim(), "env"),
            &[&format!(" BUILD={build}")],
        );
        world.llmjob("stop").ok();
        hub.contents().requests.clear();
        serve(&world, &format!("m.gguf --gpus {gpus}"));
        assert_eq!(hub.contents().requests, []);
        world.llmjob("stop").ok();
    }
}

#[test]
fn a_sites_mirror_of_conda_forge_is_used_and_its_disks_need_no_locks() {
    let (mut world, hub) = with_model();
    publish_llamacpp(&world, &hub);
    world.env.retain(|(name, _)| name != "CONDA_CHANNEL_ALIAS");
    world.write("home/.condarc", format!("channel_alias: {}\n", hub.url));
    let library = world.preload("filesystem");
    world.set("LD_PRELOAD", &library);
    world.set("FLOCK", "fails");
    world.set("SHARED", &world.path(""));
    assert_has(
        &serve(&world, "m.gguf").stderr,
        &["installing llamacpp-9222-cpu", "ready"],
    );
}

#[test]
fn the_makers_archive_serves_where_conda_forge_cannot() {
    let (world, hub) = with_model();
    hub.llamacpp_release(CUDA_FLAVOUR, stand_in_as("llama-server"));
    world.with_gpus("nvidia", "gpus = 1");
    assert_has(
        &serve(&world, "m.gguf").stderr,
        &[
            "cannot install llamacpp-9222-cuda",
            "installing llamacpp-12651-cuda",
        ],
    );
    let store = world.path("home/.local/share/llmjob/store");
    assert!(
        std::fs::exists(format!(
            "{store}/engines/llamacpp-12651-cuda/libcudart.so.12"
        ))
        .unwrap()
    );
    assert_eq!(
        std::fs::read_dir(format!("{store}/sha256"))
            .unwrap()
            .count(),
        0,
        "the archives are not kept"
    );
}

#[test]
fn a_model_that_is_too_new_for_conda_forges_build_gets_the_makers() {
    let (world, hub) = with_model();
    publish_llamacpp(&world, &hub);
    hub.llamacpp_release("", stand_in_as("llama-server"));
    world.write("home/new.gguf", Gguf::chat("deepseek4").sized(4096));
    let said = serve(&world, "new.gguf").stderr;
    assert!(
        said.contains("installing llamacpp-12651-cpu") && !said.contains("9222"),
        "{said}"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn amd_gets_the_makers_llamacpp_if_it_loads_and_else_a_new_ollama() {
    let (world, hub) = with_model();
    hub.ollama_release();
    let too_new = "#!/bin/sh\necho \"version 'GLIBC_2.38' not found\" >&2; exit 1";
    hub.llamacpp_release("-rocm-10.0", ("llama-server".into(), too_new.into()));
    world.with_gpus("amd", "gpus = 1");
    assert_has(
        &serve(&world, "m.gguf").stderr,
        &["GLIBC_2.38", "installing ollama-0.32.15-rocm"],
    );
    world.llmjob("stop").ok();
    hub.contents().requests.clear();
    serve(&world, "m.gguf");
    assert_eq!(
        hub.contents().requests,
        [],
        "what does not load is not fetched again"
    );
    world.llmjob("stop").ok();

    hub.llamacpp_release("-rocm-10.0", stand_in_as("llama-server"));
    assert_has(
        &serve(&world, "m.gguf --store ~/newer").stderr,
        &["installing llamacpp-12651-rocm"],
    );
    assert_eq!(world.status()["models"][0]["engine"], "llamacpp");
}

#[test]
fn an_engine_that_is_too_old_for_a_model_is_passed_over_or_refused_before_any_job() {
    let (mut world, hub) = with_model();
    world.install(&example("stand-in"), "ollama");
    world.set("VERSION", "0.24.0");
    hub.ollama_model(
        "new",
        "latest",
        &[
            ("model", &Gguf::chat("qwen35").sized(4096)),
            ("projector", &Gguf::of("clip").sized(4096)),
        ],
    );
    world
        .llmjob("serve new --engine ollama --no-install --port auto")
        .fails(1, &["Ollama 0.24.0", "qwen35 with a separate projector"]);
    assert_eq!(world.status()["jobs"], json!([]));

    publish_llamacpp(&world, &hub);
    serve(&world, "new");
    assert_eq!(world.status()["models"][0]["engine"], "llamacpp");
}

#[test]
fn vllm_is_installed_from_the_wheels_that_suit_the_nodes_driver() {
    let (world, hub) = with_model();
    world.save_model("tuned", json!({}), Some("{{ messages }}"));
    let pip = format!(
        "echo \"$*\" >>{}; cp {} $(dirname $0)/vllm",
        world.path("notes/pip"),
        world.path("bin/fake-vllm")
    );
    write_script(
        world.path("bin/fake-vllm"),
        &format!(
            "[ $1 = download-kernels ] || exec {} \"$@\"",
            world.path("bin/stand-in")
        ),
    );
    let package = |name, version, script| Package {
        name,
        version,
        build: "h1",
        depends: &[],
        program: name,
        script,
    };
    hub.conda_channel(&[
        package("python", "3.12.9", pip),
        package("pip", "25.0", String::new()),
    ]);
    for (driver, requirement) in [
        (580, "vllm[audio]==0.35.0"),
        (550, "vllm[audio]==0.32.0+cu129"),
    ] {
        world.with_gpus("nvidia", &format!("gpus = 1\ngpu-driver = {driver}"));
        http::assert_answers(serve(&world, "./tuned --engine vllm").stdout.trim());
        assert!(world.notes("pip").last().unwrap().ends_with(requirement));
        world.llmjob("stop").ok();
    }
    world.with_gpus("nvidia", "gpus = 1\ngpu-driver = 470");
    world
        .llmjob("serve ./tuned --engine vllm --port auto")
        .fails(1, &["vLLM 0.35.0", "470"]);
    world
        .llmjob("serve ./tuned --engine vllm --gpus 0 --port auto")
        .fails(1, &["no build of vLLM for the CPU"]);
}
