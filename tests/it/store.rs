//! The store, downloads and engine installs, against local stand-ins for the hub, the registry and the releases.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::hub::{Hub, Page, sha256};
use crate::support::weights::gguf;
use crate::support::*;

const MIB: usize = 1 << 20;
const FILE: &str = "/o/r/resolve/main/m-Q4_K_M.gguf";

fn with_hub(bytes: &[u8]) -> (World, Hub) {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    hub.repository("o/r", &[("m-Q4_K_M.gguf", bytes)]);
    (world, hub)
}

fn store(world: &World, folder: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(world.path(&format!("home/.local/share/llmjob/store/{folder}")));
    entries
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn a_killed_download_resumes_and_a_purged_file_is_fetched_again() {
    let bytes = gguf(40 * MIB);
    let (world, hub) = with_hub(&bytes);
    hub.contents().stall_from = Some(32 * MIB);
    let pull = world.spawn("models pull hf:o/r");
    wait_until("two chunks", || {
        store(&world, "partial").iter().any(|path| {
            fs::read_to_string(path.join("done")).is_ok_and(|done| done.lines().count() == 2)
        })
    });
    world.kill("-9", |_| true);
    drop(pull);
    assert_eq!(
        world.llmjob("models ls --json").json()[0]["state"],
        "incomplete"
    );

    hub.contents().stall_from = None;
    hub.contents().requests.clear();
    let path = world.llmjob("models pull hf:o/r").ok();
    assert!(fs::read(&path).unwrap() == bytes);
    let starts: Vec<_> = hub
        .contents()
        .requests
        .iter()
        .filter(|(path, ..)| path == FILE)
        .map(|(_, start, _)| *start)
        .collect();
    assert_eq!(
        starts,
        [0, 32 * MIB],
        "only the header, and the missing chunk"
    );

    fs::remove_file(fs::canonicalize(&path).unwrap()).unwrap();
    hub.contents().ignores_ranges = true;
    world
        .llmjob("models path hf:o/r")
        .fails(1, &["models pull"]);
    assert!(fs::read(world.llmjob("models pull hf:o/r").ok()).unwrap() == bytes);
}

#[test]
fn two_pulls_at_once_leave_one_correct_file() {
    let bytes = gguf(50 * MIB);
    for fault in ["fails", "lies"] {
        let (mut world, _hub) = with_hub(&bytes);
        let library = world.preload("filesystem");
        world.set("LD_PRELOAD", &library);
        world.set("FLOCK", fault);
        for mut pull in [
            world.spawn("models pull hf:o/r"),
            world.spawn("models pull hf:o/r"),
        ] {
            pull.exits(0, &[]);
        }
        assert_eq!(
            (
                store(&world, "sha256").len(),
                store(&world, "partial").len()
            ),
            (1, 0)
        );
        assert!(fs::read(world.llmjob("models path hf:o/r").ok()).unwrap() == bytes);
        http::assert_answers(&world.serve(""));
    }
}

#[test]
fn downloads_go_through_the_proxy() {
    let (mut world, hub) = with_hub(&gguf(MIB));
    // Nothing listens at the hub's own address, and the proxy answers for it.
    world.set("HF_ENDPOINT", "http://127.0.0.1:9");
    world
        .llmjob("models pull hf:o/r")
        .fails(1, &["Connection refused", "https_proxy"]);
    world
        .llmjob("models pull hf:o/r")
        .env("http_proxy", &hub.url)
        .ok();
    assert_eq!(store(&world, "sha256").len(), 1);
}

#[test]
fn each_fault_gives_a_clear_error_and_leaves_the_store_sound() {
    let bytes = gguf(MIB);
    let (world, hub) = with_hub(&bytes);
    let fails = |parts: &[&str]| {
        world.llmjob("models pull hf:o/r").fails(1, parts);
        assert_eq!(
            (store(&world, "sha256"), store(&world, "partial")),
            (vec![], vec![])
        );
    };
    let refusals = [
        ((401, "x-error-code", "GatedRepo"), "accept its terms"),
        ((401, "x-error-code", ""), "HF_TOKEN"),
        ((404, "x-error-code", "EntryNotFound"), "check the name"),
        ((429, "retry-after", "0"), "limits requests"),
    ];
    for ((status, name, value), hint) in refusals {
        hub.contents()
            .answers
            .insert(FILE.into(), (status, name, value.into()));
        fails(&[&status.to_string(), hint]);
    }
    hub.contents().answers.clear();
    hub.put(FILE, [&bytes[..MIB - 1], b"!"].concat());
    fails(&["wrong digest"]);
    hub.repository("o/r", &[("m-Q4_K_M.gguf", &bytes[..MIB / 2])]);
    fails(&["cut short"]);
    hub.repository(
        "o/r",
        &[("m-Q4_K_M.gguf", &[&bytes[..8], &[0xff; 64]].concat())],
    );
    fails(&["its header claims"]);
    hub.repository("o/r", &[("m-Q4_K_M.gguf", &bytes)]);
    world
        .llmjob("models pull hf:o/r:Q8_0")
        .fails(1, &["no Q8_0 file", "m-Q4_K_M.gguf"]);
    world.llmjob("models pull hf:o/r").ok();
}

#[test]
fn a_full_disk_is_found_before_the_download() {
    let (world, hub) = with_hub(&gguf(8 * MIB));
    let script = format!(
        "mkdir small; mount -t tmpfs -o size=4m tmpfs small; {LLMJOB} models pull hf:o/r --store small"
    );
    world
        .command("unshare")
        .args(["-Urm", "sh", "-c", &script])
        .fails(1, &["no room for 8.0 MiB", "--store"]);
    assert_eq!(
        hub.contents()
            .requests
            .iter()
            .filter(|(path, ..)| path == FILE)
            .count(),
        1,
        "only the header is read"
    );
}

#[test]
fn a_name_or_manifest_cannot_write_outside_the_store() {
    let (world, hub) = with_hub(&gguf(4096));
    hub.repository("o/dots", &[("...gguf", &gguf(4096))]);
    world
        .llmjob("models pull hf:o/dots")
        .fails(1, &["unsafe name"]);
    let manifest = hub.ollama_model("m", "latest", &[("model", &gguf(4096))]);
    hub.put(
        "/v2/library/m/manifests/latest",
        manifest.replace("sha256:", "sha256:../../../"),
    );
    world
        .llmjob("models pull m")
        .fails(1, &["not a SHA-256 digest"]);
    world
        .llmjob("models pull hf:../x")
        .fails(2, &["is not a model"]);
    assert_eq!(
        Command::new("find")
            .args([&world.path("home"), "-type", "f"])
            .ok(),
        ""
    );
}

#[test]
fn the_token_goes_only_to_the_hub_and_into_no_file() {
    let bytes = gguf(4096);
    let ((mut world, hub), storage) = (with_hub(&bytes), Hub::start());
    world.set("HF_TOKEN", "hf_secret");
    world.install(&example("stand-in"), "llama-server");
    storage.put("/blob", bytes);
    storage
        .contents()
        .answers
        .insert("/hop".into(), (302, "location", "/blob".into()));
    hub.contents().answers.insert(
        FILE.into(),
        (302, "location", format!("{}/hop", storage.url)),
    );
    world.llmjob("serve hf:o/r --port auto --detach").ok();
    assert!(
        hub.contents()
            .requests
            .iter()
            .all(|(.., token)| token.as_deref() == Some("Bearer hf_secret"))
    );
    assert!(
        storage
            .contents()
            .requests
            .iter()
            .all(|(.., token)| token.is_none())
            && storage.contents().requests.len() > 1
    );
    assert_eq!(
        Command::new("grep")
            .args([
                "-rl",
                "hf_secret",
                &world.path("home"),
                &world.path("state")
            ])
            .outcome()
            .stdout,
        ""
    );
}

#[test]
fn a_split_model_is_served_with_its_projector_and_is_kept_while_in_use() {
    let (world, hub) = with_hub(&gguf(4096));
    world.install(&example("stand-in"), "llama-server");
    let parts = [
        ("Q8_0/m-00001-of-00002.gguf", gguf(4096)),
        ("Q8_0/m-00002-of-00002.gguf", gguf(5000)),
        ("mmproj-F16.gguf", gguf(6000)),
    ];
    hub.repository(
        "o/v",
        &parts.each_ref().map(|(name, bytes)| (*name, &bytes[..])),
    );
    world
        .llmjob("serve hf:o/v:Q8_0 --engine ollama --port auto")
        .fails(1, &["split into parts"]);
    let url = world
        .llmjob("serve hf:o/v:Q8_0 --name v --port auto --detach")
        .ok();
    assert_has(
        &http::post(&url, "/v1/echo", &json!({})).1["arguments"].to_string(),
        &["m-00001-of-00002.gguf", "--mmproj"],
    );
    assert!(
        Path::new(
            &world
                .llmjob("models path hf:o/v:Q8_0")
                .ok()
                .replace("00001-", "00002-")
        )
        .exists()
    );

    world.llmjob("models pull hf:o/r").ok();
    assert_eq!(
        store(&world, "sha256").len(),
        3,
        "a file that two models share is stored once"
    );
    // Another machine's endpoint is known only by its lease.
    let elsewhere = |line| {
        world
            .llmjob(line)
            .env("LLMJOB_HOME", world.path("other"))
            .outcome()
    };
    assert_has(
        &elsewhere("models rm hf:o/v:Q8_0").stderr,
        &["the endpoint v uses"],
    );
    assert_eq!(
        world.llmjob("models prune --unused 0s --json").json()["models"],
        json!(["hf:o/r"])
    );
    let listed = world.llmjob("models ls --json").json();
    assert!(
        listed[0]["state"] == "stored"
            && listed[0]["used_by"] == json!(["v"])
            && listed[0]["last_used"].is_string(),
        "{listed}"
    );
    world.llmjob("stop").ok();
    assert_eq!(
        world.llmjob("models rm hf:o/v:Q8_0 --json").json()["bytes"],
        15_096
    );
    assert_eq!(
        (store(&world, "sha256"), store(&world, "models")),
        (vec![], vec![])
    );
}

#[test]
fn models_in_other_folders_are_used_in_place_and_never_removed() {
    let bytes = gguf(4096);
    let other = gguf(5000);
    let (world, hub) = with_hub(&bytes);
    let put = |path: &str, bytes: &[u8]| {
        let path = world.path(&format!("home/{path}"));
        fs::create_dir_all(Path::new(&path).parent().unwrap())
            .and_then(|()| fs::write(&path, bytes))
            .map(|()| path)
            .unwrap()
    };
    put(
        ".ollama/models/manifests/registry.ollama.ai/library/phi/latest",
        Hub::start()
            .ollama_model("phi", "latest", &[("model", &other)])
            .as_bytes(),
    );
    put(
        &format!(".ollama/models/blobs/sha256-{}", sha256(b"{}")),
        b"{}",
    );
    let in_ollama = put(
        &format!(".ollama/models/blobs/sha256-{}", sha256(&other)),
        &other,
    );
    put(".cache/huggingface/hub/models--a--b/refs/main", b"c0ffee");
    let in_cache = put(
        ".cache/huggingface/hub/models--a--b/snapshots/c0ffee/b.Q4_K_M.gguf",
        &other,
    );
    let in_lab = put("lab/shared/anything.gguf", &bytes);
    world.configure("default = 'p'\n[profiles.p]\non = 'local'\nmodel-dirs = ['~/lab']");

    assert_eq!(
        world.llmjob("models pull phi hf:a/b").ok(),
        format!("{in_ollama}\n{in_cache}")
    );
    assert_eq!(hub.contents().requests, []);
    assert_eq!(
        fs::canonicalize(world.llmjob("models pull hf:o/r").ok()).unwrap(),
        Path::new(&in_lab)
    );
    assert_eq!(
        world.llmjob("models ls").ok().matches("(external)").count(),
        3
    );
    world.llmjob("models rm phi").fails(1, &["did not put"]);
    world
        .llmjob("models rm lab/shared/anything.gguf")
        .fails(1, &["not in the store"]);
    world.llmjob("models prune --unused 0s").ok();
    assert!(
        [in_ollama, in_cache, in_lab]
            .iter()
            .all(|path| Path::new(path).exists())
            && store(&world, "models").is_empty()
    );
}

#[test]
fn the_hub_is_asked_once_for_a_large_file_and_again_when_its_link_expires() {
    let bytes = gguf(80 * MIB);
    let (world, hub) = with_hub(&bytes);
    let lead_to = |link: &str| {
        hub.put(link, bytes.clone());
        hub.contents()
            .answers
            .insert(FILE.into(), (302, "location", link.into()));
    };
    lead_to("/signed");
    world.llmjob("models pull hf:o/r").ok();
    assert_eq!(
        (hub.requests_for(FILE), hub.requests_for("/signed")),
        (2, 6),
        "the header, and the file"
    );

    hub.contents().requests.clear();
    hub.contents().signed_links = Some(Default::default());
    assert!(fs::read(world.llmjob("models pull hf:o/r --store ~/second").ok()).unwrap() == bytes);
    assert!(hub.requests_for(FILE) > 2);
}

#[test]
fn the_hubs_rate_limit_is_waited_out_for_as_long_as_it_says() {
    let (world, hub) = with_hub(&gguf(MIB));
    hub.contents().answers.insert(
        FILE.into(),
        (429, "ratelimit", "\"resolvers\";r=0;t=9999".into()),
    );
    world
        .llmjob("models pull hf:o/r")
        .fails(1, &["limits requests"]);
    assert_eq!(
        hub.requests_for(FILE),
        1,
        "it is not asked again before that time"
    );

    hub.contents().answers.insert(
        FILE.into(),
        (429, "ratelimit", "\"resolvers\";r=0;t=2".into()),
    );
    let mut pull = world.spawn("models pull hf:o/r");
    wait_until("a refusal", || hub.requests_for(FILE) > 1);
    hub.contents().answers.clear();
    pull.exits(0, &[]);
}

#[test]
fn a_mirror_that_passes_on_the_hubs_own_links_is_all_that_is_asked() {
    let bytes = gguf(4096);
    let (world, hub) = with_hub(&bytes);
    let listing = "/api/models/o/r/tree/main";
    let link = format!("<https://huggingface.co{listing}?cursor=2>; rel=\"next\"");
    hub.contents().pages.insert(
        format!("{listing}?recursive=true"),
        Page {
            body: "[]".into(),
            link,
        },
    );
    hub.put("/api/resolve-cache/m", bytes.clone());
    hub.contents().answers.insert(
        FILE.into(),
        (
            307,
            "location",
            "https://huggingface.co/api/resolve-cache/m".into(),
        ),
    );
    let pulled = world
        .llmjob("models pull hf:o/r")
        .env("https_proxy", "http://127.0.0.1:9")
        .ok();
    assert!(fs::read(pulled).unwrap() == bytes);
}

#[test]
fn a_sites_own_certificate_authority_is_trusted_when_it_is_named() {
    let (mut world, hub) = with_hub(&gguf(4096));
    let (url, authority) = hub.over_tls();
    world.set("HF_ENDPOINT", &url);
    world.write("home/site.pem", authority);
    world
        .llmjob("models pull hf:o/r")
        .fails(1, &["certificate", "REQUESTS_CA_BUNDLE"]);
    let pull = |bundle: &str| {
        let mut command = world.llmjob("models pull hf:o/r");
        command.env("REQUESTS_CA_BUNDLE", world.path(bundle));
        command
    };
    pull("home/none.pem").fails(1, &["none.pem", "correct REQUESTS_CA_BUNDLE"]);
    pull("home/site.pem").ok();
}
