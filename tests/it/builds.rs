//! llmjob as its users get it: from a release archive, from its package, and from git.

use std::fs;

use crate::support::*;

fn built(path: &str) -> String {
    format!(
        "{}/{path}",
        std::env::var("LLMJOB_BUILDS").expect("run this through scripts/test --full")
    )
}

#[test]
#[ignore = "scripts/test --full"]
fn each_serves_from_slurm() {
    let world = World::slurm();
    for program in ["archive/llmjob", "package/bin/llmjob", "git/bin/llmjob"].map(built) {
        let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(""))).unwrap();
        http::assert_answers(&world.command(&program).args(arguments).ok());
        world.command(&program).arg("stop").ok();
        world.assert_ended("stopped");
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn each_install_by_pip_gives_the_command_and_a_package_that_serves_from_slurm() {
    let world = World::slurm();
    let script = "import llmjob\n\
                  with llmjob.serve('m', on='cluster', command='stand-in --port {port}') as endpoint:\n \
                      print(endpoint.client().models.list().data[0].id)";
    for environment in ["pip-wheel", "pip-checkout", "pip-git"] {
        let program = |name| world.command(built(&format!("{environment}/bin/{name}")));
        assert_eq!(program("python").args(["-c", script]).ok(), "m");
        assert_has(&program("llmjob").arg("status").ok(), &["ended"]);
        world.assert_ended("stopped");
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn what_pip_builds_needs_only_glibc_2_17_and_so_does_an_agent_that_it_is_asked_for() {
    let libraries = testbed("glibc/x86_64-conda-linux-gnu/sysroot/lib64");
    for program in [
        "pip-git/bin/llmjob",
        "pip-checkout/bin/llmjob",
        "pip-checkout/bin/llmjob-x86_64-unknown-linux-gnu",
    ] {
        let mut loader = World::local().command(format!("{libraries}/ld-linux-x86-64.so.2"));
        loader.args([
            "--inhibit-cache",
            "--library-path",
            &libraries,
            &built(program),
            "--llmjob-role",
            "hello",
        ]);
        assert_has(
            &loader.env("LD_BIND_NOW", "1").current_dir("/").ok(),
            &["llmjob protocol"],
        );
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn the_archive_has_completions_and_a_manual() {
    let read = |path: &str| fs::read_to_string(built(&format!("archive/{path}"))).unwrap();
    for script in ["llmjob.bash", "_llmjob", "llmjob.fish"] {
        assert_has(
            &read(&format!("completions/{script}")),
            &["serve", "linger"],
        );
    }
    assert_has(&read("man/man1/llmjob-serve.1"), &["SYNOPSIS", "linger"]);
    assert!(!fs::exists(built("archive/man/man1/llmjob-supervise.1")).unwrap());
}

#[test]
#[ignore = "scripts/test --full"]
fn the_archive_and_the_wheel_put_other_machines_agents_beside_the_command() {
    for folder in ["archive", "pip-wheel/bin"] {
        World::local()
            .command(built(&format!("{folder}/llmjob-other-unknown-linux-gnu")))
            .ok();
    }
}

/// Starts the stand-in with the last release, and returns its URL and its key.
fn serve_with_last_release(world: &World, options: &str) -> (String, Value) {
    let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(options))).unwrap();
    let url = world
        .command(built("released/bin/llmjob"))
        .args(arguments)
        .ok();
    (url, world.llmjob("env --json").json())
}

fn serves_again_in_a_new_job(world: &World) {
    let (url, variables) = serve_with_last_release(world, "--time 10m");
    world.kill_supervisor();
    assert_eq!(world.llmjob("attach --detach").ok(), url);
    assert_eq!(world.llmjob("env --json").json(), variables);
    http::assert_answers(&url);
    let jobs = world.status()["jobs"].take();
    assert_eq!(
        json!([jobs[0]["state"], jobs[1]["state"], jobs[2]]),
        json!(["ended", "running", null])
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn a_job_of_the_last_release_is_replaced() {
    serves_again_in_a_new_job(&World::local());
}

#[test]
#[ignore = "scripts/test --full"]
fn a_job_of_the_last_release_is_replaced_on_slurm_unless_it_was_cancelled() {
    let world = World::slurm();
    serves_again_in_a_new_job(&world);

    serve_with_last_release(&world, "--time 10m --for 1h");
    let job = world.status()["jobs"][0]["id"].take();
    world.kill_supervisor();
    world.cluster.cancel(&job);
    world.llmjob("attach --detach").outcome();
    world.assert_ended("cancelled");
    assert_eq!(world.jobs_ever(), 3);
}

#[test]
#[ignore = "scripts/test --full"]
fn an_endpoint_of_the_last_release_on_slurm_is_stopped_with_or_without_its_supervisor() {
    let world = World::slurm();
    for has_supervisor in [true, false] {
        serve_with_last_release(&world, "");
        if !has_supervisor {
            world.kill_supervisor();
        }
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn the_command_that_started_an_endpoint_of_the_last_release_adopts_it() {
    let world = World::local();
    let options = "--time 10m --idle 5m --context 512 --replicas 2 --allow-cpu";
    let (url, _) = serve_with_last_release(&world, options);
    world.kill_supervisor();
    assert_eq!(world.serve(options), url);
    http::assert_answers(&url);
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 2);
}
