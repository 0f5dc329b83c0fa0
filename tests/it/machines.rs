//! The machine that the supervisor runs on: a login node with a shared home and systemd, or a laptop.

use std::fs;

use crate::support::*;

#[test]
fn requests_are_answered_while_the_home_stalls() {
    let mut world = World::local();
    world.set("LD_PRELOAD", &world.preload("stall"));
    world.set("STALL_FOLDER", &world.path("state/endpoints"));
    world.set("STALL_WHILE", &world.path("notes/stall"));
    let url = world.serve("");

    world.write("notes/stall", "");
    let readers = ["/dashboard.json", "/v1/files"].map(|route| {
        let url = url.clone();
        std::thread::spawn(move || http::get(&url, route).0)
    });
    // Those two, and the supervisor's own thread.
    wait_until("calls to stall", || world.notes("stall").len() >= 3);
    for _ in 0..20 {
        http::assert_answers(&url);
    }

    fs::remove_file(world.path("notes/stall")).unwrap();
    assert_eq!(readers.map(|reader| reader.join().unwrap()), [200, 200]);
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_background_supervisor_gets_a_scope_of_its_own_only_if_its_user_lingers() {
    let world = World::local();
    let note = format!(
        "echo \"$*\" >>{}; shift 4; exec \"$@\"",
        world.path("notes/scopes")
    );
    write_script(world.path("bin/systemd-run"), &note);
    for (linger, scopes) in [("no", 0), ("yes", 1)] {
        write_script(world.path("bin/loginctl"), &format!("echo Linger={linger}"));
        http::assert_answers(&world.serve(""));
        let is_supervisors =
            |line: &&String| line.starts_with("--user --scope") && line.ends_with("supervisor");
        assert_eq!(
            world.notes("scopes").iter().filter(is_supervisors).count(),
            scopes
        );
        world.llmjob("stop").ok();
    }
}

#[test]
fn the_machine_is_kept_awake_for_as_long_as_a_command_or_a_batch_runs() {
    let world = World::local();
    let notes = world.path("notes/inhibitor");
    write_script(
        world.path("bin/systemd-inhibit"),
        &format!("echo $1 >>{notes}; shift 3; \"$@\"; echo released >>{notes}"),
    );
    let printed = world
        .llmjob(&format!("run {} -- cat {notes}", world.stand_in("")))
        .ok();
    assert_eq!(printed, "--what=idle:sleep");
    wait_until("its release", || world.notes("inhibitor").len() == 2);

    world.write(
        "home/in.jsonl",
        json!({ "prompt": "Hi", "max_tokens": 2 }).to_string(),
    );
    world
        .llmjob(&format!(
            "batch in.jsonl -o out.jsonl {}",
            world.stand_in("")
        ))
        .ok();
    wait_until("the batch's release", || {
        world.notes("inhibitor").len() == 4
    });
}

#[test]
fn an_endpoint_is_stopped_after_its_machine_has_been_renamed() {
    let world = World::local();
    world.serve("");
    let rename = format!("hostname renamed && {LLMJOB} stop");
    world
        .command("unshare")
        .args(["-Uru", "sh", "-c", &rename])
        .ok();
    world.assert_ended("stopped");
}

#[test]
fn under_wsl_the_dashboards_url_has_the_key() {
    let world = World::local();
    world.serve("");
    let key = world.llmjob("env --json").json()["OPENAI_API_KEY"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_has(
        &world.llmjob("status").env("WSL_DISTRO_NAME", "Ubuntu").ok(),
        &[&format!("/#key={key}")],
    );
    assert!(!world.llmjob("status").ok().contains(&key));
}

#[test]
fn a_process_id_is_not_called_a_jobs_number() {
    let world = World::local();
    world.serve("");
    let id = world.status()["jobs"][0]["id"].take();
    world.cluster.cancel(&id);
    let history = world.assert_ended("cancelled")["history"].to_string();
    let id = id.as_str().unwrap();
    assert!(
        history.contains(&format!("process {id}")) && !history.contains(&format!("job {id}")),
        "{history}"
    );
}
