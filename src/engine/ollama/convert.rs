//! Turning a safetensors model into GGUF, once, with a private and short-lived Ollama.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{FIRST_WITHOUT_CONVERTER, is_among, private};
use crate::engine::Version;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::store::documents::{CONFIG, MODELFILE_PARAMETERS, TOKENIZER_CONFIG};
use crate::store::gguf::GgufHeader;
use crate::store::partial::Workspace;
use crate::store::{
    Blob, Digest, File, FileKind, Outline, Progress, Reporter, Store, Stored, registry,
};
use crate::types::{Isolation, Reference, slug};

const NAME: &str = "converted";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
/// What it reads beside the weights, and the two files that it is given amended.
const INPUTS: [&str; 8] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
];
/// The architectures that it converts to a layout which llama.cpp reads too.
const PORTABLE: &str = "BertModel CohereForCausalLM Gemma2ForCausalLM GemmaForCausalLM LlamaForCausalLM MixtralForCausalLM \
    Phi3ForCausalLM Qwen2ForCausalLM";
/// The others that every version since 0.24 converts.
const FOR_ITSELF: &str = "DeepseekOCRForCausalLM DeepseekV3ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration \
    Gemma3nForConditionalGeneration Gemma4ForCausalLM Gemma4ForConditionalGeneration Glm4MoeLiteForCausalLM \
    GlmOcrForConditionalGeneration GptOssForCausalLM LagunaForCausalLM Lfm2ForCausalLM Lfm2MoeForCausalLM \
    Lfm2VlForConditionalGeneration Llama4ForConditionalGeneration Ministral3ForCausalLM \
    Mistral3ForConditionalGeneration MllamaForConditionalGeneration NemotronHForCausalLM \
    NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NomicBertMoEModel NomicBertModel Olmo3ForCausalLM \
    Qwen2_5_VLForConditionalGeneration Qwen3NextForCausalLM Qwen3VLForConditionalGeneration \
    Qwen3VLMoeForConditionalGeneration Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration";

/// What keeps a model from being converted, for Ollama itself or for another engine.
pub(in crate::engine) fn obstacle(model: &Outline, is_for_ollama: bool) -> Option<String> {
    let architecture = &model.shape.architecture;
    let is_known =
        is_among(PORTABLE, architecture) || (is_for_ollama && is_among(FOR_ITSELF, architecture));
    if !is_known {
        return Some(format!(
            "it is safetensors of the architecture {architecture:?}, which cannot be converted for that engine"
        ));
    }
    let has_later_modules = model
        .files
        .iter()
        .any(|(_, name)| name.contains('/') && name.ends_with(".safetensors"));
    has_later_modules
        .then(|| "it has layers after its pooling, which a conversion would drop".into())
}

/// Whether these are a download's safetensors, which their conversion will replace.
pub(crate) fn is_awaited(model: &Outline) -> bool {
    model.has(FileKind::Unconverted) && obstacle(model, true).is_none()
}

pub(in crate::engine) fn obstacle_in(version: Version) -> Option<String> {
    (version >= FIRST_WITHOUT_CONVERTER).then(|| "that version has no converter".into())
}

/// What the store keeps a model's GGUF under. It replaces a download that awaited it; other safetensors stay, and may
/// change.
pub(crate) fn name_of_result(reference: &Reference, model: &Stored) -> Reference {
    if model.outline.has(FileKind::Unconverted) {
        return reference.clone();
    }
    let name = slug(&files::name(reference.to_string().as_ref()), "._-");
    Reference::Path(format!("{name}-{}.gguf", model.fingerprint()))
}

/// The result of an earlier conversion of the same files.
pub(crate) fn earlier_result(
    store: &Store,
    reference: &Reference,
    model: &Stored,
) -> Option<Stored> {
    store
        .locate(&name_of_result(reference, model))
        .ok()?
        .filter(|result| result.outline.is_gguf())
}

/// Puts one GGUF file, made from the safetensors of `reference`, in the store.
pub(crate) async fn run(
    store: &Store,
    reference: &Reference,
    model: &Stored,
    ollama: &Path,
    isolation: Isolation,
    report: Reporter<'_>,
) -> Result<Stored> {
    // While it works, whoever reaches it can read the weights. Those of a download are on the hub anyway.
    let isolation = if matches!(reference, Reference::Path(_)) {
        isolation
    } else {
        Isolation::Preferred
    };
    report(Progress::step(format!("converting {reference} to GGUF")));
    // Ollama writes the result to a temporary file, and then copies it.
    store.check_room(model.outline.shape.weights.saturating_mul(2))?;
    let workspace = Workspace::claim(store, &format!("convert-{}", os::random_hex(4)?))?;
    let converted = async {
        let folder = workspace.0.join("private");
        files::private_folder(&folder)?;
        let weights = convert_in(&folder, store, model, ollama, isolation).await?;
        Ok([weights]
            .into_iter()
            .chain(sampling_in(&folder, store, model)?)
            .collect())
    };
    let converted: Result<Vec<Blob>> = converted.await;
    workspace.remove();
    let pieces = converted
        .context(format!("cannot convert {reference}"))
        .hint("name a GGUF build of the model instead")?;
    let result = name_of_result(reference, model);
    store.record(&result, pieces, model.provenance.clone())?;
    store.landed(&result)
}

/// Ollama leaves the model's sampling out of the GGUF, so it is kept beside that, as a Modelfile's would be.
fn sampling_in(folder: &Path, store: &Store, model: &Stored) -> Result<Option<Blob>> {
    let mut parameters = model.sampling()?.to_map();
    if parameters.is_empty() {
        return Ok(None);
    }
    // Transformers penalises a repetition of anything in the context.
    if parameters.contains_key("repeat_penalty") {
        parameters.insert("repeat_last_n".into(), json!(-1));
    }
    let json = Value::from(parameters).to_string();
    let path = folder.join(MODELFILE_PARAMETERS);
    files::replace(&path, json.as_bytes(), files::SHARED)?;
    Ok(Some(Blob {
        role: FileKind::Parameters,
        name: MODELFILE_PARAMETERS.into(),
        size: json.len() as u64,
        digest: store.absorb(&path, None)?,
    }))
}

/// Puts the model's files where Ollama looks for them, and returns their names and digests. It checks none of those.
fn stage(model: &Stored, root: &Path) -> Result<Map<String, Value>> {
    files::private_folder(&root.join("blobs"))?;
    let mut inputs = Map::new();
    for file in model
        .files
        .iter()
        .filter(|file| file.name.ends_with(".safetensors") || INPUTS.contains(&file.name.as_str()))
    {
        let digest = Digest::of(&file.name);
        crate::store::link(&file.path, &registry::blob(root, digest))?;
        inputs.insert(file.name.clone(), json!(digest));
    }
    for (name, contents) in [
        (CONFIG, config_as_of_old(model.json(CONFIG))),
        (TOKENIZER_CONFIG, tokenizer_with_template(model)),
    ] {
        if contents.is_object() {
            files::write_json(
                &registry::blob(root, Digest::of(name)),
                &contents,
                files::PRIVATE,
            )?;
            inputs.insert(name.into(), json!(Digest::of(name)));
        }
    }
    Ok(inputs)
}

/// Transformers 5 saves the positions' settings under a new key. Ollama would take its own defaults in their place.
fn config_as_of_old(mut config: Value) -> Value {
    let rope = config["rope_parameters"].clone();
    if rope["rope_theta"].is_number() {
        config["rope_theta"] = rope["rope_theta"].clone();
    }
    if let Some(kind) = rope["rope_type"].as_str().filter(|kind| *kind != "default") {
        config["rope_scaling"] = rope.clone();
        config["rope_scaling"]["type"] = kind.into();
    }
    config
}

/// Ollama looks for the template only here.
fn tokenizer_with_template(model: &Stored) -> Value {
    let mut config = model.json(TOKENIZER_CONFIG);
    if let Some(template) = &model.outline.chat_template
        && (config.is_object() || config.is_null())
    {
        config["chat_template"] = template.as_str().into();
    }
    config
}

async fn convert_in(
    folder: &Path,
    store: &Store,
    model: &Stored,
    program: &Path,
    isolation: Isolation,
) -> Result<Blob> {
    let root = private::models_in(folder);
    let request = json!({ "model": NAME, "files": stage(model, &root)?, "stream": false });
    private::briefly(program, folder, isolation, async |client| {
        client.post("/api/create", &request).await?.success()
    })
    .await?;

    let outputs = registry::created(&root, NAME).unwrap_or_default();
    let mut gguf = outputs
        .into_iter()
        .find(|file| file.role == FileKind::Weights)
        .context("Ollama made no GGUF file")?
        .path;
    let store = store.clone();
    let label = pre_tokenizer(model);
    let had_template = model.outline.chat_template.is_some()
        && is_among(PORTABLE, &model.outline.shape.architecture);
    let repaired = folder.join("mended.gguf");
    let mode = if model.files.iter().any(File::is_private) {
        files::PRIVATE
    } else {
        files::SHARED
    };
    os::blocking(move || {
        let header = GgufHeader::of_file(&gguf)?;
        if had_template && header.chat_template().is_none() {
            return Err(Error::new("the result has lost the chat template"));
        }
        if let (Some(label), Some(("default", place))) = (label, header.text(PRE_TOKENIZER)) {
            relabel(&gguf, &header, place, label, &repaired)
                .context(format!("cannot write {}", repaired.display()))?;
            gguf = repaired;
        }
        let size = fs::metadata(&gguf)
            .context("the converted file vanished")?
            .len();
        fs::set_permissions(&gguf, std::os::unix::fs::PermissionsExt::from_mode(mode))
            .context("cannot set the converted file's permissions")?;
        Ok(Blob {
            role: FileKind::Weights,
            name: "model.gguf".into(),
            size,
            digest: store.absorb(&gguf, None)?,
        })
    })
    .await
}

/// Ollama labels a tokenizer that it does not recognise "default", and engines then split text wrongly. One kind is
/// common and easily told: single digits, then GPT-2's byte-level pattern.
fn pre_tokenizer(model: &Stored) -> Option<&'static str> {
    #[derive(serde::Deserialize)]
    struct Tokenizer {
        pre_tokenizer: Value,
    }
    let file = model.file_named("tokenizer.json")?;
    let steps = &files::read_json::<Tokenizer>(&file.path)
        .ok()??
        .pre_tokenizer["pretokenizers"];
    let matches = steps[0]["individual_digits"] == true
        && steps[1]["type"] == "ByteLevel"
        && steps[2].is_null();
    matches.then_some("smollm")
}

/// Copies a GGUF file with the string at `place` replaced, and the tensors aligned again.
fn relabel(
    source: &Path,
    header: &GgufHeader,
    place: std::ops::Range<u64>,
    label: &str,
    copy: &Path,
) -> io::Result<()> {
    let mut source = fs::File::open(source)?;
    let mut copy = fs::File::create(copy)?;
    io::copy(&mut (&source).take(place.start), &mut copy)?;
    copy.write_all(&[&(label.len() as u64).to_le_bytes(), label.as_bytes()].concat())?;
    source.seek(SeekFrom::Start(place.end))?;
    io::copy(&mut (&source).take(header.end - place.end), &mut copy)?;
    let data_start = copy.stream_position()?.next_multiple_of(header.alignment);
    copy.seek(SeekFrom::Start(data_start))?;
    source.seek(SeekFrom::Start(header.data_start))?;
    io::copy(&mut source, &mut copy)?;
    copy.sync_all()
}
