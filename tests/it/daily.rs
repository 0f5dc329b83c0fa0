//! `chat`, `restart`, `--on-ready`, and commands that name no model.

use std::fs::File;

use crate::support::*;

fn piped(world: &World, line: &str, input: impl AsRef<[u8]>) -> (Option<i32>, String, String) {
    world.write("question", input);
    let output = world
        .llmjob(line)
        .stdin(File::open(world.path("question")).unwrap())
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), stdout, stderr)
}

#[test]
fn chat_answers_a_pipe_and_fails_if_the_answer_is_not_whole() {
    let world = World::local();
    world.llmjob("chat").fails(1, &["llmjob serve"]);
    world.serve("");
    let (code, answer, _) = piped(&world, "chat", "Hi\n");
    assert_eq!((code, answer), (Some(0), http::counting(8) + "\n"));
    for (input, expected, words) in [
        ("\u{feff}{\"max_tokens\": 2}", 1, "cut short"),
        (r#"{"status": 400}"#, 1, "as asked"),
        (" \n", 2, "is empty"),
    ] {
        let (code, _, errors) = piped(&world, "chat", input);
        assert_eq!(code, Some(expected), "{errors}");
        assert_has(&errors, &[words, "hint: "]);
    }
    assert_has(&piped(&world, "chat --model n", "Hi").2, &["unknown model"]);
}

#[test]
fn chat_edits_lines_remembers_its_turns_and_outlasts_an_interrupted_answer() {
    let world = World::local();
    world.serve("");
    let mut terminal = world.on_terminal("chat");
    let mut at_prompt = |after: &str, keys: &str| {
        wait_until(after, || {
            terminal
                .screen()
                .rsplit_once(after)
                .is_some_and(|(_, rest)| rest.contains("> "))
        });
        terminal.type_in(keys);
    };
    // The stand-in reads its fields from the chat's first message. Ctrl-A goes to the line's start.
    at_prompt(
        "Ctrl-D",
        "\"field\": \"content\", \"temperature\": 1, \"seed\": 5}\x01{\r",
    );
    at_prompt(" 7:5", "Again\r");
    wait_until("the same seed", || {
        terminal
            .screen()
            .rsplit_once("Again")
            .is_some_and(|(_, rest)| rest.contains(" 7:5") && rest.contains("> "))
    });
    terminal.type_in("/new\r");
    // The opening line names that command too.
    wait_until("a new chat", || {
        let screen = terminal.screen();
        let latest = screen.rsplit("Again").next().unwrap();
        latest
            .rsplit_once("/new")
            .is_some_and(|(_, rest)| rest.contains("> "))
    });
    terminal.type_in("{\"max_tokens\": 100000, \"pace_ms\": 10}\r");
    terminal.expect(" 20 21");
    terminal.type_in("\x03");
    wait_until("the prompt", || {
        terminal
            .screen()
            .rsplit_once(" 20 21")
            .is_some_and(|(_, rest)| rest.contains("> "))
    });
    wait_until("the engine to hear of it", || {
        !world.notes("left").is_empty()
    });
    terminal.type_in("\x04");
    assert_eq!(terminal.exit_code(), Some(0));
}

fn assert_restarts(world: &World, options: &str) {
    let url = world.serve(&format!(
        "--for 1h --on-ready 'echo $OPENAI_BASE_URL $LLMJOB_MODEL >>{}' {options}",
        world.path("notes/ready")
    ));
    wait_until("its command", || {
        world.notes("ready") == [format!("{url} m")]
    });
    let key = world.llmjob("keys add bob").ok();
    world.llmjob("set --add n").ok();
    let before = world.llmjob("env").ok();
    assert_has(&before, &["LLMJOB_MODEL=m\n"]);
    assert_eq!(world.llmjob("restart").ok(), url);
    world.llmjob("stop").ok();
    world.assert_ended("stopped");

    assert_eq!(world.llmjob("restart --detach").ok(), url);
    assert_eq!(world.llmjob("env").ok(), before);
    let body = http::request(json!({ "model": "n" })).to_string();
    let answer = http::send(
        "POST",
        &url,
        "/v1/chat/completions",
        &[("x-api-key", &key), ("content-type", "application/json")],
        body.as_bytes(),
    );
    assert_eq!(answer.status(), 200);
    assert_has(&world.llmjob("keys ls").ok(), &["bob"]);
    wait_until("its command again", || world.notes("ready").len() == 2);
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn restart_brings_back_the_url_the_keys_and_the_models() {
    assert_restarts(&World::local(), "");
}

#[test]
fn on_slurm_restart_brings_back_an_unattended_endpoint_too() {
    assert_restarts(&World::slurm(), "--unattended");
}

#[test]
fn a_relative_path_means_the_file_in_the_folder_where_it_was_typed() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    let from = |folder: &str, line: &str| {
        let mut command = world.llmjob(line);
        command.current_dir(world.path(&format!("home/{folder}")));
        command
    };
    for folder in ["one", "two"] {
        world.write(&format!("home/{folder}/m.gguf"), weights::gguf(4096));
    }
    let serve = "serve ./m.gguf --on local --port auto --detach --for 1h";
    from("one", serve).ok();
    from("two", serve).fails(1, &["other models"]);
    world.kill_supervisor();
    from("two", "attach --detach").ok();
    from("two", "set --add n=./m.gguf").ok();
    from("one", "set --add o=./m.gguf").ok();
    world.llmjob("wait").ok();
    for (model, folder) in ["one", "two", "one"].into_iter().enumerate() {
        let path = world.status()["models"][model]["path"].take();
        assert_eq!(path, world.path(&format!("home/{folder}/m.gguf")));
    }

    world.llmjob("stop").ok();
    std::fs::rename(world.path("home/one"), world.path("home/moved")).unwrap();
    from("two", "restart --detach").fails(1, &["starts at", "home/one"]);
}

#[test]
fn restart_finds_a_relative_path_from_any_folder() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write("home/m.gguf", weights::gguf(4096));
    let url = world.serve_models("./m.gguf");
    world.llmjob("stop").ok();
    world
        .llmjob("restart m --detach")
        .current_dir(world.path("bin"))
        .ok();
    http::assert_answers(&url);
}

#[test]
fn on_ready_runs_once_and_its_failure_is_a_warning() {
    let world = World::local();
    let line = format!(
        "--on-ready 'echo ran | tee -a {}; exit 3'",
        world.path("notes/ready")
    );
    let serve = world.spawn(&format!("serve {}", world.stand_in(&line)));
    wait_until("the warning", || {
        serve
            .stderr()
            .contains("--on-ready failed, with exit status: 3")
    });
    world.kill_supervisor();
    http::assert_answers(&world.llmjob("attach --detach").ok());
    assert_eq!(world.notes("ready"), ["ran"]);
}

#[test]
fn the_bell_rings_only_after_a_long_wait() {
    for (waited, bells) in [(0, 0), (70, 1)] {
        let mut world = World::local();
        world.set("LD_PRELOAD", &world.preload("clock"));
        world.set("CLOCK_SKIP", &world.path("notes/skip"));
        let script = "while [ ! -e $NOTES/go ]; do sleep 0.1; done; exec stand-in \"$@\"";
        write_script(world.path("bin/late"), script);
        let mut terminal = world.on_terminal(&format!(
            "serve {}",
            world.stand_in("").replace("'stand-in", "'late")
        ));
        terminal.expect("loading");
        // In steps that the link's heartbeat survives.
        let mut steps = (0..=waited).step_by(5);
        wait_until("the time to pass", || {
            let Some(skipped) = steps.next() else {
                return true;
            };
            world.write("notes/skip.new", skipped.to_string());
            std::fs::rename(world.path("notes/skip.new"), world.path("notes/skip")).unwrap();
            false
        });
        world.write("notes/go", "");
        terminal.expect("http://127.0.0.1");
        assert_eq!(terminal.screen().matches('\x07').count(), bells);
    }
}

#[test]
fn a_command_that_names_no_model_uses_the_only_endpoint_or_the_profiles() {
    let world = World::local();
    world.write("home/in.csv", "text\na\n");
    let batch =
        |output: &str| world.llmjob(&format!("batch in.csv -o {output} --prompt 'say {{text}}'"));
    world
        .llmjob("serve")
        .fails(2, &["no model is named", "models = "]);
    batch("none.csv").fails(2, &["no model is named"]);

    world.configure("default = 'p'\n[profiles.p]\non = 'local'\nmodels = ['m', 'n']\ncommand = 'stand-in --port {port}'");
    assert_eq!(world.llmjob("run -- sh -c 'echo $LLMJOB_MODEL'").ok(), "m");
    world.serve_models("only");
    assert_has(
        &batch("out.csv").outcome().stderr,
        &["only, the only endpoint", "1 answered"],
    );
    world.serve_models("");
    assert_eq!(
        world.llmjob("status m --json").json()["models"][1]["name"],
        "n"
    );
    batch("several.csv").fails(2, &["several endpoints", "only, m"]);
}
