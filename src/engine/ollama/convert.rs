//! Turning a safetensors model into GGUF, once, with a private and short-lived Ollama.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::server;
use crate::engine::Client;
use crate::engine::process::{Running, Wiring};
use crate::error::{Context, Hint, Result};
use crate::gpu;
use crate::os::{self, files};
use crate::store::gguf::Header;
use crate::store::partial::Workspace;
use crate::store::{Blob, FileKind, Progress, Reporter, Store, Stored, registry};
use crate::types::{Isolation, Reference};

const NAME: &str = "converted";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

/// Replaces the stored safetensors of `reference` with one GGUF file, which both engines load.
pub(crate) async fn convert(
    store: &Store,
    reference: &Reference,
    model: &Stored,
    ollama: &Path,
    report: Reporter<'_>,
) -> Result<Stored> {
    report(Progress::step(format!("converting {reference} to GGUF")));
    // Ollama writes the result to a temporary file, and then copies it.
    store.check_room(model.shape.weights.saturating_mul(2))?;
    let workspace = Workspace::claim(store, &format!("convert-{}", os::random_hex(4)?))?;
    let converted = run(store, model, ollama, &workspace.0).await;
    workspace.remove();
    let piece = converted
        .context(format!("cannot convert {reference}"))
        .hint("name a GGUF build of the model instead")?;
    store.record(reference, vec![piece])?;
    store.landed(reference)
}

async fn run(store: &Store, model: &Stored, program: &Path, folder: &Path) -> Result<Blob> {
    let root = server::models_in(folder);
    files::private_folder(&root.join("blobs"))?;
    let mut inputs = Map::new();
    for (file, digest) in model
        .files
        .iter()
        .filter_map(|file| Some((file, file.digest?)))
    {
        let blob = registry::blob(&root, digest);
        if !blob.exists() {
            std::os::unix::fs::symlink(&file.path, &blob)
                .context(format!("cannot write {}", blob.display()))?;
        }
        inputs.insert(file.name.clone(), json!(digest));
    }
    let sockets = files::socket_folder()?;
    let wiring = Wiring::choose(false, Isolation::Preferred, sockets.path()).await?;
    let mut invocation = server::server(&program.to_string_lossy(), folder, &wiring.listen);
    invocation.env("TMPDIR", folder.display());
    let mut server = Running::start(&invocation, &gpu::SELECTORS, &wiring, drop)?;
    let client = Client::new(wiring);
    let create = async {
        client.wait_for("/").await?;
        client
            .post(
                "/api/create",
                &json!({ "model": NAME, "files": inputs, "stream": false }),
            )
            .await?
            .success()
    };
    let created = tokio::select! {
        created = create => created,
        error = server.exited() => Err(error),
    };
    server.stop().await;
    created?;

    let outputs = registry::created(&root, NAME).unwrap_or_default();
    let mut gguf = outputs
        .into_iter()
        .find(|file| file.role == FileKind::Weights)
        .context("Ollama made no GGUF file")?
        .path;
    let store = store.clone();
    let label = pre_tokenizer(model);
    let mended = folder.join("mended.gguf");
    os::blocking(move || {
        let header = Header::of_file(&gguf)?;
        if let (Some(label), Some(("default", place))) = (label, header.text(PRE_TOKENIZER)) {
            relabel(&gguf, &header, place, label, &mended)
                .context(format!("cannot write {}", mended.display()))?;
            gguf = mended;
        }
        let size = fs::metadata(&gguf)
            .context("the converted file vanished")?
            .len();
        fs::set_permissions(
            &gguf,
            std::os::unix::fs::PermissionsExt::from_mode(files::SHARED),
        )
        .ok();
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
    let file = model
        .files
        .iter()
        .find(|file| file.name == "tokenizer.json")?;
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
    header: &Header,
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
