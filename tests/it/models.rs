//! That the model which was named is the one that answers.

use std::fs;

use crate::support::hub::Hub;
use crate::support::weights::{Gguf, gguf, repository};
use crate::support::*;

fn with_hub() -> (World, Hub) {
    let mut world = World::local();
    let hub = Hub::serving(&mut world);
    world.install(&example("stand-in"), "llama-server");
    (world, hub)
}

/// The contents of the file that a name leads to.
#[track_caller]
fn pull(world: &World, name: &str) -> Vec<u8> {
    fs::read(world.llmjob(&format!("models pull {name}")).ok()).unwrap()
}

#[test]
fn a_draft_head_is_never_the_model_whatever_its_name() {
    let (world, hub) = with_hub();
    let model = gguf(4096);
    for (head, architecture) in [
        ("eagle3-m-Q8_0.gguf", "eagle3"),
        ("m-Q4_K_M.gguf", "dflash"),
        ("m-Q8_0.gguf", "clip"),
        ("a-Q4_0.gguf", "gemma4-assistant"),
    ] {
        let name = format!("lab/{architecture}");
        let bytes = Gguf::chat(architecture).sized(4096);
        hub.repository(&name, &[(head, &bytes), ("m-MXFP4.gguf", &model)]);
        assert!(pull(&world, &format!("hf:{name}")) == model, "{head}");
        world.write("home/head.gguf", bytes);
        world
            .llmjob("serve head.gguf --port auto")
            .fails(1, &["and no model"]);
    }
}

#[test]
fn a_name_that_fits_two_models_is_refused_and_a_files_page_means_that_file() {
    let (world, hub) = with_hub();
    let (small, large) = (gguf(4096), gguf(5000));
    hub.repository(
        "lab/m",
        &[("1b/m-Q4_K_M.gguf", &small), ("7b/m-Q4_K_M.gguf", &large)],
    );
    world
        .llmjob("models pull hf:lab/m")
        .fails(1, &["fits both", ":7b/m-Q4_K_M.gguf"]);
    assert!(
        pull(
            &world,
            "https://huggingface.co/lab/m/blob/main/7b/m-Q4_K_M.gguf"
        ) == large
    );
    assert!(pull(&world, "hf:lab/m:1b/m-Q4_K_M.gguf") == small);
}

#[test]
fn what_is_cached_never_changes_which_file_a_name_means() {
    let (world, hub) = with_hub();
    let (plain, other) = (gguf(4096), gguf(5000));
    hub.repository(
        "lab/m",
        &[
            ("m-I-Compact.gguf", &other),
            ("m-Compact.gguf", &plain),
            ("m-Q4_K_M.gguf", &plain),
            ("m-Q8_0.gguf", &other),
        ],
    );
    let cache = "home/.cache/huggingface/hub/models--lab--m";
    world.write(&format!("{cache}/refs/main"), "c0ffee");
    for name in ["m-I-Compact.gguf", "m-Q8_0.gguf"] {
        world.write(&format!("{cache}/snapshots/c0ffee/{name}"), &other);
    }
    assert!(pull(&world, "hf:lab/m:Compact") == plain && pull(&world, "hf:lab/m") == plain);

    hub.contents().requests.clear();
    assert!(pull(&world, "hf:lab/m:I-Compact") == other && pull(&world, "hf:lab/m:Q8_0") == other);
    assert_eq!(hub.contents().requests, []);
    world
        .llmjob("models pull hf:lab/m:compact --store ~/empty")
        .env("HF_ENDPOINT", "http://127.0.0.1:9")
        .fails(1, &["only the hub can tell", "hf:lab/m:I-Compact"]);
}

#[test]
fn a_name_is_accepted_as_model_pages_print_it() {
    let (world, hub) = with_hub();
    let wanted = gguf(5000);
    hub.repository(
        "lab/m",
        &[("m-Q4_K_M.gguf", &gguf(4096)), ("m-Q8_0.gguf", &wanted)],
    );
    for name in [
        "hf.co/lab/m:Q8_0",
        "https://huggingface.co/lab/m/blob/main/m-Q8_0.gguf",
    ] {
        assert!(pull(&world, name) == wanted, "{name}");
    }
    let url = world.serve_models("hf.co/lab/m:Q8_0");
    assert_eq!(
        http::content(&url, json!({ "model": "hf.co/lab/m:Q8_0" })),
        " 0 1 2"
    );
    world
        .llmjob("models pull lab/m:Q8_0")
        .fails(1, &["hf:lab/m:Q8_0"]);
}

#[test]
fn every_model_that_is_listed_can_be_served_by_that_name() {
    let (world, _hub) = with_hub();
    world.install(&example("stand-in"), "vllm");
    let cache = ".cache/huggingface/hub";
    for repo in ["lab--quantised", "lab--whole"] {
        world.write(&format!("home/{cache}/models--{repo}/refs/main"), "c0ffee");
    }
    world.write(
        &format!("home/{cache}/models--lab--quantised/snapshots/c0ffee/Q8_0/quantised-Q8_0.gguf"),
        gguf(4096),
    );
    world.save_model(
        &format!("{cache}/models--lab--whole/snapshots/c0ffee"),
        json!({}),
        Some("{{ messages }}"),
    );
    world.save_model("lab/tuned", json!({}), Some("{{ messages }}"));
    world.write("home/lab/shared/loose.gguf", gguf(4096));
    world.write(
        "home/lab/shared/mmproj-F16.gguf",
        Gguf::of("clip").sized(4096),
    );
    world.configure("default = 'p'\n[profiles.p]\non = 'local'\nmodel-dirs = ['~/lab']");

    let listed = world.llmjob("models ls --json").json();
    let mut names: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|model| model["name"].as_str().unwrap())
        .collect();
    names.sort_unstable();
    let (loose, tuned) = (
        world.path("home/lab/shared/loose.gguf"),
        world.path("home/lab/tuned"),
    );
    assert_eq!(
        names,
        [
            &loose,
            &tuned,
            "hf:lab/quantised:Q8_0",
            "hf:lab/whole:safetensors"
        ]
    );
    for name in names {
        http::assert_answers(&world.serve_models(name));
        world.llmjob("stop").ok();
    }
}

#[test]
fn a_folder_that_is_no_whole_model_is_refused_with_the_way_forward() {
    let (world, _hub) = with_hub();
    let refused = |path: &str, parts: &[&str]| {
        world
            .llmjob(&format!("serve {path} --port auto"))
            .fails(1, parts)
    };
    world.save_model("run/checkpoint-9", json!({}), None);
    refused("./run", &["holds no safetensors", "run/checkpoint-9"]);
    world.write("home/old/pytorch_model.bin", "");
    refused("./old", &["pickled", "safe_serialization"]);
    let weights = |name: &str| world.path(&format!("home/run/checkpoint-9/{name}.safetensors"));
    std::fs::rename(weights("model"), weights("model-1")).unwrap();
    world.write(
        "home/run/checkpoint-9/model.safetensors.index.json",
        r#"{"weight_map": {"a": "model-2.safetensors"}}"#,
    );
    refused("run/checkpoint-9/", &["lacks model-2.safetensors"]);
    world.save_spoiling_adapter("adapter");
    refused("./adapter", &["is a LoRA adapter", "--lora"]);
}

#[test]
fn a_word_that_is_a_path_too_is_never_looked_up() {
    let (world, hub) = with_hub();
    world.save_model("runs/tuned", json!({}), None);
    world.write("home/in.csv", "text");
    for (command, word) in [
        ("serve", "runs/tuned"),
        ("models pull", "runs/tuned"),
        ("models push", "in.csv"),
    ] {
        let spellings = [format!("write ./{word} "), format!("ollama:{word}")];
        world
            .llmjob(&format!("{command} {word} --on local"))
            .fails(2, &[&spellings[0], &spellings[1]]);
    }
    assert!(hub.contents().requests.is_empty());
}

#[test]
fn what_cannot_be_converted_is_refused_before_its_weights_are_fetched() {
    let (world, hub) = with_hub();
    let files = repository(
        json!({ "architectures": ["Qwen3ForCausalLM"] }),
        Some("{{ messages }}"),
    );
    hub.repository(
        "lab/m",
        &Vec::from_iter(files.iter().map(|(name, bytes)| (*name, &bytes[..]))),
    );
    world
        .llmjob("serve hf:lab/m --engine llamacpp --port auto")
        .fails(1, &["Qwen3ForCausalLM", "--engine vllm"]);
    world
        .llmjob("serve hf:lab/m --port auto")
        .fails(1, &["vLLM", "a GGUF build"]);
    assert_eq!(hub.requests_for("/lab/m/resolve/main/model.safetensors"), 0);

    world.install(&example("stand-in"), "vllm");
    http::assert_answers(&world.serve_models("hf:lab/m"));
}

#[test]
fn a_chat_model_without_its_template_is_refused_and_a_base_model_only_completes() {
    let (world, _hub) = with_hub();
    world.write(
        "home/m.gguf",
        Gguf::base("llama")
            .text("general.name", "Llama 3 Instruct")
            .sized(4096),
    );
    world
        .llmjob("serve m.gguf --port auto")
        .fails(1, &["has no chat template", "--chat-template-file"]);
    http::assert_answers(&world.serve_models("m.gguf --engine-arg=--chat-template=chatml"));
    world.llmjob("stop").ok();

    world.write("home/base.gguf", Gguf::base("llama").sized(4096));
    let url = world.serve_models("base.gguf");
    let (status, refusal) = http::chat(&url, json!({}));
    assert!(
        status == 400 && refusal.to_string().contains("/v1/completions"),
        "{refusal}"
    );
    assert_eq!(
        http::post(&url, "/v1/completions", &json!({ "prompt": "Hi" })).0,
        200
    );
}

#[test]
fn a_template_that_only_ollama_can_apply_decides_the_engine() {
    let (world, hub) = with_hub();
    world.install(&example("stand-in"), "ollama");
    hub.ollama_model(
        "pirate",
        "latest",
        &[("model", &gguf(4096)), ("template", b"Ahoy! {{ .Prompt }}")],
    );
    world.serve_models("pirate");
    assert_eq!(world.status()["models"][0]["engine"], "ollama");
}

#[test]
fn an_adapter_must_be_one_for_that_model_and_is_listed_beside_it() {
    let (world, _hub) = with_hub();
    world.write("home/m.gguf", gguf(4096));
    world.write("home/n.gguf", gguf(5000));
    world.write("home/sql.gguf", Gguf::adapter("llama").sized(4096));
    world.write("home/other.gguf", Gguf::adapter("qwen3").sized(4096));
    world.save_spoiling_adapter("peft");
    let serve = |line: &str| world.llmjob(&format!("serve {line} --port auto"));
    serve("m.gguf --lora n.gguf").fails(1, &["is a whole model"]);
    serve("m.gguf --lora other.gguf").fails(1, &["an adapter for qwen3"]);
    serve("m.gguf --lora ./peft").fails(1, &["convert_lora_to_gguf.py"]);
    serve("m.gguf --lora m=sql.gguf").fails(2, &["two models are called m"]);
    serve("m.gguf n.gguf --lora sql.gguf").fails(2, &["--model-option m.lora=sql.gguf"]);

    let url = world.serve_models("m.gguf n.gguf --model-option n.lora=sql.gguf");
    let listed = http::get(&url, "/v1/models").1;
    assert_eq!(
        Vec::from_iter(
            listed["data"]
                .as_array()
                .unwrap()
                .iter()
                .map(|model| model["id"].clone())
        ),
        ["m", "n", "sql"]
    );
    assert_eq!(world.status()["models"][1]["adapters"], json!(["sql"]));
    assert_has(
        &world.status()["models"][1]["engine_arguments"].to_string(),
        &["n.gguf", "--lora-scaled"],
    );
    assert_eq!(http::content(&url, json!({ "model": "sql" })), " 0 1 2");
    assert_eq!(
        http::post(&url, "/v1/echo", &json!({ "model": "sql" })).0,
        400
    );
}

#[test]
fn what_ollama_has_pulled_from_the_hub_is_listed_and_served_in_place() {
    let (world, hub) = with_hub();
    let layer = |kind: &str, bytes: &[u8]| {
        world.write(
            &format!("home/.ollama/models/blobs/sha256-{}", hub::sha256(bytes)),
            bytes,
        );
        json!({ "mediaType": format!("application/vnd.{kind}"), "digest": format!("sha256:{}", hub::sha256(bytes)), "size": bytes.len() })
    };
    for (tag, size) in [("Q8_0", 4096), ("latest", 5000)] {
        let config = layer(
            "docker.container.image.v1+json",
            br#"{"file_type": "Q4_K_M"}"#,
        );
        let manifest =
            json!({ "config": config, "layers": [layer("ollama.image.model", &gguf(size))] });
        world.write(
            &format!("home/.ollama/models/manifests/hf.co/lab/m-GGUF/{tag}"),
            manifest.to_string(),
        );
    }

    assert_has(
        &world.llmjob("models ls").ok(),
        &["hf:lab/m-GGUF:Q8_0", "hf:lab/m-GGUF:Q4_K_M"],
    );
    http::assert_answers(&world.serve_models("hf.co/lab/m-GGUF:Q8_0"));
    assert!(
        world.status()["models"][0]["path"]
            .as_str()
            .unwrap()
            .ends_with(&hub::sha256(&gguf(4096)))
    );
    assert_eq!(hub.contents().requests, []);
}

/// Such a conversion took the place of the safetensors that it was made from.
#[test]
fn a_download_that_an_earlier_release_converted_is_fetched_again() {
    let (world, hub) = with_hub();
    let made_by = |converter: Gguf| {
        converter
            .number("general.quantization_version", 2)
            .sized(4096)
    };
    for (repo, file, is_kept) in [
        (
            "lab/published",
            made_by(Gguf::chat("llama").text("general.name", "m")),
            true,
        ),
        ("lab/converted", made_by(Gguf::chat("llama")), false),
    ] {
        hub.repository(repo, &[("model.gguf", &file)]);
        world.llmjob(&format!("models pull hf:{repo}")).ok();
        world.llmjob(&format!("models pull hf:{repo}")).ok();
        assert_eq!(
            hub.requests_for(&format!("/api/models/{repo}/tree/main")) == 1,
            is_kept,
            "{repo}"
        );
    }
}
