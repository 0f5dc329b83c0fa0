//! What compute nodes put in the way: firewalls, neighbours, shared disks and containers.

use std::fs;
use std::process::Command;

use crate::support::*;

fn behind_a_firewall() -> World {
    let world = World::slurm_with("SrunPortRange=7000-7100");
    // Slurm's own ports stay open. The rule lives in the login host's private network.
    let block = "ip rule add to 10.77.0.0/24 uidrange 42001-42001 ipproto tcp sport 10000-65534 dport 10000-65534 blackhole";
    world
        .cluster
        .on("login root", &format!("PATH=$PATH:/usr/sbin; {block}"))
        .ok();
    world
}

#[test]
fn a_job_that_neither_tcp_nor_srun_reaches_is_released_with_the_sites_words() {
    let world = behind_a_firewall();
    world.wrap("srun", "echo >>$notes/sruns; echo 'srun: error: steps from login nodes are not allowed' >&2; exit 1");
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(
            1,
            &[
                "directly or by srun",
                "steps from login nodes are not allowed",
            ],
        );
    world.assert_ended("failed");
    assert_eq!(world.notes("sruns").len(), 4);
}

#[test]
fn a_firewall_before_the_compute_nodes_is_passed_through_srun() {
    let world = behind_a_firewall();
    let url = world.serve("");
    assert_eq!(
        http::whole(&http::stream(&url, json!({ "max_tokens": 500 })).collect::<Vec<_>>()),
        http::counting(500)
    );
    assert!(
        world
            .cluster
            .processes()
            .iter()
            .any(|(_, line)| line.starts_with("srun"))
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn without_namespaces_an_engine_with_no_key_is_refused_on_a_shared_node() {
    let world = World::slurm();
    // The job runs in a user namespace that may have no more below it. The limit is that namespace's own.
    let confine = "[ $(hostname) = login -o -n \"$CONFINED\" ] || CONFINED=1 exec unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec bash -l $0' $0";
    world.configure(&format!(
        "[profiles.'slurm:cluster']\nsetup = {}",
        json!([confine])
    ));
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["other users of gpu01 could reach", "--no-isolate"]);
    http::assert_answers(&world.serve("--no-isolate"));
}

#[test]
fn a_neighbour_who_answers_on_the_engines_port_is_not_taken_for_it() {
    let world = World::slurm();
    // The first run tells its port, and never binds it.
    let port = world.path("notes/port");
    write_script(
        world.path("bin/slow"),
        &format!("[ -e {port} ] && exec stand-in --port $1; echo $1 >{port}; exec sleep 600"),
    );
    let mut serve = world
        .spawn("serve m --command 'slow {port}' --on cluster --no-isolate --port auto --detach");
    let port = wait_for("the port", || world.notes("port").pop());
    world
        .cluster
        .on(
            "gpu01 bob",
            &format!("setsid --fork stand-in --port {port} >/dev/null 2>&1"),
        )
        .ok();
    serve.exits(0, &["ready"]);
    assert_has(
        &world.llmjob("logs").ok(),
        &[&format!(
            "another user's program holds the engine's port {port}"
        )],
    );
    let seen = http::post(
        world.status()["url"].as_str().unwrap(),
        "/v1/echo",
        &json!({}),
    )
    .1;
    assert_has(&seen["env"].to_string(), &["USER=alice"]);
}

#[test]
fn notes_that_come_late_or_stale_fail_no_job() {
    let world = World::slurm();
    world.add_to_profile(&format!(
        "export LD_PRELOAD={} STALE={}",
        world.preload("filesystem"),
        world.path("notes")
    ));
    http::assert_answers(&world.serve(""));
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
    assert_eq!(world.jobs_ever(), 1);
    for name in ["orders.json", "address.json", "end.json"] {
        assert!(
            fs::exists(world.path(&format!("notes/{name}"))).unwrap(),
            "{name} met no fault"
        );
    }
}

/// Builds the image `$WORK/ENGINE` from these files of the engine, its program first, and returns its path.
///
/// It is a folder, since unpacking an image file takes either FUSE or a minute. Apptainer must build it all the same:
/// variables are passed in by way of a script that it adds to every image.
fn build_image(world: &World, engine: &str, files: &[&str]) -> String {
    let root = world.path("image-root");
    let image = world.path(&format!("cluster/work/alice/{engine}"));
    Command::new(repository("tests/testbed/engine-root"))
        .arg(&root)
        .args(
            files
                .iter()
                .map(|file| testbed(&format!("{engine}/{file}"))),
        )
        .ok();
    Command::new(testbed("apptainer/bin/apptainer"))
        .args(["build", "--sandbox", &image, &root])
        .ok();
    image
}

#[test]
#[ignore = "scripts/test --full"]
fn real_ollama_serves_from_an_apptainer_image() {
    let world = World::slurm();
    let _turn = engine_turn();
    build_image(&world, "ollama", &["bin/ollama", "lib/ollama"]);
    // As upstream's image sets it.
    world.write(
        "cluster/work/alice/ollama/.singularity.d/env/10-docker2singularity.sh",
        "export OLLAMA_HOST=0.0.0.0:11434\n",
    );
    let setup = format!(
        "export PYTHONPATH=/of/the/node PATH=$PATH:{}",
        testbed("apptainer/bin")
    );
    world.configure(&format!(
        "[profiles.p]\non = 'cluster'\nsetup = '{setup}'\nimage = '$WORK/ollama'\nengine = 'ollama'"
    ));
    let options = "--on p --allow-cpu --cpus 1 --context 256 --port auto --detach";
    world.assert_sdk_works(
        &world
            .llmjob(&format!("serve {} {options}", testbed("models/chat.gguf")))
            .ok(),
    );
    let (runner, _) = world
        .cluster
        .processes()
        .into_iter()
        .find(|(_, line)| line.contains("ollama runner"))
        .unwrap();
    let inside = world
        .cluster
        .on(
            "login root",
            &format!("ls /proc/{runner}/root/bin/busybox /proc/{runner}/root/usr/bin"),
        )
        .outcome();
    assert_has(
        &(inside.stdout + &inside.stderr),
        &["busybox\n", "usr/bin': No such file"],
    );
    let environment = world
        .cluster
        .on("login root", &format!("cat /proc/{runner}/environ"))
        .ok();
    assert!(
        environment.contains("OLLAMA_NOPRUNE=1") && !environment.contains("PYTHONPATH"),
        "{environment}"
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn real_llamacpp_is_found_where_its_makers_image_has_it() {
    let world = World::slurm();
    let _turn = engine_turn();
    let image = build_image(&world, "llamacpp", &["bin/llama-server"]);
    // All in one folder, which is not on PATH.
    std::fs::rename(format!("{image}/usr/local/lib"), format!("{image}/app")).unwrap();
    std::fs::rename(
        format!("{image}/usr/local/bin/llama-server"),
        format!("{image}/app/llama-server"),
    )
    .unwrap();
    let setup = format!("PATH=$PATH:{}", testbed("apptainer/bin"));
    world.configure(&format!(
        "[profiles.p]\non = 'cluster'\nsetup = '{setup}'\nimage = '$WORK/llamacpp'"
    ));
    let url = world.serve_models(&format!(
        "{} --on p --gpus 0 --cpus 1 --context 256",
        testbed("models/chat.gguf")
    ));
    assert!(!http::content(&url, json!({})).is_empty());
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
#[ignore = "scripts/test --full"]
fn real_ollama_in_an_image_that_takes_no_variables_fails_with_the_reason() {
    let world = World::slurm();
    let image = build_image(&world, "ollama", &["bin/ollama"]);
    fs::remove_file(format!("{image}/.singularity.d/env/99-base.sh")).unwrap();
    let setup = format!("PATH=$PATH:{}", testbed("apptainer/bin"));
    world.configure(&format!(
        "[profiles.p]\non = 'cluster'\nsetup = '{setup}'\nimage = '$WORK/ollama'\nengine = 'ollama'"
    ));
    world
        .llmjob(&format!(
            "serve {} --on p --gpus 0 --port auto",
            testbed("models/chat.gguf")
        ))
        .fails(1, &["99-base.sh", "apptainer build"]);
    world.assert_ended("failed");
}
