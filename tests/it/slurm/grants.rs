//! What the scheduler granted counts, whatever was asked for.

use crate::support::*;

fn wait_for_time_limit(world: &World, limit: &str) {
    wait_until(limit, || {
        world.cluster.on("login root", "squeue -h -o %l").ok() == limit
    });
}

#[test]
fn gpus_from_the_users_own_arguments_are_counted() {
    let world = World::slurm();
    for argument in ["--gres=gpu:4", "--gpus-per-node=4"] {
        let flag = if argument.starts_with("--gres") {
            "--gres=gpu:{}"
        } else {
            "--gpus-per-node={}"
        };
        world.configure(&format!("[profiles.'slurm:cluster']\ngpu-flag = '{flag}'"));
        world.serve(&format!("--budget 0.2 --sbatch-arg={argument}"));
        wait_for_time_limit(&world, "3:00");
        let status = world.status();
        assert_eq!(status["jobs"][0]["gpus"], 4);
        assert_has(
            &status["warnings"].to_string(),
            &["4 GPUs, where llmjob asked for 1"],
        );
        world.llmjob("stop").ok();
    }
    let too_little = format!(
        "serve {}",
        world.stand_in("--budget 0.05 --sbatch-arg=--gpus-per-node=4")
    );
    world
        .llmjob(&too_little)
        .fails(1, &["does not cover the 4 GPUs", "--gpus"]);
    world.assert_ended("budget");
}

#[test]
fn what_a_sites_plugin_changes_is_counted() {
    let world = World::slurm();
    let rewrite = r#"for word; do shift; case $word in --time=*) word=--time=25;; --gres=*) word=--gres=gpu:2;; esac
        set -- "$@" "$word"; done; exec $real "$@""#;
    world.wrap("sbatch", rewrite);
    world.serve("--budget 0.2");
    wait_for_time_limit(&world, "6:00");
    assert_eq!(world.status()["jobs"][0]["gpus"], 2);
}

#[test]
fn arguments_that_would_hide_the_job_are_overruled_and_those_that_make_several_refused() {
    let world = World::slurm();
    world
        .llmjob(&format!(
            "serve {}",
            world.stand_in("--sbatch-arg=--array=1-4")
        ))
        .fails(2, &["--replicas"]);
    assert_eq!(world.jobs_ever(), 0);
    http::assert_answers(
        &world.serve("--sbatch-arg=--job-name=mine --sbatch-arg=--output=/dev/null"),
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

/// Returns once the job is queued, with four hours to run.
fn queue_for_four_hours(world: &World) -> Foreground {
    let serving = world.spawn(&format!(
        "serve {}",
        world.stand_in("--time 4h --for 4h --time-min 1h --sbatch-arg=--begin=now+1hour")
    ));
    wait_for_time_limit(world, "4:00:00");
    serving
}

#[test]
fn a_lowered_budget_holds_for_a_queued_job_as_soon_as_set_returns() {
    let world = World::slurm();
    let _serving = queue_for_four_hours(&world);
    wait_until("its first sighting", || {
        world.status()["jobs"][0]["id"].is_string()
    });
    world.llmjob("set --budget 0.017").ok();
    world.kill_supervisor();
    assert_eq!(
        world.cluster.on("login root", "squeue -h -o %l").ok(),
        "1:00"
    );
}

#[test]
fn a_queued_job_whose_limit_cannot_be_lowered_is_replaced() {
    let world = World::slurm();
    world.wrap("scontrol", r#"[ "$1" != update ] || { echo "Access/permission denied" >&2; exit 1; }; exec $real "$@""#);
    let _serving = queue_for_four_hours(&world);
    world.llmjob("set --budget 0.1").ok();
    wait_until("a shorter job", || world.jobs_ever() == 2);
    assert_has(
        &world.status()["warnings"].to_string(),
        &["not lowered", "permission denied"],
    );
    assert!(
        !world
            .cluster
            .on("login root", "squeue -h -o %l")
            .ok()
            .contains("4:00:00")
    );
}
