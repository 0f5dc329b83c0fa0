//! A sample on the newest Slurm that Debian has. `scripts/test --full` runs all the others on it too.

use crate::support::*;

#[test]
fn a_job_is_charged_for_its_own_gpus_unless_it_has_the_node_to_itself() {
    let world = World::newest_slurm();
    for (options, gpus, limit) in [
        ("", 1, "12:00"),
        ("--sbatch-arg=--exclusive --replicas 1", 4, "3:00"),
    ] {
        http::assert_answers(&world.serve(&format!("--budget 0.2 {options}")));
        wait_until("the grant", || world.status()["jobs"][0]["gpus"] == gpus);
        wait_until(limit, || {
            world.cluster.on("login root", "squeue -h -o %l").ok() == limit
        });
        world.llmjob("stop").ok();
        assert_eq!(world.assert_ended("stopped")["jobs"][0]["gpus"], gpus);
    }
}

#[test]
fn a_preempted_job_is_replaced_and_a_cancelled_one_is_not() {
    let world = World::newest_slurm();
    let url = world.serve("-p preempt --for 1h");
    world.cluster.preempt(&world.status()["jobs"][0]);
    let status = world.wait_for_job(2);
    http::assert_answers(&url);
    world.cluster.cancel(&status["jobs"][1]["id"]);
    assert_eq!(
        world.assert_ended("cancelled")["jobs"][0]["reason"],
        "preempted"
    );
    assert_eq!(world.jobs_ever(), 2);
}
