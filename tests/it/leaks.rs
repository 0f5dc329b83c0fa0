//! Prompts, keys and files reach nobody for whom they were not meant, and no process is left behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

const PRINT_VARIABLES: &str =
    "echo $OPENAI_BASE_URL $OPENAI_API_KEY $ANTHROPIC_BASE_URL $ANTHROPIC_API_KEY $OLLAMA_HOST";

fn mode(world: &World, name: &str) -> u32 {
    fs::metadata(world.path(name)).unwrap().permissions().mode() & 0o777
}

fn chmod(world: &World, name: &str, mode: u32) {
    fs::set_permissions(world.path(name), fs::Permissions::from_mode(mode)).unwrap();
}

fn status_with_key(url: &str, key: &str) -> u16 {
    let bearer = format!("Bearer {key}");
    http::send("GET", url, "/v1/models", &[("authorization", &bearer)], b"")
        .status()
        .as_u16()
}

#[test]
fn an_eval_of_env_that_fails_says_so_and_leads_every_client_nowhere() {
    let world = World::local();
    world.serve("--name lab");
    world.llmjob("stop lab").ok();
    for (arguments, quote) in [
        ("lab", "\""),
        ("lab", ""),
        ("lba", "\""),
        ("lab --no-such-flag", "\""),
    ] {
        let script =
            format!("eval {quote}$({LLMJOB} env {arguments}){quote}; echo $?; {PRINT_VARIABLES}");
        let printed = world
            .command("sh")
            .args(["-c", &script])
            .env("OPENAI_API_KEY", "hosted")
            .ok();
        assert_eq!(
            printed,
            "1\nhttp://127.0.0.1:1/v1 no-endpoint http://127.0.0.1:1 no-endpoint http://127.0.0.1:1"
        );
    }
    world.llmjob("env lab --json").fails(1, &["lab is ended"]);
}

#[test]
fn run_overrides_a_hosted_services_variables_unless_they_are_kept() {
    let world = World::local();
    let seen = |options: &str| {
        let mut run = world.llmjob(&format!(
            "run {} -- sh -c '{PRINT_VARIABLES}'",
            world.stand_in(options)
        ));
        run.env("ANTHROPIC_API_KEY", "hosted-key")
            .env("ANTHROPIC_BASE_URL", "https://hosted.invalid")
            .ok()
    };
    assert!(!seen("").contains("hosted"));
    let kept = seen("--keep-env ANTHROPIC_API_KEY --keep-env ANTHROPIC_BASE_URL");
    assert!(
        kept.starts_with("http://127.0.0.1:")
            && kept.contains(" https://hosted.invalid hosted-key "),
        "{kept}"
    );
}

#[test]
fn run_leaves_no_process_that_ignores_term_or_has_lost_its_parent() {
    let world = World::local();
    write_script(
        world.path("bin/stubborn"),
        "trap '' TERM; touch started; exec sleep 600",
    );
    let mut run = world.spawn(&format!(
        "run {} -- sh -c '(setsid stubborn &); stubborn & wait'",
        world.stand_in("")
    ));
    wait_until("the command to start", || {
        fs::exists(world.path("home/started")).unwrap()
    });
    run.signal(Signal::TERM);
    wait_for("llmjob to exit", || run.child.try_wait().unwrap());
    assert_eq!(world.processes(), []);

    fs::remove_file(world.path("home/started")).unwrap();
    let killed = world.spawn(&format!(
        "run {} -- sh -c 'stubborn & wait'",
        world.stand_in("--linger 1s")
    ));
    wait_until("the command to start", || {
        fs::exists(world.path("home/started")).unwrap()
    });
    killed.signal(Signal::KILL);
    world.assert_released();
    world.wait_for("ended");

    let finished = world
        .llmjob(&format!(
            "run {} -- sh -c '(sleep 600 >/dev/null 2>&1 &); exit 7'",
            world.stand_in("")
        ))
        .outcome();
    assert_eq!(finished.code, Some(7));
    world.assert_released();
}

#[test]
fn a_table_is_no_more_readable_than_its_input_or_than_it_was() {
    let world = World::local();
    world.serve("");
    let run = |output: &str, more: &str| {
        world
            .llmjob(&format!(
                "batch in.csv -o {output} --endpoint m --prompt 'say {{text}}' {more}"
            ))
            .ok()
    };
    world.write("home/in.csv", "text\na\nb\n");
    chmod(&world, "home/in.csv", 0o644);
    run("open.csv", "--limit 1");
    chmod(&world, "home/open.csv", 0o600);
    run("open.csv", "");
    assert_eq!(mode(&world, "home/open.csv"), 0o600);

    world.write("home/prompt.txt", "say {text}");
    chmod(&world, "home/prompt.txt", 0o600);
    world
        .llmjob("batch in.csv -o asked.csv --endpoint m --prompt-file prompt.txt")
        .ok();
    assert_eq!(mode(&world, "home/asked.csv.about.json"), 0o600);

    chmod(&world, "home/in.csv", 0o600);
    run("out.csv", "");
    world.llmjob("status --html report.html").ok();
    for name in [
        "out.csv",
        "out.csv.results.jsonl",
        "out.csv.about.json",
        "report.html",
    ] {
        assert_eq!(mode(&world, &format!("home/{name}")), 0o600, "{name}");
    }
}

#[test]
fn on_slurm_a_private_model_stays_private_when_it_is_pushed() {
    let world = World::slurm();
    world.write("home/m.gguf", weights::gguf(4096));
    chmod(&world, "home/m.gguf", 0o600);
    let path = world.llmjob("models push ./m.gguf --on cluster").ok();
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn an_output_is_as_private_as_an_attachment_or_as_the_file_on_standard_input() {
    let world = World::local();
    world.serve("");
    world.write("home/private.jsonl", r#"{"file": "private.jsonl"}"#);
    world.write("home/open.csv", "file\nprivate.jsonl\n");
    chmod(&world, "home/private.jsonl", 0o600);
    let asking = "--endpoint m --prompt 'say {file}'";
    let script = format!(
        "{LLMJOB} batch - -o piped.csv {asking} <private.jsonl; {LLMJOB} batch open.csv -o attached.csv {asking} --attach file"
    );
    world.command("sh").args(["-c", &script]).outcome();
    for name in ["piped.csv", "attached.csv", "attached.csv.results.jsonl"] {
        assert_eq!(mode(&world, &format!("home/{name}")), 0o600, "{name}");
    }
}

#[test]
fn a_private_repository_is_downloaded_for_its_owner_alone() {
    let mut world = World::local();
    let hub = hub::Hub::serving(&mut world);
    world.set("HF_TOKEN", "secret");
    let cases = [
        ("open", Some(false), 0o644),
        ("closed", Some(true), 0o600),
        ("untold", None, 0o600),
    ];
    for (size, (name, is_private, expected)) in (4096..).zip(cases) {
        hub.repository(
            &format!("lab/{name}"),
            &[("m-Q4_K_M.gguf", &weights::gguf(size))],
        );
        if let Some(is_private) = is_private {
            let described = json!({ "sha": "0".repeat(40), "private": is_private });
            hub.put(
                &format!("/api/models/lab/{name}/revision/main"),
                described.to_string(),
            );
        }
        let path = world
            .llmjob(&format!("models pull hf:lab/{name} --on local"))
            .ok();
        assert_eq!(
            fs::metadata(path).unwrap().permissions().mode() & 0o777,
            expected,
            "{name}"
        );
    }
}

#[test]
fn an_endpoints_error_quotes_nothing_that_an_earlier_run_of_its_engine_printed() {
    let world = World::local();
    let script =
        "cd ~; [ -e ran ] && echo BROKEN && exit 1; touch ran; stand-in --port $1; echo SECRET";
    write_script(world.path("bin/engine"), script);
    let url = world.serve_models("m --on local --gpus 0 --command 'engine {port}'");
    http::chat(&url, json!({ "crash": true }));
    world.assert_ended("failed");
    let status = world.llmjob("status").ok();
    assert!(
        status.contains("BROKEN") && !status.contains("SECRET"),
        "{status}"
    );
    assert_has(&world.llmjob("logs").ok(), &["SECRET"]);
}

#[test]
fn a_port_off_loopback_serves_https_unless_that_is_waived() {
    let world = World::local();
    let url_with = |options: &str| {
        // In a network of its own, every address is still only this test's.
        let serve = format!(
            "{LLMJOB} serve --detach {}",
            world.stand_in(&format!("--bind 0.0.0.0 {options}"))
        );
        let script = format!("ip link set lo up; {serve} && {LLMJOB} stop");
        world
            .command("unshare")
            .args(["-Urn", "sh", "-c", &script])
            .ok()
    };
    assert!(url_with("").starts_with("https://"));
    assert!(url_with("--tls=false").starts_with("http://"));
    assert_has(&world.llmjob("status").ok(), &["--tls=false"]);
}

#[test]
fn without_namespaces_an_engine_listens_on_a_socket_or_is_refused() {
    let world = World::local();
    world.write("home/m.gguf", weights::gguf(4096));
    world.save_model("tuned", json!({}), Some("{{ messages }}"));
    for program in ["llama-server", "ollama", "vllm"] {
        world.install(&example("stand-in"), program);
    }
    let ports_while_serving = |options: &str| {
        // These limits and ports are those of the namespaces that are made here.
        let confine = "ip link set lo up; echo 0 >/proc/sys/user/max_user_namespaces";
        let serve = format!("{LLMJOB} serve {options} --on local --port 7000 --detach >/dev/null");
        let script =
            format!("{confine}; {serve} && ss -ltnH | grep -vc :7000; {LLMJOB} stop --all");
        world
            .command("unshare")
            .args(["-Urn", "sh", "-c", &script])
            .outcome()
    };
    for options in ["./m.gguf --engine llamacpp", "./tuned --engine vllm"] {
        let Outcome { stdout, stderr, .. } = ports_while_serving(options);
        assert_eq!(stdout, "0\n", "{options}: {stderr}");
    }
    assert_has(
        &ports_while_serving("./m.gguf --engine ollama").stderr,
        &["could reach this engine", "--no-isolate"],
    );
    assert_eq!(
        ports_while_serving("./m.gguf --engine ollama --no-isolate").stdout,
        "1\n"
    );
}

#[test]
fn real_ollama_converts_a_private_model_only_in_a_private_network() {
    let mut world = World::local();
    world.provide("ollama");
    let hub = hub::Hub::serving(&mut world);
    let files = [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ]
    .map(|name| {
        (
            name,
            fs::read(testbed(&format!("models/chat/{name}"))).unwrap(),
        )
    });
    hub.repository(
        "lab/m",
        &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
    );
    hub.put(
        "/api/models/lab/m/revision/main",
        json!({ "sha": "0".repeat(40), "private": true }).to_string(),
    );
    world.llmjob("models pull hf:lab/m --on local").ok();

    // These limits are those of the namespaces that are made here.
    let script = format!(
        "ip link set lo up; echo 0 >/proc/sys/user/max_user_namespaces; {LLMJOB} serve hf:lab/m --engine ollama --on local"
    );
    world
        .command("unshare")
        .args(["-Urn", "sh", "-c", &script])
        .fails(1, &["while it is converted", "--no-isolate"]);
}

#[test]
fn a_key_opens_a_later_endpoint_only_if_that_is_given_the_name() {
    let world = World::local();
    world.serve("");
    let key = world.llmjob("keys add bob").ok();
    world.llmjob("stop").ok();
    assert_eq!(status_with_key(&world.serve(""), &key), 401);

    let key = world.llmjob("keys add bob").ok();
    world.llmjob("stop").ok();
    assert_eq!(status_with_key(&world.serve("--name m"), &key), 200);
}

#[test]
fn on_slurm_a_key_that_is_removed_while_unattended_stays_removed() {
    let world = World::slurm();
    world.serve("--name lab");
    let key = world.llmjob("keys add bob").ok();
    world.llmjob("stop").ok();

    let url = world.serve("--name lab --unattended --time 10m");
    if status_with_key(&url, &key) == 200 {
        world.llmjob("keys rm bob").ok();
    }
    world.llmjob("stop").ok();
    assert_eq!(status_with_key(&world.serve("--name lab"), &key), 401);
}

#[test]
fn a_variable_that_is_only_named_reaches_the_engine_and_no_command_line() {
    let world = World::local();
    let serve = format!(
        "serve --detach {}",
        world.stand_in("--env TOKEN --model-option m.env=OTHER")
    );
    assert_has(
        &world.llmjob(&serve).outcome().stderr,
        &["no variable TOKEN"],
    );

    let url = world
        .llmjob(&serve)
        .env("TOKEN", "s3cret")
        .env("OTHER", "s3cond")
        .ok();
    assert_has(
        &http::engine_has(&url, "env"),
        &[" TOKEN=s3cret ", " OTHER=s3cond "],
    );
    let shown = format!("{:?} {}", world.processes(), world.llmjob("status").ok());
    assert!(!shown.contains("s3c"), "{shown}");
}

#[test]
fn run_turns_off_the_switches_that_send_claude_code_to_a_cloud() {
    let world = World::local();
    let print =
        "echo $CLAUDE_CODE_USE_BEDROCK $CLAUDE_CODE_USE_VERTEX ${CLAUDE_CODE_USE_FOUNDRY-unset}";
    let mut run = world.llmjob(&format!("run {} -- sh -c '{print}'", world.stand_in("")));
    run.env("CLAUDE_CODE_USE_BEDROCK", "1")
        .env("CLAUDE_CODE_USE_VERTEX", "true");
    assert_eq!(run.ok(), "0 0 unset");
}
