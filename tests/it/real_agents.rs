//! The real coding agents. They run only inside the Slurm cluster, which has no route out, and with an empty environment.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use crate::support::*;

const PORT: u16 = 11500;
const PROXY_PORT: u16 = 11501;
/// Beside the other tests on two cores, aider takes over two minutes to make its first request.
const START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(480);

struct Agent {
    name: &'static str,
    /// What has it do a task without a terminal.
    arguments: &'static str,
    /// The files of a user who has set it up for a hosted service, which is at `hosted.test`.
    files: &'static [(&'static str, &'static str)],
}

const CLAUDE: Agent = Agent {
    name: "claude",
    arguments: "--allowedTools Bash -p 'Edit the file'",
    files: &[
        (
            ".claude/settings.json",
            r#"{"model": "theirs", "env": {"ANTHROPIC_BASE_URL": "http://hosted.test", "CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_MODEL": "theirs"}}"#,
        ),
        (
            ".claude/.credentials.json",
            r#"{"claudeAiOauth": {"accessToken": "made-up", "expiresAt": 4102444800000, "scopes": ["user:inference", "user:profile"]}}"#,
        ),
    ],
};
const CODEX: Agent = Agent {
    name: "codex",
    arguments: "exec --skip-git-repo-check --sandbox danger-full-access 'Edit the file'",
    files: &[
        (
            ".codex/config.toml",
            "model = 'theirs'\nmodel_provider = 'hosted'\n[model_providers.hosted]\nname = 'h'\nbase_url = 'http://hosted.test/v1'\n\
             [projects.'/home/alice']\ntrust_level = 'trusted'\n",
        ),
        (
            ".codex/auth.json",
            r#"{"auth_mode": "chatgpt", "last_refresh": "2100-01-01T00:00:00Z",
                "tokens": {"id_token": "e30.e30.c2ln", "access_token": "made-up", "refresh_token": "made-up", "account_id": "a"}}"#,
        ),
    ],
};
const OPENCODE: Agent = Agent {
    name: "opencode",
    arguments: "run 'Edit the file'",
    files: &[(
        ".config/opencode/opencode.json",
        r#"{"$schema": "https://opencode.ai/config.json", "model": "openai/gpt-4o", "small_model": "openai/gpt-4o", "share": "auto",
            "provider": {"openai": {"options": {"baseURL": "http://hosted.test", "apiKey": "made-up"}}}}"#,
    )],
};
const AIDER: Agent = Agent {
    name: "aider",
    arguments: "--no-git --yes-always --message 'Edit the file' edited.txt",
    files: &[
        (
            ".aider.conf.yml",
            "model: gpt-4o\nweak-model: gpt-4o\nanalytics: true\n",
        ),
        (
            ".env",
            "OPENAI_API_BASE=http://hosted.test\nOPENAI_BASE_URL=http://hosted.test\n",
        ),
    ],
};
/// From the first two an agent fetches a package or a public list, and sends nothing of the session. The last leads nowhere.
const HARMLESS: [&str; 3] = [
    "registry.npmjs.org:443",
    "raw.githubusercontent.com:443",
    "http://127.0.0.1:1/",
];

/// A cluster on which alice has the agent's files, and `m.gguf` for the scripted engine.
fn cluster_for(agent: &Agent) -> World {
    let world = World::slurm();
    world.install(&example("stand-in"), "llama-server");
    let model = weights::Gguf::base("llama").text("tokenizer.chat_template", "{{ tools }}");
    world.write("notes/m.gguf", model.sized(4096));
    fs::copy(
        repository("tests/sdk/recorder.py"),
        world.path("notes/recorder.py"),
    )
    .unwrap();
    for (name, contents) in agent.files {
        let write = format!(
            "mkdir -p $(dirname ~/{name}); printf %s {} >~/{name}",
            shlex::try_quote(contents).unwrap()
        );
        world.on_login(&write).ok();
    }
    world
}

/// Everything that the agent sends goes through the recorder.
fn launch(world: &World, agent: &Agent, options: &str, arguments: &str) -> Command {
    let [notes, bin, agents] = [
        world.path("notes"),
        world.path("bin"),
        testbed("agents/bin"),
    ];
    let proxies = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
        .map(|name| format!("{name}=http://127.0.0.1:{PROXY_PORT}"));
    world.on_login(&format!(
        "cd; {agents}/python {notes}/recorder.py {PROXY_PORT} {PORT} {notes}/sent & trap \"kill $!\" EXIT
        env -i HOME=$HOME USER=alice PATH={bin}:{agents}:/usr/bin:/bin {} llmjob launch {} {notes}/m.gguf --on slurm --port {PORT} \
            --keep-env no_proxy --keep-env NO_PROXY --gpus 1 --mem 1G --env NOTES={notes} {options} -- {arguments}",
        proxies.join(" "),
        agent.name,
    ))
}

fn lines_of(world: &World, note: &str) -> Vec<Value> {
    Vec::from_iter(
        world
            .notes(note)
            .iter()
            .map(|line| serde_json::from_str(line).unwrap()),
    )
}

/// Returns the route and the body of each request that it made of the model.
fn edits_a_file_across_a_killed_engine_and_a_renewal(agent: &Agent) -> Vec<(String, Value)> {
    let world = cluster_for(agent);
    let Outcome {
        code,
        stdout,
        stderr,
    } = std::thread::scope(|scope| {
        let session = scope
            .spawn(|| launch(&world, agent, "--env CODER=1 --time 40s", agent.arguments).outcome());
        let is_renewed = || {
            let status = world.on_login("llmjob status --json").outcome().stdout;
            let status: Value = serde_json::from_str(&status).unwrap_or_default();
            status["jobs"][0]["state"] == "ended" && status["jobs"][1]["ready_at"].is_string()
        };
        let waited = catch_unwind(AssertUnwindSafe(|| {
            let has_called = || session.is_finished() || !world.notes("waiting").is_empty();
            wait_within(START_TIMEOUT, "its second call", || {
                has_called().then_some(())
            });
            wait_until("a renewal", || session.is_finished() || is_renewed());
        }));
        // The session would not end without this, even if the test has failed.
        world.write("notes/go", "");
        waited.unwrap();
        session.join().unwrap()
    });
    assert_eq!(code, Some(0), "{stdout}{stderr}");
    assert_eq!(
        world.on_login("cat ~/edited.txt").outcome().stdout,
        "one\ntwo\n",
        "{stdout}{stderr}"
    );
    assert!(!world.notes("died").is_empty());
    world.assert_released();
    for (name, contents) in agent.files {
        assert_eq!(
            world.on_login(&format!("cat ~/{name}")).ok(),
            contents.trim_end()
        );
    }

    let (ours, elsewhere): (Vec<_>, Vec<_>) = lines_of(&world, "sent")
        .into_iter()
        .partition(|sent| sent["is_ours"] == true);
    let is_harmless = |sent: &Value| {
        HARMLESS
            .iter()
            .any(|start| sent["path"].as_str().unwrap().starts_with(start))
    };
    assert!(elsewhere.iter().all(is_harmless), "{elsewhere:?}");
    println!(
        "{} also asked for {:?}",
        agent.name,
        Vec::from_iter(elsewhere.iter().map(|sent| &sent["path"]))
    );
    let request = |sent: &Value| {
        Some((
            sent["path"].as_str()?.to_owned(),
            serde_json::from_str(sent["body"].as_str()?).ok()?,
        ))
    };
    let requests: Vec<(String, Value)> = ours.iter().filter_map(request).collect();
    assert!(
        !requests.is_empty() && requests.iter().all(|(_, body)| body["model"] == "m"),
        "{ours:?}"
    );
    requests
}

/// Saves the model as `m`, with a template that takes tools.
fn world_with_long_context() -> World {
    let world = World::local();
    world.provide("llamacpp");
    world.provide("ollama");
    // As Qwen3.5's is reported to, it refuses a system message after the first.
    let refusal = "{%- for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}";
    let template = fs::read_to_string(repository("tests/fixtures/tools.jinja")).unwrap();
    world.write("home/chat.jinja", format!("{refusal}{template}"));
    let mut python = world.command(testbed("vllm/bin/python"));
    python
        .args([
            &repository("tests/conformance/long_context.py"),
            &testbed("models/chat"),
            "chat.jinja",
            "m",
        ])
        .ok();
    world
}

/// llama.cpp must come before Ollama, which gets its conversion.
fn serve_long_context(world: &mut World, engine: &str) -> String {
    let mut _registry = None;
    let model = match engine {
        "ollama" => {
            let weights = fs::read(world.status()["models"][0]["path"].as_str().unwrap()).unwrap();
            let template = fs::read(repository("tests/fixtures/tools.gotmpl")).unwrap();
            let layers = [("model", &weights[..]), ("template", &template)];
            _registry
                .insert(hub::Hub::serving(world))
                .ollama_model("long", "f16", &layers);
            "ollama:long:f16 --env OLLAMA_DEBUG=1"
        }
        "vllm" => {
            world.configure(&format!(
                "[profiles.local]\nengine-path = '{}'",
                testbed("vllm/bin/vllm")
            ));
            "./m --engine-arg=--enforce-eager --engine-arg=--tool-call-parser=hermes"
        }
        _ => "./m",
    };
    world.serve_models(&format!(
        "m={model} --on local --engine {engine} --context 30720 --parallel 1"
    ))
}

/// Ollama tells of its cache only in its log, which is waited for.
fn cached_by_ollama(world: &World, earlier_requests: usize) -> u64 {
    let cached = wait_for("Ollama's line", || {
        cache_lines(world).get(earlier_requests).cloned()
    });
    cached
        .split_once(" used=")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn cache_lines(world: &World) -> Vec<String> {
    let log = world.llmjob("logs").ok();
    log.lines()
        .filter(|line| line.contains("loading cache slot"))
        .map(String::from)
        .collect()
}

/// The tokens of a request's prompt, and those of them that were cached.
fn replay(world: &World, route: &str, request: &Value) -> (u64, u64) {
    let status = world.status();
    let url = status["url"].as_str().unwrap();
    let logged = (status["models"][0]["engine"] == "ollama").then(|| cache_lines(world).len());
    let mut request = request.clone();
    request["stream"] = false.into();
    request.as_object_mut().unwrap().remove("stream_options");
    request[if route == "/v1/responses" {
        "max_output_tokens"
    } else {
        "max_tokens"
    }] = 1.into();
    let (status, reply) = http::post(url, route, &request);
    assert_eq!(status, 200, "{route}: {reply}");
    let count = |pointer: &str| reply["usage"].pointer(pointer)?.as_u64();
    let beside_input = count("/cache_read_input_tokens");
    let tokens =
        count("/prompt_tokens").or(count("/input_tokens")).unwrap() + beside_input.unwrap_or(0);
    let told = beside_input
        .or(count("/prompt_tokens_details/cached_tokens"))
        .or(count("/input_tokens_details/cached_tokens"));
    (
        tokens,
        logged.map_or(told.unwrap_or(0), |earlier| {
            cached_by_ollama(world, earlier)
        }),
    )
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_each_agent_edits_a_file_and_its_requests_find_their_cache_on_each_engine() {
    let sessions = std::thread::scope(|scope| {
        let start = |agent: &'static Agent| {
            scope.spawn(move || {
                (
                    agent.name,
                    edits_a_file_across_a_killed_engine_and_a_renewal(agent),
                )
            })
        };
        [&CLAUDE, &CODEX, &OPENCODE, &AIDER]
            .map(start)
            .map(|session| session.join().unwrap())
    });
    let _turn = engine_turn();
    let mut world = world_with_long_context();
    for engine in ["llamacpp", "ollama", "vllm"] {
        let url = serve_long_context(&mut world, engine);
        for (agent, requests) in &sessions {
            let mut earlier = None;
            for (route, request) in requests {
                let (tokens, cached) = replay(&world, route, request);
                println!("{agent} on {engine}: {cached} of {tokens} tokens were cached");
                // One without tools is an errand on the side, such as for a title.
                if request["tools"][0].is_object()
                    && let Some(earlier) = earlier.replace(tokens)
                {
                    assert!(
                        cached >= earlier * 95 / 100,
                        "{agent} on {engine}: {cached} of {earlier}"
                    );
                }
            }
        }
        assert_new_session_finds_the_cache(&world, &sessions[0].1[0]);
        assert_long_requests_get_the_room_or_the_reason(&url);
        world.llmjob("stop").ok();
    }
}

fn assert_new_session_finds_the_cache(world: &World, (route, of_claude): &(String, Value)) {
    replay(world, route, of_claude);
    let mut later = of_claude.clone();
    let attribution = later["system"][0]["text"].as_str().unwrap();
    assert_has(attribution, &["cc_version="]);
    later["system"][0]["text"] = attribution.replace("cc_version=", "cc_version=9").into();
    let (tokens, cached) = replay(world, route, &later);
    assert!(cached >= tokens * 95 / 100, "{cached} of {tokens}");
}

fn assert_long_requests_get_the_room_or_the_reason(url: &str) {
    let turns = |tokens: usize| json!([{ "role": "user", "content": " a".repeat(tokens) }]);
    let (status, reply) = http::chat(
        url,
        json!({ "messages": turns(30_690), "max_tokens": 32_000 }),
    );
    assert_eq!(
        (status, &reply["choices"][0]["finish_reason"]),
        (200, &json!("length")),
        "{reply}"
    );
    for route in ["/v1/chat/completions", "/v1/messages"] {
        let (status, reply) = http::post(
            url,
            route,
            &json!({ "messages": turns(31_000), "max_tokens": 32_000, "stream": true }),
        );
        assert_eq!(
            (status, &reply["error"]["code"]),
            (400, &json!("context_length_exceeded")),
            "{reply}"
        );
        assert_has(&reply.to_string(), &["prompt is too long", "--context"]);
    }
    let events = http::events(http::open(
        url,
        "/v1/responses",
        &json!({ "input": turns(31_000), "stream": true }),
    ));
    assert_eq!(
        events.last().unwrap()["response"]["error"]["code"],
        "context_length_exceeded"
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_an_agent_compacts_its_history_when_the_prompt_is_too_long() {
    for agent in [CLAUDE, CODEX, OPENCODE] {
        let world = cluster_for(&agent);
        let mut outcome = launch(&world, &agent, "--env CODER=full", agent.arguments).outcome();
        // Codex ends that turn, and compacts before the next.
        if agent.name == "codex" {
            assert_has(&outcome.stderr, &["ran out of room"]);
            outcome = launch(
                &world,
                &agent,
                "--env CODER=full",
                "exec --skip-git-repo-check resume --last 'Go on'",
            )
            .outcome();
        }
        let asks_for_summary = |request: &Value| {
            request["messages"]
                .as_array()
                .unwrap()
                .last()
                .unwrap()
                .to_string()
                .contains("summary")
        };
        let said = format!("{}: {}{}", agent.name, outcome.stdout, outcome.stderr);
        assert!(
            !world.notes("refused").is_empty()
                && lines_of(&world, "asked").iter().any(asks_for_summary),
            "{said}"
        );
    }
}
