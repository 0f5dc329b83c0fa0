//! Each engine gives what Transformers and Sentence Transformers give for the same files, or the model is refused.
//!
//! `tests/conformance/` has the cases, and the oracle that writes the right values. `CASES=a,b` runs only those.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;

use crate::support::*;

const GGUF_ENGINES: [&str; 2] = ["llamacpp", "ollama"];
const MIN_COSINE: f64 = 0.999;

/// As `cases.py` describes it, with the oracle's values.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: String,
    base: String,
    files: serde_json::Map<String, Value>,
    /// A file of the test bed that is served in place of the folder.
    gguf: Option<String>,
    adapter: Option<String>,
    engines: Vec<String>,
    refused: std::collections::BTreeMap<String, String>,
    is_quantized: bool,
    /// Its files do not say whether vectors have length 1, and ours do.
    is_scaled: bool,
    /// By its own settings.
    is_greedy: bool,
    prompts: Vec<Answer>,
    chats: Vec<Answer>,
    texts: Vec<String>,
    vectors: Vec<Vec<f64>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Answer {
    prompt: Option<String>,
    messages: Value,
    tokens: Vec<u64>,
    /// Of the first `length` tokens, which are those that rounding cannot change.
    text: String,
    length: u64,
    has_stopped: bool,
    has_own_limit: bool,
    logprobs: Option<Vec<f64>>,
}

fn merge(into: &mut Value, changes: &Value) {
    match (into.as_object_mut(), changes.as_object()) {
        (Some(fields), Some(changes)) => {
            for (key, change) in changes {
                merge(fields.entry(key).or_insert(Value::Null), change);
            }
        }
        _ => *into = changes.clone(),
    }
}

/// Returns the path to serve.
fn build(world: &World, case: &Case) -> String {
    if let Some(gguf) = &case.gguf {
        return testbed(&format!("models/{gguf}"));
    }
    let folder = world.path(&format!("home/{}", case.name));
    let base = Path::new(&testbed("models")).join(&case.base);
    Command::new("cp").arg("-rs").arg(base).arg(&folder).ok();
    for (name, change) in &case.files {
        let path = Path::new(&folder).join(name);
        let mut json = fs::read(&path)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default();
        merge(&mut json, change);
        fs::remove_file(&path).ok();
        if !change.is_null() {
            world.write(
                &format!("home/{}/{name}", case.name),
                change.as_str().map_or(json.to_string(), String::from),
            );
        }
    }
    folder
}

/// One model on one engine, and where it differs from the oracle.
struct Comparison<'a> {
    case: &'a Case,
    engine: &'a str,
    url: String,
    differences: Vec<String>,
}

impl Comparison<'_> {
    fn post(&self, route: &str, mut request: Value) -> Value {
        request["model"] = if self.case.adapter.is_some() {
            "adapter"
        } else {
            "m"
        }
        .into();
        http::post(&self.url, route, &request).1
    }

    fn expect(&mut self, is_same: bool, what: String, reply: &Value) {
        if !is_same {
            self.differences.push(format!(
                "{} on {}: expected {what}, in {:.700}",
                self.case.name,
                self.engine,
                reply.to_string()
            ));
        }
    }

    /// A request for as many tokens as are certain, which leaves to the model what its own files settle.
    fn request(&self, expected: &Answer) -> Value {
        let mut request = match &expected.prompt {
            Some(prompt) => json!({ "prompt": prompt, "logprobs": 5 }),
            None => json!({ "messages": expected.messages, "logprobs": true, "top_logprobs": 5 }),
        };
        if !(expected.has_own_limit && expected.prompt.is_none()) {
            request["max_tokens"] =
                (expected.length.max(1) + 5 * u64::from(expected.has_stopped)).into();
        }
        if !self.case.is_greedy {
            request["temperature"] = 0.into();
        }
        request
    }

    fn compare_answer(&mut self, expected: &Answer) {
        if let (Some(prompt), true) = (&expected.prompt, self.engine != "ollama") {
            let reply = self.post("/tokenize", json!({ "prompt": prompt }));
            self.expect(
                reply["tokens"] == json!(expected.tokens),
                format!("{:?}", expected.tokens),
                &reply,
            );
        }

        let route = if expected.prompt.is_some() {
            "/v1/completions"
        } else {
            "/v1/chat/completions"
        };
        let reply = self.post(route, self.request(expected));
        let choice = &reply["choices"][0];
        // llama.cpp fails a request whose answer is only part of a character, as a random model's may be.
        let is_broken_text =
            expected.logprobs.is_none() && reply["error"].to_string().contains("Failed to parse");
        let has_same_count = reply["usage"]["prompt_tokens"] == expected.tokens.len();
        self.expect(
            has_same_count || is_broken_text,
            format!("{} prompt tokens", expected.tokens.len()),
            &reply,
        );
        // Weights of eight bits make another model, if a near one.
        if self.case.is_quantized {
            return;
        }

        if expected.length > 0 {
            let text = choice["text"]
                .as_str()
                .or(choice["message"]["content"].as_str());
            // Engines differ in whether they print a token that ends the answer.
            let is_same = text.is_some_and(|text| {
                [text, text.trim_end_matches('.')]
                    .iter()
                    .any(|text| text.trim() == expected.text.trim())
            });
            let reason = if expected.has_stopped {
                "stop"
            } else {
                "length"
            };
            self.expect(
                is_same && choice["finish_reason"] == reason,
                format!("{:?} and {reason}", expected.text),
                &reply,
            );
        }

        let Some(logprobs) = &expected.logprobs else {
            return;
        };
        let given = &choice["logprobs"];
        let mut found: Vec<f64> = match (
            given["top_logprobs"][0].as_object(),
            given["content"][0]["top_logprobs"].as_array(),
        ) {
            (Some(by_token), _) => by_token.values().filter_map(Value::as_f64).collect(),
            (_, likeliest) => likeliest
                .into_iter()
                .flatten()
                .filter_map(|token| token["logprob"].as_f64())
                .collect(),
        };
        found.sort_by(|one, other| other.total_cmp(one));
        // The trained model computes in bfloat16, and the tiny ones have three bits more.
        let tolerance = if self.case.base == "chat" { 0.25 } else { 0.04 };
        let is_near = found.len() >= 3
            && found
                .iter()
                .zip(logprobs)
                .take(3)
                .all(|(one, other)| (one - other).abs() < tolerance);
        self.expect(
            is_near,
            format!("the log-probabilities {logprobs:?}"),
            &json!(found),
        );
    }

    fn compare_other_apis(&mut self, expected: &Answer) {
        let (messages, question) = (&expected.messages, &expected.messages[0]["content"]);
        let options = json!({ "num_predict": 1 });
        for (route, request, counts) in [
            (
                "/v1/responses",
                json!({ "input": messages, "max_output_tokens": 1 }),
                ["/usage/input_tokens", ""],
            ),
            (
                "/v1/messages",
                json!({ "messages": messages, "max_tokens": 1 }),
                ["/usage/input_tokens", "/usage/cache_read_input_tokens"],
            ),
            (
                "/api/chat",
                json!({ "messages": messages, "stream": false, "options": options }),
                ["/prompt_eval_count", ""],
            ),
            (
                "/api/generate",
                json!({ "prompt": question, "stream": false, "options": options }),
                ["/prompt_eval_count", ""],
            ),
        ] {
            let reply = self.post(route, request);
            let count: u64 = counts
                .iter()
                .filter_map(|pointer| reply.pointer(pointer)?.as_u64())
                .sum();
            self.expect(
                count == expected.tokens.len() as u64,
                format!("{} prompt tokens on {route}", expected.tokens.len()),
                &reply,
            );
        }
    }

    fn compare_vectors(&mut self) {
        let case = self.case;
        let by_openai = self.post("/v1/embeddings", json!({ "input": case.texts }));
        let by_ollama = self.post("/api/embed", json!({ "input": case.texts }));
        let length = |vector: &[f64]| vector.iter().map(|value| value * value).sum::<f64>().sqrt();
        for (index, (text, expected)) in case.texts.iter().zip(&case.vectors).enumerate() {
            for (found, reply) in [
                (&by_openai["data"][index]["embedding"], &by_openai),
                (&by_ollama["embeddings"][index], &by_ollama),
            ] {
                let found = Vec::<f64>::deserialize(found).unwrap_or_default();
                let product: f64 = found
                    .iter()
                    .zip(expected)
                    .map(|(one, other)| one * other)
                    .sum();
                let cosine = product / length(&found) / length(expected);
                let ratio = length(&found)
                    / if case.is_scaled {
                        1.0
                    } else {
                        length(expected)
                    };
                let is_same = found.len() == expected.len()
                    && cosine >= MIN_COSINE
                    && (ratio - 1.0).abs() < 0.02;
                self.expect(is_same, format!("the vector of {text:?}, not cosine {cosine:.4} and {ratio:.2} of its length"), &reply["error"]);
            }
        }
    }
}

fn compare(world: &World, case: &Case, model: &str, engine: &str) -> Vec<String> {
    let mut line = format!(
        "serve m={model} --engine {engine} --context 256 --parallel 1 --port auto --detach"
    );
    line += if engine == "vllm" {
        " --on vllm"
    } else {
        " --cpus 1"
    };
    line.extend(
        case.adapter
            .iter()
            .map(|adapter| format!(" --lora adapter={adapter}")),
    );
    let started = world.llmjob(&line).outcome();
    if started.code != Some(0) {
        return vec![format!(
            "{} does not start on {engine}: {}",
            case.name, started.stderr
        )];
    }

    let mut comparison = Comparison {
        case,
        engine,
        url: started.stdout.trim().into(),
        differences: Vec::new(),
    };
    for expected in case.prompts.iter().chain(&case.chats) {
        comparison.compare_answer(expected);
    }
    match case.chats.first() {
        Some(chat) => comparison.compare_other_apis(chat),
        None => comparison.compare_vectors(),
    }
    world.llmjob("stop").ok();
    comparison.differences
}

fn check_refusals(world: &World, case: &Case, model: &str) -> Vec<String> {
    let mut differences = Vec::new();
    for (which, words) in &case.refused {
        let engines = match which.as_str() {
            "all" => vec!["llamacpp", "ollama", "vllm"],
            "gguf" => GGUF_ENGINES.into(),
            one => vec![one],
        };
        for engine in engines {
            let outcome = world
                .llmjob(&format!("serve {model} --engine {engine} --dry-run"))
                .outcome();
            if outcome.code != Some(1)
                || !outcome.stderr.contains(words)
                || !outcome.stderr.contains("hint: ")
            {
                differences.push(format!(
                    "{} is not refused on {engine} for {words:?}: {}",
                    case.name, outcome.stderr
                ));
            }
        }
    }
    differences
}

fn assert_conforms(expected: &str, engines: &[&str]) {
    let world = World::local();
    GGUF_ENGINES
        .into_iter()
        .for_each(|engine| world.provide(engine));
    world.configure(&format!(
        "[profiles.vllm]\non = 'local'\nengine-path = '{}'\nengine-arg = ['--enforce-eager']",
        testbed("vllm/bin/vllm")
    ));
    let mut cases: Vec<Case> = serde_json::from_slice(&fs::read(expected).unwrap()).unwrap();
    if let Ok(names) = std::env::var("CASES") {
        cases.retain(|case| names.split(',').any(|name| case.name.starts_with(name)));
    }
    assert!(!cases.is_empty());

    let mut differences = Vec::new();
    for case in &cases {
        assert_eq!(
            case.engines.is_empty(),
            case.chats.is_empty() && case.vectors.is_empty(),
            "{}",
            case.name
        );
        let model = build(&world, case);
        differences.extend(check_refusals(&world, case, &model));
        for engine in case
            .engines
            .iter()
            .filter(|engine| engines.contains(&engine.as_str()))
        {
            differences.extend(compare(&world, case, &model, engine));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// Runs the oracle once for all tests, and returns the file that it has written.
fn oracles_values() -> &'static str {
    static WRITTEN: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let work = format!("{}/conformance", env!("CARGO_TARGET_TMPDIR"));
        let oracle = repository("tests/conformance/oracle.py");
        if std::env::var_os("CASES").is_none() || !Path::new(&work).exists() {
            assert!(
                Command::new(testbed("vllm/bin/python"))
                    .args(["-B", &oracle, &testbed("models"), &work])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        work + "/expected.json"
    });
    &WRITTEN
}

#[test]
fn a_sample_matches_the_values_that_the_oracle_wrote() {
    let _turn = engine_turn();
    assert_conforms(&repository("tests/conformance/sample.json"), &GGUF_ENGINES);
}

#[test]
#[ignore = "scripts/test --full"]
fn every_case_matches_the_oracle_on_llamacpp_and_ollama() {
    let _turn = engine_turn();
    assert_conforms(oracles_values(), &GGUF_ENGINES);
}

#[test]
#[ignore = "scripts/test --full"]
fn every_case_matches_the_oracle_on_vllm() {
    let _turn = engine_turn();
    assert_conforms(oracles_values(), &["vllm"]);
}
