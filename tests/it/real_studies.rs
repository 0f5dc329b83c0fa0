//! Studies on real engines: labels against Transformers, what is read twice, and rows beyond the context.

use crate::support::*;

/// Each label's probability, before the shares are made to add up to 1, must be within this factor of the oracle's.
fn assert_labels(world: &World, oracle: &str, model: &str, tolerance: f64) {
    let expected: Vec<Value> = serde_json::from_str(oracle).unwrap();
    world.write(
        "home/in.jsonl",
        String::from_iter(
            expected
                .iter()
                .map(|row| format!("{}\n", json!({ "text": row["text"] }))),
        ),
    );
    let labels = expected[0]["labels"]
        .as_object()
        .unwrap()
        .keys()
        .map(|label| format!("--labels={label}"));
    world
        .llmjob(&format!(
            "batch in.jsonl -o out.jsonl --prompt '{{text}}' {model} --on local"
        ))
        .args(labels)
        .ok();

    let mut worst: f64 = 1.0;
    for (row, expected) in world.json_lines("home/out.jsonl").iter().zip(&expected) {
        assert!(row["error"].is_null(), "{row}");
        for (label, probability) in expected["labels"].as_object().unwrap() {
            let ours =
                row[format!("p_{label}")].as_f64().unwrap() * row["label_mass"].as_f64().unwrap();
            let ratio = ours / probability.as_f64().unwrap();
            worst = worst.max(ratio).max(1.0 / ratio);
            assert!(
                worst < tolerance,
                "{label}: {ours}, and Transformers gives {probability}, in {row}"
            );
        }
    }
    println!("the worst label is off by a factor of {worst:.4}");
}

#[test]
fn llamacpp_gives_the_probabilities_that_transformers_does() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.provide("ollama");
    // The folder is converted to 16 bits, where the test bed's GGUF file has 8.
    let model = format!("{} --engine llamacpp --cpus 1", testbed("models/chat"));
    assert_labels(
        &world,
        include_str!("../conformance/labels.json"),
        &model,
        1.15,
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn vllm_gives_the_probabilities_that_transformers_does() {
    let world = World::local();
    let _turn = engine_turn();
    let model = testbed("models/chat");
    let oracle = world
        .command(testbed("vllm/bin/python"))
        .arg(repository("tests/conformance/labels.py"))
        .arg(&model)
        .ok();
    std::os::unix::fs::symlink(testbed("vllm/bin/vllm"), world.path("bin/vllm")).unwrap();
    let options = "--engine vllm --engine-arg=--enforce-eager --engine-arg=--dtype=float32";
    assert_labels(&world, &oracle, &format!("{model} {options}"), 1.01);
}

/// The model is tiny and random, so that long prompts take no time. Each word of one letter is a token.
fn with_tiny_model() -> World {
    let world = World::local();
    world.provide("llamacpp");
    world.write_random_model("m.gguf");
    world
}

#[test]
fn each_document_is_read_once_though_its_questions_lie_far_apart() {
    let world = with_tiny_model();
    let _turn = engine_turn();
    let document = |number: usize| format!("{number}{}", " a".repeat(400));
    let line = |number: usize| {
        let prompt = format!(
            "{} {}",
            document(number % 40),
            ["b", "c", "d", "e"][number / 40]
        );
        format!(
            "{}\n",
            json!({ "prompt": prompt, "max_tokens": 2, "temperature": 0 })
        )
    };
    world.write("home/in.jsonl", String::from_iter((0..160).map(line)));
    // Without its cache in the host's memory, the engine holds only what its slots do.
    world.llmjob("batch in.jsonl -o out.jsonl m.gguf --on local --cpus 1 --parallel 6 --replicas 2 --env LLAMA_ARG_CACHE_RAM=0").ok();

    let usages = Vec::from_iter(
        world
            .json_lines("home/out.jsonl")
            .into_iter()
            .map(|mut result| result["response"]["body"]["usage"].take()),
    );
    let sum = |pointer: &str| {
        usages
            .iter()
            .map(|usage| usage.pointer(pointer).unwrap().as_f64().unwrap())
            .sum::<f64>()
    };
    let readings = (sum("/prompt_tokens") - sum("/prompt_tokens_details/cached_tokens"))
        / (sum("/prompt_tokens") / 4.0);
    assert!(
        usages.len() == 160 && readings <= 1.15,
        "each was read {readings} times"
    );
}

#[test]
fn a_row_beyond_the_context_is_warned_of_and_can_be_split_by_the_engines_own_count() {
    let world = with_tiny_model();
    let _turn = engine_turn();
    world.write("home/in.csv", format!("text\nb\n{}\n", " a".repeat(1200)));
    let line = "batch in.csv -o out.jsonl m.gguf --on local --cpus 1 --context 512 --prompt '{text}' --max-tokens 4 --temperature 0";
    assert_has(
        &world.llmjob(line).outcome().stderr,
        &[
            "1 prompt will be too long",
            "row 2",
            "1 answered and 1 failed",
        ],
    );
    world
        .llmjob(&format!("{line} --too-long split --retry-failed"))
        .ok();
    let rows = world.json_lines("home/out.jsonl");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| json!([row["part"], row["error"]]))),
        [1, 1, 2, 3].map(|part| json!([part, null]))
    );
}

#[test]
fn a_long_text_is_embedded_in_pieces() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.provide("ollama");
    world.write(
        "home/in.csv",
        format!("text\nshort\n{}\n", "The sea is salty. ".repeat(150)),
    );
    world
        .llmjob(&format!(
            "batch in.csv -o out.jsonl {} --on local --cpus 1 --embed text --too-long split",
            testbed("models/embed")
        ))
        .ok();
    let rows = world.json_lines("home/out.jsonl");
    assert!(
        rows.len() > 2
            && rows.iter().all(|row| row["embedding"]
                .as_array()
                .is_some_and(|vector| vector.len() == 384)),
        "{:?}",
        rows[1]["error"]
    );
}
