//! `llmjob bench`, against a stand-in whose speed is known.

use crate::support::*;

const ENGINE: &str = "m --command 'stand-in --port {port}' --parallel 3 --step-time 1s";

#[test]
fn it_raises_the_clients_to_the_slots_and_releases_its_own_endpoint() {
    let world = World::local();
    let reports = world
        .llmjob(&format!("bench {ENGINE} --gpus 1 --json"))
        .json();
    let steps = reports[0]["steps"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(steps.iter().map(|step| step["clients"].clone())),
        [1, 2, 3]
    );
    for step in steps {
        let figure = |name: &str| step[name].as_f64().unwrap();
        assert_eq!(
            (figure("tokens"), figure("errors")),
            (figure("requests") * 128.0, 0.0)
        );
        let hours = figure("seconds") / 3600.0 / figure("tokens") * 1e6;
        assert!(
            (figure("gpu_hours_per_million_tokens") / hours - 1.0).abs() < 1e-6,
            "{step}"
        );
        assert!(figure("first_token_seconds") <= figure("first_token_seconds_p95"));
    }
    world.assert_released();
}

#[test]
fn it_measures_an_endpoint_that_runs_and_leaves_it_running() {
    let world = World::local();
    world.llmjob("bench").fails(1, &["llmjob serve"]);
    let url = world.serve("");
    world
        .llmjob("bench --gpus 2")
        .fails(2, &["keeps its own options"]);
    let table = world.llmjob("bench --clients 2 --step-time 1s").ok();
    assert_has(&table, &["TOKENS/S", "FIRST TOKEN", "GPU-HOURS"]);
    assert_eq!(table.lines().count(), 3, "{table}");
    http::assert_answers(&url);
}
