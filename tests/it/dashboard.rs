//! The dashboard in a real browser, and the figures behind it.

use std::process::Command;

use crate::support::*;

fn browse(world: &World, check: &str, page: &str) -> Command {
    let mut command = world.command(testbed("python/bin/python"));
    command
        .args([&repository("tests/sdk/dashboard.py"), check, page])
        .env("LLMJOB", LLMJOB)
        .env("JOB_LOG", world.path("state/endpoints/m/log"))
        .envs(std::env::var("SCREENSHOTS").map(|folder| ("SCREENSHOTS", folder)));
    command
}

fn browse_report(world: &World, check: &str) {
    world.llmjob("status --html report.html").ok();
    browse(
        world,
        check,
        &format!("file://{}", world.path("home/report.html")),
    )
    .ok();
}

/// A machine whose driver is the stub, with the one GPU `Stub 2`.
fn with_a_gpu(profile: &str) -> World {
    let mut world = World::local();
    world.install_gpu_driver();
    world.set("LD_LIBRARY_PATH", &world.path("bin"));
    world.with_gpus("nvidia", profile);
    world.target = "--gpus 1".into();
    world
}

fn tokens_out(url: &str) -> u64 {
    http::get(url, "/v1/usage").1["data"][0]["counts"]["tokens_out"]
        .as_u64()
        .unwrap()
}

#[test]
fn python_with_chromium_sees_the_charts_move_chats_and_shows_markup_as_text() {
    let world = World::local();
    let _turn = engine_turn();
    let url = world
        .llmjob("serve --detach --name m --port auto --command 'stand-in --port {port}'")
        .arg("<img src>")
        .ok();
    world.under_load(&url, true, || {
        drop(browse(&world, "live", url.trim_end_matches("v1")).ok())
    });
    world.llmjob("stop").ok();
    browse_report(&world, "report");
}

#[test]
fn python_with_chromium_is_told_the_truth_from_the_first_screen_to_the_stop() {
    let mut world = with_a_gpu("charge = 360");
    world.set("TZ", "Asia/Kathmandu");
    let _turn = engine_turn();
    let url = world.serve("--time 1h --parallel 4");
    world.llmjob("keys add bob").ok();
    browse(&world, "truth", url.trim_end_matches("v1")).ok();
}

#[test]
fn python_with_chromium_sees_how_far_a_batch_has_got() {
    let world = World::local();
    let _turn = engine_turn();
    let url = world.serve("--parallel 4");
    let lines = [
        json!({ "prompt": "a" }),
        json!({ "prompt": "b" }),
        json!({ "prompt": "c", "status": 400 }),
        json!({ "prompt": "d", "hold_after": 0 }),
    ];
    world.write(
        "home/in.jsonl",
        lines.map(|line| line.to_string()).join("\n"),
    );
    let mut batch = world.spawn("batch in.jsonl -o '<b>.jsonl' --endpoint m");
    browse(&world, "batch", url.trim_end_matches("v1")).ok();
    world.write("notes/go", "");
    batch.exits(0, &["3 answered and 1 failed"]);
}

#[test]
fn python_with_chromium_gets_snippets_that_suit_an_embedding_model_and_chat_is_refused() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    let url = world.serve_models(&format!("{} --cpus 1", testbed("models/embed.gguf")));
    for route in [
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/api/chat",
    ] {
        let (status, reply) = http::post(&url, route, &http::request(json!({ "model": "embed" })));
        assert_eq!(status, 400, "{reply}");
        assert_has(
            &reply.to_string(),
            &["is an embedding model", "/v1/embeddings"],
        );
    }
    let key = world.llmjob("keys add bob").ok();
    browse(
        &world,
        "embedder",
        &format!("{}#key={key}", url.trim_end_matches("v1")),
    )
    .env("OPENAI_API_KEY", key)
    .ok();
}

#[test]
fn python_with_chromium_as_another_unix_user_sees_nothing_without_a_key_and_chats_with_one() {
    let world = World::local();
    let _turn = engine_turn();
    let url = world.serve("");
    let key = world.llmjob("keys add bob").ok();
    let script = world.path("notes/dashboard.py");
    std::fs::copy(repository("tests/sdk/dashboard.py"), &script).unwrap();
    for (check, fragment) in [
        ("stranger", String::new()),
        ("key_holder", format!("#key={key}")),
    ] {
        let page = format!("{}{fragment}", url.trim_end_matches("v1"));
        let mut command = world.command("setpriv");
        command.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            &testbed("python/bin/python"),
            &script,
            check,
            &page,
        ]);
        command.env("HOME", world.path("notes")).ok();
    }
}

#[test]
fn python_with_chromium_follows_an_endpoint_through_changes_and_reports_a_failure() {
    let world = World::local();
    let _turn = engine_turn();
    let url = world.serve("gone --name m --time 1h");
    let key = world.llmjob("keys add bob").ok();
    for (model, expected) in [("gone", 200), ("gone", 200), ("gone", 200), ("gpt-4o", 404)] {
        assert_eq!(http::chat(&url, json!({ "model": model })).0, expected);
    }
    world.llmjob("set --remove gone").ok();
    let totals = "4 requests, 1 error, 30 tokens in and 9 out";
    wait_until("the totals", || {
        world.llmjob("status").ok().contains(totals)
    });
    browse(&world, "changes", url.trim_end_matches("v1"))
        .env("KEY", key)
        .ok();

    world.llmjob("stop").ok();
    world
        .llmjob(&format!("serve {}", world.stand_in("--env CRASH=1")))
        .fails(1, &[]);
    browse_report(&world, "failure");
}

#[test]
fn an_embedding_model_is_known_for_one_before_it_has_loaded() {
    let world = World::local();
    world.install(&example("stand-in"), "llama-server");
    world.write(
        "home/e.gguf",
        weights::Gguf::base("bert")
            .number("bert.pooling_type", 1)
            .sized(4096),
    );
    let url = world.serve_models("e.gguf --no-wait --env LOAD_MS=600000");
    wait_until("its task", || {
        http::get(&url, "/dashboard.json").1["status"]["models"][0]["task"] == "embedding"
    });
}

#[test]
fn a_whole_answers_tokens_are_charted_over_the_time_that_they_took() {
    let world = World::local();
    let url = world.serve("");
    let rates = || {
        let series = &http::get(&url, "/dashboard.json").1["history"]["series"]["tokens_out/m"];
        Vec::from_iter(
            series
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_f64),
        )
    };
    wait_until("a first sample", || !rates().is_empty());
    http::content(&url, json!({ "max_tokens": 50, "pace_ms": 100 }));
    wait_until("its tokens", || rates().iter().any(|rate| *rate > 0.0));
    let rates = rates();
    assert!(rates.iter().all(|rate| *rate <= 10.0), "{rates:?}");
    assert!(
        rates.iter().filter(|rate| **rate > 0.0).count() >= 2,
        "{rates:?}"
    );
}

#[test]
fn a_stream_that_fails_for_good_is_not_recovered_and_a_label_is_escaped_once() {
    let world = World::local();
    let url = world
        .llmjob("serve --detach --name m --port auto --command 'stand-in --port {port}'")
        .arg("a\"b")
        .ok();
    let events = Vec::from_iter(http::stream(&url, json!({ "quiet_after": 1 })));
    assert!(events.last().unwrap()["error"].is_object(), "{events:?}");
    let metrics = http::get(&url, "/metrics").1;
    let expected = [
        r#"llmjob_recoveries_total{model="a\"b"} 0"#,
        r#"llmjob_errors_total{model="a\"b"} 1"#,
    ];
    assert_has(metrics.as_str().unwrap(), &expected);
}

#[test]
fn python_with_chromium_shows_three_days_of_history() {
    let mut world = World::local();
    world.set("TZ", "UTC");
    let _turn = engine_turn();
    world.serve("");
    world.llmjob("stop").ok();
    let start: jiff::Timestamp = "2026-03-02T12:00:00Z".parse().unwrap();
    let after =
        |minutes: i64| jiff::Timestamp::from_second(start.as_second() + minutes * 60).unwrap();
    let job = |number: i64| {
        let at = |minutes| after(number * 120 + minutes);
        json!({
            "id": (1000 + number).to_string(), "state": "ended", "reason": "released", "nodes": ["gpu01"], "gpus": 4,
            "gpu": "NVIDIA A100-SXM4-80GB", "submitted_at": at(0), "started_at": at(10), "ready_at": at(15), "ends_at": at(120),
        })
    };
    let mut state: Value =
        serde_json::from_str(&world.read("state/endpoints/m/state.json")).unwrap();
    state["status"]["jobs"] = (0..36).map(job).collect();
    state["status"]["history"] =
        json!([{ "at": after(4320), "state": "ended", "detail": "it was stopped" }]);
    world.write("state/endpoints/m/state.json", state.to_string());
    let times: Vec<_> = (0..=864).map(|step| after(step * 5).as_second()).collect();
    let rates: Vec<_> = (0..=864)
        .map(|step| 500.0 + 400.0 * (f64::from(step) / 46.0).sin())
        .collect();
    let history = json!({ "version": 1, "times": times, "weights": vec![1; 865], "series": { "tokens_out/m": rates } });
    world.write("state/endpoints/m/history.json", history.to_string());
    browse_report(&world, "days");
}

#[test]
fn tokens_count_as_they_are_sent_also_of_an_answer_that_is_stopped_or_recovered() {
    let world = World::local();
    let url = world.serve("");
    let mut endless = http::stream(&url, json!({ "max_tokens": 100_000, "pace_ms": 10 }));
    assert_eq!(endless.by_ref().take(20).count(), 20);
    assert!(tokens_out(&url) >= 20);
    drop(endless);
    wait_until("the engine to hear of it", || {
        !world.notes("left").is_empty()
    });
    let written: u64 = world.notes("left")[0].parse().unwrap();
    let stopped = tokens_out(&url);
    assert!((20..=written).contains(&stopped), "{stopped} of {written}");
    wait_until("its line", || {
        world
            .llmjob("logs --requests")
            .ok()
            .contains(&format!("tokens_out={stopped} "))
    });

    for (user, asks_for_usage) in [("a", false), ("b", true)] {
        let before = tokens_out(&url);
        let fields = json!({ "max_tokens": 12, "die_after": 5, "user": user, "stream_options": { "include_usage": asks_for_usage } });
        assert_eq!(
            http::whole(&Vec::from_iter(http::stream(&url, fields))),
            http::counting(12)
        );
        assert_eq!(tokens_out(&url), before + 12);
    }
    wait_until("a line for each", || {
        let log = world.llmjob("logs --requests").ok();
        log.matches("tokens_in=10 tokens_out=12 ").count() == 2
    });
}

#[test]
fn the_idle_warning_clears_with_the_next_request() {
    let mut world = with_a_gpu("");
    world.set("LD_PRELOAD", &world.preload("clock"));
    world.set("CLOCK_SKIP", &world.path("notes/skip"));
    let url = world.serve("");
    let is_warned = || {
        http::get(&url, "/dashboard.json").1["status"]["warnings"]
            .to_string()
            .contains("no request for 15m")
    };
    let mut skipped = 0;
    wait_until("the warning", || {
        // In steps that the link's heartbeat survives.
        skipped += 10;
        world.write("notes/skip.new", skipped.to_string());
        std::fs::rename(world.path("notes/skip.new"), world.path("notes/skip")).unwrap();
        is_warned()
    });
    http::assert_answers(&url);
    wait_until("it to clear", || !is_warned());
}
