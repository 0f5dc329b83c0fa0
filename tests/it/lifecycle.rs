//! What every target must do alike. Each test here runs once for each.

use crate::support::cluster::Cluster;
use crate::support::*;

on_every_target!(
    stop_finishes_what_is_in_flight_and_leaves_nothing,
    ctrl_c_leaves_nothing,
    at_walltime_a_stream_in_flight_finishes,
    a_cancelled_job_is_never_replaced,
    a_job_that_was_cancelled_while_the_supervisor_slept_is_never_replaced,
    setting_the_clock_ends_nothing,
    stop_releases_a_job_whose_state_is_cut_short,
    a_job_whose_supervisor_died_is_adopted_or_else_ends_after_lingering,
    a_job_whose_supervisor_died_lingers_no_longer_than_the_endpoint_was_to_last,
    jobs_are_found_and_stopped_when_the_local_state_is_gone,
    an_engine_that_keeps_crashing_releases_the_job_and_shows_its_log,
    an_idle_endpoint_gives_its_job_back_and_wakes_only_for_inference;
    python_clients_lose_nothing_through_a_preemption
);

fn stop_finishes_what_is_in_flight_and_leaves_nothing(world: &World) {
    let url = world.serve("");
    let mut stream = http::stream(&url, json!({ "max_tokens": 60, "pace_ms": 100 }));
    let first = stream.next();
    let mut stop = world.spawn("stop m");
    wait_until("new requests to be refused", || {
        http::get(&url, "/health").0 == 503
    });
    assert_eq!(http::chat(&url, json!({})).0, 503);
    assert_eq!(
        http::whole(&first.into_iter().chain(stream).collect::<Vec<_>>()),
        http::counting(60)
    );
    stop.exits(0, &["stopped"]);
    assert_eq!(world.cluster.jobs(), "");
    world.assert_ended("stopped");
    assert_eq!(world.llmjob("logs").ok().matches("m is ready").count(), 1);
}

fn ctrl_c_leaves_nothing(world: &World) {
    let mut terminal = world.on_terminal(&format!("serve {}", world.stand_in("")));
    terminal.expect("http://127.0.0.1");
    terminal.type_in("\x03");
    assert_eq!(terminal.exit_code(), Some(0));
    world.assert_ended("stopped");
}

fn at_walltime_a_stream_in_flight_finishes(world: &World) {
    let mut serve = world.spawn(&format!("serve {}", world.stand_in("--time 30s")));
    let url = world.wait_for("ready")["url"].as_str().unwrap().to_owned();
    // A pod cannot see the notes, so there the stream is paced to end after the drain has begun.
    if let Cluster::Kubernetes(_) = world.cluster {
        let end: jiff::Timestamp = world.status()["ends_at"].as_str().unwrap().parse().unwrap();
        let tokens = (end.duration_since(jiff::Timestamp::now()).as_secs() - 6) as usize;
        let events: Vec<_> =
            http::stream(&url, json!({ "max_tokens": tokens, "pace_ms": 1000 })).collect();
        assert_eq!(http::whole(&events), http::counting(tokens));
    } else {
        let ending =
            hex::encode("data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n");
        let mut stream = http::stream(
            &url,
            json!({ "raw": [hex::encode("data: 1\n\n"), null, ending] }),
        );
        assert_eq!(stream.next().unwrap(), 1);
        world.wait_for("draining");
        std::fs::write(world.path("notes/go"), "").unwrap();
        assert_eq!(stream.last().unwrap(), "[DONE]");
    }
    serve.exits(
        0,
        &["nearly up", "the walltime is near", "reached its walltime"],
    );
    world.assert_ended("walltime");
    if let Cluster::Slurm(folder) = &world.cluster {
        assert_has(
            &std::fs::read_to_string(format!("{folder}/log/jobs.log")).unwrap(),
            &["JobState=COMPLETED"],
        );
    }
}

fn a_cancelled_job_is_never_replaced(world: &World) {
    let mut serve = world.spawn(&format!("serve {}", world.stand_in("--time 10m --for 1h")));
    world
        .cluster
        .cancel(&world.wait_for("ready")["jobs"][0]["id"]);
    serve.exits(0, &["was cancelled"]);
    assert_eq!(
        world.assert_ended("cancelled")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

fn a_job_that_was_cancelled_while_the_supervisor_slept_is_never_replaced(world: &World) {
    world.serve("--idle 6s --for 1h");
    let status = world.status();
    let supervisor = status["pid"].as_u64().unwrap();
    signal(supervisor, Signal::STOP);
    world.cluster.cancel(&status["jobs"][0]["id"]);
    // The length of the sleep is the point: it must outlast --idle.
    std::thread::sleep(std::time::Duration::from_secs(8));
    signal(supervisor, Signal::CONT);
    wait_until("a decision", || {
        ["ended", "idle"].contains(&world.status()["state"].as_str().unwrap())
    });
    assert_eq!(world.status()["state"], "ended");
    assert_eq!(
        world.assert_ended("cancelled")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

fn setting_the_clock_ends_nothing(world: &World) {
    let mut serve = world.llmjob(&format!(
        "serve --detach {}",
        world.stand_in("--time 10m --for 30m --idle 20m")
    ));
    let url = serve
        .env("LD_PRELOAD", world.preload("clock"))
        .env("CLOCK_ERROR", world.path("clock"))
        .ok();
    for (times, seconds) in [(1, "3600"), (2, "-7200")] {
        world.write("clock", seconds);
        wait_until("the clock to be noticed", || {
            world.supervisor_log().matches("the clock was set").count() >= times
        });
        http::assert_answers(&url);
    }
    let status = world.wait_for("ready");
    assert!(
        status["jobs"].as_array().unwrap().len() == 1 && status["gpu_hours"].as_f64() < Some(0.1),
        "{status:#}"
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

fn stop_releases_a_job_whose_state_is_cut_short(world: &World) {
    world.serve("");
    world.kill_supervisor();
    world.write(
        "state/endpoints/m/state.json",
        &world.read("state/endpoints/m/state.json")[..40],
    );
    world
        .llmjob("status")
        .fails(1, &["the state of m is unusable", "llmjob stop m"]);
    world.llmjob("stop --all").ok();
    world.assert_released();
    assert_eq!(world.status()["end_reason"], "stopped");
}

fn a_job_whose_supervisor_died_is_adopted_or_else_ends_after_lingering(world: &World) {
    let url = world.serve("");
    for adopt in [
        "attach --detach".into(),
        format!("serve --detach {}", world.stand_in("")),
    ] {
        world.kill_supervisor();
        assert_eq!(world.status()["state"], "detached");
        assert_eq!(world.llmjob(&adopt).ok(), url);
        http::assert_answers(&url);
    }
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 1);
    world.llmjob("stop").ok();

    world.serve("--linger 12s");
    world.kill_supervisor();
    wait_for_the_job_to_end_by_itself(world);
    world.assert_ended("abandoned");
}

/// No command of ours runs meanwhile.
fn wait_for_the_job_to_end_by_itself(world: &World) {
    wait_until("the job to end", || {
        let pods_run = matches!(world.cluster, Cluster::Kubernetes(_))
            && world.cluster.user("get pods").ok().contains("Running");
        world.processes().is_empty() && world.cluster.processes().is_empty() && !pods_run
    });
}

fn a_job_whose_supervisor_died_lingers_no_longer_than_the_endpoint_was_to_last(world: &World) {
    world.serve("--time 20m --for 20m --linger 20m");
    world.llmjob("set --for 6s").ok();
    world.kill_supervisor();
    wait_for_the_job_to_end_by_itself(world);
    world.assert_ended("walltime");
}

fn jobs_are_found_and_stopped_when_the_local_state_is_gone(world: &World) {
    world.serve("");
    let id = world.status()["jobs"][0]["id"].clone();
    world.kill_supervisor();
    std::fs::remove_dir_all(world.path("state/endpoints")).unwrap();
    let on = if world.target.is_empty() {
        "--on k"
    } else {
        &world.target
    };
    let listed = world.llmjob(&format!("ls --json {on}")).json();
    assert_eq!(
        (&listed[0]["name"], &listed[0]["jobs"][0]["id"]),
        (&json!("m"), &id)
    );
    world
        .llmjob(&format!("stop other {on}"))
        .fails(1, &["nothing called other", "llmjob ls"]);
    assert_eq!(world.llmjob(&format!("ls --json {on}")).json(), listed);
    world.llmjob(&format!("stop m {on}")).ok();
    assert_eq!(
        (
            world.cluster.jobs(),
            world.llmjob(&format!("ls --json {on}")).json()
        ),
        (String::new(), json!([]))
    );
}

fn an_engine_that_keeps_crashing_releases_the_job_and_shows_its_log(world: &World) {
    let serve = format!("serve {}", world.stand_in("--env CRASH=1 --for 1h"));
    world
        .llmjob(&serve)
        .fails(1, &["4 times in a row", "the stand-in was told to crash"]);
    assert_eq!(
        world.assert_ended("failed")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_has(&world.llmjob("logs").ok(), &["told to crash"]);
}

fn an_idle_endpoint_gives_its_job_back_and_wakes_only_for_inference(world: &World) {
    let url = world.serve("--idle 3s");
    let poll = || {
        http::post(&url, "/v1/messages/count_tokens", &http::request(json!({})));
        http::post(&url, "/v1/ping", &json!({}));
        let paths = [
            "/v1/models",
            "/health",
            "/v1/health",
            "/v1/status?all",
            "/api/tags",
            "/metrics",
            "/",
        ];
        paths.map(|path| http::get(&url, path).0)
    };
    wait_until("the job to go", || {
        (
            poll(),
            world.status()["jobs"][0]["state"] == "ended" && world.cluster.jobs().is_empty(),
        )
            .1
    });
    assert_eq!(poll()[..4], [200, 503, 503, 503]);
    assert_eq!(world.wait_for("idle")["jobs"].as_array().unwrap().len(), 1);
    http::assert_answers(&url);
    world.llmjob("stop").ok();
    assert_eq!(
        world.assert_ended("stopped")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

fn python_clients_lose_nothing_through_a_preemption(world: &World) {
    let partition = if let Cluster::Slurm(_) = world.cluster {
        "-p preempt"
    } else {
        ""
    };
    let url = world.serve(&format!("--time 10m --for 1h {partition}"));
    world.under_load(&url, true, || {
        world.cluster.preempt(&world.status()["jobs"][0]);
        world.wait_for_job(2);
    });
    assert_eq!(world.status()["jobs"][0]["reason"], "preempted");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}
