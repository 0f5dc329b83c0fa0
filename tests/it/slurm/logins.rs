//! What ssh and login nodes put in the way.

use std::fs;

use crate::support::*;

#[test]
fn tcsh_fish_one_session_a_jump_host_and_a_read_only_home_all_work() {
    let world = World::slurm();
    let config = fs::read_to_string(world.path("cluster/etc/sshd_config")).unwrap();
    fs::write(
        world.path("cluster/etc/sshd_config"),
        format!("MaxSessions 1\n{config}"),
    )
    .unwrap();
    world
        .cluster
        .on(
            "login root",
            "kill -HUP $(cat /run/sshd.pid); chmod 500 ~alice",
        )
        .ok();
    let config = fs::read_to_string(world.path("cluster/ssh_config")).unwrap();
    let jump = format!(
        "Host inner\nProxyCommand {} -W login:2222 cluster-bob\n",
        world.path("cluster/bin/ssh")
    );
    fs::write(
        world.path("cluster/ssh_config"),
        jump + &config.replace("Host cluster cluster-bob", "Host inner cluster cluster-bob"),
    )
    .unwrap();
    wait_until("sshd", || {
        world
            .command("ssh")
            .args(["cluster", "true"])
            .outcome()
            .code
            == Some(0)
    });
    let users = fs::read_to_string(world.path("cluster/etc/passwd")).unwrap();
    for (shell, host) in [("tcsh", "cluster"), ("fish", "inner")] {
        fs::write(
            world.path("cluster/etc/passwd"),
            users.replace("alice:/bin/bash", &format!("alice:/usr/bin/{shell}")),
        )
        .unwrap();
        http::assert_answers(
            &world
                .llmjob(&format!(
                    "serve m --command 'stand-in --port {{port}}' --on {host} --port auto --detach"
                ))
                .ok(),
        );
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    }
}

#[test]
fn a_secret_is_asked_for_once_and_a_refused_login_is_not_repeated() {
    let world = World::slurm();
    world
        .command("ssh-keygen")
        .args([
            "-q",
            "-p",
            "-P",
            "",
            "-N",
            "open sesame",
            "-f",
            &world.path("cluster/id_ed25519"),
        ])
        .ok();
    let mut terminal = world.on_terminal(&format!("serve --detach {}", world.stand_in("")));
    terminal.expect("Enter passphrase");
    terminal.type_in("open sesame\n");
    assert_eq!(terminal.exit_code(), Some(0));
    assert!(
        terminal.screen().matches("Enter passphrase").count() == 1
            && !terminal.screen().contains("sesame")
    );

    let logins = world.ssh_logins();
    world.kill("-9", |line| line.contains("/ssh -F"));
    world.wait_for("detached");
    assert_eq!(
        (world.ssh_logins(), world.cluster.jobs().lines().count()),
        (logins, 1)
    );
    let mut terminal = world.on_terminal("attach");
    terminal.expect("Enter passphrase");
    terminal.type_in("open sesame\n");
    terminal.expect("http://127.0.0.1");
    world.llmjob("stop").ok();
    assert_eq!(
        (terminal.exit_code(), world.ssh_logins()),
        (Some(0), logins + 1)
    );
}

#[test]
fn a_profiles_agent_of_an_earlier_release_is_passed_over() {
    let mut world = World::slurm();
    write_script(world.path("bin/old"), "echo 'llmjob protocol 1'");
    world.configure("[profiles.old]\non = 'cluster'\nagent = 'old'");
    world.target = "--on old".into();
    http::assert_answers(&world.serve(""));
    assert_has(&world.supervisor_log(), &["skipping the profile's agent"]);
}

#[test]
fn an_agent_that_cannot_run_there_is_found_out_before_queueing() {
    let world = World::slurm();
    write_script(world.path("bin/other"), "echo 'usage: other'");
    world.configure("[profiles.other]\non = 'cluster'\nagent = 'other'");
    world
        .llmjob("serve m.gguf --on other --port auto")
        .fails(1, &["does not speak protocol 3", "usage: other"]);
    world.wrap(
        "uname",
        "[ $1 != -sm ] || exec echo Linux ppc64le; $real $1",
    );
    world.llmjob("serve m.gguf --on cluster --port auto").fails(
        1,
        &["`LLMJOB_AGENTS=ppc64le-unknown-linux-gnu pip install .`"],
    );
    assert_eq!(world.jobs_ever(), 0);

    // This is how a release archive carries its agents.
    world.install(LLMJOB.as_ref(), "llmjob-ppc64le-unknown-linux-gnu");
    world.install(LLMJOB.as_ref(), "client");
    let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(""))).unwrap();
    http::assert_answers(&world.command(world.path("bin/client")).args(arguments).ok());
}

#[test]
fn nodes_of_another_processor_than_the_login_nodes_are_refused_before_queueing() {
    let world = World::slurm();
    world.wrap(
        "scontrol",
        "$real \"$@\" | sed 's/Arch=[^ ]*/Arch=ppc64le/'",
    );
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["are ppc64le, and this login node is", "--partition"]);
    assert_eq!(world.jobs_ever(), 0);
}

#[test]
fn a_password_follows_the_sites_words_and_a_wrong_one_is_final() {
    let mut world = World::slurm();
    world.target = "--on cluster-mfa".into();
    // A config made for interactive work, in which ssh is told to say nothing.
    let habits = "Host cluster-mfa\nRemoteCommand tmux\nRequestTTY force\nStdinNull yes\nNumberOfPasswordPrompts 1\nLogLevel QUIET\n";
    append(world.path("cluster/ssh_config"), habits);
    let log_in = |password: &str| {
        let mut terminal = world.on_terminal(&format!("serve {}", world.stand_in("")));
        terminal.expect("password: ");
        assert!(
            terminal.screen().contains("or 1 for a push.")
                && terminal.screen().ends_with("password: ")
        );
        terminal.type_in(password);
        terminal
    };
    let mut terminal = log_in("barley\n");
    terminal.expect("Permission denied");
    assert_eq!(
        (
            terminal.exit_code(),
            terminal.screen().matches("password: ").count()
        ),
        (Some(1), 1)
    );

    let mut terminal = log_in("sesame\n");
    terminal.expect("http://127.0.0.1");
    world.llmjob("stop").ok();
    assert_eq!(
        (
            terminal.exit_code(),
            terminal.screen().matches("password: ").count()
        ),
        (Some(0), 1)
    );
    assert!(!terminal.screen().contains("sesame"));
}

#[test]
fn a_key_that_wants_a_touch_says_so_and_asks_nothing() {
    let mut world = World::slurm();
    let wait_for_touch = format!(
        "[ $1 = -G ] || {{ SSH_ASKPASS_PROMPT=none $SSH_ASKPASS 'Confirm user presence' </dev/null >/dev/null
         until [ -e {} ]; do sleep 0.1; done; }}; exec {} \"$@\"",
        world.path("notes/touched"),
        world.path("cluster/bin/ssh")
    );
    write_script(world.path("home/ssh"), &wait_for_touch);
    world.set("PATH", &format!("{}:/usr/bin:/bin", world.path("home")));
    let mut serve = world.spawn(&format!("serve --detach {}", world.stand_in("")));
    wait_until("the notice", || {
        serve.stderr().contains("Confirm user presence")
    });
    fs::write(world.path("notes/touched"), "").unwrap();
    serve.exits(0, &["ready"]);
}

#[test]
fn an_alias_may_lead_to_another_login_node_and_a_home_may_be_noexec() {
    let world = World::slurm();
    for host in ["login", "login2"] {
        world
            .cluster
            .on(
                &format!("{host} root"),
                "mount --bind -o noexec ~alice ~alice",
            )
            .ok();
    }
    let url = world.serve("");
    let work = world.path("cluster/work/alice/.llmjob/bin/");
    assert!(
        world
            .cluster
            .processes()
            .iter()
            .any(|(_, line)| line.starts_with(&work))
    );
    fs::rename(
        world.path("cluster/ssh-login2.sock"),
        world.path("cluster/ssh-22.sock"),
    )
    .unwrap();
    assert_eq!(
        world.command("ssh").args(["cluster", "hostname"]).ok(),
        "login2"
    );
    let logins = world.ssh_logins();
    world.kill("-9", |line| line.contains("--llmjob-role relay"));
    wait_until("a new login", || world.ssh_logins() > logins);
    http::assert_answers(&url);
    world.kill_supervisor();
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
    assert_eq!(world.jobs_ever(), 1);
}

#[test]
fn a_control_master_that_no_longer_answers_is_gone_round() {
    let world = World::slurm();
    append(
        world.path("cluster/ssh_config"),
        &format!("Host cluster\nControlPath {}\n", world.path("master")),
    );
    let mut master = world
        .command("ssh")
        .args(["-M", "-N", "cluster"])
        .spawn()
        .unwrap();
    wait_until("the master", || fs::exists(world.path("master")).unwrap());
    // As after a sleep, the master runs and its connection leads nowhere.
    world.kill("-STOP", |line| line.contains("UNIX-CONNECT:ssh-22.sock"));

    http::assert_answers(&world.serve(""));
    assert_has(
        &world.supervisor_log(),
        &["going round ssh's control master"],
    );
    master.kill().and_then(|()| master.wait()).unwrap();
}
