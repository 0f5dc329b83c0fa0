//! What commit f6c19a3 stored opens whole. See `tests/fixtures/f6c19a3/README.md`.

use std::fs;

use super::assert_keeps;
use crate::support::*;

fn fixture(path: &str) -> String {
    repository(&format!("tests/fixtures/f6c19a3/{path}"))
}

fn saved(path: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(path)).unwrap()).unwrap()
}

/// Copies the fixtures in. Their times are old, so no supervisor on another machine seems to live.
fn restore(world: &World) {
    for (from, to) in [("home/.", "state"), ("table/.", "home")] {
        let (from, to) = (fixture(from), world.path(to));
        world.command("cp").args(["-r", &from, &to]).ok();
    }
    let age = ["-exec", "touch", "-d", "1 day ago", "{}", "+"];
    world
        .command("find")
        .arg(world.path("state"))
        .args(age)
        .ok();
}

fn offline() -> World {
    let world = World::local();
    write_script(world.path("bin/ssh"), "exit 255");
    restore(&world);
    world
}

fn status_with_key_of(person: &str, url: &str) -> u16 {
    let bearer = format!("Bearer {}", saved("keys.json")[person].as_str().unwrap());
    let headers = [("authorization", bearer.as_str())];
    http::send("GET", url, "/v1/models", &headers, b"")
        .status()
        .as_u16()
}

#[test]
fn endpoints_and_pointers_keep_their_status() {
    let world = offline();
    for name in ["lab", "m"] {
        assert_keeps(
            &saved(&format!("home/endpoints/{name}/state.json"))["status"],
            &world.llmjob(&format!("status {name} --json")).json(),
        );
    }

    let listed = world.llmjob("ls --all --json").json();
    let listed = listed.as_array().unwrap();
    let named = |name: &str| listed.iter().find(|status| status["name"] == name).unwrap();
    assert_eq!(
        (listed.len(), &named("live")["state"]),
        (5, &json!("detached"))
    );
    let live = saved("home/endpoints/live/state.json")["status"].take();
    let far = saved("home/elsewhere/far/pointer.json")["last"]["status"].take();
    for (name, then) in [("live", live), ("far", far)] {
        for field in [
            "/ends_at",
            "/history",
            "/models/0/counts",
            "/jobs/0/id",
            "/jobs/0/name",
        ] {
            assert_keeps(
                then.pointer(field).unwrap(),
                named(name).pointer(field).unwrap(),
            );
        }
    }
    assert_eq!(named("rows")["target"], "slurm:cluster");
}

#[test]
fn a_key_opens_the_next_endpoint_that_is_given_its_name() {
    let world = offline();
    let url = world.serve("--name lab");
    assert_eq!(status_with_key_of("ada", &url), 200);
    assert_keeps(
        &json!([{ "name": "ada", "max_in_flight": 2 }]),
        &world.llmjob("keys ls --endpoint lab --json").json(),
    );
}

#[test]
fn a_key_opens_no_endpoint_that_only_shares_a_default_name() {
    assert_eq!(status_with_key_of("ben", &offline().serve("")), 401);
}

#[test]
fn a_table_resumes_and_keeps_its_answers() {
    let world = offline();
    world.install(&example("stand-in"), "llama-server");
    let model = repository("tests/fixtures/released/store/models/tiny.gguf-8442e0cb/tiny.gguf");
    fs::copy(model, world.path("home/tiny.gguf")).unwrap();

    let line =
        "batch in.csv -o out.csv ./tiny.gguf --on local --gpus 0 --prompt {text} --temperature 0";
    let said = world.llmjob(line).outcome().stderr;
    assert_has(&said, &["3 of 4 rows are done", "3 answered and 1 failed"]);
    let then = |name: &str| fs::read_to_string(fixture(&format!("table/{name}"))).unwrap();
    assert_eq!(
        world.read("home/out.csv"),
        then("out.csv") + "010,say later,later,stop,\n"
    );
    let results = world.read("home/out.csv.results.jsonl");
    assert!(results.starts_with(&then("out.csv.results.jsonl")));

    let about: Value = serde_json::from_str(&world.read("home/out.csv.about.json")).unwrap();
    let earlier = saved("table/out.csv.about.json");
    for field in [
        "/version",
        "/input",
        "/questions",
        "/columns",
        "/answered_by/0",
    ] {
        assert_keeps(
            earlier.pointer(field).unwrap(),
            about.pointer(field).unwrap(),
        );
    }
}

#[test]
fn on_slurm_an_unattended_batch_is_fetched_and_an_unattended_endpoint_keeps_its_key() {
    let world = World::slurm();
    restore(&world);
    let copy = ["-r", &fixture("login"), &world.path("notes")];
    world.command("cp").args(copy).ok();
    let there = "~/.local/state/llmjob";
    let login = world.path("notes/login");
    world
        .on_login(&format!("mkdir -p {there} && cp -r {login}/. {there}"))
        .ok();

    let options = "m --command 'stand-in --port {port}' --on slurm:cluster --unattended";
    world
        .llmjob(&format!(
            "batch in.csv -o far.csv {options} --name rows --prompt {{text}}"
        ))
        .ok();
    assert_eq!(
        world.read("home/far.csv"),
        world.read("home/out.csv") + "010,say later,later,stop,\n"
    );
    assert_eq!(world.jobs_ever(), 0);

    let serve = format!("serve {options} --name far --time 10m --port auto --detach");
    assert_eq!(status_with_key_of("cy", &world.llmjob(&serve).ok()), 200);
    world.llmjob("stop far").ok();
}
