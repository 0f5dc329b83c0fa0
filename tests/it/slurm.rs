//! A real Slurm cluster and sshd, as alice.

mod agents;
mod endings;
mod forms;
mod grants;
mod known_sites;
mod logins;
mod newest;
mod nodes;
mod outages;
mod sites;
mod sooner;
mod unattended;

use std::fs;

use crate::support::*;

fn real(engine: &str, on: &str) -> String {
    format!(
        "serve {} --engine {engine} --on {on} --gpus 1 --time 30m --allow-cpu --cpus 1 --context 256 --detach",
        testbed("models/chat.gguf")
    )
}

/// Everything that bob can try from a host: each listening port and socket, and each place where a key might show.
const PRYING: &str = r#"
    for port in $(ss -ltnH | awk '{ sub(/.*:/, "", $4); print $4 }' | grep -vxE '22|222[23]|681[78]'); do
        for path in /dashboard.json /health /v1/models /api/tags; do
            curl -s -m 3 -o /dev/null -w 'port %{http_code}\n' --noproxy '*' "http://127.0.0.1:$port$path"
            curl -sk -m 3 -o /dev/null -w 'port %{http_code}\n' --noproxy '*' "https://127.0.0.1:$port$path"
        done
    done
    for socket in $sockets; do
        curl -s -m 3 -o /dev/null -w 'socket %{http_code}\n' --unix-socket "$socket" http://localhost/health
    done
    ps axeww; scontrol show job -dd
    find /tmp/llmjob-?????? ~alice "$WORK/../alice" -type f -readable -exec cat {} + 2>/dev/null; true"#;

fn the_sdk_works_from_everywhere_and_bob_gets_nothing(engine: &str) {
    let world = World::slurm();
    let _turn = engine_turn();
    world.provide(engine);
    for on in ["slurm:cluster", "slurm:cluster-noforward"] {
        world.assert_sdk_works(
            &world
                .llmjob(&format!("{} --port auto", real(engine, on)))
                .ok(),
        );
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    }
    assert_eq!(
        world
            .on_login(&format!("llmjob {}", real(engine, "slurm")))
            .ok(),
        "http://127.0.0.1:11434/v1"
    );
    fs::copy(
        repository("examples/client.py"),
        world.path("notes/client.py"),
    )
    .unwrap();
    let client = format!(
        "OPENAI_BASE_URL=http://localhost:11434/v1 OPENAI_API_KEY=none {} {}",
        testbed("python/bin/python"),
        world.path("notes/client.py")
    );
    assert_sdk_output(&world.on_login(&client).ok());

    let key = world.on_login("llmjob env --json").json()["OPENAI_API_KEY"]
        .as_str()
        .unwrap()
        .to_owned();
    let node = world.on_login("llmjob status --json").json()["jobs"][0]["node"]
        .as_str()
        .unwrap()
        .to_owned();
    for (host, tried) in [("login", "port 401"), (&node, "socket 000")] {
        let sockets = world
            .cluster
            .on(
                &format!("{host} root"),
                "find /tmp -maxdepth 3 -type s -user alice",
            )
            .ok();
        let found = world
            .cluster
            .on(
                &format!("{host} bob"),
                &format!("sockets='{sockets}'{PRYING}"),
            )
            .ok();
        let answers: Vec<_> = found
            .lines()
            .filter(|line| line.starts_with("port ") || line.starts_with("socket "))
            .collect();
        assert!(
            answers.contains(&tried)
                && answers
                    .iter()
                    .all(|line| line.ends_with(" 000") || line.ends_with(" 401")),
            "{answers:?}"
        );
        assert!(!found.contains(&key) && !found.contains("PRIVATE KEY"));
    }
    // Anyone gets the dashboard's page, which is the same for every endpoint.
    let page = world
        .cluster
        .on("login bob", "curl -sf localhost:11434/")
        .ok();
    assert!(
        page.contains("<html")
            && !page.contains("chat.gguf")
            && !page.contains(&key)
            && !page.contains(&node)
    );
    let invited = format!("curl -sf -H 'Authorization: Bearer {key}' localhost:11434/health");
    assert_has(&world.cluster.on("login bob", &invited).ok(), &["ready"]);
    world.on_login("llmjob stop").ok();
    world.assert_released();
}

#[test]
fn real_llamacpp_serves_alice_and_only_her() {
    the_sdk_works_from_everywhere_and_bob_gets_nothing("llamacpp");
}

#[test]
fn real_ollama_serves_alice_and_only_her() {
    the_sdk_works_from_everywhere_and_bob_gets_nothing("ollama");
}

#[test]
fn real_engines_on_the_cpu_fail_and_release_the_job() {
    let world = World::slurm();
    let _turn = engine_turn();
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
        world
            .llmjob(&format!(
                "{} --port auto",
                real(engine, "cluster").replace("--allow-cpu", "")
            ))
            .fails(1, &["did not land wholly on the GPU", "--allow-cpu"]);
        world.assert_ended("failed");
    }
}

#[test]
fn what_can_be_known_before_queueing_is_refused_before_queueing() {
    let world = World::slurm();
    let good = world.path("notes/m.gguf");
    let corrupt = world.path("notes/bad.gguf");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    fs::write(&good, weights::gguf(4096)).unwrap();
    fs::write(&corrupt, &weights::gguf(4096)[..2000]).unwrap();
    fs::copy(&good, world.path("home/here.gguf")).unwrap();
    let fails = |line: &str, parts: &[&str]| {
        world
            .llmjob(&format!("serve --port auto {line}"))
            .fails(1, parts);
    };
    fails(
        &format!("{good} --on cluster --no-install"),
        &["there is no llama-server or ollama on login"],
    );
    world.install(&example("stand-in"), "llama-server");
    fails(
        &format!("{good} --on cluster -p gpuu"),
        &["unknown partition `gpuu`", "did you mean `gpu`?"],
    );
    fails(
        &format!("{good} --on cluster -p devel --time 2h"),
        &["limit of 30m in devel", "--time 30m --for 2h"],
    );
    for too_much in ["--gpus 5", "--cpus 17", "--mem 65G"] {
        let line = format!("{good} --on cluster {too_much}");
        fails(
            &line,
            &[
                "Requested node configuration is not available",
                "no node there has that much",
            ],
        );
        fails(
            &format!("{line} --dry-run"),
            &["no node there has that much"],
        );
    }
    fails(
        &format!("{good} --on cluster --jobid 999"),
        &["no running job 999"],
    );
    fails(
        &format!("{good} --on ssh:cluster"),
        &["login is a login node", "--on slurm:cluster"],
    );
    fails(
        "/nowhere.gguf --on cluster",
        &["there is no file /nowhere.gguf on login"],
    );
    fails(
        "./here.gguf --on cluster",
        &["llmjob models push ./here.gguf"],
    );
    fails(&format!("{corrupt} --on cluster"), &["cut short"]);
    let port = taken.local_addr().unwrap().port();
    world
        .llmjob(&format!("serve {good} --on cluster --port {port}"))
        .fails(1, &["is taken", "--port auto"]);
    let dry_run = world
        .llmjob(&format!(
            "serve {good} --on cluster -p gpu --gpus a100:2 --time 90s --dry-run"
        ))
        .ok();
    assert_has(
        &dry_run,
        &[
            "--gres=gpu:a100:2",
            "--cpus-per-task=8",
            "--time=2",
            "--no-requeue",
            "--partition=gpu",
        ],
    );
    fs::rename(
        world.path("cluster/ssh-22.sock"),
        world.path("cluster/unplugged"),
    )
    .unwrap();
    fails(
        &format!("{good} --on cluster"),
        &["cannot reach cluster over ssh", "ssh cluster"],
    );
    write_script(
        world.path("cluster/bin/ssh"),
        "echo 'ssh: Could not resolve hostname clutser' >&2; exit 255",
    );
    fails(
        &format!("{good} --on clutser"),
        &["the spelling of the host or profile"],
    );
    assert_eq!(world.cluster.on("login root", "squeue -h -t all").ok(), "");
}

#[test]
fn an_offline_cluster_gets_its_engine_and_a_pushed_model_through_this_machine() {
    let mut world = World::slurm();
    let hub = hub::Hub::serving(&mut world);
    world.add_to_profile("export CONDA_OVERRIDE_GLIBC=2.39");
    hub.llamacpp_release(
        packages::CUDA_FLAVOUR,
        packages::stand_in_as("llama-server"),
    );
    fs::write(world.path("home/m.gguf"), weights::gguf(20 << 20)).unwrap();
    let path = world.llmjob("models push m.gguf --on cluster").ok();
    assert!(
        path.starts_with(&world.path("cluster/work/alice/llmjob/"))
            && fs::read(path).unwrap() == weights::gguf(20 << 20)
    );
    let outcome = world
        .llmjob("serve m.gguf --on cluster --port auto --detach")
        .outcome();
    assert_has(
        &outcome.stderr,
        &["installing llamacpp-12651-cuda", "upload"],
    );
    http::assert_answers(outcome.stdout.trim());
    world
        .llmjob("models rm m.gguf --on cluster")
        .fails(1, &["the endpoint m uses"]);
}

#[test]
fn a_folder_is_pushed_and_then_served_by_its_name() {
    let world = World::slurm();
    world.install(&example("stand-in"), "vllm");
    world.save_model("runs/tuned", json!({}), Some("{{ messages }}"));
    world
        .llmjob("serve runs/tuned/ --on cluster --port auto")
        .fails(1, &["llmjob models push runs/tuned/"]);
    let folder = world.llmjob("models push runs/tuned/ --on cluster").ok();
    assert_eq!(
        fs::read_to_string(format!("{folder}/config.json")).unwrap(),
        world.read("home/runs/tuned/config.json")
    );
    http::assert_answers(&world.serve_models("./tuned --on cluster"));
    assert_eq!(world.status()["models"][0]["engine"], "vllm");
    world
        .llmjob("models rm ./tuned --on cluster")
        .fails(1, &["the endpoint tuned uses"]);
}

#[test]
fn files_of_one_name_are_pushed_and_served_as_different_models() {
    let world = World::slurm();
    world.install(&example("stand-in"), "llama-server");
    for (run, size) in [("runA", 4096), ("runB", 8192)] {
        world.write(&format!("home/{run}/model.gguf"), weights::gguf(size));
        world
            .llmjob(&format!("models push ./{run}/model.gguf --on cluster"))
            .ok();
    }
    let arguments = http::engine_has(
        &world.serve_models("./runA/model.gguf --on cluster"),
        "arguments",
    );
    let served = arguments
        .split(' ')
        .find(|word| word.ends_with(".gguf"))
        .unwrap();
    assert_eq!(fs::read(served).unwrap(), weights::gguf(4096));
    world.llmjob("stop").ok();

    let serve = |run: &str| {
        world.llmjob(&format!(
            "serve ./{run}/model.gguf --on cluster --port auto --detach"
        ))
    };
    serve("runC").fails(1, &["runC/model.gguf"]);
    world.write("home/runA/model.gguf", weights::gguf(6000));
    serve("runA").fails(1, &["models push"]);

    // The same spelling means another file in another folder.
    world.write("home/other/runB/model.gguf", weights::gguf(5000));
    let elsewhere = world.path("home/other");
    world
        .llmjob("models push ./runB/model.gguf --on cluster")
        .current_dir(&elsewhere)
        .fails(1, &["has been pushed from"]);
    fs::remove_file(world.path("home/other/runB/model.gguf")).unwrap();
    serve("runB")
        .current_dir(&elsewhere)
        .fails(1, &["has been pushed from"]);

    world
        .llmjob("models rm ./runB/model.gguf --on cluster")
        .ok();
    world
        .llmjob("serve model.gguf --on cluster --port auto --detach")
        .fails(1, &["differs", "models push"]);
}

#[test]
fn a_job_that_has_no_gpu_takes_none_of_its_nodes() {
    let world = World::slurm();
    world.install_gpu_driver();
    world.serve("");
    world.llmjob("stop").ok();
    let ask = "curl -s $OPENAI_BASE_URL/echo -d {} | grep -o CUDA_VISIBLE_DEVICES=[-0-9]*";
    write_script(world.path("bin/ask"), ask);
    let gpus_with = |flags: &str| {
        let run = "llmjob run m --command 'stand-in --port {port}' -- ask";
        world
            .on_login(&format!(
                "LD_LIBRARY_PATH={} srun -w gpu01 -t 2 {flags} {run}",
                world.path("bin")
            ))
            .ok()
    };
    assert_eq!(gpus_with(""), "CUDA_VISIBLE_DEVICES=-1");
    assert_eq!(gpus_with("--gres=gpu:1"), "CUDA_VISIBLE_DEVICES=0");
}

#[test]
fn a_plain_machine_is_reached_over_ssh() {
    let mut world = World::slurm();
    world.target = "--on ssh:cluster --force".into();
    http::assert_answers(&world.serve(""));
    world.kill_supervisor();
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn an_allocation_that_the_user_has_is_used_and_never_cancelled() {
    let world = World::slurm();
    let id = world
        .on_login("sbatch --parsable --gres=gpu:2 -t 10 -o /dev/null --wrap 'sleep 600'")
        .ok();
    wait_until("the allocation", || {
        world.on_login("squeue -h -o %T").ok() == "RUNNING"
    });
    let url = world.serve(&format!("--jobid {id}"));
    assert_eq!(
        http::chat(&url, json!({})).1["system_fingerprint"],
        "gpu01/0"
    );
    assert!(world.status()["jobs"][0]["id"] == id && world.status()["ends_at"].is_string());
    world.llmjob("stop").ok();
    assert_eq!(world.on_login("squeue -h -o %T").ok(), "RUNNING");
    wait_until("llmjob's processes to exit", || {
        let processes = world.cluster.processes();
        processes.iter().all(|(_, line)| !line.contains("llmjob-"))
    });
    world.serve(&format!("--jobid {id}"));
    world.cluster.cancel(&id.into());
    world.assert_ended("cancelled");

    let ask = "curl -s $OPENAI_BASE_URL/chat/completions -H content-type:application/json -d {}";
    let run = format!("llmjob run m --command 'stand-in --port {{port}}' -- sh -c '{ask}'");
    assert_has(
        &world
            .on_login(&format!("salloc --gres=gpu:1 -t 5 {run}"))
            .ok(),
        &["gpu01/0"],
    );
    write_script(world.path("notes/job"), &run);
    assert_has(
        &world
            .on_login(&format!(
                "sbatch --wait --gres=gpu:1 -t 5 -o out {}; cat out",
                world.path("notes/job")
            ))
            .ok(),
        &["gpu01/0", "until"],
    );
    assert_eq!(
        world.on_login("squeue -h -t all").ok().lines().count(),
        3,
        "no job was submitted but the user's own"
    );
}

#[test]
fn a_supervisor_on_the_login_node_is_brought_to_this_machine() {
    let world = World::slurm();
    world
        .on_login("llmjob serve m --command 'stand-in --port {port}' --detach")
        .ok();
    let mut attach = world.spawn("attach m --on slurm:cluster --port auto");
    let url = wait_for("the port", || {
        attach
            .stderr()
            .split_whitespace()
            .find(|word| word.starts_with("http://"))
            .map(String::from)
    });
    http::assert_answers(&url);
    world.on_login("llmjob stop").ok();
    attach.exits(0, &["it was stopped"]);
}

#[test]
fn eight_replicas_fill_two_nodes_and_losing_one_or_a_whole_job_loses_no_request() {
    let world = World::slurm();
    let url = world.serve("--replicas 8 --gpus 1");
    let status = wait_for("all replicas", || {
        Some(world.status()).filter(|status| status["models"][0]["replicas"] == 8)
    });
    assert_eq!(status["jobs"].as_array().unwrap().len(), 2);
    let gpus: std::collections::BTreeSet<_> = (0..16)
        .map(|_| {
            http::chat(&url, json!({})).1["system_fingerprint"]
                .as_str()
                .unwrap()
                .to_owned()
        })
        .collect();
    assert_eq!(
        Vec::from_iter(gpus),
        [
            "gpu01/0", "gpu01/1", "gpu01/2", "gpu01/3", "gpu02/0", "gpu02/1", "gpu02/2", "gpu02/3"
        ]
    );
    world.under_load(&url, true, || {
        world
            .cluster
            .on("login root", &format!("kill -9 {}", world.notes("pids")[0]))
            .ok();
        wait_until("the restart", || world.notes("pids").len() == 9);
        world.cluster.cancel(&status["jobs"][1]["id"]);
        wait_until("the job's end", || {
            world.status()["jobs"][1]["state"] == "ended"
        });
    });
    wait_until("four replicas", || {
        world.wait_for("ready")["models"][0]["replicas"] == 4
    });
    world.cluster.cancel(&status["jobs"][0]["id"]);
    world.assert_ended("cancelled");
}
