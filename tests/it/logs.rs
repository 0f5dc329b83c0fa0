//! The three logs: what they tell, what they keep out, and how large they get.

use std::fs;

use crate::support::*;

const PROMPT: &str = "a-private-prompt";

#[test]
fn on_slurm_each_command_decision_and_request_is_logged_and_nothing_private() {
    let world = World::slurm();
    let options = world.stand_in("--idle 4s --sbatch-arg=--export=ALL,TOKEN=a-private-token");
    let mut serve = world.spawn(&format!("serve -v {options}"));
    let url = world.wait_for("ready")["url"].as_str().unwrap().to_owned();
    let key = world.llmjob("env --json").json()["OPENAI_API_KEY"]
        .as_str()
        .unwrap()
        .to_owned();
    let messages = json!([{ "role": "user", "content": PROMPT }]);
    let stream = json!({ "messages": messages, "max_tokens": 9, "die_after": 4, "stream_options": { "include_usage": true } });
    assert_eq!(
        http::whole(&Vec::from_iter(http::stream(&url, stream))),
        http::counting(9)
    );
    let body = http::request(json!({ "messages": messages, "model": PROMPT })).to_string();
    let path = format!("/v1/chat/completions?key={key}");
    assert_eq!(
        http::send(
            "POST",
            &url,
            &path,
            &[("authorization", &format!("Bearer {key}"))],
            body.as_bytes()
        )
        .status(),
        404
    );
    world.wait_for("idle");
    world.llmjob("stop").ok();
    serve.exits(0, &[]);

    let decisions = world.supervisor_log();
    let requests = world.llmjob("logs --requests").ok();
    for log in [&decisions, &serve.stderr()] {
        let (_, submission) = log.split_once("running sbatch --parsable").expect(log);
        assert_has(
            submission.lines().next().unwrap(),
            &["--gres=gpu:1", "--job-name=llmjob-m-"],
        );
        let answer = submission
            .lines()
            .find(|line| line.contains("sbatch has answered"));
        assert_has(answer.unwrap(), &["success=true", "took=", "stdout=\""]);
        assert_has(
            log,
            &[
                "squeue",
                "scancel",
                "submitting a job",
                "there has been no request for --idle",
            ],
        );
    }
    let lines: Vec<_> = requests.lines().collect();
    let served = [
        "POST /v1/chat/completions model=m status=200",
        "wait=",
        "tokens_in=10 tokens_out=9",
        "replica=1.0",
        "recoveries=1",
    ];
    assert_has(lines[0], &served);
    assert_has(lines[1], &["status=404 error=model_not_found"]);
    assert!(
        lines[0]
            .split(' ')
            .next()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .is_ok()
            && lines.len() == 2
    );
    for secret in [PROMPT, " 0 1 2", &key, "PRIVATE KEY", "a-private-token"] {
        assert!(
            ![&decisions, &requests, &serve.stderr()]
                .iter()
                .any(|log| log.contains(secret)),
            "{secret}"
        );
    }
}

#[test]
fn a_failure_before_any_job_explains_itself() {
    let world = World::local();
    write_script(
        world.path("bin/ssh"),
        "echo 'the site is closed today' >&2; exit 255",
    );
    world
        .llmjob("serve m --command 'x {port}' --on hpc --port auto")
        .fails(1, &["the site is closed today"]);
    assert_has(
        &world.supervisor_log(),
        &["ssh", "the site is closed today"],
    );
}

#[test]
fn a_log_on_a_disk_that_hangs_holds_up_no_token() {
    let world = World::local();
    world.serve("");
    world.kill_supervisor();
    // Nobody reads these, so whoever opens one waits for ever.
    for log in ["requests.log", "supervisor.log", "log"]
        .map(|name| world.path(&format!("state/endpoints/m/{name}")))
    {
        fs::remove_file(&log).ok();
        world.command("mkfifo").arg(log).ok();
    }
    let url = world.llmjob("attach --detach").ok();
    for _ in 0..20 {
        assert_eq!(
            http::whole(&Vec::from_iter(http::stream(&url, json!({})))),
            http::counting(3)
        );
    }
    world.llmjob("stop").ok();
    world.assert_released();
}

#[test]
fn an_engine_that_floods_its_output_fills_no_quota() {
    let world = World::local();
    let url = world.serve("--env FLOOD=1");
    wait_until("the flood's end", || !world.notes("flooded").is_empty());
    http::assert_answers(&url);
    world.llmjob("stop").ok();
    assert_has(&world.llmjob("logs").ok(), &["0009999\n"]);
    let too_large = world
        .command("find")
        .args([
            ".", "../state", "-type", "f", "-size", "+5M", "-name", "*log*",
        ])
        .ok();
    assert_eq!(too_large, "");
}

#[test]
fn the_folders_of_old_jobs_are_pruned_and_no_others() {
    let world = World::local();
    world.serve("--name live");
    let jobs = "state/jobs";
    let make = |name: &str, file: &str, age: &str| {
        let folder = world.path(&format!("{jobs}/{name}"));
        fs::create_dir(&folder).unwrap();
        world
            .command("touch")
            .args(["-d", age, &format!("{folder}/{file}"), &folder])
            .ok();
    };
    make("llmjob-old-000000-1", "end.json", "20 days ago");
    make("llmjob-queued-000000-1", "orders.json", "20 days ago");
    make("the-users-own", "notes", "20 days ago");
    for number in 0..30 {
        make(
            &format!("llmjob-recent-000000-{number}"),
            "closed",
            "1 hour ago",
        );
    }
    world.serve("--name new");
    let left = world.command("ls").arg(world.path(jobs)).ok();
    assert_has(
        &left,
        &[
            "llmjob-live-",
            "llmjob-new-",
            "llmjob-queued-",
            "the-users-own",
        ],
    );
    assert_eq!(
        (
            left.matches("llmjob-old").count(),
            left.matches("llmjob-recent").count()
        ),
        (0, 20)
    );
}
