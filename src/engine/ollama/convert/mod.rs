//! Turning a safetensors model into GGUF, once, with a private and short-lived Ollama.
//!
//! Ollama's converter gets the tensors right, but reads few of a model's settings. So [`families`] and [`tokenizers`]
//! say which models it may be given, and what must be set in its result. The model's small files are kept beside that.

mod families;
mod tokenizers;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{FIRST_WITHOUT_CONVERTER, private};
use crate::engine::Version;
use crate::engine::install::EngineProgram;
use crate::engine::process::can_isolate;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::store::documents::{CONFIG, MODULES, TOKENIZER, is_document};
use crate::store::gguf::{self, Metadata};
use crate::store::partial::Workspace;
use crate::store::{
    Blob, CONVERTED_WEIGHTS, Digest, File, FileKind, Outline, Progress, Reporter, Store, Stored,
    registry,
};
use crate::types::{Isolation, Reference, slug};

const NAME: &str = "converted";

/// The keys that must be set in the converter's result, or else why the model cannot be converted.
type Corrections = Result<BTreeMap<String, Metadata>, String>;

fn corrections(model: &Outline) -> Corrections {
    let mut corrections = families::corrections(model)?;
    corrections.extend(tokenizers::corrections(model)?);
    Ok(corrections)
}

/// What keeps a model from being converted, as a sentence about the model.
pub(in crate::engine) fn obstacle(model: &Outline) -> Option<String> {
    corrections(model).err()
}

/// Whether these are a download's safetensors, which their conversion will replace.
pub(crate) fn is_awaited(model: &Outline) -> bool {
    model.has(FileKind::Unconverted) && obstacle(model).is_none()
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

/// The result of an earlier conversion of the same files, unless it is from a release that kept less of them.
pub(crate) fn earlier_result(
    store: &Store,
    reference: &Reference,
    model: &Stored,
) -> Option<Stored> {
    let result = store.locate(&name_of_result(reference, model)).ok()?;
    result.filter(|result| result.outline.is_conversion())
}

/// Puts one GGUF file, made from the safetensors of `reference`, in the store.
pub(crate) async fn run(
    store: &Store,
    reference: &Reference,
    model: &Stored,
    ollama: &EngineProgram,
    isolation: Isolation,
    report: Reporter<'_>,
) -> Result<Stored> {
    // While it works, whoever reaches it can read the weights.
    let is_public = !matches!(reference, Reference::Path(_)) && !model.provenance.is_private;
    let isolation = if is_public {
        Isolation::Preferred
    } else {
        isolation
    };
    if isolation == Isolation::Required && !can_isolate().await {
        let problem = format!(
            "other users of {} could read {reference} while it is converted",
            os::hostname()
        );
        return Err(Error::new(problem)
            .because("the converter has no key, and the system allows no private network namespace")
            .with_hint("use --engine vllm, which needs no conversion, or accept the risk with --no-isolate"));
    }
    report(Progress::step(format!("converting {reference} to GGUF")));
    // The result is written once, and then copied.
    store.check_room(model.outline.shape.weights.saturating_mul(2))?;

    let workspace = Workspace::claim(store, &format!("convert-{}", os::random_hex(4)?))?;
    let converted = async {
        let scratch = files::socket_folder()?;
        let (program, own_store, folder) =
            (ollama.clone(), store.clone(), scratch.path().to_owned());
        let program = os::blocking(move || program.executable(&own_store, &folder)).await?;
        convert_in(
            &workspace.0.join("private"),
            store,
            model,
            &program,
            isolation,
        )
        .await
    };
    let converted = converted.await;
    workspace.remove();
    let pieces = converted
        .context(format!("cannot convert {reference}"))
        .hint("name a GGUF build of the model instead")?;

    let result = name_of_result(reference, model);
    store.record(&result, pieces, model.provenance.clone())?;
    store.landed(&result)
}

async fn convert_in(
    folder: &Path,
    store: &Store,
    model: &Stored,
    program: &Path,
    isolation: Isolation,
) -> Result<Vec<Blob>> {
    let corrections = corrections(&model.outline).map_err(Error::new)?;
    files::private_folder(folder)?;
    let root = private::models_in(folder);
    let request = json!({ "model": NAME, "files": stage(model, &root)?, "stream": false });
    private::briefly(program, folder, isolation, async |client| {
        client.post("/api/create", &request).await?.success()
    })
    .await?;
    let outputs = registry::created(&root, NAME).unwrap_or_default();
    let output = outputs
        .into_iter()
        .find(|file| file.role == FileKind::Weights)
        .context("Ollama made no GGUF file")?;

    let (store, originals, draft) = (store.clone(), model.files.clone(), folder.join("draft"));
    let mode = if originals.iter().any(File::is_private) {
        files::PRIVATE
    } else {
        files::SHARED
    };
    let store_draft = move |draft: &Path, role, name: &str| {
        fs::set_permissions(draft, PermissionsExt::from_mode(mode))
            .context("cannot set a converted file's permissions")?;
        let size = fs::metadata(draft)
            .context("a converted file has vanished")?
            .len();
        Ok(Blob {
            role,
            name: name.into(),
            size,
            digest: store.absorb(draft, None)?,
        })
    };
    os::blocking(move || {
        gguf::copy_with(&output.path, &corrections, &draft)?;
        let mut pieces = vec![store_draft(&draft, FileKind::Weights, CONVERTED_WEIGHTS)?];
        let is_kept = |file: &&File| {
            is_document(file.role, &file.name) && !file.name.contains(".safetensors")
        };
        for file in originals.iter().filter(is_kept) {
            fs::copy(&file.path, &draft).context(format!("cannot copy {}", file.path.display()))?;
            pieces.push(store_draft(&draft, FileKind::Original, &file.name)?);
        }
        Ok(pieces)
    })
    .await
}

/// Puts what Ollama is to read where it looks for that, and returns the names and digests. It checks none of those.
fn stage(model: &Stored, root: &Path) -> Result<Map<String, Value>> {
    files::private_folder(&root.join("blobs"))?;
    let outline = &model.outline;
    let mut inputs = Map::new();
    for file in &model.files {
        let is_vocabulary =
            file.name == TOKENIZER || tokenizers::is_sentencepiece_file(outline, &file.name);
        if is_vocabulary || file.name.ends_with(".safetensors") {
            let digest = Digest::of(&file.name);
            crate::store::link(&file.path, &registry::blob(root, digest))?;
            inputs.insert(file.name.clone(), json!(digest));
        }
    }

    let of_model = [
        (CONFIG, families::config_for_converter(outline)),
        (MODULES, json!([])),
    ];
    for (name, contents) in of_model
        .into_iter()
        .chain(tokenizers::files_for_converter(outline))
    {
        files::write_json(
            &registry::blob(root, Digest::of(name)),
            &contents,
            files::PRIVATE,
        )?;
        inputs.insert(name.into(), json!(Digest::of(name)));
    }
    Ok(inputs)
}
