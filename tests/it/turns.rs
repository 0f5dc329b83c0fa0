//! Many models for one wait in the queue, and batches that give back what they no longer need.

use crate::support::weights::Gguf;
use crate::support::*;

fn three_models(world: &World, options: &str) -> String {
    world.stand_in(options).replacen("m ", "a b c ", 1)
}

#[test]
fn on_slurm_models_take_turns_in_one_job_and_one_that_fails_costs_only_its_rows() {
    let world = World::slurm();
    world.write("home/in.csv", "text\none\ntwo\n");
    let line = |options| {
        format!(
            "batch in.csv -o out.jsonl --prompt 'say {{text}}' {}",
            three_models(&world, options)
        )
    };
    let outcome = world
        .llmjob(&line("--model-option a.env=CRASH=1"))
        .outcome();
    assert_has(
        &outcome.stderr,
        &[
            "a cannot be served",
            "told to crash",
            "4 answered and 2 failed",
            "its batch is finished",
        ],
    );
    let answers = || {
        Vec::from_iter(
            world
                .json_lines("home/out.jsonl")
                .iter()
                .map(|row| json!([row["model"], row["answer"]])),
        )
    };
    assert_eq!(
        answers()[..3],
        [json!(["a", null]), json!(["b", "one"]), json!(["c", "one"])]
    );
    assert_eq!((outcome.code, world.jobs_ever()), (Some(0), 1));
    assert_eq!(
        world.llmjob("ls --all --json").json()[0]["end_reason"],
        "finished"
    );

    let engines_before = world.notes("pids").len();
    world.llmjob(&line("--retry-failed")).ok();
    assert_eq!(
        (&answers()[3], world.notes("pids").len() - engines_before),
        (&json!(["a", "two"]), 1)
    );
    world.assert_released();
}

#[test]
fn on_kubernetes_models_take_turns_in_one_pod() {
    let world = World::kubernetes();
    world.write("home/in.csv", "text\none\n");
    let models = three_models(&world, "--name m");
    world
        .llmjob(&format!(
            "batch in.csv -o out.jsonl --prompt 'say {{text}}' {models}"
        ))
        .ok();
    let rows = world.json_lines("home/out.jsonl");
    let answers = Value::from_iter(rows.iter().map(|row| json!([row["model"], row["answer"]])));
    assert_eq!(answers, json!([["a", "one"], ["b", "one"], ["c", "one"]]));
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 1);
    world.assert_released();
}

#[test]
fn on_slurm_a_cancelled_job_is_not_replaced_for_the_next_model() {
    let world = World::slurm();
    world.write("home/in.csv", "text\n\"{\"\"hold_after\"\": 0}\"\n");
    let mut batch = world.spawn(&format!(
        "batch in.csv -o out.csv --prompt '{{text}}' --name m {}",
        three_models(&world, "")
    ));
    wait_until("the first model", || batch.stderr().contains("model a"));
    world.cluster.cancel(&world.status()["jobs"][0]["id"]);
    batch.exits(1, &["same command"]);
    assert_eq!(world.jobs_ever(), 1);
}

#[test]
fn run_each_gives_the_command_every_model_that_loads_and_exits_as_the_first_failure_did() {
    let world = World::local();
    let script = r#"echo $LLMJOB_MODEL $(curl -s $OPENAI_BASE_URL/models | grep -o '"id":"."'); [ $LLMJOB_MODEL != a ] || exit 3"#;
    let mut run = world.llmjob(&format!(
        "run --each {} -- sh -c",
        three_models(&world, "--model-option b.env=CRASH=1")
    ));
    let outcome = run.arg(script).outcome();
    assert_eq!(
        (outcome.code, outcome.stdout.as_str()),
        (Some(3), "a \"id\":\"a\"\nc \"id\":\"c\"\n"),
        "{}",
        outcome.stderr
    );
    assert_has(&outcome.stderr, &["b cannot be served", "told to crash"]);
    world.assert_released();
}

#[test]
fn models_that_do_not_fit_together_each_get_the_whole_gpu_and_the_next_is_read_ahead() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '2G'");
    for name in ["a", "b"] {
        world.write(
            &format!("home/{name}.gguf"),
            Gguf::chat("llama").sized(100_000),
        );
    }
    world.write("home/in.csv", "text\none\n");
    world
        .llmjob(
            "batch in.csv -o out.csv --prompt 'say {text}' --max-tokens 9 a.gguf b.gguf --name m",
        )
        .ok();
    let log = world.llmjob("logs m").ok();
    let (first, second) = log.split_once("reading b ahead of its turn").unwrap();
    assert_has(first, &["--alias a"]);
    assert_has(second, &["--alias b"]);
    let models = world.status()["models"].take();
    assert_eq!(
        (&models[0]["context"], &models[1]["context"]),
        (&json!(1536), &json!(1536)),
        "the rows need no more"
    );
}

#[test]
fn on_slurm_a_job_that_has_run_out_of_work_is_released_while_the_last_row_is_answered() {
    let world = World::slurm();
    world.write(
        "home/in.jsonl",
        "{\"prompt\": \"a\", \"hold_after\": 0}\n{\"prompt\": \"b\"}\n",
    );
    let mut batch = world.spawn(&format!(
        "batch in.jsonl -o out.jsonl --name m {}",
        world.stand_in("--gpus 4 --replicas 2")
    ));
    wait_until("a job to be released", || {
        let jobs = world.llmjob("status m --json").outcome().stdout;
        jobs.contains("\"released\"") && jobs.contains("\"running\"")
    });
    world.write("notes/go", "");
    batch.exits(0, &["2 answered"]);
    assert_eq!(world.jobs_ever(), 2);
}

#[test]
fn on_slurm_a_batch_on_the_clusters_files_leaves_no_row_on_this_machine() {
    let world = World::slurm();
    let host = world
        .target
        .trim_start_matches("--on ")
        .trim_start_matches("slurm:")
        .to_owned();
    world.on_login("printf 'text,truth\\nSECRET-1,a\\nSECRET-2,b\\n' >in.csv;  echo '{\"SECRET\": 1}' >bad.jsonl").ok();
    let batch = |files: &str, options: &str| {
        let outcome = world
            .llmjob(&format!(
                "batch {} {}",
                files.replace("HOST", &host),
                world.stand_in(options)
            ))
            .outcome();
        assert!(
            !(outcome.stdout.clone() + &outcome.stderr).contains("SECRET"),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        (outcome.code.unwrap(), outcome.stderr)
    };
    let expect = |(code, stderr): (i32, String), expected: i32, parts: &[&str]| {
        assert_eq!(code, expected, "{stderr}");
        assert_has(&stderr, parts);
    };
    let asking = "--prompt 'say {text}' --gold truth";
    expect(
        batch("HOST:in.csv -o out.csv", asking),
        2,
        &["would bring the rows"],
    );
    expect(
        batch("other:/in.csv -o other:/out.csv", asking),
        2,
        &["other is not the login node"],
    );
    expect(
        batch("HOST:absent.csv -o HOST:out.csv", asking),
        1,
        &["absent.csv"],
    );
    expect(
        batch("HOST:bad.jsonl -o HOST:out.jsonl", ""),
        2,
        &["cannot use line 1", "out.jsonl.error.txt"],
    );
    assert_has(&world.on_login("cat out.jsonl.error.txt").ok(), &["SECRET"]);
    expect(
        batch(
            "HOST:in.csv -o HOST:out.csv",
            &format!("{asking} --dry-run"),
        ),
        0,
        &["2 requests"],
    );
    assert_eq!(world.jobs_ever(), 0);

    expect(
        batch(
            "HOST:in.csv -o HOST:out.csv",
            &format!("{asking} --limit 1"),
        ),
        0,
        &["1 answered", "accuracy 0.000", "the other 1 rows"],
    );
    expect(
        batch(
            "HOST:~/in.csv -o HOST:out.csv",
            &format!("{asking} --unattended"),
        ),
        0,
        &["sent"],
    );
    expect(
        batch(
            "HOST:~/in.csv -o HOST:out.csv",
            &format!("{asking} --unattended"),
        ),
        0,
        &["2 answered"],
    );
    assert_has(
        &world.on_login("cat out.csv").ok(),
        &["SECRET-2,b,SECRET-2,stop"],
    );
    world
        .llmjob("logs")
        .fails(1, &["may quote the rows", "read it on login"]);
    assert_has(&world.llmjob("logs --requests").ok(), &["status=200"]);
    let found = world
        .command("grep")
        .args(["-rl", "SECRET", &world.path("home"), &world.path("state")])
        .outcome();
    assert_eq!(
        (found.code, found.stdout.as_str(), world.jobs_ever()),
        (Some(1), "", 2)
    );

    world.write("home/mine.csv", "text\nhello\n");
    expect(
        batch("mine.csv -o HOST:mine.jsonl", "--prompt 'say {text}'"),
        0,
        &["1 answered"],
    );
    assert_has(
        &world.on_login("cat mine.jsonl").ok(),
        &["\"answer\":\"hello\""],
    );
    world.assert_released();
}
