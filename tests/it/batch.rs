//! `llmjob batch`, and the Batch API.

use std::fs;

use crate::support::*;

fn write_input(world: &World, lines: usize, pace_ms: u64) {
    let line = |n| {
        format!(
            "{}\n",
            json!({ "custom_id": format!("r{n}"), "prompt": "Hi", "max_tokens": 2, "pace_ms": pace_ms })
        )
    };
    fs::write(
        world.path("home/in.jsonl"),
        (0..lines).map(line).collect::<String>(),
    )
    .unwrap();
}

fn results(world: &World) -> Vec<Value> {
    fs::read_to_string(world.path("home/out.jsonl"))
        .unwrap_or_default()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

#[track_caller]
fn assert_one_result_each(world: &World, lines: usize) {
    let mut ids: Vec<_> = results(world)
        .iter()
        .map(|line| {
            line["custom_id"].as_str().unwrap()[1..]
                .parse::<usize>()
                .unwrap()
        })
        .collect();
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..lines));
    assert_eq!(
        fs::read_to_string(world.path("home/out.jsonl"))
            .unwrap()
            .lines()
            .count(),
        lines
    );
    assert!(
        results(world)
            .iter()
            .all(|line| line["response"]["body"]["choices"][0]["message"]["content"] == " 0 1")
    );
}

#[test]
fn lines_that_name_no_model_go_to_the_one_that_is_chosen() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    for name in ["a", "b"] {
        world.write(&format!("home/{name}.gguf"), weights::gguf(4096));
    }
    world.serve_models("./a.gguf ./b.gguf --name lab");
    let chat = json!({ "anthropic_version": "v", "max_tokens": 1, "messages": [{ "role": "user", "content": "Hi" }] });
    let for_bedrock = json!({ "recordId": "plain", "modelInput": chat });
    let named = json!({ "custom_id": "named", "model": "a", "prompt": "Hi", "max_tokens": 1 });
    world.write("home/in.jsonl", format!("{for_bedrock}\n{named}\n"));
    let batch = |rest: &str| world.llmjob(&format!("batch in.jsonl -o out.jsonl {rest}"));
    let models_of = |id: &str| {
        let found = results(&world)
            .into_iter()
            .find(|line| line["custom_id"] == id);
        let line = found.unwrap();
        json!([line["llmjob"]["model"], line["response"]["body"]["model"]])
    };

    batch("--endpoint lab").fails(2, &["name a model: a, b", "--model NAME"]);
    batch("--endpoint lab --model c").fails(2, &["`c` is not served here"]);
    batch("--endpoint lab --model b").ok();
    assert_eq!(models_of("plain"), json!(["b", "b"]));
    assert_eq!(models_of("named")[0], "a");

    fs::remove_file(world.path("home/out.jsonl")).unwrap();
    batch("./a.gguf --on local").ok();
    assert_eq!(models_of("plain"), json!(["a", "a"]));
}

#[test]
fn on_slurm_a_batch_outlasts_three_kills_and_a_walltime() {
    let world = World::slurm();
    // The kills must be over before the renewal: one that cuts a submission short is followed by minutes of looking for
    // the job. The answers take 80 s at least, which is longer than a job.
    write_input(&world, 1600, 100);
    let command = format!(
        "batch in.jsonl -o out.jsonl {}",
        world.stand_in("--parallel 4 --time 1m --for 1h")
    );
    for _ in 0..3 {
        let before = results(&world).len();
        let batch = world.spawn(&command);
        wait_until("progress", || results(&world).len() > before + 20);
        drop(batch);
    }
    world
        .spawn(&command)
        .exits(0, &["resuming", "1600 answered and 0 failed"]);
    assert_one_result_each(&world, 1600);
    assert!(world.assert_ended("finished")["jobs"][1]["ready_at"].is_string());
}

#[test]
fn a_batch_that_runs_out_of_time_fails_and_then_resumes_on_a_running_endpoint() {
    let world = World::local();
    write_input(&world, 200, 50);
    let command = format!(
        "batch in.jsonl -o out.jsonl {}",
        world.stand_in("--parallel 1 --time 12s")
    );
    world
        .llmjob(&command)
        .fails(1, &["of 200 lines have no result", "walltime", "resumes"]);
    world.assert_ended("walltime");
    let url = world.serve("");
    world
        .llmjob("batch in.jsonl -o out.jsonl --endpoint m")
        .ok();
    assert_one_result_each(&world, 200);
    assert!(
        results(&world)
            .iter()
            .all(|line| line["llmjob"]["engine"] == "command" && line["llmjob"]["model"] == "m")
    );
    http::assert_answers(&url);
}

#[test]
fn the_whole_file_is_checked_before_queueing_and_a_lines_own_error_is_a_result() {
    let world = World::local();
    let batch = |output: &str| {
        world.llmjob(&format!(
            "batch in.jsonl -o {output} {}",
            world.stand_in("")
        ))
    };
    let write = |last: &str| {
        fs::write(
            world.path("home/in.jsonl"),
            format!("{{\"prompt\":\"a\"}}\n{last}\n"),
        )
        .unwrap();
    };
    write("{\"prompt\":\"b\",\"model\":\"other\"}");
    batch("out.jsonl").fails(2, &["line 2", "`other` is not served"]);
    write("{\"prompt\":\"b\",\"status\":400}");
    batch("in.jsonl").fails(2, &["the output is the input"]);
    world.write("home/other.jsonl", "{\"mine\": 1}\n");
    batch("other.jsonl").fails(2, &["something other than a batch's results"]);
    assert_eq!(world.llmjob("ls --all --json").json(), json!([]));
    assert_has(
        &batch("out.jsonl").outcome().stderr,
        &["1 answered and 1 failed"],
    );
    assert!(
        results(&world)
            .iter()
            .any(|line| line["custom_id"] == "request-2" && line["error"]["message"] == "as asked")
    );
    assert!(
        !batch("out.jsonl").outcome().stderr.contains("queued"),
        "a finished batch starts no job"
    );
    write_input(&world, 3, 0);
    batch("out.jsonl").fails(2, &["results of another input"]);
}

#[test]
fn python_sdk_batches_survive_the_supervisors_restart() {
    let world = World::local();
    let url = world.serve("--parallel 2");
    let id = world.python("tests/sdk/batches.py", &url).arg("start").ok();
    world.kill_supervisor();
    world.llmjob("attach --detach").ok();
    world
        .python("tests/sdk/batches.py", &url)
        .args(["finish", &id])
        .ok();
}

fn write_prompts(world: &World, prompts: &[&str]) {
    let line = |prompt| format!("{}\n", json!({ "prompt": prompt, "max_tokens": 2 }));
    world.write(
        "home/in.jsonl",
        prompts.iter().map(line).collect::<String>(),
    );
}

/// On a running endpoint, which saves starting one each time.
fn batch(world: &World, options: &str) -> std::process::Command {
    world.llmjob(&format!(
        "batch in.jsonl -o out.jsonl --endpoint m {options}"
    ))
}

#[test]
fn an_output_is_refused_for_other_requests_or_another_model() {
    let world = World::local();
    world.serve("");
    write_prompts(&world, &["France", "Italy"]);
    batch(&world, "").ok();
    let before = world.read("home/out.jsonl");
    for changed in [
        &["Japan", "France", "Italy"][..],
        &["Italy", "France"],
        &["France", "Spain"],
    ] {
        write_prompts(&world, changed);
        batch(&world, "").fails(2, &["answers another request", "name another output file"]);
    }
    write_prompts(&world, &["France", "Italy", "Japan"]);
    let with = |model, command| {
        world.llmjob(&format!(
            "batch in.jsonl -o out.jsonl {model} --on local --command '{command}'"
        ))
    };
    with("n", "stand-in --port {port}").fails(2, &["from the model m, not n"]);
    with("m", "stand-in --port {port} --other").fails(2, &["from another model"]);
    assert_eq!(world.read("home/out.jsonl"), before);
    batch(&world, "").ok();
    assert!(world.read("home/out.jsonl").starts_with(&before) && results(&world).len() == 3);
}

#[test]
fn an_output_that_was_saved_again_is_completed() {
    let world = World::local();
    world.serve("");
    let savings: [fn(&[Value]) -> String; 4] = [
        |lines| format!("{}\n{}", lines[0], lines[1]),
        |lines| format!("\u{feff}{}\r\n\r\n {} \r\n", lines[0], lines[1]),
        |lines| format!("{:#}\n{:#}", lines[0], lines[1]),
        |lines| format!("{}\n{}", lines[0], &lines[1].to_string()[..70]),
    ];
    for save in savings {
        fs::remove_file(world.path("home/out.jsonl")).ok();
        write_input(&world, 2, 0);
        batch(&world, "").ok();
        world.write("home/out.jsonl", save(&results(&world)));
        write_input(&world, 4, 0);
        batch(&world, "").ok();
        assert_one_result_each(&world, 4);
    }
}

#[test]
fn an_output_that_is_replaced_meanwhile_is_no_success() {
    let world = World::local();
    world.serve("--parallel 1");
    write_input(&world, 60, 50);
    let mut run = world.spawn("batch in.jsonl -o out.jsonl --endpoint m");
    wait_until("a result", || !results(&world).is_empty());
    world.write("home/draft", world.read("home/out.jsonl"));
    fs::rename(world.path("home/draft"), world.path("home/out.jsonl")).unwrap();
    run.exits(1, &["out.jsonl"]);
    batch(&world, "").ok();
    assert_one_result_each(&world, 60);
}

#[test]
fn one_line_that_crashes_the_engine_is_the_only_one_that_fails() {
    let world = World::local();
    let line = |n| {
        format!(
            "{}\n",
            json!({ "custom_id": format!("r{n}"), "prompt": "Hi", "pace_ms": 10, "crash": n == 17 })
        )
    };
    world.write("home/in.jsonl", (0..60).map(line).collect::<String>());
    world
        .spawn(&format!(
            "batch in.jsonl -o out.jsonl {}",
            world.stand_in("")
        ))
        .exits(0, &["59 answered and 1 failed"]);
    let failed = results(&world)
        .into_iter()
        .find(|line| line["error"].is_object())
        .unwrap();
    assert_eq!(failed["custom_id"], "r17");
}

#[test]
fn a_passing_error_is_waited_out_and_a_lasting_one_can_be_asked_again() {
    let world = World::local();
    world.serve("");
    world.write(
        "home/in.jsonl",
        "{\"prompt\":\"a\",\"status\":500,\"times\":10}\n{\"prompt\":\"b\",\"status\":429,\"times\":4}",
    );
    assert_has(
        &batch(&world, "").outcome().stderr,
        &["2 answered and 0 failed"],
    );

    fs::remove_file(world.path("home/out.jsonl")).unwrap();
    world.write("home/in.jsonl", "{\"prompt\":\"a\",\"status\":400}\n");
    batch(&world, "").fails(1, &["every line has failed", "--retry-failed"]);
    append(world.path("home/in.jsonl"), "{\"prompt\":\"b\"}\n");
    world.write("notes/mended", "");
    assert_has(
        &batch(&world, "").outcome().stderr,
        &["1 answered and 1 failed"],
    );
    let kept = results(&world).remove(1);
    assert_has(
        &batch(&world, "--retry-failed").outcome().stderr,
        &["2 answered and 0 failed"],
    );
    assert!(results(&world).len() == 2 && results(&world).contains(&kept));
}

#[test]
fn an_input_is_accepted_if_it_is_unambiguous_and_else_its_fault_is_named() {
    let world = World::local();
    world.serve("");
    let request = json!({ "custom_id": "r0", "method": "post", "url": "/v1/chat/completions", "body": http::request(json!({ "max_tokens": 2 })) });
    for input in [format!("{request}"), format!("{:#}", json!([request]))] {
        world.write("home/in.jsonl", input);
        batch(&world, "").ok();
        assert_one_result_each(&world, 1);
        fs::remove_file(world.path("home/out.jsonl")).unwrap();
    }
    for (input, cause) in [
        ("{\"prompt\": NaN}", "pandas writes a missing value"),
        ("{'prompt': 'a'}", "json.dumps"),
    ] {
        world.write("home/in.jsonl", input);
        batch(&world, "").fails(2, &["line 1", cause]);
    }
}

#[test]
fn a_code_fence_around_the_requests_is_named() {
    let world = World::local();
    write_input(&world, 2, 0);
    world.write(
        "home/in.jsonl",
        format!("```json\n{}```\n", world.read("home/in.jsonl")),
    );
    world
        .llmjob(&format!(
            "batch in.jsonl -o out.jsonl {}",
            world.stand_in("")
        ))
        .fails(2, &["Markdown code fence"]);
}
