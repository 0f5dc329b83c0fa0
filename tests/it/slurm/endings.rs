//! Endings and recovery that only Slurm or ssh can stage.

use crate::support::*;

/// bob takes every GPU that is free, and keeps them.
fn crowd(world: &World, free_on_first_node: u32) {
    let take = |node, gpus| {
        format!("sbatch -p gpu -w {node} --gres=gpu:{gpus} -t 60 -o /dev/null --wrap 'sleep 3600'")
    };
    world
        .cluster
        .on(
            "login bob",
            &format!(
                "{}; {}",
                take("gpu01", 4 - free_on_first_node),
                take("gpu02", 4)
            ),
        )
        .ok();
    wait_until("bob's jobs", || {
        world
            .cluster
            .on("login bob", "squeue -h -u bob -t R")
            .ok()
            .lines()
            .count()
            == 2
    });
}

#[test]
fn a_hang_up_and_ctrl_c_while_queued_need_no_second_login() {
    let world = World::slurm();
    let before = world.ssh_logins();
    let mut terminal = world.on_terminal(&format!("serve {}", world.stand_in("")));
    terminal.expect("http://127.0.0.1");
    terminal.hang_up();
    assert_eq!(terminal.exit_code(), Some(0));
    world.assert_ended("stopped");

    crowd(&world, 0);
    let mut terminal = world.on_terminal(&format!("serve {}", world.stand_in("")));
    terminal.expect("waiting for resources, expected");
    terminal.type_in("\x03");
    assert_eq!(terminal.exit_code(), Some(0));
    world.assert_ended("stopped");
    assert_eq!(world.ssh_logins(), before + 2);
    world
        .llmjob(&format!("serve {}", world.stand_in("--queue-timeout 2s")))
        .fails(1, &["did not start within 2s", "--queue-timeout"]);
    world.assert_ended("failed");
}

#[test]
fn a_killed_agent_or_a_preemption_ends_an_endpoint_without_for() {
    let world = World::slurm();
    let mut serve = world.spawn(&format!("serve {}", world.stand_in("--env ORPHAN=1")));
    world.wait_for("ready");
    world.kill("-9", |line| line.contains("--llmjob-role agent"));
    serve.exits(1, &["the agent was killed", "--for"]);
    world.assert_ended("failed");
    world.serve("-p preempt");
    world.cluster.preempt(&world.status()["jobs"][0]);
    world.assert_ended("preempted");
}

#[test]
fn real_sdk_clients_lose_nothing_across_a_walltime_of_llama_server() {
    clients_lose_nothing_across_walltimes(1);
}

#[test]
#[ignore = "scripts/test --full"]
fn real_sdk_clients_lose_nothing_across_three_walltimes_of_llama_server() {
    clients_lose_nothing_across_walltimes(3);
}

fn clients_lose_nothing_across_walltimes(walltimes: usize) {
    let world = World::slurm();
    let _turn = engine_turn();
    world.provide("llamacpp");
    let options = "--on cluster --allow-cpu --cpus 1 --context 256 --parallel 8 --time 40s --for 1h --port auto --detach";
    let url = world
        .llmjob(&format!("serve {} {options}", testbed("models/chat.gguf")))
        .ok();
    world.under_load(&url, false, || {
        for job in 2..=walltimes + 1 {
            drop(world.wait_for_job(job));
        }
    });
    world.llmjob("stop").ok();
    let status = world.assert_ended("stopped");
    let time = |job: usize, field: &str| {
        status["jobs"][job][field]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    let overlap = |job| {
        time(job, "ends_at")
            .duration_since(time(job + 1, "started_at"))
            .as_secs_f32()
    };
    println!(
        "overlaps: {:?}",
        Vec::from_iter((0..walltimes).map(overlap))
    );
}

#[test]
fn python_clients_lose_nothing_when_the_engine_the_agent_and_ssh_are_killed() {
    let world = World::slurm();
    let url = world.serve("--time 10m --for 1h");
    world.under_load(&url, true, || {
        world.kill("-9", |line| line.starts_with("stand-in"));
        wait_until("a new engine", || world.notes("pids").len() == 2);
        world.wait_for("ready");
        world.kill("-9", |line| line.contains("--llmjob-role agent"));
        world.wait_for_job(2);
        for victim in ["/ssh -F", "--llmjob-role relay"] {
            let logins = world.ssh_logins();
            world.kill("-9", |line| line.contains(victim));
            wait_until("a new login", || world.ssh_logins() > logins);
            http::assert_answers(&url);
        }
    });
    world.llmjob("stop").ok();
    assert_eq!(
        world.assert_ended("stopped")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn with_one_free_gpu_a_successor_follows_on_and_scancel_takes_the_next_along() {
    let world = World::slurm();
    crowd(&world, 1);
    let url = world.serve("--time 20s --for 1h");
    world.under_load(&url, true, || drop(world.wait_for_job(2)));
    let status = wait_for("a queued successor", || {
        Some(world.status()).filter(|status| status["jobs"][2]["id"].is_string())
    });
    assert_eq!(status["jobs"][1]["state"], "running");
    world.cluster.cancel(&status["jobs"][1]["id"]);
    assert_eq!(
        world.assert_ended("cancelled")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn a_job_that_went_while_the_supervisor_slept_is_replaced() {
    let world = World::slurm();
    let url = world.serve("--time 10m --for 1h --linger 5s");
    let pid = world.status()["pid"].as_u64().unwrap();
    signal(pid, Signal::STOP);
    wait_until("the job to give up", || world.cluster.jobs().is_empty());
    signal(pid, Signal::CONT);
    http::assert_answers(&url);
    assert_eq!(world.wait_for_job(2)["jobs"][0]["reason"], "abandoned");
}

#[test]
fn a_budget_bounds_the_walltime_that_slurm_is_asked_for() {
    let world = World::slurm();
    world
        .llmjob(&format!(
            "serve {}",
            world.stand_in("--gpus 4 --budget 0.05")
        ))
        .fails(2, &["does not cover"]);
    world.serve("--gpus 2 --budget 0.1 --for 1h");
    assert_eq!(
        world.cluster.on("login root", "squeue -h -o %l").ok(),
        "3:00"
    );
    world.llmjob("stop").ok();
    world.serve("--gpus 1 --replicas 1 --sbatch-arg=--exclusive --budget 0.15");
    assert_eq!(
        world.cluster.on("login root", "squeue -h -o %l").ok(),
        "2:00",
        "all four of the node's GPUs count"
    );
}

#[test]
fn the_agent_learns_of_an_end_time_that_was_moved_up() {
    let world = World::slurm();
    world.serve("--time 10m");
    let id = world.status()["jobs"][0]["id"].as_str().unwrap().to_owned();
    world.kill_supervisor();
    world
        .cluster
        .on(
            "login root",
            &format!("scontrol update JobId={id} EndTime=now+20"),
        )
        .ok();
    world.spawn("attach").exits(0, &["walltime"]);
    assert_has(
        &std::fs::read_to_string(world.path("cluster/log/jobs.log")).unwrap(),
        &["JobState=COMPLETED"],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn a_short_soak_gives_no_wrong_answer_and_leaks_nothing() {
    let _turn = engine_turn();
    let build = std::path::Path::new(LLMJOB).parent().unwrap();
    let mut soak = std::process::Command::new(repository("benches/on-cluster"));
    let printed = soak
        .arg(build)
        .args([&repository("benches/soak.py"), "48", "1"])
        .ok();
    println!("{printed}");
    assert_has(&printed, &["killed "]);
}
