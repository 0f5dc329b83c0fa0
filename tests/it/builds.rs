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

/// Starts the stand-in with the first release, and returns its URL and its key.
fn serve_with_first_release(world: &World, options: &str) -> (String, Value) {
    let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(options))).unwrap();
    let url = world
        .command(built("released/bin/llmjob"))
        .args(arguments)
        .ok();
    (url, world.llmjob("env --json").json())
}

fn adopts_and_changes(world: &World) {
    let (url, variables) = serve_with_first_release(world, "--time 10m");
    let first_job = world.status()["jobs"][0]["id"].clone();
    world
        .llmjob("set m --for 1h")
        .fails(1, &["earlier release", "llmjob attach m"]);
    world.kill_supervisor();
    assert_eq!(world.llmjob("attach --detach").ok(), url);
    assert_eq!(world.llmjob("env --json").json(), variables);
    world.under_load(&url, true, || {
        world.llmjob("set m --for 1h").ok();
        world.llmjob("wait").ok();
        let jobs = &world.status()["jobs"];
        assert_eq!((&jobs[0]["id"], &jobs[1]), (&first_job, &Value::Null));

        // Its agent cannot be given another model, so a new job has it.
        world.llmjob("set m --add n").ok();
        assert_eq!(http::chat(&url, json!({ "model": "n" })).0, 200);
        world.llmjob("wait").ok();
        assert!(world.status()["jobs"][1]["ready_at"].is_string());
    });
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn a_job_of_the_first_release_is_adopted_and_changed() {
    adopts_and_changes(&World::local());
}

#[test]
#[ignore = "scripts/test --full"]
fn a_job_of_the_first_release_is_adopted_and_changed_on_slurm() {
    adopts_and_changes(&World::slurm());
}

#[test]
#[ignore = "scripts/test --full"]
fn an_endpoint_of_the_first_release_on_slurm_is_stopped_with_or_without_its_supervisor() {
    let world = World::slurm();
    for has_supervisor in [true, false] {
        serve_with_first_release(&world, "");
        if !has_supervisor {
            world.kill_supervisor();
        }
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn the_command_that_started_an_endpoint_of_the_first_release_adopts_it() {
    let world = World::local();
    let options = "--time 10m --idle 5m --context 512 --replicas 2 --allow-cpu";
    let (url, _) = serve_with_first_release(&world, options);
    world.kill_supervisor();
    assert_eq!(world.serve(options), url);
    http::assert_answers(&url);
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 1);
}
