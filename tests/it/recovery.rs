//! Broken answers, and engines that die or freeze.

use crate::support::*;

#[test]
fn plain_text_is_continued_with_one_id_and_the_right_usage() {
    let world = World::local();
    let url = world.serve("");
    let fields = json!({ "max_tokens": 9, "die_after": 4, "temperature": 1, "stream_options": { "include_usage": true } });
    let events: Vec<_> = http::stream(&url, fields).collect();
    let (numbers, seeds): (Vec<_>, Vec<_>) = http::whole(&events)
        .split_whitespace()
        .map(|word| {
            word.split_once(':')
                .map(|(a, b)| (a.to_owned(), b.to_owned()))
                .unwrap()
        })
        .unzip();
    assert_eq!(numbers.join(" "), http::counting(9).trim());
    assert_ne!(
        seeds[0], seeds[8],
        "a request that can be continued gets no seed"
    );
    assert_eq!(
        events[events.len() - 2]["usage"],
        json!({ "prompt_tokens": 10, "completion_tokens": 9, "total_tokens": 19 })
    );

    let at_the_limit: Vec<_> = http::stream(
        &url,
        json!({ "max_tokens": 4, "die_after": 4, "user": "2" }),
    )
    .collect();
    assert_eq!(
        (
            http::whole(&at_the_limit),
            http::text(&at_the_limit, "/finish_reason")
        ),
        (http::counting(4), "length".into())
    );
}

#[test]
fn what_cannot_be_continued_is_replayed_exactly() {
    let world = World::local();
    let url = world.serve("");
    let cases = [
        (
            json!({ "field": "tool_calls", "tools": [{}], "temperature": 1 }),
            "/delta/tool_calls/0/function/arguments",
        ),
        (
            json!({ "field": "reasoning_content" }),
            "/delta/reasoning_content",
        ),
        (
            json!({ "logprobs": true, "temperature": 1 }),
            "/logprobs/content/0/token",
        ),
        (json!({ "n": 2, "temperature": 1 }), "/delta/content"),
    ];
    for (mut fields, pointer) in cases {
        (fields["max_tokens"], fields["die_after"], fields["user"]) =
            (6.into(), 3.into(), pointer.replace('/', "").into());
        let mut events: Vec<_> = http::stream(&url, fields.clone()).collect();
        http::whole(&events);
        assert!(
            http::text(&events, "/delta/tool_calls/0/id")
                .matches('t')
                .count()
                <= 1
        );
        events.retain(|event| {
            event["choices"][0]["index"] == fields["n"].as_u64().map_or(0, |n| n - 1)
        });
        let text = http::text(&events, pointer);
        let seed = text.split(' ').nth(1).unwrap().trim_start_matches('0');
        assert_eq!(
            text,
            (0..6).map(|n| format!(" {n}{seed}")).collect::<String>(),
            "{fields}"
        );
    }
    assert_eq!(world.notes("pids").len(), 5);
}

#[test]
fn a_stream_that_cannot_be_mended_ends_in_an_error_event() {
    let world = World::local();
    let url = world.serve("--env CONTINUES=0");
    let strict = world.serve("--name strict --no-recover");
    let ends_in_error = |url: &str, fields: Value| {
        let events: Vec<_> = http::stream(url, fields).collect();
        assert!(
            events.last().unwrap()["error"]["message"].is_string(),
            "{events:?}"
        );
        http::text(&events, "/delta/content")
    };
    assert_eq!(
        ends_in_error(&url, json!({ "max_tokens": 9, "quiet_after": 2 })),
        " 0 1"
    );
    assert_eq!(
        ends_in_error(&strict, json!({ "max_tokens": 9, "die_after": 2 })),
        " 0 1"
    );
    // Reasoning cannot be continued, and without a seed its replay differs.
    let continuing = world.serve("--name continuing");
    assert_eq!(
        ends_in_error(
            &continuing,
            json!({ "field": "reasoning_content", "temperature": 1, "die_after": 2, "user": "r" })
        ),
        ""
    );
}

#[test]
fn a_plain_request_is_retried_and_the_dead_engines_children_are_gone_first() {
    let world = World::local();
    let url = world.serve("--env ORPHAN=1");
    let orphan = wait_for("the child", || world.notes("orphans").first()?.parse().ok());
    let (status, reply) = http::chat(&url, json!({ "die_after": 1 }));
    assert_eq!(
        (status, &reply["choices"][0]["message"]["content"]),
        (200, &json!(" 0 1 2"))
    );
    assert!(!is_alive(orphan));
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn a_frozen_engine_is_restarted_and_a_slow_one_is_not() {
    let world = World::local();
    let url = world.serve("--stall 3s --env LOAD_MS=5000");
    assert_has(&world.status()["history"].to_string(), &["loading"]);
    let slow_stream: Vec<_> =
        http::stream(&url, json!({ "max_tokens": 5, "pace_ms": 1000 })).collect();
    assert_eq!(http::whole(&slow_stream), http::counting(5));
    assert_eq!(
        http::chat(
            &url,
            json!({ "max_tokens": 1, "pace_ms": 7000, "busy": true })
        )
        .0,
        200
    );
    assert_eq!(world.notes("pids").len(), 1);

    let mut stream = http::stream(&url, json!({ "max_tokens": 20, "pace_ms": 100 }));
    let first = stream.next();
    signal(world.notes("pids")[0].parse().unwrap(), Signal::STOP);
    assert_eq!(
        http::whole(&first.into_iter().chain(stream).collect::<Vec<_>>()),
        http::counting(20)
    );
    assert_eq!(world.notes("pids").len(), 2);
    assert_has(&world.llmjob("logs").ok(), &["made no progress for 3s"]);
}

#[test]
fn a_request_that_crashes_the_engine_fails_alone() {
    let world = World::local();
    let url = world.serve("");
    for stream in [false, true] {
        let bystander = std::thread::spawn({
            let url = url.clone();
            move || {
                Vec::from_iter(http::stream(
                    &url,
                    json!({ "max_tokens": 20, "pace_ms": 50 }),
                ))
            }
        });
        let request = http::request(json!({ "crash": true, "stream": stream }));
        let response = http::open(&url, "/v1/chat/completions", &request);
        assert_eq!(response.headers()["x-should-retry"], "false");
        let (status, reply) = http::read(response);
        assert!(
            status == 502
                && reply
                    .to_string()
                    .contains("fails on this request each time"),
            "{status} {reply}"
        );
        assert_eq!(http::whole(&bystander.join().unwrap()), http::counting(20));
    }
    http::assert_answers(&url);
}

#[test]
fn an_answer_with_neither_length_nor_chunks_raises_only_if_it_is_cut() {
    let world = World::local();
    let url = world.serve("--no-recover");
    for path in ["/v1/chat/completions", "/v1/own"] {
        let last_event = |mut fields: Value| {
            fields["stream"] = true.into();
            fields["unframed"] = true.into();
            http::events(http::open(&url, path, &http::request(fields)))
                .last()
                .unwrap()
        };
        assert_eq!(last_event(json!({})), "[DONE]");
        for cut in [
            json!({ "quiet_after": 2 }),
            json!({ "die_after": 2, "user": path.replace('/', "") }),
        ] {
            let event = last_event(cut);
            assert!(event["error"]["message"].is_string(), "{path}: {event}");
        }
    }
}
