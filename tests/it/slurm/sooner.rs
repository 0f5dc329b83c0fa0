//! Getting a GPU sooner than a plain job would, and waiting without being a nuisance.

use std::time::{Duration, Instant};

use crate::support::*;

/// Returns the job's id.
fn bob_submits(world: &World, options: &str) -> String {
    let line = format!("/usr/bin/sbatch --parsable {options} -o /dev/null --wrap 'sleep 9999'");
    world.cluster.on("login bob", &line).ok()
}

fn of_alices(world: &World, format: &str) -> String {
    world
        .cluster
        .on(
            "login root",
            &format!("/usr/bin/squeue -h -u alice -o '{format}'"),
        )
        .ok()
}

fn wait_for_start(world: &World, id: &str) {
    let state = format!("/usr/bin/squeue -h -j {id} -o %T");
    wait_until("bob's job", || {
        world.cluster.on("login root", &state).ok() == "RUNNING"
    });
}

#[test]
fn a_job_that_is_renewed_fills_a_gap_and_knows_its_end_without_a_supervisor() {
    let world = World::slurm();
    wait_for_start(
        &world,
        &bob_submits(&world, "-p gpu -w gpu01 --exclusive -t 40"),
    );
    bob_submits(&world, "-p gpu -N 2 --exclusive -t 600");
    // The supervisor's own queries would tell the agent too.
    world.wrap(
        "squeue",
        "[ $(hostname) = login ] && exit 1; exec $real \"$@\"",
    );
    world.serve("--time 4h --for 4h");
    let minutes: i64 = of_alices(&world, "%l")
        .strip_suffix(":00")
        .unwrap()
        .parse()
        .unwrap();
    let end: jiff::Timestamp = world.status()["jobs"][0]["ends_at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let left = end.duration_since(jiff::Timestamp::now()).as_mins();
    assert!(
        (30..=40).contains(&minutes) && (minutes - 2..=minutes).contains(&left),
        "{minutes}, {left}"
    );

    let planned = |options| {
        world
            .llmjob(&format!("serve --dry-run {}", world.stand_in(options)))
            .ok()
    };
    assert!(
        !planned("--time 4h --for 4h --time-min 0").contains("--time-min")
            && !planned("--time 4h").contains("--time-min")
    );
    assert_has(&planned("--time 4h --time-min 10m"), &["--time-min=10"]);
}

#[test]
fn before_maintenance_the_command_that_would_start_now_is_printed() {
    let world = World::slurm();
    let reserve = "scontrol create reservation StartTime=now+2hours Duration=2-0 Users=root Flags=MAINT Nodes=ALL";
    world.cluster.on("login root", reserve).ok();
    let line =
        "serve m --command 'stand-in --port {port}' --on cluster --port auto --time 4h --dry-run";
    let printed = world.llmjob(line).outcome().stderr;
    let (_, command) = printed
        .lines()
        .find_map(|line| line.split_once("this would start now: llmjob "))
        .expect(&printed);
    assert_has(command, &["--time 1h50m"]);
    http::assert_answers(&world.llmjob(&format!("{command} --detach")).ok());
}

#[test]
fn a_partition_that_is_taken_to_start_sooner_is_named_with_its_risk() {
    let partitions = "PartitionName=devel Default=YES Nodes=gpu01\nPartitionName=gpu Nodes=gpu01 PreemptMode=OFF\n\
                      PartitionName=preempt PreemptMode=REQUEUE PriorityTier=1";
    let world = World::slurm_by(&[("CLUSTER_PARTITIONS", partitions)]);
    wait_for_start(&world, &bob_submits(&world, "-p gpu --exclusive -t 600"));
    let line = format!("serve --dry-run {}", world.stand_in("--for 1h"));
    assert_has(
        &world.llmjob(&line).outcome().stderr,
        &[
            "gpu would start later, so preempt is chosen",
            "a job in preempt can be preempted, and is then replaced",
        ],
    );
}

#[test]
fn one_job_waits_in_all_the_partitions_that_cost_the_same_if_the_site_takes_a_list() {
    let weights = "TRESBillingWeights=\"CPU=1\"";
    let partitions = format!(
        "PartitionName=a Nodes=gpu01 {weights}\nPartitionName=b Nodes=gpu02 {weights}\nPartitionName=dear TRESBillingWeights=\"CPU=2\""
    );
    let world = World::slurm_by(&[("CLUSTER_PARTITIONS", &partitions)]);
    wait_for_start(&world, &bob_submits(&world, "-p a --exclusive -t 600"));
    let planned = || {
        world
            .llmjob(&format!("serve --dry-run {}", world.stand_in("")))
            .ok()
    };
    assert_has(&planned(), &["--partition=a,b"]);
    world.serve("");
    assert_eq!(of_alices(&world, "%P"), "b");
    world.wrap("sbatch", "case \"$*\" in *a,b*) echo 'sbatch: error: one only' >&2; exit 1;; esac; exec $real \"$@\"");
    let script = planned();
    assert!(
        script.contains("--partition=") && !script.contains("a,b") && !script.contains("dear"),
        "{script}"
    );
}

/// Queues for `length`, and returns how many queries that took.
fn queries_while_queued(length: Duration) -> usize {
    let world = World::slurm();
    let blocking = bob_submits(&world, "-p gpu -N 2 --exclusive -t 600");
    wait_for_start(&world, &blocking);
    for program in ["squeue", "sinfo", "scontrol", "sacctmgr", "sbatch"] {
        let note = "[ \"$1\" = --parsable ] && : >$notes/queries || echo \"$0\" >>$notes/queries";
        world.wrap(
            program,
            &format!("[ $USER = alice ] && {{ {note}; }}; exec $real \"$@\""),
        );
    }
    world.serve("--no-wait");
    wait_until("the job", || !of_alices(&world, "%i").is_empty());
    // Time itself is what is tested here.
    std::thread::sleep(length);
    let queries = world.notes("queries").len();

    world
        .cluster
        .on("login bob", &format!("scancel {blocking}"))
        .ok();
    wait_until("the start", || of_alices(&world, "%T") == "RUNNING");
    let started = Instant::now();
    world.wait_for("ready");
    assert!(
        started.elapsed() < Duration::from_secs(20),
        "only a query noticed the start"
    );
    queries
}

#[test]
fn a_job_that_waits_is_seldom_asked_about_and_its_start_is_noticed_without_a_query() {
    assert!((1..=3).contains(&queries_while_queued(Duration::from_secs(19))));
}

#[test]
#[ignore = "scripts/test --full"]
fn a_minute_and_a_half_in_the_queue_takes_at_most_six_queries() {
    assert!((1..=6).contains(&queries_while_queued(Duration::from_secs(90))));
}

/// Two profiles, each with a node of its own.
fn two_targets() -> World {
    let partitions = "PartitionName=a Nodes=gpu01\nPartitionName=b Nodes=gpu02";
    let mut world = World::slurm_by(&[("CLUSTER_PARTITIONS", partitions)]);
    world.configure("[profiles.a]\non = 'cluster'\npartition = 'a'\n[profiles.b]\non = 'cluster-noforward'\npartition = 'b'\ngpus = 2");
    world.target = "--on a --on b".into();
    world
}

#[test]
fn of_two_targets_the_first_to_start_serves_and_a_renewal_may_move() {
    let world = two_targets();
    let blocking = bob_submits(&world, "-p a --exclusive -t 600");
    wait_for_start(&world, &blocking);
    let url = world.serve("--time 30s --for 1h");
    assert_eq!(
        http::chat(&url, json!({})).1["system_fingerprint"],
        "gpu02/0,1"
    );
    wait_until("the loser to go", || of_alices(&world, "%P") == "b");

    // Now only the other has room for a successor.
    bob_submits(&world, "-p b --gres=gpu:2 -t 600");
    world.llmjob("set m --time 10m").ok();
    world
        .cluster
        .on("login bob", &format!("scancel {blocking}"))
        .ok();
    world.under_load(&url, true, || {
        wait_until("the move", || of_alices(&world, "%P") == "a")
    });
    assert_eq!(
        http::chat(&url, json!({})).1["system_fingerprint"],
        "gpu01/0"
    );

    let submitted = world.jobs_ever();
    world.cluster.cancel(&of_alices(&world, "%i").into());
    world.assert_ended("cancelled");
    assert_eq!(world.jobs_ever(), submitted);
}

#[test]
fn if_both_targets_start_one_is_released_and_a_crash_leaks_neither() {
    let world = two_targets();
    world.serve("--budget 0.1");
    wait_until("one job", || world.cluster.jobs().lines().count() == 1);
    assert_eq!(
        (world.jobs_ever(), of_alices(&world, "%l").as_str()),
        (2, "2:00"),
        "three GPUs share the budget"
    );
    world.llmjob("stop").ok();

    for partition in ["a", "b"] {
        wait_for_start(
            &world,
            &bob_submits(&world, &format!("-p {partition} --exclusive -t 600")),
        );
    }
    world.serve("--no-wait");
    wait_until("both jobs", || world.cluster.jobs().lines().count() == 2);
    world.kill_supervisor();
    world.write("state/endpoints/m/state.json", "{");
    world.llmjob("stop m").ok();
    world.assert_released();
}

#[test]
fn a_target_that_holds_no_job_may_be_down_for_attach_and_is_reached_when_it_is_needed() {
    let world = two_targets();
    let blocking = bob_submits(&world, "-p b --exclusive -t 600");
    wait_for_start(&world, &blocking);
    let url = world.serve("--time 10m --for 1h");
    wait_until("the loser to go", || {
        world.status()["jobs"][1]["state"] == "ended"
    });
    world.kill_supervisor();

    let (up, down) = (
        world.path("cluster/ssh-2222.sock"),
        world.path("cluster/down.sock"),
    );
    std::fs::rename(&up, &down).unwrap();
    let attached = world.llmjob("attach --detach").outcome();
    assert_has(
        &attached.stderr,
        &[
            "going on without a target that holds no job",
            "cluster-noforward",
        ],
    );
    http::assert_answers(&url);

    std::fs::rename(&down, &up).unwrap();
    world
        .cluster
        .on("login bob", &format!("scancel {blocking}"))
        .ok();
    let requeue =
        "id=$(squeue -h -u alice -o %i); scontrol update jobid=$id requeue=1; scontrol requeue $id";
    world
        .cluster
        .on(
            "login root",
            &format!("scontrol update PartitionName=a State=DOWN; {requeue}"),
        )
        .ok();
    wait_until("the move", || of_alices(&world, "%P %T") == "b RUNNING");
    assert_eq!(
        http::chat(&url, json!({})).1["system_fingerprint"],
        "gpu02/0,1"
    );
}
