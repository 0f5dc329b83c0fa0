//! What the first release stored opens whole. See `tests/fixtures/released/README.md`.

mod f6c19a3;

use std::fs;

use crate::support::*;

const DIGEST: &str = "sha256:f034339b0f0216ef3644792f80b8dbe462b5bb898e36377c3b362f1edb8a80e5";

fn fixture(path: &str) -> String {
    repository(&format!("tests/fixtures/released/{path}"))
}

fn saved(path: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(path)).unwrap()).unwrap()
}

/// Copies the fixtures in. Their times are old, so no supervisor on another machine seems to live.
fn restore(world: &World) {
    let copy = |from: &str, to: &str| {
        world
            .command("cp")
            .args(["-a", &fixture(from), &world.path(to)])
            .ok()
    };
    copy("home/.", "state");
    copy("store", "home");
    copy("batch/.", "home");
    world
        .command("find")
        .arg(world.path("state"))
        .args(["-exec", "touch", "-d", "1 day ago", "{}", "+"])
        .ok();
}

fn offline() -> World {
    let world = World::local();
    write_script(world.path("bin/ssh"), "exit 255");
    world.install(&example("stand-in"), "llama-server");
    restore(&world);
    world
}

/// Checks that everything in `then` is in `now`, which may have more fields.
#[track_caller]
fn assert_keeps(then: &Value, now: &Value) {
    match (then, now) {
        (Value::Object(fields), _) => fields
            .iter()
            .for_each(|(name, value)| assert_keeps(value, &now[name])),
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            for (then, now) in then.iter().zip(now) {
                assert_keeps(then, now);
            }
        }
        (Value::Number(then), Value::Number(now)) => {
            assert!(
                (then.as_f64().unwrap() - now.as_f64().unwrap()).abs() < 1e-12,
                "{then} has become {now}"
            );
        }
        _ => assert_eq!(then, now),
    }
}

#[test]
fn endpoints_keep_their_status_keys_logs_and_history() {
    let world = offline();
    assert_keeps(
        &saved("home/endpoints/ended/state.json")["status"],
        &world.llmjob("status ended --json").json(),
    );
    assert_eq!(
        world
            .llmjob("ls --all --json")
            .json()
            .as_array()
            .unwrap()
            .len(),
        3
    );

    let then = saved("home/endpoints/live/state.json")["status"].take();
    let now = world.llmjob("status live --json").json();
    assert_eq!(now["state"], "detached");
    for field in [
        "/url",
        "/target",
        "/ends_at",
        "/charge",
        "/history",
        "/models/0/counts",
        "/jobs/0/id",
        "/jobs/0/name",
    ] {
        assert_keeps(then.pointer(field).unwrap(), now.pointer(field).unwrap());
    }
    for name in ["live", "ended"] {
        let log = fs::read_to_string(fixture(&format!("home/endpoints/{name}/log"))).unwrap();
        assert_eq!(
            world.llmjob(&format!("logs {name}")).ok().lines().count(),
            log.trim_end().lines().count()
        );
    }
    world.llmjob("status live --html page.html").ok();
    let history = saved("home/endpoints/live/history.json");
    assert_has(
        &world.read("home/page.html"),
        &[&history["times"].to_string()],
    );
}

#[test]
fn the_store_keeps_its_model_and_a_batch_resumes_with_a_warning() {
    let world = offline();
    let listed = world
        .llmjob("models ls --on local --store store --json")
        .json();
    assert_keeps(
        &json!([{ "reference": "tiny.gguf", "state": "stored", "size": 2048 }]),
        &listed,
    );

    append(
        world.path("home/in.jsonl"),
        "{\"custom_id\":\"c\",\"prompt\":\"Japan\"}\n",
    );
    let batch = |model| {
        world.llmjob(&format!(
            "batch in.jsonl -o out.jsonl {model} --on local --store store --gpus 0"
        ))
    };
    batch("other=tiny.gguf").fails(2, &["from the model tiny, not other"]);
    let outcome = batch("tiny.gguf").outcome();
    assert_has(
        &outcome.stderr,
        &[
            "an earlier release wrote 2 results",
            "2 answered and 1 failed",
        ],
    );
    let output = world.read("home/out.jsonl");
    let added = output
        .strip_prefix(&fs::read_to_string(fixture("batch/out.jsonl")).unwrap())
        .unwrap();
    assert_keeps(
        &json!({ "custom_id": "c", "llmjob": { "digest": DIGEST } }),
        &serde_json::from_str(added).unwrap(),
    );
}

#[test]
fn on_slurm_the_profile_the_targets_memory_and_the_batch_apis_files_still_hold() {
    let world = World::slurm();
    restore(&world);
    let dry_run = world
        .llmjob("serve m --command 'stand-in --port {port}' --dry-run")
        .outcome();
    assert_has(
        &dry_run.stdout,
        &[
            "--partition=gpu",
            "--account=my-project",
            "--time=240",
            "--comment=fixture",
        ],
    );
    assert_has(&dry_run.stderr, &["/tmp/site/work/alice/llmjob"]);

    // This cluster has never had the job, so the endpoint ends. Its batches pass to the next of its name.
    let key = &saved("home/endpoints/live/secrets.json")["api_key"];
    world.llmjob("stop live").ok();
    assert_eq!(
        world.llmjob("status live --json").json()["jobs"][0]["state"],
        "ended"
    );
    assert_has(
        &world.read("state/endpoints/live/secrets.json"),
        &[key.as_str().unwrap()],
    );
    let url = world.serve("--name live --store llmjob");
    let done =
        saved("home/endpoints/live/batches/batch_01a2b432956976dd8775f819.json")["object"].take();
    assert_keeps(
        &done,
        &http::get(
            &url,
            &format!("/v1/batches/{}", done["id"].as_str().unwrap()),
        )
        .1,
    );
    let content = |id: &Value| {
        let response = http::send(
            "GET",
            &url,
            &format!("/v1/files/{}/content", id.as_str().unwrap()),
            &[],
            b"",
        );
        response.into_body().read_to_string().unwrap()
    };
    let stored = |id: &str| {
        fs::read_to_string(fixture(&format!("home/endpoints/live/batches/{id}.jsonl"))).unwrap()
    };
    for field in ["input_file_id", "output_file_id", "error_file_id"] {
        assert_eq!(content(&done[field]), stored(done[field].as_str().unwrap()));
    }
    let resumed = wait_for("the half-done batch", || {
        let batch = http::get(&url, "/v1/batches/batch_01a2b4347e10c343e48ede33").1;
        (batch["status"] != "in_progress").then_some(batch)
    });
    assert_keeps(
        &json!({ "status": "completed", "request_counts": { "total": 2, "completed": 2 } }),
        &resumed,
    );
    assert!(
        content(&resumed["output_file_id"])
            .starts_with(&stored("file-01a2b4347e10c343e48ede33-output"))
    );
}
