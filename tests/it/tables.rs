//! Tables in and out of `llmjob batch`. The stand-in answers `say TEXT` with the text. `python.rs` has Parquet and NumPy.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

const CLEAN: &str = "id,text\n007,\"é, \"\"so\"\"\nnice\"\n008,plain\n";
const LABELLED: &str = "id,text,answer,finish_reason,error\n\
                        007,\"é, \"\"so\"\"\nnice\",\"é, \"\"so\"\"\nnice\",stop,\n008,plain,plain,stop,\n";

fn batch(world: &World, files: &str, options: &str) -> std::process::Command {
    world.llmjob(&format!("batch {files} --endpoint m {options}"))
}

#[track_caller]
fn assert_requests(url: &str, count: u32) {
    let metrics = http::get(url, "/metrics").1;
    assert_has(
        metrics.as_str().unwrap(),
        &[&format!("requests_total{{model=\"m\"}} {count}\n")],
    );
}

#[test]
fn files_as_people_save_them_give_the_same_table() {
    let world = World::local();
    world.serve("");
    let utf16: Vec<u8> = format!(
        "\u{feff}{}",
        CLEAN
            .replace(",\"é", "\t\"é")
            .replace("d,", "d\t")
            .replace("8,", "8\t")
    )
    .encode_utf16()
    .flat_map(u16::to_le_bytes)
    .collect();
    let semicolons = "sep=;\r\nReviews, 2026;;\r\n;;\r\nid;text;\r\n007;\"é, \"\"so\"\"\nnice\";\r\n\r\n;;\r\n008;plain";
    let json = "[{\"id\": \"007\", \"text\": \"é, \\\"so\\\"\\nnice\"},\n {\"text\": \"plain\", \"id\": \"008\"}]";
    let latin: Vec<u8> = CLEAN.chars().map(|letter| letter as u8).collect();
    let saved: [(&str, &[u8], &str); 10] = [
        (
            "grouped.csv",
            &[b"Review,\n", CLEAN.as_bytes()].concat(),
            "",
        ),
        (
            "prose.csv",
            &[b"\"Best\" reviews, 2026\n", CLEAN.as_bytes()].concat(),
            "",
        ),
        (
            "keyed.csv",
            &[b"Source,Survey\n", CLEAN.as_bytes()].concat(),
            "--skip-rows 1",
        ),
        ("clean.csv", CLEAN.as_bytes(), ""),
        (
            "marked.CSV",
            &[b"\xef\xbb\xbf", CLEAN.as_bytes()].concat(),
            "",
        ),
        (
            "titled.csv",
            &[b"Export of text\n\n", CLEAN.as_bytes(), b",\n\n"].concat(),
            "",
        ),
        ("excel.txt", &utf16, ""),
        ("semicolons.csv", semicolons.as_bytes(), ""),
        ("array.json", json.as_bytes(), ""),
        ("latin.csv", &latin, "--encoding windows-1252"),
    ];
    for (name, bytes, options) in saved {
        world.write(&format!("home/{name}"), bytes);
        batch(
            &world,
            &format!("{name} -o {name}.csv"),
            &format!("--prompt 'say {{text}}' {options}"),
        )
        .ok();
        assert_eq!(world.read(&format!("home/{name}.csv")), LABELLED, "{name}");
    }
    let about: Value = serde_json::from_str(&world.read("home/clean.csv.csv.about.json")).unwrap();
    assert_eq!(
        (
            &about["questions"]["prompt"],
            &about["answered_by"][0]["model"]
        ),
        (&json!("say {text}"), &json!("m"))
    );
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_before_anything_is_queued() {
    let world = World::local();
    let mistakes: [(&[u8], &str, &[&str]); 13] = [
        (
            b"id,Text,kind\n1,hello,image\n2,world,text\n3,more,video\n",
            "-o out.csv --prompt '{text}'",
            &["no column \"text\"", "id, Text, kind", "--skip-rows 2"],
        ),
        (
            b"id,text\n1,\"never closed\n2,b\n",
            "-o out.csv --prompt '{text}'",
            &["line 2", "--no-quotes"],
        ),
        (
            b"id,my\xc2\xa0text\n1,a\n",
            "-o out.csv --prompt '{my text}'",
            &["my\\u{a0}text"],
        ),
        (
            b"Title\nid;body\n1;a\n",
            "-o out.csv --prompt '{text}'",
            &["no column \"text\"", "its columns are id, body"],
        ),
        (
            b"text\na\n",
            "-o out.csv --prompt '{text} {\"a\": 1}'",
            &["write {{"],
        ),
        (b"text\na\n", "-o out.csv --prompt Hi", &["names no column"]),
        (
            b"text\na\n",
            "-o out.csv",
            &["--prompt", "its columns are text"],
        ),
        (
            b"text\ncaf\xe9\n",
            "-o out.csv --prompt '{text}'",
            &["not UTF-8", "--encoding"],
        ),
        (
            b"text,text\na,b\n",
            "-o out.csv --prompt '{text}'",
            &["two columns called text", "--rename-duplicates"],
        ),
        (
            b"id,text\n1,a\n2,b, c\n",
            "-o out.csv --prompt '{text}'",
            &["line 3", "3 cells"],
        ),
        (
            b"text,id\n\"a,1\nb,2\n",
            "-o out.csv --prompt '{text}'",
            &["line 2", "--no-quotes"],
        ),
        (
            b"text\na\n",
            "-o in.csv --prompt '{text}'",
            &["the output is the input"],
        ),
        (b"text\na\n", "-o out.csv --embed text", &[".npy"]),
    ];
    for (contents, options, words) in mistakes {
        world.write("home/in.csv", contents);
        world
            .llmjob(&format!("batch in.csv {} {options}", world.stand_in("")))
            .fails(2, words);
        assert_eq!(fs::read(world.path("home/in.csv")).unwrap(), contents);
    }
    assert_eq!(fs::read_dir(world.path("home")).unwrap().count(), 1);
    world.write("home/mine.csv", "a,b\n");
    let line = format!(
        "batch in.csv -o mine.csv --prompt {{text}} {}",
        world.stand_in("")
    );
    world.llmjob(&line).fails(2, &["llmjob did not write it"]);
    world.write("home/in.csv", "text,text\na,b\n");
    world.write("home/prompt.txt", "\u{feff}{{{text.1}}}\r\n");
    let first = "batch in.csv -o out.csv --prompt-file prompt.txt --rename-duplicates --system Hi --top-k 2 --dry-run";
    let messages =
        json!([{ "role": "system", "content": "Hi" }, { "role": "user", "content": "{b}" }]);
    assert_eq!(
        world.llmjob(first).json()["body"],
        json!({ "messages": messages, "top_k": 2 })
    );
    assert_eq!(world.llmjob("ls --all --json").json(), json!([]));
}

#[test]
fn a_column_without_a_name_is_kept() {
    let world = World::local();
    world.serve("");
    world.write("home/in.csv", "text,,\na,note,\n");
    batch(&world, "in.csv -o out.csv", "--prompt 'say {text}'").ok();
    assert_eq!(
        world.read("home/out.csv"),
        "text,,answer,finish_reason,error\na,note,a,stop,\n"
    );
}

#[test]
fn weights_that_were_trained_again_at_the_same_path_add_nothing_to_a_table() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/in.csv", "text\na\nb\nc\n");
    let line = "batch in.csv -o out.csv ./m.gguf --on local --prompt {text}";
    world.write("home/m.gguf", weights::gguf(4096));
    for limit in [1, 2] {
        world.llmjob(&format!("{line} --limit {limit}")).ok();
    }
    world.write("home/m.gguf", weights::gguf(5000));
    world.llmjob(line).fails(2, &["answers from another model"]);
    assert_eq!(world.read("home/out.csv.results.jsonl").lines().count(), 2);
}

#[test]
fn an_adapters_answers_are_tied_to_it_and_to_its_model_and_to_no_other_adapter() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/in.csv", "text\na\nb\nc\n");
    let train = |file: &str, size| {
        world.write(
            &format!("home/{file}"),
            weights::Gguf::adapter("llama").sized(size),
        );
    };
    world.write("home/m.gguf", weights::gguf(4096));
    train("sql.gguf", 4096);
    train("poems.gguf", 4096);
    let models = "./m.gguf --lora ./sql.gguf --lora ./poems.gguf";
    let batch = |output: &str, rest: &str| {
        world.llmjob(&format!(
            "batch in.csv -o {output} --model sql --prompt {{text}} {rest}"
        ))
    };
    let in_own_job = format!("{models} --on local");

    batch("out.csv", &format!("{in_own_job} --limit 1")).ok();
    train("poems.gguf", 5000);
    batch("out.csv", &format!("{in_own_job} --limit 2")).ok();
    train("sql.gguf", 5000);
    batch("out.csv", &in_own_job).fails(2, &["its adapter has been written again"]);

    world.serve_models(&format!("{models} --name lab"));
    batch("out.csv", "--endpoint lab").fails(2, &["its adapter has been written again"]);
    assert_eq!(world.read("home/out.csv.results.jsonl").lines().count(), 2);
    batch("new.csv", "--endpoint lab --limit 1").ok();
    world.llmjob("stop lab").ok();
    world.write("home/m.gguf", weights::gguf(5000));
    world.serve_models(&format!("{models} --name lab"));
    batch("new.csv", "--endpoint lab").fails(2, &["answers from another model called sql"]);
}

#[test]
fn a_missing_value_keeps_its_row_and_empty_rows_are_counted() {
    let world = World::local();
    world.serve("");
    let said_of = |name: &str, text: &str| {
        world.write(&format!("home/{name}"), text);
        let files = format!("{name} -o out-{name}");
        batch(&world, &files, "--prompt 'say ({text})'")
            .outcome()
            .stderr
    };
    let said = said_of("one.csv", "text\ncat\n\"\"\ndog\n\n");
    assert!(!said.contains("skipping"), "{said}");
    assert_eq!(
        world.read("home/out-one.csv"),
        "text,answer,finish_reason,error\ncat,(cat),stop,\n,,,\"the row's cells for the prompt are empty, so nothing was asked\"\ndog,(dog),stop,\n"
    );
    assert_has(
        &said_of("two.csv", "text,x\ncat,a\n,\ndog,b\n,\n"),
        &["skipping 2 empty rows of two.csv", "2 answered"],
    );
}

#[test]
fn a_schemas_fields_become_columns_and_a_formula_stays_text() {
    let world = World::local();
    let url = world.serve("");
    let schema = json!({ "type": "object", "properties": { "id": { "type": "integer" }, "sum": { "type": "string" } }, "required": ["id"] });
    world.write("home/label.json", schema.to_string());
    world.write(
        "home/in.tsv",
        "id\ttext\n007\t{\"id\":-3,\"sum\":\"=1+1\"}\n=A1\t@x\n",
    );
    let options = "--prompt 'say {text}' --schema label.json";
    let outcome = batch(&world, "in.tsv -o out.csv", options).outcome();
    assert_has(
        &outcome.stderr,
        &["the new one is called llmjob_id", "1 answered and 1 failed"],
    );
    let written = world.read("home/out.csv");
    let lines: Vec<_> = written.lines().collect();
    assert_eq!(lines[0], "id,text,answer,finish_reason,error,llmjob_id,sum");
    assert!(
        lines[1].starts_with("007,") && lines[1].ends_with(",stop,,-3,'=1+1"),
        "{written}"
    );
    assert_eq!(
        lines[2],
        "=A1,@x,'@x,stop,the answer does not fit the schema: it is not JSON,,"
    );

    batch(
        &world,
        "in.tsv -o out.csv",
        &format!("{options} --allow-formulas"),
    )
    .ok();
    assert_has(&world.read("home/out.csv"), &[",-3,=1+1\n"]);
    batch(&world, "in.tsv -o out.jsonl", options).ok();
    assert_has(
        &world.read("home/out.jsonl"),
        &[r#""error":null,"llmjob_id":-3,"sum":"=1+1"}"#],
    );
    assert_requests(&url, 4);
}

#[test]
fn a_trial_is_kept_a_crash_resumes_and_a_slow_row_holds_up_no_other() {
    let world = World::local();
    world.serve("");
    let row = |number| {
        if number == 5 {
            "{\"hold_after\":0}\n".into()
        } else {
            format!("say {number}\n")
        }
    };
    world.write(
        "home/in.tsv",
        String::from_iter(["text\n".into()].into_iter().chain((1..=300).map(row))),
    );
    let line = "batch in.tsv -o out.tsv --endpoint m --prompt {text} --max-tokens 2";
    world.llmjob(&format!("{line} --limit 3")).ok();
    let trial = world.read("home/out.tsv");
    assert_eq!(trial.lines().count(), 4);
    world
        .llmjob(&format!("{line} --seed 1"))
        .fails(2, &["row 1", "remove out.tsv.results.jsonl"]);

    let run = world.spawn(line);
    wait_until("all but the slow row", || {
        world.read("home/out.tsv.results.jsonl").lines().count() == 299
    });
    run.signal(Signal::KILL);
    assert_eq!(world.read("home/out.tsv"), trial);
    world.write("notes/go", "");
    wait_until("the resumed run", || {
        world
            .llmjob(line)
            .outcome()
            .stderr
            .contains("299 of 300 rows are done")
    });
    let written = world.read("home/out.tsv");
    let answers: Vec<_> = written
        .lines()
        .skip(1)
        .map(|line| line.split('\t').nth(1).unwrap())
        .collect();
    assert_eq!(
        (answers.len(), answers[3], answers[4], answers[299]),
        (300, "4", " 0 1", "300")
    );

    append(world.path("home/out.tsv"), "a note of mine\n");
    world.llmjob(line).fails(2, &["has been changed since"]);
}

#[test]
fn many_texts_go_in_each_request_for_vectors() {
    let world = World::local();
    let url = world.serve("");
    let rows =
        (1..=130).map(|length| format!("{{\"text\": \"{}\", \"n\": 1e2}}\n", "x".repeat(length)));
    world.write("home/in.jsonl", String::from_iter(rows));
    batch(&world, "in.jsonl -o out.jsonl", "--embed text").ok();
    for (line, length) in world.read("home/out.jsonl").lines().zip(1..) {
        assert!(
            line.ends_with(&format!(
                "\"n\":1e2,\"embedding\":[{length}.0,0.5],\"error\":null}}"
            )),
            "{line}"
        );
    }
    assert_requests(&url, 3);
}
