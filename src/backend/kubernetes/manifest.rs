//! The Job and the Secret for one allocation.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::agent::STARTED_VARIABLE;
use crate::backend::{Resources, setup_script};
use crate::engine::install::OLLAMA_VERSION;
use crate::link::messages::file;
use crate::role::{self, Role};
use crate::spec::units::{Pair, Size};
use crate::spec::{EngineKind, Options, Vendor};
use crate::text::{quote, quote_all};

pub(super) const CONTAINER: &str = "llmjob";
pub(super) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "llmjob");
pub(super) const JOB_LABEL: &str = "llmjob/job";
/// Namespaces can be shared, and each user lists only the jobs that carry their mark.
pub(super) const OWNER_LABEL: &str = "llmjob/owner";
const CLAIM_LABEL: &str = "llmjob/claim";
/// A writable folder, into which the agent is copied.
pub(super) const FOLDER: &str = "/llmjob";
/// A link to the agent. The pod waits for it to appear.
pub(super) const AGENT: &str = "/llmjob/agent";
pub(crate) const STORE: &str = "/models";
const SECRETS: &str = "/run/llmjob";
pub(super) const QUEUE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// For the agent's binary to arrive, once it is on its way.
pub(super) const UPLOAD_PATIENCE: Duration = Duration::from_secs(300);
/// The pod's exit status when no supervisor came to give it an agent.
pub(super) const ABANDONED: i64 = 75;
/// llama.cpp publishes images daily, not for every build. This is one from just after the build that we test.
const LLAMACPP_IMAGE_BUILD: &str = "b9265";
const VLLM_IMAGE_TAG: &str = "v0.33.0";
const USER: u32 = 1000;

/// What all of one target's manifests share.
pub(super) struct Site<'a> {
    pub options: &'a Options,
    pub namespace: &'a str,
    pub owner: &'a str,
    /// Whether the claim can be mounted on only one node at a time.
    pub single_node_claim: bool,
}

pub(super) struct Task<'a> {
    pub name: &'a str,
    pub resources: &'a Resources,
    pub walltime: Duration,
    pub engine: Option<EngineKind>,
    /// `false` for a pod that only does errands, and so has no orders.
    pub serves: bool,
}

/// The name of the GPU that a profile or the flags ask for.
pub(super) fn gpu_name(options: &Options) -> Option<String> {
    let selected = options.node_selector.iter().find(|Pair(key, _)| key.contains("gpu") || key.contains("accelerator"));
    options.gpus.as_ref().and_then(|gpus| gpus.kind.clone()).or(selected.map(|pair| pair.1.clone()))
}

fn vendor(options: &Options) -> Vendor {
    let by_name = || Some(crate::engine::gpus::by_name(&gpu_name(options)?)?.vendor);
    options.gpu_vendor.or_else(by_name).unwrap_or(Vendor::Nvidia)
}

fn stock_image(engine: Option<EngineKind>, vendor: Option<Vendor>) -> String {
    match (engine, vendor) {
        (Some(EngineKind::Ollama), Some(Vendor::Amd)) => format!("docker.io/ollama/ollama:{OLLAMA_VERSION}-rocm"),
        (Some(EngineKind::Ollama), _) => format!("docker.io/ollama/ollama:{OLLAMA_VERSION}"),
        (Some(EngineKind::Vllm), Some(Vendor::Amd)) => format!("docker.io/vllm/vllm-openai-rocm:{VLLM_IMAGE_TAG}"),
        (Some(EngineKind::Vllm), _) => format!("docker.io/vllm/vllm-openai:{VLLM_IMAGE_TAG}"),
        (_, vendor) => {
            let flavour = vendor.map_or("", |vendor| if vendor == Vendor::Amd { "-rocm" } else { "-cuda" });
            format!("ghcr.io/ggml-org/llama.cpp:server{flavour}-{LLAMACPP_IMAGE_BUILD}")
        }
    }
}

fn table(pairs: &[Pair]) -> Map<String, Value> {
    pairs.iter().map(|Pair(key, value)| (key.clone(), value.as_str().into())).collect()
}

impl Site<'_> {
    /// Uses the image's own llmjob if it has one, and else waits for the supervisor to copy one in.
    fn script(&self, task: &Task) -> String {
        let hello = quote_all(&Role::Hello.argv(self.options.agent.as_deref().unwrap_or("llmjob"), &[]));
        let own = quote(self.options.agent.as_deref().unwrap_or("llmjob"));
        let (greeting, linger) = (quote(&role::greeting()), self.options.linger().as_secs());
        let upload = UPLOAD_PATIENCE.as_secs();
        let work = match task.serves {
            true => {
                format!("exec {}", quote_all(&Role::Job.argv(AGENT, &[FOLDER, &format!("{SECRETS}/{}", file::ORDERS)])))
            }
            false => format!("until [ -e {FOLDER}/done ]; do sleep 1; done"),
        };
        let setup = if task.serves { setup_script(&self.options.setup) } else { String::new() };
        let script = format!(
            "trap 'exit 143' TERM\n\
             export {STARTED_VARIABLE}=$(date +%s)\n\
             [ \"$({hello} 2>/dev/null)\" != {greeting} ] || ln -s \"$(command -v {own})\" {AGENT}\n\
             until [ -e {AGENT} ]; do\n  \
               [ -d {FOLDER}/bin ] && upload={upload} || upload=0\n  \
               [ $(date +%s) -lt $((${STARTED_VARIABLE} + {linger} + upload)) ] || exit {ABANDONED}\n  \
               sleep 0.2\n\
             done\n\
             {setup}{work}\n"
        );
        // The kubelet expands $(NAME) in a command, and reads $$ as one dollar sign.
        script.replace('$', "$$")
    }

    pub fn pod(&self, task: &Task) -> Value {
        let (options, Resources { gpus, cpus, mem, disk }) = (self.options, task.resources);
        let vendor = (gpus.count > 0).then(|| vendor(options));
        let gpu_resource = vendor.map(|vendor| if vendor == Vendor::Amd { "amd.com/gpu" } else { "nvidia.com/gpu" });
        let amount = |size: &Size| format!("{}Mi", size.mebibytes());
        let amounts = [
            ("cpu", cpus.map(|cpus| cpus.to_string())),
            ("memory", mem.as_ref().map(amount)),
            ("ephemeral-storage", disk.as_ref().map(amount)),
        ];
        let amounts = amounts.into_iter().chain(gpu_resource.map(|resource| (resource, Some(gpus.count.to_string()))));
        let amounts: Map<_, _> = amounts.filter_map(|(name, amount)| Some((name.into(), amount?.into()))).collect();

        let mut labels = table(&options.labels);
        let ours = [MANAGED_BY, (JOB_LABEL, task.name), (OWNER_LABEL, self.owner)];
        labels.extend(ours.map(|(key, value)| (key.into(), value.into())));
        let store = options
            .claim
            .as_ref()
            .map_or(json!({ "emptyDir": {} }), |claim| json!({ "persistentVolumeClaim": { "claimName": claim } }));
        let secret = task
            .serves
            .then(|| ("orders", SECRETS, json!({ "secret": { "secretName": task.name, "defaultMode": 0o440 } })));
        let volumes = [
            ("llmjob", FOLDER, json!({ "emptyDir": {} })),
            ("tmp", "/tmp", json!({ "emptyDir": {} })),
            ("shm", "/dev/shm", json!({ "emptyDir": { "medium": "Memory" } })),
            ("store", STORE, store),
        ];
        let (mut sources, mut mounts) = (Vec::new(), Vec::new());
        for (name, path, mut source) in volumes.into_iter().chain(secret) {
            source["name"] = name.into();
            sources.push(source);
            mounts.push(json!({ "name": name, "mountPath": path }));
        }
        let gpu_taint = gpu_resource.map(|key| json!({ "key": key, "operator": "Exists", "effect": "NoSchedule" }));
        let mut pod = json!({
            "metadata": { "labels": labels },
            "spec": {
                "restartPolicy": "Never",
                "activeDeadlineSeconds": task.walltime.as_secs(),
                "terminationGracePeriodSeconds": 10,
                "enableServiceLinks": false,
                "automountServiceAccountToken": false,
                "securityContext": {
                    "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER,
                    "fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [{
                    "name": CONTAINER,
                    "image": options.image.clone().unwrap_or_else(|| stock_image(task.engine, vendor)),
                    "command": ["sh", "-c", self.script(task)],
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "env": [{ "name": "HOME", "value": FOLDER }],
                    "resources": { "requests": amounts, "limits": amounts },
                    "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                    "volumeMounts": mounts,
                }],
                "volumes": sources,
                "tolerations": options.tolerations.iter().chain(&gpu_taint).collect::<Vec<_>>(),
                "imagePullSecrets": options.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            },
        });
        if task.serves {
            // NVIDIA's feature discovery puts a GPU's type in this label.
            let by_type = gpus.kind.as_ref().map(|kind| json!({ "nvidia.com/gpu.product": kind })).unwrap_or(json!({}));
            merge(&mut pod, &json!({ "spec": { "nodeSelector": by_type, "runtimeClassName": options.runtime_class } }));
            merge(&mut pod, &json!({ "spec": { "nodeSelector": table(&options.node_selector) } }));
        }
        if let Some(claim) = options.claim.as_ref().filter(|_| self.single_node_claim) {
            // A pod that matches its own affinity may go anywhere while it is the only one.
            let label = json!({ CLAIM_LABEL: crate::spec::slug(claim, ".") });
            let together =
                json!([{ "labelSelector": { "matchLabels": label }, "topologyKey": "kubernetes.io/hostname" }]);
            let affinity = json!({ "podAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": together } });
            merge(&mut pod, &json!({ "metadata": { "labels": label }, "spec": { "affinity": affinity } }));
        }
        options.pod_patch.iter().for_each(|patch| merge(&mut pod, patch));
        pod
    }

    pub fn job(&self, task: &Task) -> Value {
        let pod = self.pod(task);
        let queue_timeout = self.options.queue_timeout.map_or(QUEUE_TIMEOUT, |span| span.0);
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": { "name": task.name, "namespace": self.namespace, "labels": pod["metadata"]["labels"] },
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": (queue_timeout + task.walltime).as_secs(),
                // A finished Job costs nothing, and tells a supervisor that comes back how it ended.
                "ttlSecondsAfterFinished": (self.options.linger() * 4).as_secs().min(i32::MAX as u64),
                // This records a preemption in the Job, which outlasts the pod.
                "podFailurePolicy": { "rules": [{ "action": "FailJob", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] }] },
                "template": pod,
            },
        })
    }
}

/// Owned by the Job, so that the cluster removes both together.
pub(super) fn secret(name: &str, job_uid: &str, orders: String) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": name,
            "labels": { MANAGED_BY.0: MANAGED_BY.1 },
            "ownerReferences": [{ "apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid }],
        },
        "stringData": { file::ORDERS: orders },
    })
}

/// Tables merge; list items merge by `name` or else are added. TOML has no null, so the text "null" removes a key too.
fn merge(base: &mut Value, patch: &Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() || value == "null" {
                    base.shift_remove(key);
                } else {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(patch)) => {
            for item in patch {
                match base.iter_mut().find(|own| item["name"].is_string() && own["name"] == item["name"]) {
                    Some(own) => merge(own, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, patch) => *base = patch.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(profile: Value, gpus: &str, engine: Option<EngineKind>) -> Value {
        let options = serde_json::from_value(profile).unwrap();
        let resources = Resources { gpus: gpus.parse().unwrap(), ..Resources::default() };
        let task = Task { name: "j", resources: &resources, walltime: Duration::from_secs(60), engine, serves: true };
        Site { options: &options, namespace: "n", owner: "o", single_node_claim: false }.pod(&task)["spec"].take()
    }

    #[test]
    fn the_image_the_resource_and_the_toleration_follow_the_gpus_vendor() {
        let amd = pod(
            json!({ "node-selector": ["amd.com/gpu.product-name=AMD_Instinct_MI210"] }),
            "2",
            Some(EngineKind::Ollama),
        );
        assert_eq!(amd["containers"][0]["image"], "docker.io/ollama/ollama:0.24.0-rocm");
        assert_eq!(amd["containers"][0]["resources"]["limits"], json!({ "amd.com/gpu": "2" }));
        assert_eq!(amd["tolerations"][0]["key"], "amd.com/gpu");
        assert_eq!(pod(json!({}), "1", None)["containers"][0]["image"], "ghcr.io/ggml-org/llama.cpp:server-cuda-b9265");
        assert_eq!(pod(json!({}), "0", None)["containers"][0]["image"], "ghcr.io/ggml-org/llama.cpp:server-b9265");
    }

    #[test]
    fn a_patch_adds_to_our_container_and_can_remove_the_fixed_user() {
        let container = json!({ "name": CONTAINER, "terminationMessagePolicy": "FallbackToLogsOnError",
                    "env": [{ "name": "A", "value": "1" }] });
        let patch = json!({ "spec": { "securityContext": { "runAsUser": "null" }, "containers": [container] } });
        let spec = pod(json!({ "pod-patch": patch }), "1", None);
        assert_eq!(spec["containers"].as_array().unwrap().len(), 1);
        assert_eq!(spec["containers"][0]["env"][1]["name"], "A");
        assert!(spec["securityContext"].get("runAsUser").is_none() && spec["securityContext"]["runAsNonRoot"] == true);
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn users_text_stays_a_value_in_the_pod_and_a_word_in_its_script(text in crate::testing::hostile()) {
            let folder = tempfile::tempdir().unwrap();
            let agent = format!("{}/{text}.bin", folder.path().display());
            let spec = pod(json!({ "agent": agent, "claim": text, "image": text, "runtime-class": text }), "1", None);
            let container = &spec["containers"][0];
            assert!(container["image"] == text && spec["runtimeClassName"] == text);
            assert_eq!(spec["volumes"][3]["persistentVolumeClaim"], json!({ "claimName": text }));
            // The lines before the wait for the agent, as the kubelet hands them to the shell.
            let script = container["command"][2].as_str().unwrap().replace("$$", "$");
            let spies = format!("echo echo {} >{1}; chmod +x {1}; ln() {{ printf '<%s>' \"$2\"; }}", role::greeting(), quote(&agent));
            let start = script.split("\nuntil [ -e").next().unwrap();
            assert_eq!(crate::testing::printed_by("sh", &format!("{spies}\n{start}")), format!("<{agent}>"));
        }
    }
}
