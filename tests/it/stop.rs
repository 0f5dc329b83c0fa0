//! Releasing a job depends on nothing but reaching the scheduler.

use std::fs;

use crate::support::*;

const FOLDER: &str = "state/endpoints/m";

fn damage(world: &World, file: &str, how: &str) {
    let name = format!("{FOLDER}/{file}");
    match how {
        "missing" => fs::remove_file(world.path(&name)).unwrap(),
        "empty" => world.write(&name, ""),
        "zeroes" => world.write(&name, [0; 4096]),
        "another document" => world.write(&name, r#"{"version": 1, "spec": []}"#),
        _ => panic!("{how}"),
    }
}

#[test]
fn on_slurm_any_one_of_our_files_may_be_damaged() {
    let world = World::slurm();
    let damages = [
        ("state.json", "missing"),
        ("state.json", "zeroes"),
        ("state.json", "another document"),
        ("target.json", "empty"),
        ("secrets.json", "empty"),
        ("../../targets.json", "zeroes"),
        ("../../config.toml", "zeroes"),
    ];
    for (file, how) in damages {
        world.serve("");
        world.kill_supervisor();
        damage(&world, file, how);
        world.llmjob("stop m").ok();
        world.assert_released();
        fs::remove_file(world.path(&format!("{FOLDER}/{file}"))).ok();
        fs::remove_file(world.path(&format!("{FOLDER}/target.json"))).ok();
    }
}

#[test]
fn a_live_supervisor_is_stopped_though_its_state_is_damaged() {
    let world = World::local();
    world.serve("");
    damage(&world, "state.json", "empty");
    world.llmjob("stop --all").ok();
    world.assert_ended("stopped");
}

#[test]
fn on_slurm_a_lost_target_is_an_error_that_names_on() {
    let world = World::slurm();
    world.serve("");
    world.kill_supervisor();
    damage(&world, "state.json", "empty");
    damage(&world, "target.json", "empty");
    world
        .llmjob("stop --all")
        .fails(1, &["may still run", "llmjob stop m --on TARGET"]);
    assert_ne!(world.cluster.jobs(), "");
    world.llmjob("stop m --on cluster").ok();
    world.assert_released();
    world.llmjob("stop --all").ok();
}

#[test]
fn on_slurm_the_states_disk_may_be_read_only_or_full() {
    let world = World::slurm();
    fs::create_dir(world.path("small")).unwrap();
    let read_only =
        "mount --bind $LLMJOB_HOME $LLMJOB_HOME && mount -o remount,bind,ro $LLMJOB_HOME";
    let full = "mount -t tmpfs -o size=1m none ../small && cp -a $LLMJOB_HOME/. ../small && LLMJOB_HOME=../small \
                && ! cat /dev/zero 2>/dev/null >../small/filler";
    for (disk, has_supervisor) in [(read_only, true), (read_only, false), (full, false)] {
        world.serve("");
        if !has_supervisor {
            world.kill_supervisor();
        }
        world
            .command("unshare")
            .args(["-Urm", "sh", "-c", &format!("{disk} && {LLMJOB} stop m")])
            .ok();
        world.assert_released();
        assert_eq!(world.status()["state"], "ended");
    }
}

#[test]
fn on_slurm_a_job_that_was_renamed_is_still_ours() {
    let world = World::slurm();
    for loses_its_state in [false, true] {
        world.serve("");
        world
            .on_login(&format!(
                "scontrol update jobid={} jobname=mine",
                world.cluster.jobs()
            ))
            .ok();
        if loses_its_state {
            world.kill_supervisor();
            fs::remove_dir_all(world.path("state/endpoints")).unwrap();
        }
        world.llmjob("stop m --on cluster").ok();
        world.assert_released();
    }
}

#[test]
fn a_local_job_is_found_without_its_own_notes() {
    let world = World::local();
    world.serve("");
    world.kill_supervisor();
    let notes = world
        .command("find")
        .args([&world.path("state"), "-name", "process.json"])
        .ok();
    fs::write(notes, "{").unwrap();
    world.llmjob("stop").ok();
    world.assert_released();
}

#[test]
fn several_are_stopped_at_once_and_a_mistyped_name_is_an_error() {
    let world = World::local();
    for name in ["a", "b", "c"] {
        world.serve(&format!("--name {name}"));
    }
    let state_of =
        |name: &str| world.llmjob(&format!("status {name} --json")).json()["state"].take();
    world.llmjob("stop typo --on local").fails(1, &["typo"]);
    world.llmjob("stop a b").ok();
    assert_eq!(["a", "b", "c"].map(state_of), ["ended", "ended", "ready"]);
}
