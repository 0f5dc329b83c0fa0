//! One model across several nodes, with the stand-in as vLLM.

use std::fs;

use crate::support::cluster::Cluster;
use crate::support::*;

const TWO: &str = "--nodes 2 --trust-network";

/// A model, and the stand-in under vLLM's name, where every node finds them.
fn model_in(world: &World, fields: Value) -> String {
    let (folder, on_node) = match &world.cluster {
        Cluster::Kubernetes(_) => {
            let config = world.read("state/config.toml");
            world.configure(&config.replace(
                "gpus = 0",
                "gpus = 0\nclaim = 'models'\nengine-path = 'stand-in'\nengine = 'vllm'",
            ));
            (world.claim("ReadWriteMany"), "/models".to_owned())
        }
        _ => {
            world.install(&example("stand-in"), "vllm");
            (world.path("notes"), world.path("notes"))
        }
    };
    fs::create_dir_all(format!("{folder}/m")).unwrap();
    for (name, bytes) in weights::repository(fields, Some("{{ messages }}")) {
        fs::write(format!("{folder}/m/{name}"), bytes).unwrap();
    }
    format!(
        "{on_node}/m {} --env NOTES={}",
        world.target,
        world.path("notes")
    )
}

fn serve(world: &World, options: &str) -> String {
    world.serve_models(&format!("{} {TWO} {options}", model_in(world, json!({}))))
}

/// Sends a signal to the processes of rank 1 whose command lines hold `mark`.
fn signal_on_second_node(world: &World, signal: &str, mark: &str) {
    let script = format!(
        "for p in /proc/[0-9]*; do grep -qs LLMJOB_RANK=1 $p/environ && tr '\\0' ' ' <$p/cmdline | grep -q '^[^ ]*{mark}' && kill {signal} ${{p#/proc/}}; done; true"
    );
    match &world.cluster {
        Cluster::Slurm(_) => world.cluster.on("gpu02 alice", &script).ok(),
        _ => {
            let pod = world
                .cluster
                .user("get pods -l batch.kubernetes.io/job-completion-index=1 -o name")
                .ok();
            let mut exec = world.cluster.user(&format!("exec {pod} -- sh -c"));
            exec.arg(script).outcome().stdout
        }
    };
}

const ENGINE: &str = "\\(vllm\\|stand-in\\) serve";
const AGENT: &str = " --llmjob-role agent";

fn it_serves_shows_every_node_and_leaves_nothing(world: &World) {
    let url = serve(world, "--gpus 1");
    http::assert_answers(&url);
    let arguments = http::engine_has(&url, "arguments");
    assert_has(
        &arguments,
        &[
            " --tensor-parallel-size 1 --pipeline-parallel-size 2 ",
            " --nnodes 2 --node-rank 0 ",
            " --uds /tmp/llmjob-",
        ],
    );
    assert!(!arguments.contains("--port "), "{arguments}");
    let status = wait_for("both nodes' use", || {
        Some(world.status())
            .filter(|status| status["jobs"][0]["usage"]["nodes"][1]["memory"].is_u64())
            .filter(|status| status["jobs"][0]["nodes"][1].is_string())
    });
    let job = &status["jobs"][0];
    assert_eq!(
        (&job["gpus"], job["nodes"].as_array().unwrap().len()),
        (&json!(2), 2)
    );
    let [first, second] = [0, 1].map(|rank| job["usage"]["nodes"][rank]["node"].as_str().unwrap());
    assert_has(
        &world.llmjob("status").ok(),
        &[&format!("on {first}: CPU"), &format!("on {second}: CPU")],
    );
    assert_has(
        &world.llmjob("logs").ok(),
        &[
            &format!("[rank 0 on {first}] INFO rank 0 uses eth0"),
            &format!("[rank 1 on {second}] INFO rank 1 uses eth0"),
            "--headless",
        ],
    );
    world.llmjob("stop").ok();
    let status = world.assert_ended("stopped");
    let [gpu_hours, node_hours] =
        ["gpu_hours", "node_hours"].map(|key| status[key].as_f64().unwrap());
    assert!(gpu_hours > 0.0 && gpu_hours == node_hours, "{status:#}");
}

fn a_rank_that_dies_restarts_all_in_the_same_job(world: &World) {
    let url = serve(world, "");
    let mut stream = http::stream(&url, json!({ "max_tokens": 600, "pace_ms": 20 }));
    let first = stream.next().unwrap();
    signal_on_second_node(world, "-KILL", ENGINE);
    let events: Vec<_> = [first].into_iter().chain(stream).collect();
    assert_eq!(http::whole(&events), http::counting(600));
    let log = world.llmjob("logs").ok();
    assert_has(
        &log,
        &[
            "restarting: rank 1 on ",
            " failed first: the engine was killed by signal 9",
        ],
    );
    assert_eq!(log.matches("INFO rank 0 uses").count(), 2, "{log}");
    assert_eq!(world.status()["jobs"].as_array().unwrap().len(), 1);
}

fn the_error_shows_the_rank_that_failed_first(world: &World) {
    let line = format!(
        "serve {} {TWO} --port auto --env FAILING_RANK=1",
        model_in(world, json!({}))
    );
    let outcome = world.llmjob(&line).outcome();
    let error = &outcome.stderr[outcome.stderr.find("error: ").unwrap()..];
    assert_has(
        error,
        &[
            "rank 1 on ",
            "failed first",
            "4 times in a row",
            "the weights of rank 1 are damaged",
        ],
    );
    assert!(
        outcome.code == Some(1) && !error.contains("closed by peer"),
        "{error}"
    );
    world.assert_ended("failed");
}

fn a_lost_agent_takes_the_job_with_it_and_for_gets_another(world: &World) {
    let url = serve(world, "--for 1h");
    signal_on_second_node(world, "-KILL", AGENT);
    let status = world.wait_for_job(2);
    assert_eq!(status["jobs"][0]["reason"], "failed");
    http::assert_answers(&url);
    world.cluster.cancel(&status["jobs"][1]["id"]);
    assert_eq!(
        world.assert_ended("cancelled")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

fn a_preemption_of_the_second_node_is_one_of_the_job(world: &World) {
    serve(world, "--gpus 1 -p preempt");
    wait_until("the scheduler to name both nodes", || {
        world.status()["jobs"][0]["nodes"][1].is_string()
    });
    let mut job = world.status()["jobs"][0].clone();
    job["node"] = job["nodes"][1].clone();
    world.cluster.preempt(&job);
    world.assert_ended("preempted");
}

fn real_sdk_clients_lose_nothing_across_a_walltime(world: &World) {
    let url = serve(world, "--time 40s --for 1h");
    world.under_load(&url, true, || {
        world.wait_for_job(2);
        wait_until("the first job's end", || {
            world.status()["jobs"][0]["state"] == "ended"
        });
    });
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

macro_rules! on_both_schedulers {
    ($($(#[$on_kubernetes:meta])? $test:ident),*) => {
        mod slurm { $(#[test] fn $test() { super::$test(&super::World::slurm()) })* }
        mod kubernetes { $(#[test] $(#[$on_kubernetes])? fn $test() { super::$test(&super::World::kubernetes()) })* }
    };
}

on_both_schedulers!(
    it_serves_shows_every_node_and_leaves_nothing,
    #[ignore = "scripts/test --full"]
    a_rank_that_dies_restarts_all_in_the_same_job,
    #[ignore = "scripts/test --full"]
    the_error_shows_the_rank_that_failed_first,
    #[ignore = "scripts/test --full"]
    a_lost_agent_takes_the_job_with_it_and_for_gets_another,
    #[ignore = "scripts/test --full"]
    a_preemption_of_the_second_node_is_one_of_the_job,
    #[ignore = "scripts/test --full"]
    real_sdk_clients_lose_nothing_across_a_walltime
);

#[test]
fn it_is_refused_without_trust_on_other_engines_and_on_one_machine() {
    let world = World::local();
    let model = model_in(&world, json!({}));
    let refused = |options: &str, code, parts: &[&str]| {
        world.llmjob(&format!("serve {options}")).fails(code, parts)
    };
    refused(
        &format!("{model} --nodes 2 --dry-run"),
        2,
        &["--trust-network", "any user of the cluster could reach"],
    );
    refused(
        &format!("{model} {TWO} --engine llamacpp"),
        2,
        &["llama.cpp cannot serve a model across nodes", "vLLM"],
    );
    refused(&world.stand_in(TWO), 2, &["across nodes", "vLLM"]);
    refused(&format!("m.gguf {TWO}"), 2, &["vLLM loads safetensors"]);
    refused(&format!("{model} --nodes 0"), 2, &["--nodes cannot be 0"]);
    refused(
        &format!("{model} --nodes 4000000000 --trust-network"),
        2,
        &["at most 64"],
    );
    refused(
        &format!("{model} {TWO} --port auto"),
        1,
        &["one machine", "--on slurm:HOST"],
    );
}

#[test]
fn on_slurm_a_model_that_no_node_holds_is_refused_with_a_command_that_works() {
    let world = World::slurm();
    model_in(
        &world,
        json!({ "hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64 }),
    );
    let weights = fs::File::options()
        .write(true)
        .open(world.path("notes/m/model.safetensors"));
    weights.unwrap().set_len(400 << 30).unwrap();
    world.configure("[profiles.hpc]\non = 'cluster'\nmem = '1G'");
    let model = world.path("notes/m");
    let command = format!("serve {model} --on hpc --nodes 2 --gpus 4 --trust-network");
    world
        .llmjob(&format!("serve {model} --on hpc --dry-run"))
        .fails(
            1,
            &["does not fit in 4 GPUs", &format!("`llmjob {command}`")],
        );

    let Outcome { stdout, stderr, .. } = world.llmjob(&format!("{command} --dry-run")).outcome();
    assert_has(
        &stdout,
        &["--nodes=2", "--ntasks-per-node=1", "--gres=gpu:4"],
    );
    assert_has(
        &stderr,
        &[
            "on 2 nodes with 4 GPUs each, as tensor parallel 4 x pipeline parallel 2",
            "on each node",
            "200.0 GiB weights",
        ],
    );
    world
        .llmjob(&format!(
            "serve {model} --on hpc --nodes 3 --trust-network --dry-run"
        ))
        .fails(1, &["has 2 nodes"]);

    let url = world
        .llmjob(&format!("{command} --port auto --detach --budget 1"))
        .ok();
    assert_has(
        &http::engine_has(&url, "arguments"),
        &[" --tensor-parallel-size 4 --pipeline-parallel-size 2 "],
    );
    // Eight GPUs spend an hour's budget in seven whole minutes.
    assert_eq!(
        world.cluster.on("login alice", "squeue -h -o %l").ok(),
        "7:00"
    );
}

#[test]
fn on_slurm_ranks_that_hang_at_the_rendezvous_are_restarted() {
    let world = World::slurm();
    serve(&world, "--env HANGING_RANK=1 --stall 3s --no-wait");
    wait_until("the restart", || {
        world
            .llmjob("logs")
            .outcome()
            .stdout
            .contains("restarting: rank 1 on gpu02 fell silent first: the engine made no progress")
    });
    world.write("notes/mended", "");
    http::assert_answers(world.wait_for("ready")["url"].as_str().unwrap());
}

#[test]
fn on_slurm_no_process_outlives_a_killed_head_a_cancelled_step_or_the_walltime() {
    let world = World::slurm();
    let model = model_in(&world, json!({}));
    let serve = |options| world.serve_models(&format!("{model} {TWO} --env ORPHAN=1 {options}"));

    serve("");
    let is_head = |line: &str| line.contains("role agent") || line.contains("role job");
    let of_head = "for p in $(pgrep -f 'role (agent|job) /'); do grep -qs LLMJOB_RANK=0 /proc/$p/environ && echo $p; done; true";
    assert!(
        world
            .cluster
            .processes()
            .iter()
            .filter(|(_, line)| is_head(line))
            .count()
            >= 4
    );
    let pids = world
        .cluster
        .on("gpu01 alice", of_head)
        .ok()
        .replace('\n', " ");
    world
        .cluster
        .on("gpu01 alice", &format!("kill -KILL {pids}"))
        .ok();
    world.assert_ended("failed");

    serve("--for 1h");
    let id = world.status()["jobs"][0]["id"].as_str().unwrap().to_owned();
    world.cluster.cancel(&json!(format!("{id}.0")));
    world.assert_ended("cancelled");

    serve("--time 15s");
    world.assert_ended("walltime");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_a_node_that_freezes_ends_the_job() {
    let world = World::slurm();
    serve(&world, "");
    signal_on_second_node(&world, "-STOP", AGENT);
    assert_has(
        &world.assert_ended("failed").to_string(),
        &["the job has lost gpu02"],
    );
}

#[test]
fn on_slurm_it_runs_in_the_users_allocation_on_the_profiles_interface_and_bob_gets_no_answer() {
    let world = World::slurm();
    for (node, last) in [("gpu01", 11), ("gpu02", 12)] {
        let fabric = format!(
            "ip link add ib0 link eth0 up type macvlan mode bridge; ip address add 10.78.0.{last}/24 dev ib0"
        );
        world
            .cluster
            .on(
                &format!("{node} root"),
                &format!("PATH=$PATH:/usr/sbin; {fabric}"),
            )
            .ok();
    }
    world.configure("[profiles.'slurm:cluster']\ntrust-network = true\ninterface = 'ib0'\nsetup = ['export NCCL_IB_HCA=mlx5']\nenv = { NCCL_DEBUG = 'INFO' }");
    let submit = "sbatch --parsable -N2 --gres=gpu:2 -c2 -t10 -o /dev/null --wrap 'sleep 600'";
    let id = world.cluster.on("login alice", submit).ok();
    wait_until("the allocation", || {
        world.cluster.on("login alice", "squeue -h -o %T").ok() == "RUNNING"
    });
    let model = model_in(&world, json!({}));
    world
        .llmjob(&format!("serve {model} --jobid {id} --nodes 3 --port auto"))
        .fails(1, &[&format!("job {id} has 2 nodes")]);

    let url = world.serve_models(&format!("{model} --jobid {id} --nodes 2 --gpus 2"));
    assert_has(
        &http::engine_has(&url, "env"),
        &[
            " NCCL_SOCKET_IFNAME=ib0 ",
            " NCCL_IB_HCA=mlx5 ",
            " NCCL_DEBUG=INFO ",
        ],
    );
    assert_has(
        &world.llmjob("logs").ok(),
        &[
            "rank 0 uses ib0 at 10.78.0.11",
            "rank 1 uses ib0 at 10.78.0.12",
        ],
    );
    let arguments = http::engine_has(&url, "arguments");
    let socket = arguments
        .split(' ')
        .find(|word| word.ends_with(".sock"))
        .unwrap();
    let ask = format!(
        "curl -s -o /dev/null -w '%{{http_code}}' --unix-socket {socket} http://localhost/health"
    );
    let codes = ["alice", "bob"].map(|user| {
        world
            .cluster
            .on(&format!("gpu01 {user}"), &ask)
            .outcome()
            .stdout
    });
    assert_eq!(codes, ["200", "000"]);

    world.llmjob("stop").ok();
    wait_until("the step's end", || {
        world
            .cluster
            .processes()
            .iter()
            .all(|(_, line)| !line.contains("llmjob"))
    });
    assert_eq!(world.cluster.jobs(), id);
}

#[test]
#[ignore = "scripts/test --full"]
fn on_slurm_it_idles_grows_and_takes_another_model() {
    let world = World::slurm();
    let url = serve(&world, "--gpus 1 --for 1h --idle 4s");
    wait_until("the idle endpoint's job to end", || {
        world.wait_for("idle")["jobs"][0]["state"] == "ended"
    });
    assert_eq!(world.cluster.jobs(), "");
    http::assert_answers(&url);

    let second = format!("n={}", world.path("notes/m"));
    world
        .llmjob(&format!("set m --idle off --replicas 2 --add {second}"))
        .ok();
    world.llmjob("wait").ok();
    assert_eq!(http::content(&url, json!({ "model": "n" })), " 0 1 2");
    let status = world.status();
    assert_eq!(
        [0, 1].map(|model| status["models"][model]["replicas"].clone()),
        [2, 2]
    );
    let shapes = world.cluster.on("login alice", "squeue -h -o %D").ok();
    assert!(shapes.lines().all(|nodes| nodes == "2"), "{shapes}");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_kubernetes_the_job_owns_its_service_and_policy_and_a_lone_pod_is_released() {
    let world = World::kubernetes();
    let model = model_in(&world, json!({}));
    world.serve_models(&format!("{model} {TWO}"));
    let objects = world
        .cluster
        .user("get services,networkpolicies,secrets -o json")
        .json();
    let owners: Vec<_> = objects["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item["metadata"]["ownerReferences"][0]["kind"])
        .collect();
    assert_eq!(owners, ["Job"; 3]);
    world.kill_supervisor();
    world.cluster.cancel(&world.status()["jobs"][0]["id"]);
    wait_until("all to go", || {
        world
            .cluster
            .user("get pods,services,networkpolicies,secrets -o name")
            .ok()
            .is_empty()
    });
    world.assert_ended("cancelled");

    world.cluster.admin("create quota q --hard=pods=1").ok();
    wait_until("the quota", || {
        world.cluster.admin("get quota q").ok().contains("0/1")
    });
    world.configure(
        &world
            .read("state/config.toml")
            .replace("gpus = 0", "gpus = 0\njoin-timeout = '8s'"),
    );
    world
        .llmjob(&format!("serve {model} {TWO} --port auto"))
        .fails(
            1,
            &[
                "rank 1 of the job's 2 nodes did not join within 8s",
                "join-timeout",
            ],
        );
    assert_has(
        &world.assert_ended("failed").to_string(),
        &["1 of its 2 pods run"],
    );
}
