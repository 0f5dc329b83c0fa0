//! No row of a table is lost, shifted, changed or given a wrong answer in silence.

use std::fs;

use crate::support::*;

fn served() -> World {
    let world = World::local();
    world.serve("");
    world
}

fn batch(world: &World, line: &str) -> std::process::Command {
    world.llmjob(&format!("batch {line} --endpoint m"))
}

fn json_lines(world: &World, name: &str) -> Vec<Value> {
    let text = world.read(&format!("home/{name}"));
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Writes `in.jsonl`, with a row for each text.
fn write_rows(world: &World, texts: &[String]) {
    let rows = texts
        .iter()
        .map(|text| format!("{}\n", json!({ "text": text })));
    world.write("home/in.jsonl", rows.collect::<String>());
}

/// The prompt that has the stand-in give this answer.
fn scripted(message: &Value, finish_reason: &str, tokens: u32) -> String {
    let choice = json!({ "message": message, "finish_reason": finish_reason });
    format!(
        "reply {}",
        json!({ "choices": [choice], "usage": { "completion_tokens": tokens } })
    )
}

#[test]
fn what_is_no_answer_fails_its_own_row_alone() {
    let world = served();
    write_rows(
        &world,
        &[
            r#"reply {"error":{"message":"no memory"}}"#.into(),
            r#"reply {"choices":[]}"#.into(),
            r#"reply {"choices":[{"message":{"content":"a\ud83d"},"finish_reason":"stop"}]}"#
                .into(),
            "say fine".into(),
        ],
    );
    assert_has(
        &batch(&world, "in.jsonl -o out.jsonl --prompt {text}")
            .outcome()
            .stderr,
        &["2 answered and 2 failed"],
    );
    let rows = json_lines(&world, "out.jsonl");
    assert_has(rows[0]["error"].as_str().unwrap(), &["no memory"]);
    assert_eq!(
        [&rows[2]["answer"], &rows[3]["answer"]],
        ["a\u{fffd}", "fine"]
    );

    write_rows(
        &world,
        &[r#"reply {"data":[{"embedding":[]}]}"#.into(), "fine".into()],
    );
    assert_has(
        &batch(&world, "in.jsonl -o vectors.jsonl --embed text")
            .outcome()
            .stderr,
        &["1 answered and 1 failed"],
    );
}

#[test]
fn a_cut_row_is_an_error_unless_the_users_own_limit_cut_its_text() {
    let world = served();
    write_rows(
        &world,
        &[
            scripted(&json!({ "content": "The context ended" }), "length", 3),
            scripted(
                &json!({ "content": "", "reasoning_content": "hm" }),
                "length",
                5,
            ),
            "count".into(),
            "say whole".into(),
        ],
    );
    let run = |options: &str| {
        batch(
            &world,
            &format!("in.jsonl -o out.jsonl --prompt {{text}} --temperature 0 {options}"),
        )
        .outcome()
        .stderr
    };
    assert_has(&run("--max-tokens 5"), &["2 answered and 2 failed", "cut"]);
    let rows = json_lines(&world, "out.jsonl");
    assert_has(rows[0]["error"].as_str().unwrap(), &["--context"]);
    assert_has(rows[1]["error"].as_str().unwrap(), &["--max-tokens"]);

    assert_has(&run("--max-tokens 7"), &["error: ", "--retry-failed"]);
    run("--max-tokens 7 --retry-failed");
    assert_eq!(
        json_lines(&world, "out.jsonl")[2]["answer"],
        http::counting(7)
    );
    assert_eq!(world.status()["models"][0]["counts"]["requests"], 4 + 3);
}

#[test]
fn a_cell_is_never_taken_for_the_header_nor_a_fence_for_a_row() {
    let world = served();
    world.write("home/words.csv", "Word\nfirst\nword\nlast\n");
    batch(&world, "words.csv -o out.csv --prompt 'say {word}'").fails(2, &["no column", "Word"]);

    for header in ["Term,2024", "Term, Class", "review text,2nd rating"] {
        world.write("home/words.csv", format!("{header}\nword,noun\ncat,noun\n"));
        batch(&world, "words.csv -o out.csv --prompt 'say {word}'")
            .fails(2, &["no column", "--skip-rows 1"]);
    }

    for pasted in ["```csv\ntext\na\n```\n", "text,n\n\"a\",1\n```,\n"] {
        world.write("home/pasted.csv", pasted);
        batch(&world, "pasted.csv -o out.csv --prompt 'say {text}'").fails(2, &["Markdown"]);
    }
    world.write("home/waves.csv", "text\n~~~~~~\n");
    batch(&world, "waves.csv -o out.csv --prompt 'say {text}'").ok();
}

#[test]
fn a_late_cell_in_an_unnamed_column_is_kept_and_a_short_row_is_noted() {
    let world = served();
    world.write(
        "home/in.csv",
        format!("id,text,\n{}2,b,note\n3\n", "1,a,\n".repeat(60)),
    );
    assert_has(
        &batch(&world, "in.csv -o out.csv --prompt 'say {id}'")
            .outcome()
            .stderr,
        &["line 63 ", "fewer cells"],
    );
    assert_has(&world.read("home/out.csv"), &["\n2,b,note,2,stop,\n"]);
}

#[test]
fn vectors_that_would_shift_against_their_rows_are_refused() {
    let world = served();
    world.write("home/in.csv", "id,text\n1,a\n,\n3,c\n");
    batch(&world, "in.csv -o out.npy --embed text").fails(2, &["line 3"]);
}

#[test]
fn an_input_that_is_saved_again_during_the_run_is_noticed() {
    let held = r#""{""hold_after"":0}""#;
    for saved in [
        format!("text,id\n{held},1\n"),
        format!("id,text\n1,{held}\n2,more\n"),
    ] {
        let world = served();
        world.write("home/in.csv", format!("id,text\n1,{held}\n"));
        let mut run = world.spawn("batch in.csv -o out.csv --endpoint m --prompt {text}");
        wait_until("its request", || {
            world.status()["models"][0]["counts"]["in_flight"] == 1
        });
        world.write("home/in.csv", saved);
        world.write("notes/go", "");
        run.exits(1, &["in.csv has changed"]);
        assert!(!fs::exists(world.path("home/out.csv")).unwrap());
    }
}

#[test]
fn a_number_that_parquet_would_round_is_kept_or_refused() {
    let world = served();
    world.write("home/in.jsonl", "{\"n\":9007199254740993}\n{\"n\":0.5}\n");
    batch(&world, "in.jsonl -o out.parquet --prompt 'say {n}'").ok();
    batch(&world, "out.parquet -o back.csv --prompt 'say {n}'").ok();
    assert_has(
        &world.read("home/back.csv"),
        &["\n9007199254740993,9007199254740993,"],
    );
}

#[test]
fn a_system_message_is_filled_in_where_it_names_a_column() {
    let world = World::local();
    world.write("home/in.csv", "text,language\ncat,Welsh\n");
    let system =
        r#"Translate into {language}. Answer as {"word": "...", "of": {"a": 1}} or {other}."#;
    let request = world
        .llmjob("batch in.csv -o out.csv --prompt {text} --dry-run --system")
        .arg(system)
        .json();
    assert_eq!(
        request["body"]["messages"][0]["content"],
        system.replace("{language}", "Welsh")
    );

    world
        .llmjob("batch in.csv -o out.csv --prompt {text} --dry-run --system {langauge}")
        .fails(2, &["no column \"langauge\""]);

    world.write(
        "home/plain.jsonl",
        r#"{"prompt": "cat", "system": "Be brief"}"#,
    );
    let request = world
        .llmjob("batch plain.jsonl -o out.jsonl --dry-run")
        .json();
    assert_eq!(
        request["body"]["messages"][0],
        json!({ "role": "system", "content": "Be brief" })
    );
}

#[test]
fn a_link_is_written_through_and_the_users_other_files_are_left() {
    let world = served();
    world.write("home/in.csv", "text\na\n");
    world.write("home/out.csv.part", "mine");
    fs::create_dir(world.path("home/scratch")).unwrap();
    std::os::unix::fs::symlink("scratch/real.csv", world.path("home/out.csv")).unwrap();
    batch(&world, "in.csv -o out.csv --prompt 'say {text}'").ok();
    assert!(
        fs::symlink_metadata(world.path("home/out.csv"))
            .unwrap()
            .is_symlink()
    );
    assert_eq!(
        world.read("home/scratch/real.csv"),
        "text,answer,finish_reason,error\na,a,stop,\n"
    );
    assert_eq!(world.read("home/out.csv.part"), "mine");
}

#[test]
fn a_schema_without_end_is_refused_and_thousands_of_unnamed_columns_are_served() {
    let world = served();
    world.write(
        "home/in.csv",
        format!("text{}\na{}\n", ",".repeat(16_000), ",x".repeat(16_000)),
    );
    batch(
        &world,
        "in.csv -o out.csv --prompt 'say {text}' --skip-rows 0",
    )
    .ok();
    assert!(world.read("home/out.csv").ends_with(",x,a,stop,\n"));

    let circle = json!({ "anyOf": vec![json!({ "$ref": "#/$defs/A" }); 12] });
    let schema =
        json!({ "properties": { "a": { "$ref": "#/$defs/A" } }, "$defs": { "A": circle } });
    world.write("home/schema.json", schema.to_string());
    batch(
        &world,
        "in.csv -o other.csv --prompt {text} --schema schema.json",
    )
    .fails(2, &["circle"]);
}

#[test]
fn a_full_disk_is_called_that() {
    let world = served();
    write_rows(&world, &vec![format!("say {}", "a".repeat(3000)); 40]);
    fs::create_dir(world.path("home/small")).unwrap();
    // The mount is that namespace's own.
    let script = format!(
        "mount -t tmpfs -o size=32k none small && {LLMJOB} batch in.jsonl -o small/out.csv --endpoint m --prompt {{text}}"
    );
    let said = world
        .command("unshare")
        .args(["-Urm", "sh", "-c", &script])
        .outcome()
        .stderr;
    assert!(
        said.contains("No space left") && !said.contains("another program"),
        "{said}"
    );
}

#[test]
fn answers_from_other_weights_are_neither_kept_nor_mixed_in() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/in.csv", "text\nsay a\n");
    world.write("home/m.gguf", weights::gguf(4096));
    let line = "batch in.csv -o out.csv ./m.gguf --on local --prompt {text}";
    world.llmjob(line).ok();
    let model = std::fs::File::open(world.path("home/m.gguf")).unwrap();
    let saved_at = model.metadata().unwrap().modified().unwrap();
    let mut retrained = weights::gguf(4096);
    world.write("home/m.gguf", &retrained);
    world.llmjob(line).ok();
    *retrained.last_mut().unwrap() ^= 1;
    world.write("home/m.gguf", retrained);
    model.set_modified(saved_at).unwrap();
    world.llmjob(line).fails(2, &["weights"]);

    let held = json!({ "hold_after": 0 }).to_string();
    write_rows(
        &world,
        &[vec!["say a".to_owned()], vec![held; 2000]].concat(),
    );
    world.write("home/other.gguf", weights::gguf(4096));
    world.serve_models(&format!(
        "./m.gguf --on local --parallel 1 --env NOTES={}",
        world.path("notes")
    ));
    let line = "batch in.jsonl -o mixed.jsonl --endpoint m --prompt {text}";
    world.llmjob(&format!("{line} --limit 1")).ok();
    let mut run = world.spawn(line);
    wait_until("its next request", || {
        world.status()["models"][0]["counts"]["requests"].as_u64() > Some(1)
    });
    world.llmjob("set m --remove m --add m=./other.gguf").ok();
    world.write("notes/go", "");
    run.exits(1, &["has become another model, ./other.gguf"]);
    assert!(
        !world
            .read("home/mixed.jsonl.results.jsonl")
            .contains("other.gguf")
    );
}

#[test]
fn an_engine_is_not_restarted_on_other_weights_than_its_answers_name() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    world.serve_models("./m.gguf --on local");
    world.write("home/m.gguf", weights::gguf(8192));
    world.kill("-9", |line| {
        line.split(' ').next().unwrap().ends_with("/llama-server")
    });
    world.assert_ended("failed");
    assert_has(&world.llmjob("status").ok(), &["weights have changed"]);
}

#[test]
fn a_file_that_was_named_is_read_and_one_that_a_folder_skips_is_counted() {
    let world = served();
    for name in ["in/a.csv", "in/b.txt", "in/c.csv.bz2"] {
        world.write(&format!("home/{name}"), "text\nsay a\n");
    }
    let said = |line: &str| batch(&world, line).outcome().stderr;
    assert_has(
        &said("in/a.csv in/b.txt -o named.csv --prompt {text}"),
        &["2 answered"],
    );
    assert_has(
        &said("in -o folder.csv --prompt {text}"),
        &["skipping 2 files", "in/b.txt", "1 answered"],
    );
}

#[test]
fn what_would_be_read_as_something_else_or_have_no_effect_is_refused() {
    let world = served();
    world.write("home/columns.json", r#"{"text": {"0": "a", "1": "b"}}"#);
    world.write(
        "home/nested.csv",
        "id,data\n1,\"{\"\"text\"\": 1}\"\n2,\"{\"\"text\"\": NaN}\"\n",
    );
    world.write(
        "home/study.toml",
        "[a]\nprompt = '{text}'\nlabels = ['x', 'y']",
    );
    write_rows(&world, &["a".into()]);
    for (line, words) in [
        ("columns.json --prompt {text}", "orient='records'"),
        ("nested.csv --prompt {id}{data.text}", "in row 2"),
        ("in.jsonl --prompt {text} --skip-rows 1", "--skip-rows"),
        (
            "in.jsonl --questions study.toml --labels a,b",
            "reach no question",
        ),
    ] {
        batch(&world, &format!("{line} -o out.csv")).fails(2, &[words]);
    }
}

#[test]
fn a_right_answer_is_scored_as_right_however_the_gold_is_spelt() {
    let world = served();
    let rows = [
        (r#""pos""#, "pos"),
        ("true", "1"),
        ("2", "2.00"),
        ("10", "10.0"),
        ("1.1", "1.10"),
        ("yes", "NA"),
    ];
    let rows = rows.map(|(text, gold)| json!({ "text": text, "gold": gold }).to_string());
    world.write("home/in.jsonl", rows.join("\n"));
    let score = |line: &str| {
        batch(
            &world,
            &format!("in.jsonl --prompt 'say {{text}}' --gold gold {line}"),
        )
        .outcome()
        .stderr
    };
    assert_has(&score("-o a.csv"), &["accuracy 0.800", "on 5 rows"]);
    world.write("home/any.json", r#"{"enum": ["pos", "NA"]}"#);
    world.write(
        "home/in.jsonl",
        json!({ "text": "\"NA\"", "gold": "NA" }).to_string(),
    );
    assert_has(
        &score("-o b.csv --schema any.json"),
        &["accuracy 1.000", "on 1 row"],
    );
}

#[test]
fn a_retry_under_a_limit_keeps_the_failures_beyond_it() {
    let world = served();
    let failing = json!({ "status": 400 }).to_string();
    write_rows(&world, &[failing.clone(), "say a".into(), failing]);
    let line = "in.jsonl -o out.jsonl --prompt {text}";
    batch(&world, line).ok();
    world.write("notes/mended", "");
    batch(&world, &format!("{line} --retry-failed --limit 1")).ok();
    let failures = json_lines(&world, "out.jsonl")
        .into_iter()
        .map(|row| row["error"].is_string());
    assert_eq!(Vec::from_iter(failures), [false, false, true]);
}

#[test]
fn a_batch_does_not_resume_on_a_command_with_other_arguments() {
    let world = World::local();
    write_rows(&world, &["say a".into(), "say b".into()]);
    let batch = |options| {
        world.llmjob(&format!(
            "batch in.jsonl -o out.csv --prompt {{text}} {}",
            world.stand_in(options)
        ))
    };
    batch("--engine-arg=--model=one --limit 1").ok();
    batch("--engine-arg=--model=two").fails(2, &["other arguments"]);
    batch("--engine-arg=--model=one").ok();
}
