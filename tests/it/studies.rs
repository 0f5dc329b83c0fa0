//! Several questions, models and samples in one table. The mock answers `say TEXT` with the text.

use std::collections::BTreeSet;

use crate::support::*;

const REVIEWS: &str =
    "text,truth\nit is good,good\nit is bad,bad\nnot bad,good\nit is good,Good.\n";
const STUDY: &str = r#"
[tone]
prompt = "Tone: {text}"
labels = ["good", "bad"]
gold = "truth"

[echo]
prompt = "say {text}"
temperature = 0
"#;

fn served(options: &str) -> World {
    let world = World::local();
    world.serve(options);
    world.write("home/in.csv", REVIEWS);
    world
}

/// Returns its stderr, and how many requests it made.
#[track_caller]
fn batch(world: &World, line: &str) -> (String, u64) {
    let requests = || {
        world.status()["keys"][0]["counts"]["requests"]
            .as_u64()
            .unwrap()
    };
    let before = requests();
    let outcome = world
        .llmjob(&format!("batch {line} --endpoint m"))
        .outcome();
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    (outcome.stderr, requests() - before)
}

#[test]
fn labels_give_each_ones_share_and_are_scored_against_the_gold() {
    let world = served("");
    let (stderr, requests) = batch(
        &world,
        "in.csv -o out.csv --prompt '{text}' --labels 'good, bad' --gold truth",
    );
    assert_eq!(
        world.read("home/out.csv"),
        "text,truth,answer,p_good,p_bad,label_mass,error\nit is good,good,good,0.75,0.25,0.5,\nit is bad,bad,bad,0.25,0.75,0.5,\n\
         not bad,good,bad,0.25,0.75,0.5,\nit is good,Good.,good,0.75,0.25,0.5,\n"
    );
    assert_eq!(requests, 3, "the equal rows are asked once");
    assert_has(
        &stderr,
        &[
            "answer against truth: accuracy 0.750 (0.301 to 0.954), macro-F1 0.733",
            "kappa 0.500",
            "on 4 rows",
        ],
    );
}

#[test]
fn a_study_that_grows_asks_only_what_is_new_and_one_that_shrinks_is_refused() {
    let world = served("");
    world.write("home/study.toml", STUDY.split("[echo]").next().unwrap());
    assert_eq!(
        batch(&world, "in.csv -o out.jsonl --questions study.toml").1,
        3
    );
    world.write(
        "home/study.toml",
        format!("\u{feff}{}", STUDY.replace('\n', "\r\n")),
    );
    assert_eq!(
        batch(
            &world,
            "in.csv -o out.jsonl --questions study.toml --limit 1"
        )
        .1,
        1
    );
    assert_has(
        &world.json_lines("home/out.jsonl")[1]["echo_error"].to_string(),
        &["beyond --limit"],
    );
    assert_eq!(
        batch(&world, "in.csv -o out.jsonl --questions study.toml").1,
        3
    );

    world.llmjob("set --add n").ok();
    world.llmjob("wait").ok();
    let (stderr, requests) = batch(&world, "in.csv -o out.jsonl --questions study.toml");
    assert_eq!(requests, 6);
    assert_has(
        &stderr,
        &[
            "tone, m against truth",
            "tone, n against truth",
            "tone, m against n: agreement 1.000",
        ],
    );
    let rows = world.json_lines("home/out.jsonl");
    assert_eq!(
        rows[3],
        json!({
            "text": "it is bad", "truth": "bad", "model": "n", "tone": "bad", "tone_p_good": 0.25, "tone_p_bad": 0.75,
            "tone_label_mass": 0.5, "tone_error": null, "echo": "it is bad", "echo_finish_reason": "stop", "echo_error": null,
        })
    );
    let about: Value = serde_json::from_str(&world.read("home/out.jsonl.about.json")).unwrap();
    assert_eq!(
        (rows.len(), &about["scores"][2]["against"]),
        (8, &json!({ "model": "n" }))
    );

    let refused = |options: &str, parts: &[&str]| {
        world
            .llmjob(&format!("batch in.csv -o out.jsonl --endpoint m {options}"))
            .fails(2, parts)
    };
    refused(
        "--questions study.toml --model m",
        &["from the model n", "another output"],
    );
    world.write("home/study.toml", STUDY.replace("Tone:", "Mood:"));
    refused("--questions study.toml", &["answers another request"]);
    assert_eq!(world.json_lines("home/out.jsonl"), rows);
}

#[test]
fn samples_are_separate_draws_also_with_a_seed_and_more_can_be_added() {
    let world = served("");
    let line = "in.csv -o out.jsonl --prompt '{text}' --temperature 1 --seed 5 --max-tokens 1";
    assert_eq!(
        batch(&world, line).1,
        4,
        "sampled rows are asked though they are equal"
    );
    let (stderr, requests) = batch(&world, &format!("{line} --samples 3"));
    assert_eq!(requests, 8);
    assert_has(&stderr, &["between samples: agreement 0.000"]);
    let rows = world.json_lines("home/out.jsonl");
    assert_eq!(
        Vec::from_iter(rows[3..6].iter().map(|row| &row["sample"])),
        [1, 2, 3]
    );
    assert_eq!(
        (
            &rows[3]["answer"],
            BTreeSet::from_iter(rows[3..6].iter().map(|row| row["answer"].to_string())).len()
        ),
        (&json!(" 0:5"), 3)
    );
}

#[test]
fn equal_lines_are_asked_once_only_if_their_answer_is_settled() {
    let world = served("");
    let lines = [
        json!({ "prompt": "a", "temperature": 0 }),
        json!({ "prompt": "a" }),
        json!({ "input": "a" }),
    ];
    world.write(
        "home/in.jsonl",
        String::from_iter(lines.iter().cycle().take(9).map(|line| format!("{line}\n"))),
    );
    assert_eq!(batch(&world, "in.jsonl -o out.jsonl").1, 1 + 3 + 1);
    let results = world.json_lines("home/out.jsonl");
    assert_eq!(
        BTreeSet::from_iter(results.iter().map(|result| result["custom_id"].to_string())).len(),
        9
    );
    assert_eq!(batch(&world, "in.jsonl -o out.jsonl").1, 0);
}

#[test]
fn a_column_may_hold_the_chat_and_a_cell_may_be_nested() {
    let world = served("");
    let chat = json!([{ "role": "user", "content": "say hello", "name": null }]);
    let rows = [
        json!({ "chat": chat, "data": { "texts": ["a", "b"] }, "a.b": "c" }),
        json!({ "chat": "hello", "data": {} }),
    ];
    world.write("home/in.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
    batch(&world, "in.jsonl -o chats.jsonl --messages chat");
    let answered = world.json_lines("home/chats.jsonl");
    assert_eq!(answered[0]["answer"], "hello");
    assert_has(&answered[1]["error"].to_string(), &["no list of messages"]);

    batch(
        &world,
        "in.jsonl -o nested.jsonl --prompt 'say {data.texts.1}{a.b}'",
    );
    assert_eq!(world.json_lines("home/nested.jsonl")[0]["answer"], "bc");
    world
        .llmjob("batch in.jsonl -o x.jsonl --endpoint m --prompt '{data.txet}'")
        .fails(2, &["no row", "data.txet"]);
}

#[test]
fn a_long_row_is_cut_or_split_and_no_word_is_lost() {
    let world = served("--context 128");
    let long = String::from_iter((0..200).map(|number| format!("é{number} ")));
    world.write("home/in.csv", format!("text\nshort\n{long}\n"));
    batch(
        &world,
        "in.csv -o split.jsonl --prompt 'say {text}' --too-long split",
    );
    let rows = world.json_lines("home/split.jsonl");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["part"])),
        [1, 1, 2, 3]
    );
    assert_eq!(
        String::from_iter(rows[1..].iter().map(|row| row["answer"].as_str().unwrap())),
        long
    );
    assert_eq!(
        (&rows[2]["part_start"], &rows[3]["part_end"]),
        (&rows[1]["part_end"], &json!(long.chars().count()))
    );

    batch(
        &world,
        "in.csv -o cut.jsonl --prompt 'say {text}' --too-long cut",
    );
    let cut = world.json_lines("home/cut.jsonl");
    assert_eq!(
        json!([
            cut.len(),
            cut[0]["cut_at"],
            cut[1]["cut_at"],
            cut[1]["answer"]
        ]),
        json!([2, null, rows[1]["part_end"], rows[1]["answer"]])
    );
    batch(
        &world,
        "in.csv -o cut.jsonl --prompt 'say {text}' --too-long split --retry-failed",
    );
    assert_eq!(world.read("home/cut.jsonl"), world.read("home/split.jsonl"));
}

#[test]
fn a_dry_run_gives_the_work_the_rows_that_are_too_long_a_cheaper_order_and_a_forecast() {
    let world = served("--context 512");
    let row = |number: usize| {
        format!(
            "{number} {}\n",
            "word ".repeat(if number == 6 { 800 } else { 100 })
        )
    };
    world.write(
        "home/in.csv",
        format!("text\n{}", String::from_iter((0..10).map(row))),
    );
    world.write(
        "home/study.toml",
        "[a]\nprompt = 'Is it long? {text}'\n[b]\nprompt = 'Who wrote it? {text}'",
    );
    let line = "in.csv -o out.csv --questions study.toml";
    let (stderr, requests) = batch(&world, &format!("{line} --dry-run"));
    assert_has(
        &stderr,
        &[
            "20 requests",
            "row 7, with about 10",
            "2 prompts will be too long",
            "with {text} at the very start",
            "about 49% less",
        ],
    );
    assert_eq!(
        (
            requests,
            std::fs::read_dir(world.path("home")).unwrap().count()
        ),
        (0, 2)
    );

    assert_has(
        &batch(&world, &format!("{line} --limit 2")).0,
        &["the other 16 answers take", "GPU-hours"],
    );
    assert_has(
        &batch(&world, &format!("{line} --dry-run")).0,
        &["of which 4 are done", "the other 16 answers take"],
    );
    let of_absent_model = world
        .llmjob("batch in.csv -o new.csv --prompt '{text}' --dry-run absent.gguf --on local")
        .outcome();
    assert_eq!(of_absent_model.code, Some(1));
    assert_has(&of_absent_model.stderr, &["error: ", "absent.gguf"]);
}

#[test]
fn a_wrong_study_is_refused_before_the_queue_with_its_cause() {
    let world = World::local();
    world.write("home/in.csv", REVIEWS);
    let mistakes: [(&str, &[&str]); 9] = [
        ("prompt = '{text}'", &["`prompt` stands outside"]),
        ("[a]\npromt = '{text}'", &["in [a]", "promt"]),
        ("[a]\nlabels = 'x,y'", &["[a]", "needs one of"]),
        ("[a]\nprompt = '{txt}'", &["[a]", "no column \"txt\""]),
        ("[a]\nprompt = '{text}'\nlabels = 'x,x'", &["all different"]),
        (
            "[a]\nprompt = '{text}'\nlabels = 'x,y'\nseed = 1",
            &["seed means nothing for labels"],
        ),
        (
            "[a]\nprompt = '{text}'\nlabels = 'x,y'\ngold = 'truth'",
            &["no cell of the gold column"],
        ),
        (
            "[a]\nprompt = '{text}'\nschema = 'absent.json'",
            &["absent.json"],
        ),
        (
            "[a]\nprompt = '{text}'\nlabels = 'x,y'",
            &["cannot give the probabilities", "llamacpp or vllm"],
        ),
    ];
    for (study, parts) in mistakes {
        world.write("home/study.toml", study);
        world
            .llmjob(&format!(
                "batch in.csv -o out.csv --questions study.toml {}",
                world.stand_in("")
            ))
            .fails(2, parts);
    }
    assert!(world.notes("pids").is_empty());
}

#[test]
fn a_batch_shows_in_the_status_and_says_when_it_will_outlast_its_endpoint() {
    let world = served("--time 10m --parallel 1 --env SLOTS=1");
    world.write(
        "home/in.jsonl",
        "{\"prompt\": \"a\", \"max_tokens\": 1, \"pace_ms\": 100}\n".repeat(20_000),
    );
    let running = world.spawn("batch in.jsonl -o out.jsonl --endpoint m");
    wait_until("the warning", || {
        running.stderr().contains("`llmjob set m --for ")
    });
    let batch = world.status()["batches"][0].take();
    assert_eq!(
        (
            &batch["name"],
            batch["done"].as_u64().unwrap() + batch["left"].as_u64().unwrap()
        ),
        (&json!("out.jsonl"), 20_000)
    );
    assert_has(
        &world.llmjob("status").ok(),
        &["batch     out.jsonl: ", " left, ", " to go", "tokens saved"],
    );
    world.on_terminal("top").expect("TO GO");
}

#[test]
#[ignore = "scripts/test --full"]
fn the_scores_are_those_of_scikit_learn() {
    let world = served("");
    let class = |number: usize| ["a", "b", "c", "d"][number * number % 7 % 4];
    let row = |number: usize| {
        format!(
            "{},{}\n",
            class(number),
            class(if number.is_multiple_of(3) {
                number / 3
            } else {
                number
            })
        )
    };
    world.write(
        "home/in.csv",
        format!("text,truth\n{}e,a\n", String::from_iter((0..300).map(row))),
    );
    batch(
        &world,
        "in.csv -o out.csv --prompt 'say {text}' --gold truth",
    );
    world
        .command(testbed("vllm/bin/python"))
        .arg(repository("tests/conformance/scores.py"))
        .arg("out.csv")
        .ok();
}
