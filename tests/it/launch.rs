//! `launch`, with scripts in place of the agents. `real_agents` has the real ones.

use crate::support::*;

/// It answers as `llama-server` would for a model with this template.
fn with_model(template: &str) -> World {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    let numbers = [
        ("block_count", 32),
        ("embedding_length", 4096),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 8),
        ("context_length", 262_144),
    ];
    let model = weights::Gguf::of("llama").text("tokenizer.chat_template", template);
    let model = numbers.into_iter().fold(model, |model, (key, number)| {
        model.number(&format!("llama.{key}"), number)
    });
    world.write("home/m.gguf", model.sized(4096));
    world
}

#[test]
fn an_agent_gets_a_long_context_and_no_way_to_a_hosted_service() {
    let mut world = with_model("{{ tools }}");
    world.with_gpus("nvidia", "gpus = 1\ngpu-memory = '40G'\nidle = '5m'");
    for name in [
        "ANTHROPIC_API_KEY",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_MANTLE",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
    ] {
        world.set(name, "hosted");
    }
    write_script(world.path("bin/claude"), "env; echo \"$@\"; exit 7");
    let Outcome {
        code,
        stdout,
        stderr,
    } = world
        .llmjob("launch claude m.gguf -- -p 'Fix it'")
        .outcome();
    assert_eq!(code, Some(7), "{stderr}");
    assert_has(&stderr, &["--for 8h --idle 5m"]);
    assert_has(
        &stdout,
        &[
            "ANTHROPIC_DEFAULT_HAIKU_MODEL=m\n",
            "ANTHROPIC_BASE_URL=http://127.0.0.1:",
            "-p Fix it\n",
        ],
    );
    assert!(!stdout.contains("hosted"), "{stdout}");
    let (_, context) = stdout
        .split_once("CLAUDE_CODE_MAX_CONTEXT_TOKENS=")
        .unwrap();
    assert!(
        context.lines().next().unwrap().parse::<u32>().unwrap() >= 131_072,
        "{stdout}"
    );
    world.assert_ended("stopped");
}

#[test]
fn a_missing_agent_and_a_model_without_tools_are_refused_before_any_job() {
    let world = with_model("{{ messages }}");
    world
        .llmjob("launch codex m.gguf")
        .fails(1, &["npm install -g @openai/codex"]);
    for agent in ["codex", "aider"] {
        write_script(world.path(&format!("bin/{agent}")), "echo \"$1\"");
    }
    world
        .llmjob("launch codex m.gguf")
        .fails(1, &["m takes no tools", "qwen3-coder"]);
    assert_eq!(world.status()["jobs"], json!([]));
    assert_eq!(world.llmjob("launch aider m.gguf").ok(), "--model=openai/m");
}

#[test]
fn a_running_endpoint_is_left_running_and_its_end_ends_the_agent() {
    let world = World::local();
    world.serve("n");
    write_script(world.path("bin/aider"), "echo \"$1\"");
    assert_eq!(world.llmjob("launch aider").ok(), "--model=openai/m");
    assert_eq!(
        world.llmjob("launch aider --endpoint m --model n").ok(),
        "--model=openai/n"
    );
    world
        .llmjob("launch aider --endpoint m --for 1h")
        .fails(2, &["keeps its own options"]);

    write_script(world.path("bin/codex"), "echo working >&2; exec sleep 600");
    let mut launch = world.spawn("launch codex");
    wait_until("the agent", || launch.stderr().contains("working"));
    world.llmjob("stop").ok();
    launch.exits(1, &["the endpoint ended before"]);
    world.assert_released();
}

#[test]
fn the_agent_has_the_terminal_and_ctrl_c_to_itself() {
    let world = World::local();
    let script =
        "trap 'echo interrupted' INT; echo begun; until read -r line; do :; done; echo finished";
    write_script(world.path("bin/aider"), script);
    let mut terminal = world.on_terminal(&format!("launch aider {}", world.stand_in("")));
    terminal.expect("begun");
    terminal.type_in("\x03");
    terminal.expect("interrupted");
    world.kill("-9", |line| line.starts_with("stand-in --port"));
    wait_until("another engine", || world.notes("pids").len() == 2);
    http::assert_answers(world.wait_for("ready")["url"].as_str().unwrap());
    terminal.type_in("\n");
    assert_eq!(terminal.exit_code(), Some(0));

    let screen = terminal.screen();
    assert_has(screen.split_once("begun").unwrap().0, &["http://127.0.0.1"]);
    let (during, after) = screen
        .split_once("begun")
        .unwrap()
        .1
        .split_once("finished")
        .unwrap();
    assert_eq!(during.replace("^C", "").trim(), "interrupted");
    assert_has(after, &["loading", "ready", "ended"]);
    world.assert_ended("stopped");
}
