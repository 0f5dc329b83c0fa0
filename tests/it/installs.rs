//! Which engine is found or installed, against stand-ins for conda-forge and upstream's releases.

use crate::support::hub::Hub;
use crate::support::packages::{CUDA_FLAVOUR, Package, stand_in_as};
use crate::support::weights::{Gguf, gguf};
use crate::support::*;

fn with_model() -> (World, Hub) {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    world.set("CONDA_OVERRIDE_GLIBC", "2.39");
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
            "case $* in download-kernels | 'serve --help') [ $VLLM_TARGET_DEVICE = cpu ] ;; *) exec {} \"$@\" ;; esac",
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
        package("llguidance", "1.7.0", String::new()),
        Package {
            program: "gcc",
            ..package("gxx", "13.4.0", String::new())
        },
    ]);
    for (driver, requirement) in [
        (580, "vllm[audio]==0.35.0"),
        (550, "vllm[audio]==0.32.0+cu129"),
    ] {
        world.with_gpus("nvidia", &format!("gpus = 1\ngpu-driver = {driver}"));
        let outcome = serve(&world, "./tuned --engine vllm");
        assert!(
            !outcome.stderr.contains("could not be fetched"),
            "{}",
            outcome.stderr
        );
        assert_has(
            &http::engine_has(outcome.stdout.trim(), "env"),
            &["-cuda/bin/gcc "],
        );
        let runs = world.notes("pip");
        let install = runs
            .iter()
            .rfind(|line| line.contains("pip install"))
            .unwrap();
        assert_has(
            install,
            &[requirement, "--only-binary=:all:", "--constraint="],
        );
        assert_eq!(
            runs.last().unwrap().ends_with("uninstall --yes torchcodec"),
            driver == 550
        );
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

#[test]
#[cfg(target_arch = "x86_64")]
fn a_driver_that_llamacpp_cannot_use_gets_an_ollama_that_can() {
    let (world, hub) = with_model();
    publish_llamacpp(&world, &hub);
    for (vendor, driver, label, reason) in [
        ("nvidia", 535, "ollama-0.24.0-cuda", "NVIDIA's driver 550"),
        ("amd", 6, "ollama-0.17.7-rocm", "ROCm 7"),
    ] {
        world.with_gpus(vendor, &format!("gpus = 1\ngpu-driver = {driver}"));
        let plan = world.llmjob("serve m.gguf --port auto --dry-run").outcome();
        assert_has(&plan.stderr, &[&format!("{label} would be installed")]);
        world
            .llmjob("serve m.gguf --port auto --engine llamacpp")
            .fails(1, &[reason, "use --engine ollama"]);
    }
    assert_eq!(world.status()["jobs"], json!([]));
}

#[test]
fn an_archive_that_is_not_the_one_that_github_recorded_is_refused() {
    let (world, hub) = with_model();
    hub.llamacpp_release("", stand_in_as("llama-server"));
    let name = format!(
        "llama-b12651-bin-ubuntu-{}.tar.gz",
        if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "x64"
        }
    );
    hub.put(
        &format!("/ggml-org/llama.cpp/releases/download/b12651/{name}"),
        "something else",
    );
    world
        .llmjob("serve m.gguf --port auto --engine llamacpp")
        .fails(1, &["cannot install llamacpp-12651-cpu", "sha256"]);
}

#[test]
fn an_image_in_a_registry_is_pulled_once_before_any_job() {
    let (world, _hub) = with_model();
    world.install(&example("stand-in"), "llama-server");
    let script = format!(
        "echo \"$*\" >>{}; case $1 in pull) : >$3 ;; *) while [ \"$1\" != llama-server ]; do shift; done; exec \"$@\" ;; esac",
        world.path("notes/apptainer")
    );
    write_script(world.path("bin/apptainer"), &script);
    for _ in 0..2 {
        http::assert_answers(
            serve(&world, "m.gguf --image docker://example.invalid/engine:1")
                .stdout
                .trim(),
        );
        world.llmjob("stop").ok();
    }
    let runs = world.notes("apptainer");
    assert!(runs.len() == 3 && runs[0].starts_with("pull "), "{runs:?}");
    assert!(
        runs[2].contains("/store/images/engine-1-") && !runs[2].contains("docker://"),
        "{runs:?}"
    );
}

/// The names in the store's folder of engines, and the program that ran.
fn run_on_shared_disk(world: &World) -> (Vec<String>, String) {
    let store = world.path("shared");
    std::fs::create_dir_all(&store).unwrap();
    let mut command = world.command(repository("tests/testbed/slow-disk"));
    command.env("LLMJOB_TESTBED", testbed("")).args([
        &store, LLMJOB, "run", "m.gguf", "--port", "auto", "--store", &store,
    ]);
    let status = command.args(["--", LLMJOB, "status", "--json"]).ok();
    let status: Value = serde_json::from_str(&status).unwrap();
    let entries = std::fs::read_dir(format!("{store}/engines")).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    (
        names,
        status["models"][0]["engine_arguments"][0]
            .as_str()
            .unwrap()
            .into(),
    )
}

#[test]
fn on_a_shared_disk_an_install_is_one_file_that_each_job_unpacks_for_itself() {
    let (world, hub) = with_model();
    publish_llamacpp(&world, &hub);
    for _ in 0..2 {
        hub.contents().requests.clear();
        let (names, program) = run_on_shared_disk(&world);
        assert_eq!(names, ["llamacpp-9222-cpu.tar.zst"]);
        assert!(!program.starts_with(&world.path("")), "{program}");
    }
    assert_eq!(hub.contents().requests, []);

    // A sparse end makes it too large for any node.
    let archive = std::fs::File::options()
        .write(true)
        .open(world.path("shared/engines/llamacpp-9222-cpu.tar.zst"))
        .unwrap();
    archive.set_len(1 << 40).unwrap();
    let (names, program) = run_on_shared_disk(&world);
    assert_eq!(names.len(), 3);
    assert_eq!(
        program,
        world.path("shared/engines/llamacpp-9222-cpu/bin/llama-server")
    );
}
