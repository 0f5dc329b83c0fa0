//! Supervisors on the login node: outliving the laptop, moving between login nodes, and serving other jobs.

use std::fs;

use crate::support::*;

fn close_the_laptop(world: &World) {
    for (pid, _) in world.processes() {
        signal(pid, Signal::KILL);
    }
    wait_until("the laptop's processes to go", || {
        world.processes().is_empty()
    });
}

fn move_the_alias(world: &World) {
    fs::rename(
        world.path("cluster/ssh-login2.sock"),
        world.path("cluster/ssh-22.sock"),
    )
    .unwrap();
}

fn supervisors(world: &World) -> Vec<u64> {
    let all = world.cluster.processes().into_iter();
    all.filter(|(_, line)| line.contains("--llmjob-role supervisor"))
        .map(|(pid, _)| pid)
        .collect()
}

/// For a moment, a command that it starts looks like a second one.
fn the_supervisor(world: &World) -> u64 {
    wait_for("just one supervisor", || {
        <[u64; 1]>::try_from(supervisors(world)).ok()
    })[0]
}

fn signal_there(world: &World, signal: &str, pid: u64) {
    world
        .cluster
        .on("login root", &format!("kill -{signal} {pid}"))
        .ok();
}

fn on_another_machine(world: &World, line: &str) -> std::process::Command {
    let mut command = world.llmjob(line);
    command.env("LLMJOB_HOME", world.path("other-state"));
    command
}

#[test]
fn another_machine_says_that_an_attended_endpoint_may_have_a_supervisor_elsewhere() {
    let world = World::slurm();
    world.serve("");
    assert_has(
        &on_another_machine(&world, "ls --on cluster")
            .outcome()
            .stderr,
        &[
            "m: this machine has no record of it",
            "`llmjob stop m --on slurm:cluster`",
        ],
    );
}

#[test]
fn it_is_renewed_with_the_laptop_closed_and_every_command_works_through_another_login_node() {
    let world = World::slurm();
    let serve = format!(
        "serve --unattended {}",
        world.stand_in("--for 1h --time 20s")
    );
    let mut foreground = world.spawn(&serve);
    let url = world.wait_for("ready")["url"].as_str().unwrap().to_owned();
    wait_until("the ready line", || {
        foreground.stderr().contains(&format!("ready      {url}"))
    });
    http::assert_answers(&url);
    assert_eq!(world.llmjob(&serve).ok(), url);
    foreground.signal(Signal::INT);
    foreground.exits(0, &["carries on"]);
    close_the_laptop(&world);
    move_the_alias(&world);

    let status = world.wait_for_job(2);
    assert_eq!(
        [&status["host"], &status["target"], &status["url"]],
        ["login", "slurm:cluster", ""]
    );
    world
        .llmjob("env --json")
        .fails(1, &["no port here", "attach m"]);
    world.llmjob("set m --for +1h --time 10m").ok();
    assert_has(&world.llmjob("logs m").ok(), &["is ready"]);
    let listed = on_another_machine(&world, "ls --on slurm:cluster --json").json();
    assert_eq!(
        json!([
            listed.as_array().unwrap().len(),
            listed[0]["name"],
            listed[0]["host"]
        ]),
        json!([1, "m", "login"])
    );
    assert_ne!(listed[0]["state"], "detached");
    world
        .llmjob("serve m --command 'x {port}' --on local --detach")
        .fails(1, &["supervised on slurm:cluster"]);

    assert_eq!(world.llmjob("attach m --detach").ok(), url);
    let logins = world.ssh_logins();
    http::assert_answers(&url);
    let bearer = format!("Bearer {}", world.llmjob("keys add bob").ok());
    assert_eq!(
        http::send("GET", &url, "/metrics", &[("authorization", &bearer)], b"").status(),
        403
    );
    world.write("home/in.jsonl", "{\"prompt\": \"Hi\"}\n");
    world
        .llmjob("batch in.jsonl -o out.jsonl --endpoint m")
        .ok();
    assert_eq!(world.llmjob("env --json").json()["OPENAI_BASE_URL"], url);
    assert_has(&world.llmjob("ls").ok(), &[&url]);
    world.llmjob("stop m").ok();
    assert_eq!(world.ssh_logins(), logins);
    world.assert_ended("stopped");
    assert_eq!(
        world
            .llmjob("ls --all --json")
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn the_next_command_adopts_a_killed_supervisor_and_one_that_stood_still_gives_way() {
    let world = World::slurm();
    world.add_to_profile(&format!(
        "export LD_PRELOAD={} FLOCK=lies",
        world.preload("filesystem")
    ));
    let url = world.serve("--unattended --time 10m");
    close_the_laptop(&world);
    for signal in ["KILL", "TERM"] {
        let before = the_supervisor(&world);
        signal_there(&world, signal, before);
        wait_until("its death", || supervisors(&world).is_empty());
        assert_eq!(world.cluster.jobs().lines().count(), 1);
        assert_has(
            &world.llmjob("wait").outcome().stderr,
            &["has a new one on login", "ready"],
        );
    }

    let frozen = the_supervisor(&world);
    signal_there(&world, "STOP", frozen);
    move_the_alias(&world);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                wait_until("a supervisor on login2", || {
                    world.status()["host"] == "login2"
                })
            });
        }
    });
    signal_there(&world, "CONT", frozen);
    assert_ne!(the_supervisor(&world), frozen);
    assert_eq!(world.llmjob("attach --detach").ok(), url);
    http::assert_answers(&url);
    assert_eq!(
        (world.status()["host"].as_str(), world.jobs_ever()),
        (Some("login2"), 1)
    );

    let logins = world.ssh_logins();
    world.kill("-9", |line| line.contains("--llmjob-role relay"));
    wait_until("a new login", || world.ssh_logins() > logins);
    http::assert_answers(&url);
    on_another_machine(&world, "stop m --on slurm:cluster").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_login_node_whose_clock_is_ahead_neither_hangs_nor_takes_a_live_supervisor_for_dead() {
    let world = World::slurm();
    world.serve("--unattended --for 1h --idle 1s");
    world.wait_for("idle");
    close_the_laptop(&world);
    let running = the_supervisor(&world);
    world.on_login("true").ok();
    let ahead = |seconds: &str, command: &str| {
        world.write("notes/ahead", seconds);
        let clock = format!(
            "LD_PRELOAD={} CLOCK_ERROR={}",
            world.preload("clock"),
            world.path("notes/ahead")
        );
        world
            .cluster
            .on(
                "login2 alice",
                &format!("{clock} timeout 60 llmjob {command}"),
            )
            .ok()
    };
    assert_has(&ahead("10", "status"), &["state     idle"]);
    ahead("100", "status");
    assert_eq!(the_supervisor(&world), running);
    ahead("100", "stop");
    world.assert_released();
}

#[test]
fn a_job_on_another_node_reaches_it_over_tls_with_what_env_gives() {
    let world = World::slurm();
    let url = world.serve("--unattended --time 10m --bind 0.0.0.0 --name lab");
    http::assert_answers(&url);
    world.on_login("true").ok();
    let ask = r#"eval "$(llmjob env lab)"; echo $OPENAI_BASE_URL; curl -sS $OPENAI_BASE_URL/models; curl -sS $OPENAI_BASE_URL/models -H "x-api-key: $OPENAI_API_KEY""#;
    let answers = world
        .on_login(&format!("srun -w gpu02 -t 1 sh -c '{ask}'"))
        .ok();
    assert_has(
        &answers,
        &["https://login:", "needs its key", "\"id\":\"m\""],
    );
    world.llmjob("stop lab").ok();

    world
        .on_login("llmjob serve m --command 'stand-in --port {port}' --unattended --time 10m")
        .ok();
    world
        .cluster
        .on("gpu02 alice", "llmjob env m --json")
        .fails(1, &["listens only on login", "--bind 0.0.0.0"]);
    http::assert_answers(
        &world
            .llmjob("attach m --on slurm:cluster --port auto --detach")
            .ok(),
    );
    // A forwarder that runs would mend the file.
    close_the_laptop(&world);
    world.write("state/elsewhere/m/pointer.json", "{");
    world.llmjob("stop m").fails(1, &["stop m --on TARGET"]);
    world.llmjob("stop m --on slurm:cluster").ok();
    world.assert_released();
}

#[test]
fn refusals_and_warnings_come_first_and_stop_trusts_no_old_pointer() {
    let world = World::slurm();
    let serve = |flags: &str| {
        world.llmjob(&format!(
            "serve --unattended --detach {}",
            world.stand_in(flags)
        ))
    };
    let logins = world.ssh_logins();
    serve("").fails(2, &["needs an end", "--for"]);
    serve("--for 1h --on slurm:other").fails(2, &["one login node"]);
    world
        .llmjob("serve m --command 'x {port}' --image i --on k8s --for 1h --unattended")
        .fails(2, &["needs a login node"]);
    assert_eq!(world.ssh_logins(), logins);
    let serve_and_lose_its_files = || {
        serve("--time 10m").ok();
        close_the_laptop(&world);
        signal_there(&world, "KILL", the_supervisor(&world));
        world
            .on_login("rm -r ~/.local/state/llmjob/endpoints/m")
            .ok();
    };
    let serve_there = || {
        drop(
            world
                .on_login(
                    "llmjob serve m --command 'stand-in --port {port}' --unattended --time 10m",
                )
                .ok(),
        )
    };
    for start in [&serve_and_lose_its_files as &dyn Fn(), &serve_there] {
        start();
        world.llmjob("stop m").ok();
        world.assert_released();
    }
    serve("--for 1h -p nowhere").fails(1, &["nowhere"]);
    assert_eq!(world.llmjob("ls --json").json(), json!([]));

    world.configure("[profiles.'slurm:cluster']\nsite = 'TACC'\npoll = '1s'\nstore = '~/models'");
    assert_has(
        &serve("--time 10m").outcome().stderr,
        &["TACC does not allow lasting processes"],
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_batch_runs_there_with_the_laptop_closed_and_the_same_command_fetches_its_table() {
    let world = World::slurm();
    let row = |number: u32| {
        let prompt = json!({ "temperature": 0, "hold_after": (number >= 12).then_some(0) });
        let cell = prompt.to_string().replace('"', "\"\"");
        format!("{number:03},\"{cell}\"\n")
    };
    let rows: String = (0..24).map(row).collect();
    world.write("home/in.csv", format!("id,text\n{rows}"));
    let line = format!(
        "batch in.csv -o out.csv --prompt '{{text}}' --unattended {}",
        world.stand_in("--env SLOTS=2")
    );
    assert_has(
        &world.llmjob(&line).outcome().stderr,
        &["sent", "same command"],
    );
    assert_eq!(fs::read_dir(world.path("home")).unwrap().count(), 1);
    // ssh and its proxy command go a moment after the command that ran them.
    wait_until("nothing to be left on the laptop", || {
        world.processes().is_empty()
    });
    let runner = the_supervisor(&world);
    world.wait_for("ready");
    signal_there(&world, "KILL", runner);
    world.write("notes/go", "");
    world
        .llmjob(&format!("{line} --limit 3"))
        .fails(1, &["have changed", "llmjob stop batch-"]);
    world
        .llmjob(&line.replace(" m --command", " other --command"))
        .fails(1, &["have changed"]);
    world
        .llmjob(&format!("{line} --budget 0.5"))
        .fails(2, &["--budget"]);
    world
        .llmjob(&line.replace("--unattended", ""))
        .fails(2, &["--unattended"]);

    world.llmjob(&line).ok();
    let table = world.read("home/out.csv");
    assert_eq!(
        table
            .lines()
            .filter(|row| row.contains(&http::counting(8)))
            .count(),
        24,
        "{table}"
    );
    assert_has(&table, &["\n007,"]);
    assert_eq!(world.jobs_ever(), 1);
    world.assert_ended("finished");
    assert_eq!(world.on_login("ls ~/.local/state/llmjob/batches").ok(), "");
    let logins = world.ssh_logins();
    world.llmjob(&line).ok();
    assert_eq!(world.ssh_logins(), logins);
}

#[test]
fn a_retry_on_the_command_that_fetches_asks_only_the_failed_rows() {
    // The row that fails does so on the login node, or has done so in a trial run before the rest was sent.
    for has_trial_run in [false, true] {
        let world = World::slurm();
        world.write(
            "home/in.csv",
            "text\nsay a\n\"{\"\"status\"\":400}\"\nsay c\nsay d\n",
        );
        let attended = format!(
            "batch in.csv -o out.csv --prompt '{{text}}' {}",
            world.stand_in("")
        );
        if has_trial_run {
            assert_has(
                &world
                    .llmjob(&format!("{attended} --limit 2"))
                    .outcome()
                    .stderr,
                &["1 failed"],
            );
        }
        let line = format!("{attended} --unattended");
        let name = world.llmjob(&line).ok();
        let status = || world.llmjob(&format!("status {name} --json")).json();
        wait_until("the batch has ended", || status()["state"] == "ended");

        world.write("notes/mended", "");
        let retry = format!("{line} --retry-failed");
        world.llmjob(&retry).ok();
        assert_has(
            &world.llmjob(&retry).outcome().stderr,
            &["4 answered and 0 failed"],
        );
        assert_eq!(status()["models"][0]["counts"]["requests"], 1);
        assert_eq!(world.jobs_ever(), 2 + usize::from(has_trial_run));
    }
}

#[test]
fn a_second_attach_gives_the_port_that_there_is() {
    let world = World::slurm();
    let url = world.serve("--unattended --time 10m");
    assert_eq!(
        world
            .llmjob("attach m --on cluster --port auto --detach")
            .ok(),
        url
    );
    world
        .llmjob("attach --on cluster --port auto")
        .fails(1, &["already has a port", &url]);
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}
