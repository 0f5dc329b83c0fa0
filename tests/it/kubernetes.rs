//! A real Kubernetes cluster, as its ordinary user. The endings are in `lifecycle`.

use std::fs;

use crate::support::*;

#[test]
#[ignore = "scripts/test --full"]
fn real_engines_serve_a_model_that_was_pushed_to_a_claim() {
    let world = World::kubernetes();
    let _turn = engine_turn();
    world.claim("ReadWriteOnce");
    let path = world
        .llmjob(&format!(
            "models push {} --claim models",
            testbed("models/chat.gguf")
        ))
        .ok();
    assert!(path.starts_with("/models/") && world.cluster.jobs().is_empty());
    for (image, engine) in [("llama", "llamacpp"), ("ollama", "ollama")] {
        let options =
            "--claim models --gpus 1 --allow-cpu --cpus 1 --context 256 --port auto --detach";
        let url = world
            .llmjob(&format!(
                "serve chat.gguf --image localhost/{image}:test {options}"
            ))
            .ok();
        world.assert_sdk_works(&url);
        assert_eq!(world.status()["models"][0]["engine"], engine);
        assert_has(
            &world.cluster.user("get pods -o json").ok(),
            &["\"nvidia.com/gpu\": \"1\"", "podAffinity"],
        );
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    }
    assert_eq!(
        world
            .llmjob("models rm chat.gguf --claim models --json")
            .json()["models"],
        json!([testbed("models/chat.gguf")])
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn python_clients_lose_nothing_across_a_walltime_on_a_single_node_claim() {
    let world = World::kubernetes();
    world.claim("ReadWriteOnce");
    let url = world.serve("--time 35s --for 1h --claim models");
    world.under_load(&url, true, || {
        world.wait_for_job(2);
        wait_until("the first job's end", || {
            world.status()["jobs"][0]["state"] == "ended"
        });
    });
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn the_cluster_itself_cleans_up_if_nobody_returns() {
    let world = World::kubernetes();
    world.serve("--linger 8s");
    world.kill_supervisor();
    // This one is never given its agent.
    let manifest = world
        .llmjob(&format!(
            "serve --dry-run {}",
            world.stand_in(
                "--image localhost/busybox:test --linger 2s --name n --time 10m --queue-timeout 1h"
            )
        ))
        .json();
    assert_eq!(
        (
            &manifest["spec"]["activeDeadlineSeconds"],
            &manifest["spec"]["template"]["spec"]["activeDeadlineSeconds"]
        ),
        (&json!(4200), &json!(600))
    );
    let name = manifest["metadata"]["name"].as_str().unwrap();
    fs::write(world.path("job.json"), manifest.to_string()).unwrap();
    world
        .cluster
        .user(&format!("create secret generic {name}"))
        .ok();
    let applied = world
        .cluster
        .user(&format!("apply -f {}", world.path("job.json")))
        .outcome();
    assert_eq!((applied.code, applied.stderr.as_str()), (Some(0), ""));
    wait_until("everything to go", || {
        world.cluster.jobs() == format!("secret/{name}")
    });
}

#[test]
#[ignore = "scripts/test --full"]
fn what_cannot_clear_fails_and_what_can_says_why() {
    let world = World::kubernetes();
    let fails = |options, parts: &[&str]| {
        world
            .llmjob(&format!("serve {}", world.stand_in(options)))
            .fails(1, parts);
        assert_eq!(world.cluster.jobs(), "");
    };
    fails("--claim nowhere", &["there is no claim nowhere"]);
    fails("--image 'Not An Image'", &["the image cannot be pulled"]);
    fails("--image localhost/busybox:test", &["no llmjob binary runs"]);
    fails("--namespace kube-system", &["forbidden", "`edit` role"]);
    let waits = |options: &str, reason: &str| {
        world.serve(&format!("--no-wait {options}"));
        wait_until(reason, || {
            world.status()["detail"].as_str().unwrap().contains(reason)
        });
        world.llmjob("stop").ok();
        world.assert_ended("stopped");
    };
    let claim = json!({ "accessModes": ["ReadWriteMany"], "resources": { "requests": { "storage": "9Pi" } } });
    world.cluster.apply(json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "unbound" }, "spec": claim }));
    waits(
        "--claim unbound",
        "unbound immediate PersistentVolumeClaims",
    );

    world
        .cluster
        .admin("create quota q --hard=limits.memory=300Mi")
        .ok();
    wait_until("the quota", || {
        world.cluster.admin("get quota q").ok().contains("0/300Mi")
    });
    fails("--mem 1G", &["exceeded quota", "--mem"]);
    world.serve("--name first");
    world.serve("--name second --no-wait");
    wait_until("the reason", || {
        world
            .llmjob("status second")
            .ok()
            .contains("waiting for quota")
    });
    world.llmjob("stop --all").ok();
}

fn with_a_sidecar() -> World {
    let world = World::kubernetes();
    let secure =
        "securityContext = { allowPrivilegeEscalation = false, capabilities.drop = ['ALL'] }";
    let patch = format!(
        "[[profiles.k.pod-patch.spec.containers]]\nname = 'sidecar'\nimage = 'localhost/busybox:test'\n{secure}\n\
         command = ['sh', '-c', 'trap exit TERM; sleep 600 & wait']\n\
         [profiles.k.pod-patch.spec.securityContext]\nrunAsUser = 54321\n"
    );
    world.configure(&(fs::read_to_string(world.path("state/config.toml")).unwrap() + &patch));
    world
}

#[test]
fn a_sidecar_does_not_keep_the_pod_of_an_agent_that_nobody_returns_to() {
    let world = with_a_sidecar();
    world.serve("--linger 5s --time 1h");
    world.kill_supervisor();
    let holding = "get pods --field-selector status.phase=Running -o name";
    // The kubelet measures a volume once in one to two minutes.
    wait_until("the agent to leave", || {
        world.cluster.user("get pods").ok().contains("1/2")
    });
    wait_within(
        std::time::Duration::from_secs(240),
        "the pod to end",
        || world.cluster.user(holding).ok().is_empty().then_some(()),
    );
    world.assert_ended("abandoned");
}

#[test]
fn a_pod_suits_a_strict_cluster_and_outlasts_aborted_streams_and_a_sidecar() {
    let world = with_a_sidecar();
    world
        .cluster
        .user("create service clusterip vllm --tcp=80")
        .ok();
    let url = world.serve("--gpus 1 --node-selector gpu.nvidia.com/class=A100_NVLINK_80GB");
    for _ in 0..5 {
        http::stream(&url, json!({ "max_tokens": 100_000 }))
            .next()
            .unwrap();
    }
    assert!(
        !http::post(&url, "/v1/echo", &json!({})).1["env"]
            .to_string()
            .contains("VLLM_PORT")
    );
    assert!(
        !world.status()["history"]
            .to_string()
            .contains("reconnecting")
    );
    let pod = world.cluster.user("get pods -o name").ok();
    let inside = |line: &str| {
        world
            .cluster
            .user(&format!("exec {pod} -c llmjob -- sh -c '{line}'"))
            .outcome()
            .stdout
    };
    let seen = inside("id -u; touch $HOME/x && echo writable; df -m /dev/shm");
    assert!(
        seen.starts_with("54321\nwritable\n") && !seen.contains(" 64 "),
        "{seen}"
    );
    inside("kill 1");
    world.assert_ended("cancelled");
}

#[test]
fn exec_stands_in_for_a_forbidden_port_forward_and_is_redialled_with_new_credentials() {
    let mut world = World::kubernetes();
    world.cluster.admin("create serviceaccount limited").ok();
    let resources = "jobs.batch,pods,pods/exec,pods/log,secrets,events";
    world
        .cluster
        .admin(&format!(
            "create role limited --verb=get,list,create,delete --resource={resources}"
        ))
        .ok();
    let cluster::Cluster::Kubernetes(namespace) = &world.cluster else {
        panic!()
    };
    world
        .cluster
        .admin(&format!(
            "create rolebinding limited --role limited --serviceaccount {namespace}:limited"
        ))
        .ok();
    // The plugin's tokens expire at once, and each is revoked when its Secret is deleted.
    let renew = || {
        world
            .cluster
            .admin("delete secret anchor --ignore-not-found")
            .ok();
        world.cluster.admin("create secret generic anchor").ok();
        let token = world
            .cluster
            .admin("create token limited --bound-object-kind Secret --bound-object-name anchor")
            .ok();
        let status = json!({ "token": token, "expirationTimestamp": "2020-01-01T00:00:00Z" });
        let credential = json!({ "apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status });
        fs::write(world.path("credential"), credential.to_string()).unwrap();
    };
    renew();
    let config = fs::read_to_string(format!("{}/user.kubeconfig", cluster::kube_folder())).unwrap();
    let plugin = json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": [world.path("credential")], "interactiveMode": "Never" } });
    fs::write(
        world.path("kubeconfig"),
        format!(
            "{}users: [{{name: test, user: {plugin}}}]",
            config.split("users:").next().unwrap()
        ),
    )
    .unwrap();
    let kubeconfig = world.path("kubeconfig");
    let url = world
        .llmjob(&format!("serve --detach {}", world.stand_in("")))
        .env("KUBECONFIG", &kubeconfig)
        .ok();
    renew();
    let pod = world.cluster.user("get pods -o name").ok();
    let processes = world.cluster.user(&format!("exec {pod} -- ps")).ok();
    let bridge = processes
        .lines()
        .find(|line| line.contains("role bridge"))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap();
    world
        .cluster
        .user(&format!("exec {pod} -- kill -9 {bridge}"))
        .ok();
    wait_until("the drop", || {
        world.status()["history"]
            .to_string()
            .contains("reconnecting")
    });
    http::assert_answers(&url);
    world.set("KUBECONFIG", &kubeconfig);
    world.llmjob("stop").ok();
    assert_eq!(world.cluster.jobs(), "secret/anchor");
}

#[test]
fn an_eviction_is_known_for_one_even_after_its_pod_has_gone() {
    let world = World::kubernetes();
    world.serve("");
    let job = world.status()["jobs"][0].clone();
    world.kill_supervisor();
    world.cluster.preempt(&job);
    wait_until("the pod to go", || !world.cluster.jobs().contains("pod/"));
    world.assert_ended("preempted");
}

#[test]
fn a_pod_that_never_started_is_charged_nothing() {
    let world = World::kubernetes();
    let waits = [
        ("--image localhost/absent:test", "cannot pull the image yet"),
        (
            "--node-selector gpu.nvidia.com/class=H100",
            "didn't match Pod's node affinity/selector",
        ),
    ];
    for (options, reason) in waits {
        world.serve(&format!("--no-wait --gpus 1 {options}"));
        wait_until(reason, || {
            world.status()["detail"].as_str().unwrap().contains(reason)
        });
        world.llmjob("stop").ok();
        let status = world.assert_ended("stopped");
        assert_eq!(
            (&status["gpu_hours"], &status["node_hours"]),
            (&json!(0.0), &json!(0.0))
        );
    }
}
