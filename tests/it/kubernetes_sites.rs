//! The rules of real Kubernetes clusters, staged with quotas, admission policies and a proxy.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::support::cluster::Cluster;
use crate::support::*;

/// Refuses to create any `resource` in this world's namespace for which `rule` is false.
fn admit_only(world: &World, resource: &str, rule: &str, message: &str) {
    let Cluster::Kubernetes(namespace) = &world.cluster else {
        panic!()
    };
    let name = format!("{namespace}-{resource}");
    let object = |kind, spec| json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let constraints = json!({
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": namespace } },
        "resourceRules": [{ "apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [resource] }],
    });
    let validations = json!([{ "expression": rule, "message": message }]);
    world.cluster.apply(object(
        "ValidatingAdmissionPolicy",
        json!({ "matchConstraints": constraints, "validations": validations }),
    ));
    world.cluster.apply(object(
        "ValidatingAdmissionPolicyBinding",
        json!({ "policyName": name, "validationActions": ["Deny"] }),
    ));
    let probe = match resource {
        "jobs" => "create job probe --image=none --dry-run=server",
        _ => {
            r#"run probe --image=none --dry-run=server --overrides='{"spec":{"securityContext":{"runAsNonRoot":true,"seccompProfile":{"type":"RuntimeDefault"}},"containers":[{"name":"c","image":"none","securityContext":{"allowPrivilegeEscalation":false,"capabilities":{"drop":["ALL"]}}}]}}'"#
        }
    };
    wait_until("the policy", || {
        world.cluster.user(probe).outcome().stderr.contains(message)
    });
}

/// Writes a kubeconfig for the namespace's own service account, and returns its path. `user` gets the account's token,
/// and gives the user's entry in YAML.
fn as_service_account(world: &World, user: impl FnOnce(&str) -> String) -> String {
    let Cluster::Kubernetes(namespace) = &world.cluster else {
        panic!()
    };
    world
        .cluster
        .admin(&format!(
            "create rolebinding own --clusterrole edit --serviceaccount {namespace}:default"
        ))
        .ok();
    let user = user(&world.cluster.admin("create token default").ok());
    let config =
        std::fs::read_to_string(format!("{}/user.kubeconfig", cluster::kube_folder())).unwrap();
    let clusters = config.split("users:").next().unwrap();
    world.write(
        "kubeconfig",
        format!("{clusters}users: [{{name: test, user: {{{user}}}}}]"),
    );
    world.path("kubeconfig")
}

/// Defines Kueue's kinds, lets the user list them, and makes the LocalQueue `ours` with this status.
fn stage_kueue(world: &World, status: Value) {
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    for (plural, kind) in [("localqueues", "LocalQueue"), ("workloads", "Workload")] {
        let name = format!("{plural}.kueue.x-k8s.io");
        let version =
            json!({ "name": "v1beta1", "served": true, "storage": true, "schema": schema });
        // The definitions are the whole cluster's, and two tests must not both create one.
        static DEFINING: Mutex<()> = Mutex::new(());
        let _turn = DEFINING.lock();
        world.cluster.apply(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": name, "annotations": { "api-approved.kubernetes.io": "unapproved" } },
            "spec": { "group": "kueue.x-k8s.io", "scope": "Namespaced", "names": { "plural": plural, "kind": kind }, "versions": [version] },
        }));
        world
            .cluster
            .admin(&format!("wait --for condition=Established crd/{name}"))
            .ok();
    }
    world.cluster.apply(json!({ "apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "LocalQueue", "metadata": { "name": "ours" }, "status": status }));
    world
        .cluster
        .admin("create role queues --verb=list --resource=localqueues,workloads")
        .ok();
    world
        .cluster
        .admin("create rolebinding queues --role queues --user user")
        .ok();
}

#[test]
fn kueue_refuses_a_pod_whose_owner_does_not_exist_and_its_queue_has_no_quota_for_a_disk() {
    let world = World::kubernetes();
    let resources =
        ["cpu", "memory", "nvidia.com/gpu"].map(|name| json!({ "name": name, "total": "0" }));
    stage_kueue(
        &world,
        json!({ "flavorsReservation": [{ "name": "default-flavor", "resources": resources }] }),
    );
    world.configure(
        &world
            .read("state/config.toml")
            .replace(", ephemeral-storage = '1Mi'", ""),
    );
    // The webhook looks the owner up. Only the Job controller's pods have one that exists.
    let rule = "object.metadata.name != 'probe' && (!has(object.metadata.ownerReferences) || request.userInfo.username != 'user')";
    admit_only(
        &world,
        "pods",
        rule,
        "admission webhook \"mpod.kb.io\" denied the request: workload owner not found",
    );

    http::assert_answers(&world.serve(""));
    let job = world.cluster.user("get jobs -o json").ok();
    assert!(
        job.contains("\"kueue.x-k8s.io/queue-name\": \"ours\"")
            && !job.contains("ephemeral-storage"),
        "{job}"
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn kueues_reason_for_holding_a_job_is_shown_and_one_that_it_can_never_admit_is_released() {
    let world = World::kubernetes();
    stage_kueue(&world, json!({}));
    // No pod comes of this Job, and suspending it is left to the test.
    admit_only(
        &world,
        "pods",
        "object.metadata.name != 'probe' && request.userInfo.username == 'user'",
        "exceeded quota",
    );
    world.serve("--no-wait");
    let job = world.cluster.user("get jobs -o json").json()["items"][0]["metadata"].take();
    world
        .cluster
        .admin(&format!(
            r#"patch job {} -p '{{"spec":{{"suspend":true}}}}'"#,
            job["name"]
        ))
        .ok();
    let hold = |reason: &str| {
        let message = format!("couldn't assign flavors to pod set main: {reason}");
        world.cluster.apply(json!({
            "apiVersion": "kueue.x-k8s.io/v1beta1",
            "kind": "Workload",
            "metadata": { "name": "job-ours", "labels": { "kueue.x-k8s.io/job-uid": job["uid"] } },
            "status": { "conditions": [{ "type": "QuotaReserved", "status": "False", "reason": "Pending", "message": message }] },
        }));
    };

    hold("insufficient unused quota for cpu in flavor default-flavor, 2 more needed");
    wait_until("the reason", || {
        world.status()["detail"]
            .to_string()
            .contains("insufficient unused quota for cpu")
    });
    hold("resource memory unavailable in ClusterQueue");
    world.assert_ended("failed");
    assert_has(
        &world.llmjob("status").ok(),
        &["can never admit", "resource memory unavailable"],
    );
}

#[test]
fn a_slow_credential_plugin_holds_up_no_request() {
    let mut world = World::kubernetes();
    let kubeconfig = as_service_account(&world, |token| {
        let version = "client.authentication.k8s.io/v1";
        let credential = json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": token } });
        let notes = world.path("notes");
        let plugin = format!(
            "echo >>{notes}/asked; until [ -e {notes}/logged-in ]; do sleep 0.1; done; echo '{credential}'"
        );
        write_script(world.path("bin/plugin"), &plugin);
        format!("exec: {{apiVersion: {version}, command: plugin}}")
    });
    world.set("KUBECONFIG", &kubeconfig);

    let _serving = world.spawn(&format!("serve {}", world.stand_in("")));
    wait_until("the plugin", || !world.notes("asked").is_empty());
    let url = world.status()["url"].as_str().unwrap().to_owned();
    assert_eq!(http::get(&url, "/v1/models").0, 200);
    world.write("notes/logged-in", "");
    http::assert_answers(&url);
}

#[test]
fn eidf_gets_its_queues_label_and_a_generated_name_and_an_eviction_is_a_preemption() {
    let world = World::kubernetes();
    stage_kueue(&world, json!({}));
    let rule = "has(object.metadata.generateName) && object.metadata.labels['kueue.x-k8s.io/queue-name'] == 'ours'";
    admit_only(&world, "jobs", rule, "see the guide");

    let url = world.serve("--for 1h");
    let id = world.status()["jobs"][0]["id"].as_str().unwrap().to_owned();
    world
        .cluster
        .admin(&format!(
            r#"patch job {id} -p '{{"spec":{{"suspend":true}}}}'"#
        ))
        .ok();
    world.wait_for_job(2);
    http::assert_answers(&url);
    wait_until("the first Job to go", || {
        !world.cluster.jobs().contains(&format!("job.batch/{id}"))
    });
    world.kill_supervisor();
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn nautilus_has_a_resource_for_each_type_and_no_bare_pods_and_openshift_its_own_user_ids() {
    let world = World::kubernetes();
    let rule =
        "has(object.metadata.ownerReferences) && !has(object.spec.securityContext.runAsUser)";
    admit_only(
        &world,
        "pods",
        rule,
        "unable to validate against any security context constraint",
    );
    world
        .cluster
        .admin("create quota q --hard=requests.nvidia.com/gpu=0,requests.nvidia.com/a100=2")
        .ok();
    wait_until("the quota", || {
        world.cluster.admin("get quota q").ok().contains("0/2")
    });
    assert_has(&world.llmjob("gpus").ok(), &["nvidia.com/a100"]);

    let planned = world
        .llmjob(&format!("serve --dry-run {}", world.stand_in("--gpus 1")))
        .outcome();
    assert_has(
        &planned.stderr,
        &["the resource nvidia.com/a100, no user id"],
    );
    assert!(
        planned.stdout.contains("\"nvidia.com/a100\": \"1\"")
            && !planned.stdout.contains("runAsUser"),
        "{}",
        planned.stdout
    );
}

#[test]
fn a_pod_that_no_node_has_the_cpus_for_names_the_flag() {
    let world = World::kubernetes();
    world.configure(&world.read("state/config.toml").replace("cpu = '10m', ", ""));
    world.serve("--no-wait --cpus 999");
    wait_until("the reason", || {
        world.status()["detail"]
            .as_str()
            .unwrap()
            .contains("(a lower --cpus may fit)")
    });
    world.llmjob("stop").ok();
}

/// Tunnels to the API server on loopback. Returns its URL, and a count of its tunnels.
fn proxy() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let count = Arc::new(AtomicUsize::new(0));
    let tunnels = count.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let port = head[0].split([' ', ':']).nth(2).unwrap();
            let server = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            tunnels.fetch_add(1, Relaxed);
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || {
                    std::io::copy(&mut from, &mut to)
                        .and_then(|_| to.shutdown(std::net::Shutdown::Both))
                });
            }
        }
    });
    (url, count)
}

#[test]
fn a_proxy_is_used_unless_no_proxy_names_the_server_and_jobs_are_found_without_user() {
    let mut world = World::kubernetes();
    let (url, tunnels) = proxy();
    world.set("HTTPS_PROXY", &url);
    let name = std::process::Command::new("id").arg("-un").ok();
    let url = world
        .llmjob(&format!("serve --detach {}", world.stand_in("")))
        .env("USER", name)
        .ok();
    http::assert_answers(&url);
    assert!(tunnels.load(Relaxed) > 0);

    world.kill_supervisor();
    std::fs::remove_dir_all(world.path("state/endpoints")).unwrap();
    world.set("HTTPS_PROXY", "http://localhost:9");
    world.set("NO_PROXY", "127.0.0.1");
    world.llmjob("stop --all --on k").ok();
    world.assert_released();
}

#[test]
fn a_token_that_was_replaced_in_the_kubeconfig_is_read_again() {
    let mut world = World::kubernetes();
    let Cluster::Kubernetes(namespace) = &world.cluster else {
        panic!()
    };
    let config =
        std::fs::read_to_string(format!("{}/user.kubeconfig", cluster::kube_folder())).unwrap();
    world.cluster.admin("create serviceaccount brief").ok();
    world
        .cluster
        .admin(&format!(
            "create rolebinding brief --clusterrole edit --serviceaccount {namespace}:brief"
        ))
        .ok();
    let token = world.cluster.admin("create token brief").ok();
    let users = format!("users: [{{name: test, user: {{token: {token}}}}}]");
    world.write(
        "kubeconfig",
        config.split("users:").next().unwrap().to_owned() + &users,
    );
    let path = world.path("kubeconfig");
    world.set("KUBECONFIG", &path);
    world.serve("");

    world.write("kubeconfig", &config);
    world.cluster.admin("delete serviceaccount brief").ok();
    wait_until("the token to lapse", || {
        world
            .cluster
            .user(&format!("--token {token} get pods"))
            .outcome()
            .code
            != Some(0)
    });
    world.cluster.cancel(&world.status()["jobs"][0]["id"]);
    world.assert_ended("cancelled");
}

#[test]
fn gpus_that_only_a_resource_claim_gives_are_refused_with_the_reason() {
    let world = World::kubernetes();
    let Cluster::Kubernetes(namespace) = &world.cluster else {
        panic!()
    };
    // Only this world's service account may see the class, which is the whole cluster's.
    world.cluster.apply(json!({ "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": { "name": "gpu.nvidia.com" }, "spec": {} }));
    world
        .cluster
        .admin(&format!(
            "create clusterrole {namespace} --verb=list --resource=deviceclasses"
        ))
        .ok();
    world.cluster.admin(&format!("create clusterrolebinding {namespace} --clusterrole {namespace} --serviceaccount {namespace}:default")).ok();
    let kubeconfig = as_service_account(&world, |token| format!("token: {token}"));
    for command in [
        format!("serve {}", world.stand_in("--gpus 1")),
        "gpus".into(),
    ] {
        world.llmjob(&command).env("KUBECONFIG", &kubeconfig).fails(
            1,
            &["resource claims", "gpu.nvidia.com", "extendedResourceName"],
        );
    }
}
