//! A passing fault of the site's is no ending.

use crate::support::*;

#[test]
fn a_requeued_job_counts_as_preempted_and_leaves_the_queue() {
    let world = World::slurm();
    let requeue = || {
        let id = world.cluster.jobs();
        world
            .cluster
            .on(
                "login root",
                &format!("scontrol update jobid={id} requeue=1; scontrol requeue {id}"),
            )
            .ok();
    };
    let url = world.serve("--time 10m --for 1h");
    requeue();
    world.wait_for_job(2);
    http::assert_answers(&url);
    let status = wait_for("the copy to go", || {
        Some(world.status()).filter(|now| now["jobs"][0]["state"] == "ended")
    });
    assert_eq!(status["jobs"][0]["reason"], "preempted");
    assert_eq!(world.cluster.jobs(), status["jobs"][1]["id"]);
    world.llmjob("stop").ok();

    world.serve("");
    requeue();
    world.assert_ended("preempted");
}

#[test]
fn a_suspended_job_is_named_as_such_and_serves_again_once_it_is_resumed() {
    let world = World::slurm();
    let url = world.serve("--time 10m --for 1h");
    let id = world.cluster.jobs();
    let order = |verb: &str| {
        let line = format!("scontrol {verb} {id}");
        world.cluster.on("login root", &line).ok();
    };
    order("suspend");
    wait_until("the suspension to be told", || {
        let detail = world.status()["detail"].to_string();
        detail.contains(&format!("has suspended job {id}"))
    });
    order("resume");
    http::assert_answers(&url);
    assert_eq!(world.cluster.jobs(), id);
}

#[test]
fn a_slow_sbatch_makes_one_job() {
    let world = World::slurm();
    world.wrap(
        "sbatch",
        "[ \"$1\" = --test-only ] || sleep 40; exec $real \"$@\"",
    );
    http::assert_answers(&world.serve("--for 1h"));
    world.llmjob("stop").ok();
    assert_eq!(
        world.assert_ended("stopped")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(world.jobs_ever(), 1);
}

#[test]
fn a_job_that_arrives_long_after_sbatch_timed_out_is_the_only_one() {
    let world = World::slurm();
    let timed_out =
        "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation";
    let late = "(sleep 40; exec $real \"$@\") >/dev/null 2>&1 &";
    world.wrap(
        "sbatch",
        &format!("[ \"$1\" = --test-only ] && exit\n{late}\necho '{timed_out}' >&2; exit 1"),
    );
    http::assert_answers(&world.serve("--for 1h"));
    world.llmjob("stop").ok();
    assert_eq!(
        world.assert_ended("stopped")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(world.jobs_ever(), 1);
}

#[test]
fn a_partition_that_is_drained_across_a_renewal_is_tried_until_it_is_back() {
    let world = World::slurm();
    let set = |state| {
        world
            .cluster
            .on(
                "login root",
                &format!("scontrol update PartitionName=gpu State={state}"),
            )
            .ok()
    };
    let url = world.serve("-p gpu --time 25s --for 1h");
    set("DRAIN");
    let tries = || {
        world
            .supervisor_log()
            .matches("will be tried again")
            .count()
    };
    wait_until("the walltime", || {
        world.wait_for("queued")["jobs"][0]["state"] == "ended"
    });
    let before = tries();
    wait_until("more tries", || tries() >= before + 2);
    assert_has(
        &world.status()["detail"].to_string(),
        &["Required partition not available"],
    );
    set("UP");
    http::assert_answers(&url);
    assert!(tries() < 30, "it does not back off");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_wrapper_that_prints_its_own_text_in_place_of_the_queue_ends_nothing() {
    let world = World::slurm();
    let url = world.serve("--for 1h");
    let id = world.cluster.jobs();
    world.wrap(
        "squeue",
        "[ $USER = alice ] || exec $real \"$@\"; echo 'Please do not poll the scheduler.'",
    );
    world.kill_supervisor();
    assert_eq!(world.llmjob("attach --detach").ok(), url);
    wait_until("a failed query", || {
        world
            .supervisor_log()
            .contains("squeue did not print what it was asked for")
    });
    http::assert_answers(&url);
    assert_eq!((world.cluster.jobs(), world.jobs_ever()), (id, 1));
}
