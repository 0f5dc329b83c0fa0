//! The command line, on this machine.

use std::fs;

use crate::support::*;

fn with_stand_in_engines() -> World {
    let world = World::local();
    for name in ["llama-server", "ollama"] {
        world.install(&example("stand-in"), name);
    }
    fs::write(world.path("home/m.gguf"), weights::gguf(4096)).unwrap();
    world
}

#[test]
fn only_a_model_that_is_wholly_on_the_gpu_serves_without_allow_cpu() {
    let world = with_stand_in_engines();
    for (engine, partly, not) in [
        ("llamacpp", "20 of 33 layers", "found no GPU"),
        ("ollama", "60% of the model", "none of the model"),
    ] {
        let serve = |options: &str| {
            world.llmjob(&format!(
                "serve m.gguf --engine {engine} --gpus 1 --port auto --detach {options}"
            ))
        };
        serve("--env PLACEMENT=partial").fails(
            1,
            &["did not land wholly on the GPU", partly, "--allow-cpu"],
        );
        serve("--env PLACEMENT=none").fails(1, &[not]);
        world.assert_ended("failed");
        for (options, warnings) in [
            ("--env PLACEMENT=full", 0),
            ("--env PLACEMENT=partial --allow-cpu", 1),
        ] {
            http::assert_answers(&serve(options).ok());
            assert_eq!(
                world.status()["warnings"]
                    .to_string()
                    .matches("serving from the CPU")
                    .count(),
                warnings
            );
            world.llmjob("stop").ok();
        }
    }
}

#[test]
fn several_endpoints_run_at_once_and_stop_ends_only_the_one_named() {
    let world = World::local();
    let a = world.serve("--name a");
    let b = world.serve("--name b");
    assert_eq!(world.serve("--name a"), a);
    world
        .llmjob(&format!("serve {}", world.stand_in("--name a --time 5m")))
        .fails(1, &["other models or options", "--name"]);
    world
        .llmjob("status")
        .fails(2, &["several endpoints", "a, b"]);
    for line in ["keys ls", "bench"] {
        world.llmjob(line).fails(2, &["a, b, with --endpoint NAME"]);
    }
    let port = b.trim_end_matches("/v1").rsplit(':').next().unwrap();
    let on_its_port = world.stand_in(&format!("--name c --port {port}"));
    world
        .llmjob(&format!("serve {on_its_port}"))
        .fails(1, &["taken by your endpoint b", "`llmjob stop b`"]);
    world.llmjob("logs c").fails(1, &["unknown endpoint `c`"]);
    assert_eq!(world.llmjob("env b --json").json()["OPENAI_BASE_URL"], b);
    world.llmjob("stop a").ok();
    http::assert_answers(&b);
    assert_eq!(
        world.llmjob("ls --json").json().as_array().unwrap().len(),
        1
    );
    world.llmjob("stop --all").ok();
    assert_eq!(
        world
            .llmjob("ls --all")
            .ok()
            .matches("ended (stopped)")
            .count(),
        2
    );
    world.assert_released();
}

#[test]
fn the_default_port_gives_way_only_to_the_users_own_endpoints() {
    let world = World::local();
    let serve = |name| format!("llmjob serve {name} --command 'stand-in --port {{port}}' --detach");
    world.install(LLMJOB.as_ref(), "llmjob");
    // A network of its own, so that the machine's port 11434 is not touched.
    let script = format!(
        "ip link set lo up; {}; {}; llmjob stop --all; stand-in --port 11434 & until ss -ltn | grep -q 11434; do sleep 0.1; done; {}; kill $!",
        serve("a"),
        serve("b"),
        serve("c")
    );
    let outcome = world
        .command("unshare")
        .args(["-Urn", "sh", "-c", &script])
        .outcome();
    assert_eq!(
        outcome.stdout, "http://127.0.0.1:11434/v1\nhttp://127.0.0.1:11435/v1\n",
        "{}",
        outcome.stderr
    );
    assert_has(
        &outcome.stderr,
        &["port 11434 is taken by another program", "--port auto"],
    );
}

#[test]
fn wrong_usage_exits_with_2_and_starts_nothing() {
    let world = with_stand_in_engines();
    world
        .llmjob("serve m.gguf --name ../x")
        .fails(2, &["cannot be an endpoint's name"]);
    world.llmjob("serve hf:nope").fails(2, &["hf:OWNER/REPO"]);
    world
        .llmjob("serve m --command server")
        .fails(2, &["{port}"]);
    assert_eq!(
        world.llmjob("serve m.gguf --time 1:30").outcome().code,
        Some(2)
    );
    world.configure("[profiles.hpc]\ngpsu = 1");
    world
        .llmjob("serve m.gguf")
        .fails(2, &["line 2", "did you mean `gpus`?"]);
    assert_eq!(world.llmjob("ls --all --json").json(), json!([]));
}

#[test]
fn users_text_reaches_the_engine_as_text_and_proxies_are_ignored() {
    let mut world = with_stand_in_engines();
    let file = "it's a $(touch x); `model`.gguf";
    let value = "a b'\"$HOME\n;";
    fs::rename(
        world.path("home/m.gguf"),
        world.path(&format!("home/{file}")),
    )
    .unwrap();
    let long = world.path(&"t".repeat(200));
    fs::create_dir(&long).unwrap();
    world.set("TMPDIR", &long);
    world.set("http_proxy", "http://127.0.0.1:9");
    world.configure(
        "default = 'p'\n[profiles.p]\non = 'local'\nsetup = ['export PATH=$(dirname $HOME)/bin:$PATH FROM_SETUP=yes']",
    );
    let url = world
        .llmjob("serve --port auto --detach")
        .args([file, "--env", &format!("V={value}"), "--engine-arg", value])
        .ok();
    let seen = http::post(&url, "/v1/echo", &json!({})).1;
    let has = |list: &str, item: String| seen[list].as_array().unwrap().contains(&item.into());
    assert!(
        has("env", format!("V={value}")) && has("env", "FROM_SETUP=yes".into()),
        "{seen}"
    );
    assert!(
        has("arguments", value.into()) && has("arguments", world.path(&format!("home/{file}"))),
        "{seen}"
    );
    assert_has(
        &world.llmjob("env").ok(),
        &["export no_proxy=localhost,127.0.0.1"],
    );
    assert!(!world.llmjob("logs").ok().contains('\x1b'));
}

#[test]
fn a_killed_agent_or_reaper_leaves_no_engine() {
    let world = World::local();
    for role in ["agent", "job"] {
        world.serve("--env ORPHAN=1");
        world.kill("-9", |line| {
            line.contains(&format!("--llmjob-role {role} "))
        });
        world.assert_ended("failed");
    }
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_requests() {
    let world = World::local();
    let mut serve = world.spawn(&format!("serve {}", world.stand_in("")));
    let mut stream = http::stream(
        world.wait_for("ready")["url"].as_str().unwrap(),
        json!({ "max_tokens": 200, "pace_ms": 100 }),
    );
    stream.next();
    serve.signal(Signal::INT);
    world.wait_for("draining");
    serve.signal(Signal::INT);
    assert!(stream.last().unwrap()["error"].is_object());
    serve.exits(0, &["stopped"]);
    world.assert_ended("stopped");
}

#[test]
fn run_exits_as_its_command_did_and_fails_if_the_endpoint_ends_first() {
    let world = World::local();
    let run = |options, script| {
        world.llmjob(&format!(
            "run {} -- sh -c '{script}'",
            world.stand_in(options)
        ))
    };
    let outcome = run(
        "",
        "curl -s $OPENAI_BASE_URL/models; echo $OPENAI_API_KEY; exit 7",
    )
    .outcome();
    assert_eq!(outcome.code, Some(7));
    assert_has(&outcome.stdout, &["\"id\":\"m\"", "llmjob-"]);
    world.assert_ended("stopped");
    run("--time 10s", "sleep 600; true").fails(1, &["the endpoint ended before the command did"]);
    world.assert_ended("walltime");
    world
        .llmjob(&format!("run {} -- nonesuch", world.stand_in("")))
        .fails(1, &["cannot run nonesuch"]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_the_sums_and_what_would() {
    let world = with_stand_in_engines();
    fs::copy(world.path("home/m.gguf"), world.path("home/n.gguf")).unwrap();
    world.configure("default = 'p'\n[profiles.p]\non = 'local'\ngpu-memory = '8G'\ngpus = 1");
    world
        .llmjob("serve m.gguf --context 32768 --port auto")
        .fails(1, &["16.0 GiB KV cache", "--gpus 3", "--context 8192"]);
    world
        .llmjob("serve m.gguf n.gguf --port auto")
        .fails(1, &["m needs", "n needs", "--gpus 2"]);
    let dry_run = world
        .llmjob("serve m.gguf --context 2048 --dry-run")
        .outcome();
    assert_has(
        &dry_run.stderr,
        &["6 slots of 2048 tokens", "6.0 GiB KV cache"],
    );
    assert_has(&dry_run.stdout, &["--llmjob-role job"]);
    world
        .llmjob("serve m.gguf --context 2048 --port auto --detach")
        .ok();
    assert_eq!(world.status()["models"][0]["parallel"], 6);
}

#[test]
fn state_from_a_newer_release_is_refused_and_left_alone() {
    let world = World::local();
    fs::create_dir_all(world.path("state/endpoints/m")).unwrap();
    fs::write(
        world.path("state/endpoints/m/state.json"),
        r#"{"version": 3}"#,
    )
    .unwrap();
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["format version 3", "upgrade llmjob"]);
    assert_eq!(
        fs::read_to_string(world.path("state/endpoints/m/state.json")).unwrap(),
        r#"{"version": 3}"#
    );
}

#[test]
fn a_slip_for_a_profile_is_not_taken_for_a_host() {
    let world = World::local();
    write_script(
        world.path("bin/ssh"),
        &format!("echo >>{}", world.path("notes/ssh")),
    );
    world.configure("default = 'LAB'\n[profiles.lab]\non = 'local'");
    for command in ["serve m.gguf", "gpus", "models ls --on lba"] {
        world
            .llmjob(command)
            .fails(2, &["there is no profile", "did you mean `lab`?"]);
    }
    assert!(world.notes("ssh").is_empty());
}

#[test]
fn the_model_of_an_idle_endpoint_is_not_removed() {
    let mut world = with_stand_in_engines();
    let hub = hub::Hub::serving(&mut world);
    hub.repository("o/r", &[("m-Q4_K_M.gguf", &weights::gguf(4096))]);
    let url = world
        .llmjob("serve m=hf:o/r --on local --gpus 0 --idle 1s --port auto --detach")
        .ok();
    wait_until("the job to go", || {
        world.wait_for("idle")["jobs"][0]["state"] == "ended"
    });
    for state in ["state", "another-machine"] {
        let llmjob = |line| {
            let mut command = world.llmjob(line);
            command.env("LLMJOB_HOME", world.path(state));
            command
        };
        llmjob("models rm hf:o/r --on local").fails(1, &["the endpoint m uses", "llmjob stop m"]);
        assert_eq!(
            llmjob("models prune --unused 0s --on local --json").json()["models"],
            json!([])
        );
    }
    http::assert_answers(&url);
    world.llmjob("stop").ok();
    world.llmjob("models rm hf:o/r --on local").ok();
}
