//! The HTTP side.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;

#[test]
fn a_healthy_stream_is_unchanged_and_unbuffered() {
    let world = World::local();
    let url = world.serve("");
    let first =
        "data: {\"choices\":[{\"delta\":{\"content\":\"é😀\"},\"unknown\":1.50}]}\r\n\r\n: comment\n\n".as_bytes();
    let rest = "data: {\"choices\":[{\"delta\":{\"tool_calls\":[{\"index\":0},{\"index\":1}]},\"finish_reason\":\"tool_calls\"}]}\n\n\
                data: {\"choices\":[],\"usage\":{\"prompt_tokens\":1}}\n\ndata: [DONE]\n\n";
    let chunks: Vec<_> = first
        .chunks(3)
        .map(|bytes| json!(hex::encode(bytes)))
        .chain([Value::Null, hex::encode(rest).into()])
        .collect();
    let mut body = http::open(
        &url,
        "/v1/chat/completions",
        &http::request(json!({ "stream": true, "raw": chunks })),
    )
    .into_body()
    .into_reader();
    let mut received = vec![0; first.len()];
    body.read_exact(&mut received).unwrap();
    std::fs::write(world.path("notes/go"), "").unwrap();
    body.read_to_end(&mut received).unwrap();
    assert_eq!(
        String::from_utf8(received),
        String::from_utf8([first, rest.as_bytes()].concat())
    );
}

#[test]
fn a_client_that_leaves_stops_the_engines_work() {
    let world = World::local();
    let url = world.serve("");
    for (before, stream) in [true, false].into_iter().enumerate() {
        let body = http::request(json!({ "stream": stream, "max_tokens": 100_000, "pace_ms": 20 }))
            .to_string();
        let mut client = TcpStream::connect(http::address(&url)).unwrap();
        let head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
        write!(
            client,
            "{head}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        wait_until("the engine to begin", || {
            world.notes("begun").len() > before
        });
        drop(client);
        wait_until("the engine to stop", || world.notes("left").len() > before);
    }
}

#[test]
fn requests_are_held_while_loading_and_then_refused_with_the_reason() {
    let world = World::local();
    let url = world.serve("--no-wait --env LOAD_MS=5000");
    assert_eq!(http::get(&url, "/v1/models").1["data"][0]["id"], "m");
    assert_eq!(http::get(&url, "/health").0, 503);
    http::assert_answers(&url);
    assert_eq!(http::get(&url, "/health").0, 200);

    let url = world.serve("--name slow --no-wait --wait 1s --env LOAD_MS=600000");
    wait_until("loading", || {
        world.llmjob("status slow --json").json()["state"] == "loading"
    });
    let response = http::open(&url, "/v1/chat/completions", &http::request(json!({})));
    assert!(response.headers().contains_key("retry-after"));
    let (status, reply) = http::read(response);
    assert!(
        status == 503
            && reply["error"]["message"]
                .as_str()
                .unwrap()
                .contains("loading"),
        "{reply}"
    );
}

#[test]
fn mistakes_get_errors_in_openais_shape() {
    let world = World::local();
    let url = world.serve("");
    let error = |(status, reply): (u16, Value)| {
        (
            status,
            reply["error"]["message"].as_str().unwrap().to_owned(),
        )
    };
    assert_eq!(
        error(http::chat(&url, json!({ "model": "x" }))),
        (
            404,
            "the model `x` is not served here; this endpoint serves m".into()
        )
    );
    assert_eq!(
        error(http::read(http::send(
            "POST",
            &url,
            "/v1/chat/completions",
            &[],
            b"{\"model\":"
        )))
        .0,
        400
    );
    assert_has(
        http::post(&url, "/api/pull", &json!({})).1["error"]
            .as_str()
            .unwrap(),
        &["llmjob models"],
    );
    assert_has(&error(http::post(&url, "/chats", &json!({}))).1, &["/v1"]);
    assert_eq!(
        error(http::chat(&url, json!({ "status": 422 }))),
        (422, "as asked".into())
    );
    assert_eq!(
        error(http::chat(&url, json!({ "status": 500 }))),
        (500, "as asked".into())
    );
}

#[test]
fn a_large_request_passes_without_our_key_and_a_huge_one_is_refused_at_once() {
    let world = World::local();
    let url = world.serve("");
    let body = json!({ "image": "A".repeat(40 << 20) }).to_string();
    let (_, seen) = http::read(http::send(
        "POST",
        &url,
        "/v1/echo",
        &[("authorization", "Bearer k"), ("x-trace", "1")],
        body.as_bytes(),
    ));
    assert_eq!(seen["bytes"], body.len());
    assert!(
        seen["headers"].to_string().contains("x-trace")
            && !seen["headers"].to_string().contains("authorization")
    );

    let mut client = TcpStream::connect(http::address(&url)).unwrap();
    let mut reply = [0; 12];
    write!(
        client,
        "POST /v1/echo HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n",
        65 << 20
    )
    .unwrap();
    client.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"HTTP/1.1 413");
}

#[test]
fn deep_json_and_long_headers_are_refused_and_what_is_just_within_passes() {
    let world = World::local();
    let url = world.serve("");
    let send = |levels: usize, kibibytes: usize| {
        let body = format!(
            "{{\"a\":{}{}}}",
            "[".repeat(levels - 1),
            "]".repeat(levels - 1)
        );
        http::read(http::send(
            "POST",
            &url,
            "/v1/echo",
            &[("x-long", &"a".repeat(kibibytes << 10))],
            body.as_bytes(),
        ))
    };
    assert_eq!(send(100, 31).0, 200);
    for ((status, reply), expected) in [
        (send(101, 1), (400, "100 levels")),
        (send(1 << 20, 1), (400, "100 levels")),
        (send(2, 32), (431, "32 KiB")),
    ] {
        assert!(
            status == expected.0 && reply.to_string().contains(expected.1),
            "{status} {reply}"
        );
    }
}

/// Serves with this limit on open files, as `prlimit` writes it.
fn serve_within(world: &World, limit: &str) -> String {
    let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(""))).unwrap();
    world
        .command("prlimit")
        .args([&format!("--nofile={limit}"), LLMJOB])
        .args(arguments)
        .ok()
}

/// Asks for a stream that waits for the note `go` before it ends.
fn begin_stream(url: &str) -> http::Response {
    let ending =
        hex::encode("data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n");
    http::open(
        url,
        "/v1/chat/completions",
        &http::request(json!({ "raw": [hex::encode("data: 1\n\n"), null, ending] })),
    )
}

#[test]
fn a_low_limit_on_descriptors_is_raised_and_at_the_hard_one_only_newcomers_are_refused() {
    let world = World::local();
    let url = serve_within(&world, "64:400");
    let mut streams: Vec<_> = (0..210).map(|_| begin_stream(&url)).collect();
    for refused in streams.split_off(200) {
        let (status, reply) = http::read(refused);
        assert!(
            status == 503 && reply.to_string().contains("200 connections"),
            "{status} {reply}"
        );
    }
    std::fs::write(world.path("notes/go"), "").unwrap();
    for stream in streams {
        assert_eq!(http::events(stream).last().unwrap(), "[DONE]");
    }
    wait_until("a seat", || http::get(&url, "/health").0 == 200);
    http::assert_answers(&url);
    world.llmjob("stop").ok();
    assert_eq!(world.assert_ended("stopped")["warnings"], json!([]));
}

#[test]
fn with_no_descriptor_left_at_all_a_client_waits_and_is_then_served() {
    let world = World::local();
    let url = world.serve("");
    let pid = world.status()["pid"].to_string();
    let limit = |soft: &str| {
        world
            .command("prlimit")
            .args(["--pid", &pid, &format!("--nofile={soft}:")])
            .ok()
    };
    let under_way = begin_stream(&url);
    limit("3");
    let mut newcomer = TcpStream::connect(http::address(&url)).unwrap();
    write!(newcomer, "GET /health HTTP/1.0\r\n\r\n").unwrap();
    std::fs::write(world.path("notes/go"), "").unwrap();
    assert_eq!(http::events(under_way).last().unwrap(), "[DONE]");
    limit("1024");
    assert_has(&std::io::read_to_string(newcomer).unwrap(), &["200 OK"]);
}

#[test]
fn foreign_hosts_and_pages_are_refused_unless_configured() {
    let world = World::local();
    let url = world.serve("--allow-origin https://lab.example --allow-host box.example");
    let status = |name, value| {
        http::send("GET", &url, "/v1/models", &[(name, value)], b"")
            .status()
            .as_u16()
    };
    assert_eq!(
        [
            status("host", "other.example"),
            status("origin", "https://other.example"),
            status("origin", "null")
        ],
        [403; 3]
    );
    assert_eq!(
        [
            status("host", "box.example:80"),
            status("host", "[::1]:1"),
            status("origin", url.trim_end_matches("/v1"))
        ],
        [200; 3]
    );
    assert_eq!(
        [
            status("sec-fetch-site", "cross-site"),
            status("sec-fetch-site", "none")
        ],
        [403, 200]
    );
    let asked = (
        "access-control-request-headers",
        "authorization,x-stainless-os",
    );
    let preflight = http::send(
        "OPTIONS",
        &url,
        "/v1/chat/completions",
        &[("origin", "https://lab.example"), asked],
        b"",
    );
    assert_eq!(
        preflight.headers()["access-control-allow-origin"],
        "https://lab.example"
    );
    assert_eq!(preflight.headers()["access-control-allow-headers"], asked.1);
    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        http::assert_answers(&url.replace("127.0.0.1", "[::1]"));
    }
}

#[test]
fn a_client_that_stops_reading_holds_up_nobody_else() {
    let world = World::local();
    let url = world.serve("");
    let mut stalled = http::stream(&url, json!({ "max_tokens": 100_000_000 }));
    stalled.next().unwrap();
    for _ in 0..20 {
        assert_eq!(
            http::whole(&http::stream(&url, json!({ "max_tokens": 200 })).collect::<Vec<_>>()),
            http::counting(200)
        );
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn many_large_bodies_at_once_stay_within_the_stated_memory() {
    let world = World::local();
    let url = world.serve("--parallel 1");
    let holder = begin_stream(&url);
    let body = json!({ "image": "A".repeat(30 << 20) }).to_string();
    let statuses: Vec<_> = std::thread::scope(|scope| {
        let send = || {
            http::send("POST", &url, "/v1/echo", &[], body.as_bytes())
                .status()
                .as_u16()
        };
        let clients: Vec<_> = (0..24).map(|_| scope.spawn(send)).collect();
        wait_until("every body to be held or refused", || {
            let refused = clients.iter().filter(|client| client.is_finished()).count() as u64;
            refused
                + http::get(&url, "/dashboard.json").1["status"]["models"][0]["counts"]["queued"]
                    .as_u64()
                    .unwrap()
                == 24
        });
        world.write("notes/go", "");
        drop(holder);
        clients
            .into_iter()
            .map(|client| client.join().unwrap())
            .collect()
    });
    assert_eq!(
        std::collections::BTreeSet::from_iter(statuses),
        [200, 429].into()
    );
    let process =
        std::fs::read_to_string(format!("/proc/{}/status", world.status()["pid"])).unwrap();
    let peak_kibibytes: u64 = process
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(peak_kibibytes < 512 << 10, "{peak_kibibytes} KiB");
}
