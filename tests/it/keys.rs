//! A key for each person, and what a lab has spent.

use std::io::{BufRead, BufReader, Read, Write};

use crate::support::*;

struct Holder {
    url: String,
    bearer: String,
}

impl Holder {
    fn added(world: &World, url: &str, arguments: &str) -> Self {
        let key = world.llmjob(&format!("keys add {arguments}")).ok();
        assert_eq!(key.split_whitespace().count(), 1, "{key}");
        Self {
            url: url.into(),
            bearer: format!("Bearer {key}"),
        }
    }

    fn open(&self, method: &str, path: &str, body: &Value) -> http::Response {
        let headers = [
            ("authorization", self.bearer.as_str()),
            ("content-type", "application/json"),
        ];
        http::send(
            method,
            &self.url,
            path,
            &headers,
            body.to_string().as_bytes(),
        )
    }

    fn get(&self, path: &str) -> (u16, Value) {
        http::read(self.open("GET", path, &Value::Null))
    }

    fn post(&self, path: &str, body: Value) -> (u16, Value) {
        http::read(self.open("POST", path, &body))
    }

    fn chat(&self, fields: Value) -> u16 {
        self.post("/v1/chat/completions", http::request(fields)).0
    }

    /// Sends a request, and leaves its answer unread.
    fn begin_chat(&self, fields: Value) -> std::net::TcpStream {
        let mut stream = std::net::TcpStream::connect(http::address(&self.url)).unwrap();
        let body = http::request(fields).to_string();
        let head = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: {}",
            self.bearer
        );
        write!(
            stream,
            "{head}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        stream
    }

    fn count(&self, name: &str) -> Value {
        self.get("/v1/usage").1["data"][0]["counts"][name].take()
    }

    /// Returns the ids of the file and the batch, once that has ended.
    fn run_batch(&self, route: &str) -> (String, Value) {
        let line = json!({ "custom_id": "a", "method": "POST", "url": route, "body": http::request(json!({ "model": "m" })) });
        let form = format!(
            "--x\r\ncontent-disposition: form-data; name=\"file\"; filename=\"in.jsonl\"\r\n\r\n{line}\r\n--x--\r\n"
        );
        let headers = [
            ("authorization", self.bearer.as_str()),
            ("content-type", "multipart/form-data; boundary=x"),
        ];
        let file = http::read(http::send(
            "POST",
            &self.url,
            "/v1/files",
            &headers,
            form.as_bytes(),
        ))
        .1;
        let order =
            json!({ "input_file_id": file["id"], "endpoint": route, "completion_window": "24h" });
        let path = format!(
            "/v1/batches/{}",
            self.post("/v1/batches", order).1["id"].as_str().unwrap()
        );
        let batch = wait_for("the batch", || {
            Some(self.get(&path).1)
                .filter(|batch| batch["status"] == "completed" || batch["status"] == "failed")
        });
        (file["id"].as_str().unwrap().into(), batch)
    }
}

#[test]
fn keys_are_kept_hashed_and_with_their_counts_outlast_the_supervisor() {
    let world = World::local();
    let url = world.serve("--parallel 2");
    let bob = Holder::added(&world, &url, "bob --endpoint m");
    let key = bob.bearer.trim_start_matches("Bearer ");
    assert_eq!([bob.chat(json!({})), bob.chat(json!({}))], [200; 2]);
    http::assert_answers(&url);

    let metrics = http::get(&url, "/metrics").1;
    let lines = [
        "llmjob_key_requests_total{key=\"bob\"} 2",
        "llmjob_key_output_tokens_total{key=\"bob\"} 6",
        "llmjob_key_requests_total{key=\"owner\"} 1",
    ];
    assert_has(metrics.as_str().unwrap(), &lines);
    assert_has(
        &world.llmjob("status").ok(),
        &[
            "bob: 2 requests, 0 errors, 20 tokens in and 6 out",
            "owner: 1 request,",
        ],
    );
    assert_eq!(
        world.llmjob("keys ls --json").json()[0]["counts"]["requests"],
        2
    );
    wait_until("the log", || {
        world
            .llmjob("logs --requests")
            .ok()
            .matches(" key=bob")
            .count()
            == 2
    });
    assert_eq!(
        world
            .command("grep")
            .args(["-r", key, &world.path("state")])
            .outcome()
            .code,
        Some(1)
    );

    world.llmjob("set --for 1h").ok();
    world.kill_supervisor();
    world.llmjob("attach --detach").ok();
    assert_eq!(
        (bob.chat(json!({})), bob.count("requests")),
        (200, json!(3))
    );
    world.llmjob("stop").ok();
    let bob = Holder {
        url: world.serve("--name m"),
        ..bob
    };
    assert_eq!(
        (bob.chat(json!({})), bob.count("requests")),
        (200, json!(1))
    );
}

#[test]
fn mistakes_with_keys_are_explained() {
    let world = World::local();
    world
        .llmjob("keys add bob")
        .fails(1, &["there is no endpoint"]);
    let url = world.serve("");
    assert_has(
        &world.llmjob("keys add Bob").outcome().stderr,
        &["cannot share them fairly", "--parallel"],
    );
    world.llmjob("keys add bob").fails(
        1,
        &["has a key already", "`llmjob keys rm bob --endpoint m`"],
    );
    for name in ["../x", "'a b'", "''", "'a\"b'"] {
        world
            .llmjob(&format!("keys add {name}"))
            .fails(2, &["cannot name a key"]);
    }
    world.llmjob("keys add owner").fails(2, &["your own key"]);
    world
        .llmjob("keys rm bobb --endpoint m")
        .fails(1, &["unknown key"]);
    let other = Holder::added(&world, &url, "josé@lab.example");
    world.write("state/endpoints/m/keys/bob.json", "{");
    assert_has(
        &world.llmjob("keys ls").outcome().stderr,
        &["the key of bob does not work"],
    );
    world.llmjob("keys rm bob").ok();
    assert_eq!(other.chat(json!({})), 200);
}

#[test]
fn a_key_may_ask_and_see_its_own_and_nothing_else() {
    let world = World::local();
    let url = world.serve("--parallel 2");
    let [bob, eve] = ["bob", "eve"].map(|name| Holder::added(&world, &url, name));
    for path in [
        "/",
        "/health",
        "/v1/models",
        "/v1/models/m",
        "/api/tags",
        "/api/ps",
        "/api/version",
        "/v1/files",
        "/v1/batches",
    ] {
        assert_eq!(eve.get(path).0, 200, "{path}");
    }
    for path in [
        "/v1/chat/completions",
        "/chat/completions",
        "/v1/embeddings",
        "/v1/completions",
        "/tokenize",
        "/api/show",
    ] {
        assert_eq!(
            eve.post(path, http::request(json!({ "model": "m", "input": "a" })))
                .0,
            200,
            "{path}"
        );
    }
    for (method, path) in [
        ("GET", "/metrics"),
        ("GET", "/v1/responses/resp_1"),
        ("DELETE", "/v1/responses/resp_1"),
        ("GET", "/v1/chat/completions"),
        ("GET", "/v1/slots"),
        ("POST", "/v1/echo"),
        ("POST", "/v1/load_lora_adapter"),
        ("POST", "/v1/audio/../load_lora_adapter"),
        ("POST", "/v1/models/load"),
        ("POST", "/v1/files/a/b/c"),
        ("DELETE", "/v1/models/m"),
        ("POST", "/api/pull"),
        ("DELETE", "/api/delete"),
    ] {
        assert_eq!(
            eve.open(method, path, &json!({ "a": 1 })).status(),
            403,
            "{method} {path}"
        );
    }
    assert_ne!(
        eve.run_batch("/v1/echo").1["request_counts"]["completed"],
        1
    );

    let (file, batch) = bob.run_batch("/v1/chat/completions");
    let output = format!(
        "/v1/files/{}/content",
        batch["output_file_id"].as_str().unwrap()
    );
    let batch = format!("/v1/batches/{}", batch["id"].as_str().unwrap());
    assert_has(&bob.get(&output).1.to_string(), &[" 0 1 2"]);
    for (method, path) in [
        ("GET", output),
        ("GET", format!("/v1/files/{file}")),
        ("GET", format!("/v1/files/{file}/content")),
        ("DELETE", format!("/v1/files/{file}")),
        ("POST", format!("{batch}/cancel")),
        ("GET", batch.clone()),
    ] {
        assert_eq!(
            eve.open(method, &path, &Value::Null).status(),
            404,
            "{method} {path}"
        );
    }
    let order = json!({ "input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "24h" });
    assert_eq!(eve.post("/v1/batches", order).0, 404);
    assert_eq!(bob.count("requests"), 1);
    for path in ["/v1/files", "/v1/batches", "/v1/usage", "/dashboard.json"] {
        let seen = eve.get(path).1.to_string();
        for secret in [
            &file,
            batch.trim_start_matches("/v1/batches/"),
            "bob",
            "owner",
            "model buffer size",
            "stand-in",
        ] {
            assert!(!seen.contains(secret), "{secret} in {path}: {seen}");
        }
    }
}

#[test]
fn removing_a_key_ends_its_streams_and_its_waiting_requests_at_once() {
    let world = World::local();
    let url = world.serve("--parallel 1");
    let bob = Holder::added(&world, &url, "bob");
    let mut unread = bob.begin_chat(json!({ "stream": true, "max_tokens": 100_000_000 }));
    wait_until("the stream", || bob.count("in_flight") == 1);
    let waiting = bob.begin_chat(json!({}));
    wait_until("the second request", || bob.count("queued") == 1);

    world.llmjob("keys rm bob").ok();
    assert_eq!(bob.chat(json!({})), 401);
    assert_has(
        &BufReader::new(waiting).lines().next().unwrap().unwrap(),
        &["401"],
    );
    http::assert_answers(&url);
    let mut rest = Vec::new();
    unread.read_to_end(&mut rest).ok();
    assert!(!String::from_utf8_lossy(&rest).contains("[DONE]"));
    wait_until("the log", || {
        world
            .llmjob("logs --requests")
            .ok()
            .matches("error=key_removed")
            .count()
            == 2
    });
    wait_until("the status", || {
        world
            .llmjob("status")
            .ok()
            .contains("bob (removed): 2 requests")
    });

    let again = Holder::added(&world, &url, "bob");
    assert_eq!([again.chat(json!({})), bob.chat(json!({}))], [200, 401]);
}

#[test]
fn behind_a_flood_anothers_request_takes_the_next_slot_and_a_limit_leaves_slots_free() {
    let world = World::local();
    let url = world.serve("--parallel 2 --env SLOTS=2");
    let [bob, eve, limited] =
        ["bob", "eve", "limited --max-in-flight 1"].map(|name| Holder::added(&world, &url, name));
    let endless = json!({ "stream": true, "max_tokens": 100_000, "pace_ms": 50 });
    let mut flood: Vec<_> = (0..2).map(|_| eve.begin_chat(endless.clone())).collect();
    wait_until("full slots", || eve.count("in_flight") == 2);
    flood.extend((0..500).map(|_| eve.begin_chat(endless.clone())));
    wait_until("the flood", || eve.count("queued") == 500);
    let single = bob.begin_chat(json!({}));
    wait_until("bob's request", || bob.count("queued") == 1);
    drop(flood.remove(0));
    assert_has(
        &BufReader::new(single).lines().next().unwrap().unwrap(),
        &["200"],
    );
    drop(flood);

    let _three = [(); 3].map(|()| limited.begin_chat(endless.clone()));
    wait_until("the limit", || {
        limited.count("in_flight") == 1 && limited.count("queued") == 2
    });
    assert_eq!(bob.chat(json!({})), 200);
}

#[test]
fn ls_since_totals_what_was_spent_from_then_on() {
    let world = World::local();
    world.configure("[profiles.local]\ncharge = 3600");
    for _ in 0..2 {
        world.serve("");
        wait_until("some charge", || {
            world.status()["charge"].as_f64() > Some(1.0)
        });
        world.llmjob("stop").ok();
    }
    let charges = |flags: &str| -> Vec<f64> {
        let listed = world.llmjob(&format!("ls --all --json {flags}")).json();
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|status| status["charge"].as_f64().unwrap())
            .collect()
    };
    let whole = charges("");
    assert_eq!(charges("--since 2020-01-31"), whole);
    let started: jiff::Timestamp = world.status()["jobs"][0]["started_at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let [part] = charges(&format!(
        "--since {}",
        started + std::time::Duration::from_millis(500)
    ))[..] else {
        panic!()
    };
    assert!(0.0 < part && part < whole[1], "{part} of {whole:?}");
    let table = world.llmjob("ls --all --since 2020-01-31").ok();
    assert_has(
        table.lines().last().unwrap(),
        &["total", &format!("{:.2}", whole[0] + whole[1])],
    );
    assert_has(
        &world.llmjob("ls --all --since 1/2/2026").outcome().stderr,
        &["such as 2026-07-01"],
    );
}
