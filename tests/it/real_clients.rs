//! The usual clients, unchanged and set up only by `llmjob env`, against each real engine.

use crate::support::*;

fn every_client_works(engine: &str) {
    let mut world = World::local();
    let _turn = engine_turn();
    world.serve_capable(engine);
    let variables = world.llmjob("env --json").json();
    let client = |program: &str| {
        let mut command = world.command(testbed(program));
        for (name, value) in variables.as_object().unwrap() {
            command.env(name, value.as_str().unwrap());
        }
        command
            .env("ENGINE", engine)
            .env("TOKENIZER", testbed("models/chat"))
            .env("NODE_PATH", testbed("clients/node/node_modules"));
        command
    };
    let ollama = |line: &str| {
        let mut command = client("ollama/bin/ollama");
        command.args(shlex::split(line).unwrap());
        command
    };
    assert_has(&ollama("list").ok(), &["chat ", "embed ", " MB "]);
    assert_has(&ollama("ps").ok(), &["chat ", "100% CPU", " 1024 "]);
    assert_has(
        &ollama("show CHAT:latest").ok(),
        &["architecture", "completion", "tools"],
    );
    assert_has(&ollama("run embed sea").ok(), &["[", ","]);
    let answer = ollama("run chat --think=false --format json 'Give {} in JSON'").ok();
    assert!(answer.contains('{'), "{answer}");
    assert_has(&ollama("pull other").outcome().stderr, &["llmjob set"]);
    assert_has(&ollama("stop chat").outcome().stderr, &["llmjob stop"]);

    client("clients/bin/node")
        .arg(repository("tests/sdk/clients/node.cjs"))
        .ok();
    for name in [
        "openai_sdk",
        "anthropic_sdk",
        "ollama_package",
        "frameworks",
        "evaluations",
    ] {
        let script = repository(&format!("tests/sdk/clients/{name}.py"));
        client("clients/bin/python").arg("-B").arg(script).ok();
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn on_llamacpp() {
    every_client_works("llamacpp");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_ollama() {
    every_client_works("ollama");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_vllm() {
    every_client_works("vllm");
}
