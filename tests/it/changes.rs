//! Changing a running endpoint with `set`, and waiting for it with `wait`.

use std::os::unix::fs::PermissionsExt;

use crate::support::hub::Hub;
use crate::support::*;

on_every_target!(
    #[ignore = "scripts/test --full"]
    more_time_makes_an_endpoint_of_one_job_renew,
    #[ignore = "scripts/test --full"]
    replicas_grow_and_shrink_and_no_request_is_lost,
    a_change_survives_its_supervisor
);

fn set(world: &World, changes: &str) -> Value {
    world.llmjob(&format!("set m {changes}")).ok();
    world.llmjob("wait m --timeout 2m").ok();
    world.status()
}

fn running_jobs(status: &Value) -> Vec<&Value> {
    let jobs = status["jobs"].as_array().unwrap().iter();
    jobs.filter(|job| job["state"] != "ended").collect()
}

fn offered_models(url: &str) -> Vec<String> {
    let listed = http::get(url, "/v1/models").1;
    let models = listed["data"].as_array().unwrap().iter();
    models
        .map(|model| model["id"].as_str().unwrap().into())
        .collect()
}

fn seconds_left(status: &Value) -> i64 {
    let end: jiff::Timestamp = status["ends_at"].as_str().unwrap().parse().unwrap();
    end.duration_since(jiff::Timestamp::now()).as_secs()
}

#[track_caller]
fn assert_model_answers(url: &str, model: &str) -> Value {
    let (status, reply) = http::chat(url, json!({ "model": model }));
    assert_eq!((status, &reply["model"]), (200, &json!(model)), "{reply}");
    reply
}

/// Serves the GGUF file `m` on a stand-in for llama.cpp, with `n` and `o` beside it.
fn serve_gguf(world: &World, options: &str) -> String {
    world.install(&example("stand-in"), "llama-server");
    for name in ["m", "n", "o"] {
        world.write(&format!("notes/{name}.gguf"), weights::gguf(4096));
    }
    let notes = world.path("notes");
    let target = &world.target;
    let line =
        format!("serve {notes}/m.gguf {target} --env NOTES={notes} --port auto --detach {options}");
    world.llmjob(&line).ok()
}

fn more_time_makes_an_endpoint_of_one_job_renew(world: &World) {
    let url = world.serve("--time 1m");
    world.under_load(&url, true, || {
        let status = set(world, "--for +1h");
        assert!((3500..=3660).contains(&seconds_left(&status)), "{status:#}");
        world.wait_for_job(2);
        wait_until("the first job's end", || {
            world.status()["jobs"][0]["state"] == "ended"
        });
    });
    assert!((500..=600).contains(&seconds_left(&set(world, "--for 10m"))));
    set(world, "--for 3s");
    world.assert_ended("walltime");
}

fn replicas_grow_and_shrink_and_no_request_is_lost(world: &World) {
    let url = world.serve("");
    world.under_load(&url, true, || {
        assert_eq!(set(world, "--replicas 3")["models"][0]["replicas"], 3);
        let status = set(world, "--replicas 1");
        assert_eq!(status["models"][0]["replicas"], 1);
        assert_eq!(
            running_jobs(&status),
            [&status["jobs"][0]],
            "the first job stays"
        );
    });
    let requests = world.llmjob("logs --requests").ok();
    assert!(
        requests
            .lines()
            .filter(|line| line.contains("POST"))
            .all(|line| line.contains("recoveries=0")),
        "{requests}"
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

fn a_change_survives_its_supervisor(world: &World) {
    let url = world.serve("--time 10m");
    world
        .llmjob("set m --replicas 2 --add n --for 2h --budget 50")
        .ok();
    world.kill_supervisor();
    world
        .llmjob("set m --replicas 1")
        .fails(1, &["no supervisor", "llmjob attach m"]);
    // The command that started it still means it.
    assert_eq!(world.serve("--time 10m"), url);
    world.llmjob("wait --timeout 2m").ok();
    let status = world.status();
    assert_eq!(status["models"][0]["replicas"], 2, "{status:#}");
    assert_eq!(status["models"][1]["replicas"], 2, "{status:#}");
    assert!(seconds_left(&status) > 6000);
    assert_has(
        &world.llmjob("status").ok(),
        &["--budget 50", "--replicas 2"],
    );
    assert_model_answers(&url, "n");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_fewer_replicas_than_a_job_has_give_its_gpus_back() {
    let world = World::slurm();
    let url = world.serve("--replicas 3");
    world.under_load(&url, true, || {
        let status = set(&world, "--replicas 1");
        assert_eq!(status["jobs"][0]["gpus"], 3);
        assert_eq!(running_jobs(&status), [&status["jobs"][1]]);
        assert_eq!(status["jobs"][1]["gpus"], 1);
    });
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_a_model_joins_the_job_that_has_room_and_else_gets_a_new_one() {
    let world = World::slurm();
    let url = serve_gguf(&world, "--mem 2500M --context 1024 --parallel 2");
    let notes = world.path("notes");
    world.under_load(&url, true, || {
        let slowly = "--model-option n.env=LOAD_MS=2000";
        world
            .llmjob(&format!("set m --add {notes}/n.gguf {slowly}"))
            .ok();
        let held = assert_model_answers(&url, "n");
        assert_eq!(
            held["system_fingerprint"],
            assert_model_answers(&url, "m")["system_fingerprint"]
        );
        assert_eq!(world.jobs_ever(), 1);

        // The job's host memory holds two engines.
        world.llmjob(&format!("set m --add {notes}/o.gguf")).ok();
        assert_ne!(
            assert_model_answers(&url, "o")["system_fingerprint"],
            held["system_fingerprint"]
        );
        assert_eq!(world.jobs_ever(), 2);

        let status = set(&world, "--remove o --remove n");
        assert_eq!(running_jobs(&status), [&status["jobs"][0]]);
    });
    assert_eq!(offered_models(&url), ["m"]);
}

#[test]
fn on_slurm_a_model_that_the_gpus_memory_does_not_hold_gets_a_new_job() {
    let world = World::slurm();
    world.configure("default = 'p'\n[profiles.p]\non = 'slurm:cluster'\ngpu-memory = '12G'");
    let mut world = world;
    world.target.clear();
    // Each token of context takes 512 KiB.
    let url = serve_gguf(&world, "--context 12288 --parallel 1 --mem 30G");
    set(&world, &format!("--add {}", world.path("notes/n.gguf")));
    assert_model_answers(&url, "n");
    assert_eq!(world.jobs_ever(), 2);
}

#[test]
fn a_model_is_removed_once_its_requests_are_answered() {
    let world = World::local();
    let url = world.serve("n");
    let mut stream = http::stream(
        &url,
        json!({ "model": "n", "max_tokens": 40, "hold_after": 20 }),
    );
    let first = stream.next();
    world.llmjob("set m --remove n").ok();
    assert_eq!(offered_models(&url), ["m"]);
    assert_eq!(http::chat(&url, json!({ "model": "n" })).0, 404);
    assert_eq!(world.status()["changing"], true);
    world.write("notes/go", "");
    let events: Vec<_> = first.into_iter().chain(stream).collect();
    assert_eq!(http::whole(&events), http::counting(40));
    world.llmjob("wait").ok();
    let engines = world
        .notes("pids")
        .into_iter()
        .filter(|pid| is_alive(pid.parse().unwrap()));
    assert_eq!(engines.count(), 1);
}

#[test]
fn a_model_is_replaced_under_its_own_name() {
    let world = World::local();
    let url = world.serve("");
    world.under_load(&url, true, || {
        set(&world, "--remove m --add m --model-option m.env=EDITION=2");
    });
    assert_has(
        &http::post(&url, "/v1/echo", &json!({})).1.to_string(),
        &["EDITION=2"],
    );
}

#[test]
fn requests_are_held_while_an_added_model_is_downloaded_even_across_a_crash() {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    hub.repository("o/r", &[("r-Q4_0.gguf", &weights::gguf(40 << 20))]);
    let url = serve_gguf(&world, "");
    hub.contents().stall_from = Some(30 << 20);
    world.llmjob("set m --add far=hf:o/r").ok();
    assert_model_answers(&url, "m");
    world
        .llmjob("wait --timeout 1s")
        .fails(1, &["not ready after 1s", "getting far"]);
    world.kill_supervisor();
    hub.contents().stall_from = None;
    world.llmjob("attach --detach --no-wait").ok();
    assert_model_answers(&url, "far");
}

#[test]
fn an_added_model_that_cannot_start_is_dropped_and_the_rest_go_on() {
    let world = World::local();
    let url = world.serve("");
    world.under_load(&url, true, || {
        world
            .llmjob("set m --add n --model-option n.env=CRASH=1")
            .ok();
        let (status, reply) = http::chat(&url, json!({ "model": "n" }));
        assert!(status >= 400, "{reply}");
        world
            .llmjob("wait")
            .fails(1, &["n cannot be served", "told to crash"]);
    });
    assert_eq!(offered_models(&url), ["m"]);
}

#[test]
fn a_replica_that_cannot_start_is_dropped_and_the_rest_go_on() {
    let world = World::local();
    write_script(
        world.path("bin/picky"),
        "[ $CUDA_VISIBLE_DEVICES = 1 ] && export CRASH=1\nexec stand-in \"$@\"",
    );
    let line = "serve m --command 'picky --port {port}' --on local --gpu-ids 0,1 --gpus 1 --port auto --detach";
    let url = world.llmjob(line).ok();
    world.under_load(&url, true, || {
        world.llmjob("set m --replicas 2").ok();
        world.llmjob("wait").fails(1, &["--replicas is now 1"]);
        let status = world.status();
        assert_has(
            &status["warnings"].to_string(),
            &["--replicas is now 1", "told to crash"],
        );
        assert_eq!(status["models"][0]["replicas"], 1);
    });
}

#[test]
fn on_slurm_more_replicas_do_not_bring_back_a_cancelled_job_of_a_model_with_its_own_count() {
    let world = World::slurm();
    world.serve("--model-option m.gpus=1");
    let status = set(&world, "--add n --model-option n.replicas=1");
    world.cluster.cancel(&status["jobs"][1]["id"]);
    wait_until("the warning", || {
        world.status()["warnings"]
            .to_string()
            .contains("n is no longer served")
    });
    let status = set(&world, "--replicas 2");
    assert_eq!(
        (
            &status["models"][0]["replicas"],
            &status["models"][1]["replicas"]
        ),
        (&json!(2), &json!(0))
    );
    assert_eq!(world.jobs_ever(), 3);
}

#[test]
fn a_download_whose_process_is_lost_is_taken_up_again() {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    hub.repository("o/r", &[("r-Q4_0.gguf", &weights::gguf(40 << 20))]);
    let url = serve_gguf(&world, "");
    hub.contents().stall_from = Some(30 << 20);
    world.llmjob("set m --remove m --add far=hf:o/r").ok();
    wait_until("the download to stall", || {
        hub.contents()
            .requests
            .iter()
            .any(|(_, start, _)| *start >= 30 << 20)
    });
    hub.contents().stall_from = None;
    world.kill("-KILL", |line| line.contains("--llmjob-role store"));
    assert_model_answers(&url, "far");
}

#[test]
fn idle_can_be_turned_on_and_off() {
    let world = World::local();
    let url = world.serve("");
    world.llmjob("set m --idle 1s").ok();
    world.wait_for("idle");
    world.llmjob("set m --idle off --replicas 2").ok();
    http::assert_answers(&url);
    wait_until("both replicas", || {
        world.status()["models"][0]["replicas"] == 2
    });
    assert!(!world.llmjob("status").ok().contains("--idle"));
}

#[test]
fn on_slurm_a_lower_budget_shortens_the_job_and_time_is_for_later_jobs() {
    let world = World::slurm();
    world.serve("--time 1h --partition gpu");
    let limits = || {
        world
            .cluster
            .on("login root", "squeue -h -u alice -S i -o %l")
            .ok()
    };
    set(&world, "--time 20m --replicas 2");
    assert_eq!(limits(), "1:00:00\n20:00");
    set(&world, "--budget 0.2");
    wait_until("the limits to be lowered", || {
        limits()
            .lines()
            .all(|limit| ["5:00", "6:00"].contains(&limit))
    });
    world
        .llmjob("set m --replicas 20")
        .fails(1, &["needs a new job", "raise --budget"]);
    world
        .llmjob("set m --time 3d")
        .fails(1, &["beyond the limit"]);
}

#[test]
fn a_change_that_cannot_be_met_leaves_everything_as_it_was() {
    let world = World::local();
    write_script(
        world.path("bin/nvidia-smi"),
        "echo 'GPU-a, 81920, 10, 0, 70, 30, One'",
    );
    let url = serve_gguf(&world, "--gpus 1");
    let wanted = || {
        let state: Value =
            serde_json::from_str(&world.read("state/endpoints/m/state.json")).unwrap();
        json!([
            state["desired"],
            state["plan"]["layout"],
            state["plan"]["planner"]["policy"]
        ])
    };
    let before = wanted();
    let refusals = [
        ("--for 1h --replicas 2", 1, "2 GPUs are needed"),
        ("--idle 5m --add /no/such.gguf", 1, "/no/such.gguf"),
        ("--for +1h", 2, "no end to move"),
        ("--for 0", 2, "llmjob stop m"),
        ("--budget 0.00001", 1, "leaves no time"),
        ("--budget=-1", 2, "positive"),
        ("--remove m", 2, "last model"),
        ("--remove mm", 2, "did you mean"),
        ("--add m=/x.gguf", 2, "already"),
        ("--model-option m.context=64", 2, "--remove it and --add it"),
        ("", 2, "nothing to change"),
    ];
    for (changes, code, part) in refusals {
        world
            .llmjob(&format!("set m {changes}"))
            .fails(code, &[part]);
        assert_eq!(wanted(), before, "{changes}");
    }
    world.llmjob("set other --for 1h").fails(1, &["other"]);
    assert_model_answers(&url, "m");
    world.llmjob("stop").ok();
    world.llmjob("set m --for 1h").fails(1, &["has ended"]);
}

#[test]
fn changes_that_come_at_once_all_count() {
    let world = World::local();
    let url = world.serve("--for 1h");
    let lines = [
        "set m --add a",
        "set m --add b",
        "set m --for +1h",
        "set m --for +1h",
    ];
    for mut setting in lines.map(|line| world.spawn(line)) {
        setting.exits(0, &["changed"]);
    }
    world.llmjob("wait").ok();
    assert_eq!(offered_models(&url).len(), 3);
    assert!(seconds_left(&world.status()) > 3 * 3600 - 120);
    let control = std::fs::metadata(world.path("state/endpoints/m/control")).unwrap();
    assert_eq!(
        control.permissions().mode() & 0o077,
        0,
        "only the owner may ask"
    );
}

#[test]
fn wait_returns_once_ready_and_fails_if_the_time_is_up_or_the_endpoint_ends() {
    let world = World::local();
    world.llmjob("wait").fails(1, &["there is no endpoint"]);
    let url = world.serve("--no-wait --env LOAD_MS=4000");
    world
        .llmjob("wait --timeout 1s")
        .fails(1, &["not ready after 1s", "it carries on"]);
    assert_eq!(world.llmjob("wait").ok(), "");
    assert_eq!(http::get(&url, "/health").0, 200);
    world.llmjob("stop").ok();
    world.llmjob("wait m").fails(1, &["stopped"]);

    world.serve("--no-wait --env CRASH=1");
    world.llmjob("wait m").fails(1, &["told to crash"]);
}

#[test]
fn each_model_runs_with_its_own_options() {
    let world = World::local();
    world.configure("[profiles.local]\ncontext = 512\n[profiles.local.models.'n.1']\ncontext = 1024\nreplicas = 2");
    let options = format!(
        "n.1={} --parallel 1 --model-option n.1.env=OWN=a.b=c",
        world.path("notes/n.gguf")
    );
    let url = serve_gguf(&world, &options);
    let seen = |model: &str| {
        http::post(&url, "/v1/echo", &json!({ "model": model }))
            .1
            .to_string()
    };
    assert_has(&seen("n.1"), &["\"1024\"", "OWN=a.b=c"]);
    assert!(seen("m").contains("\"512\"") && !seen("m").contains("OWN="));
    world.llmjob("wait").ok();
    let models = &world.status()["models"];
    assert_eq!(
        (&models[0]["replicas"], &models[1]["replicas"]),
        (&json!(1), &json!(2))
    );
    let status = world.llmjob("status").ok();
    assert!(
        status.contains("n.1.env=OWN=...") && !status.contains("a.b=c"),
        "{status}"
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn real_chat_and_embedding_models_share_an_endpoint_on_different_engines() {
    let _turn = engine_turn();
    let world = World::local();
    world.provide("llamacpp");
    world.provide("ollama");
    let chat = testbed("models/chat.gguf");
    let embed = testbed("models/embed.gguf");
    let options =
        "--engine llamacpp --model-option embed.engine=ollama --model-option chat.context=1024";
    let url = world
        .llmjob(&format!(
            "serve {chat} {embed} --on local {options} --port auto --detach"
        ))
        .ok();
    let models = &world.status()["models"];
    assert_eq!(
        (&models[0]["engine"], &models[0]["context"]),
        (&json!("llamacpp"), &json!(1024))
    );
    assert_eq!(models[1]["engine"], "ollama");
    world.assert_sdk_works(&url);

    world
        .llmjob(&format!("set chat --add second={chat} --remove embed"))
        .ok();
    assert_model_answers(&url, "second");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_program_manages_an_endpoint_through_the_client() {
    let world = World::local();
    world.serve("");
    world.write(
        "home/in.jsonl",
        "{\"prompt\":\"France\"}\n{\"prompt\":\"Italy\"}\n",
    );
    let printed = world
        .command(example("manage"))
        .args(["m", "in.jsonl", "out.jsonl"])
        .ok();
    assert_has(
        &printed,
        &[
            "m is ready on local",
            "2 replicas serve",
            "2 of 2 lines",
            "status=200",
        ],
    );
    world.assert_ended("stopped");
}

#[test]
fn a_flag_that_has_no_effect_gets_a_warning_and_a_profiles_switch_can_be_turned_off() {
    let world = World::local();
    world.configure("[profiles.local]\nno-recover = true\nidle = '1h'\nlinger = '2m'");
    let options = "--partition gpu --claim models --no-recover=false --idle off --unset linger";
    let served = world
        .llmjob(&format!("serve --detach {}", world.stand_in(options)))
        .outcome();
    assert_has(
        &served.stderr,
        &[
            "--partition has no effect on local",
            "--claim has no effect on local",
        ],
    );
    http::assert_answers(&served.stdout);
    let status = world.llmjob("status").ok();
    assert!(
        ["no-recover", "--idle", "linger"]
            .iter()
            .all(|key| !status.contains(key)),
        "{status}"
    );
}
