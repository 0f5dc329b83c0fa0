//! Creating a model in Ollama without copying or touching its files.
//!
//! Ollama sets the time of each file that it imports, which fails on another user's. So it gets a sparse copy of the
//! header, and the real file is linked in afterwards. It checks no digest, so the file need not be hashed.

use std::fs;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::engine::EngineClient;
use crate::error::{Context, Result};
use crate::os::files;
use crate::store::gguf::GgufHeader;
use crate::store::{Digest, File, registry};

/// The name of the bare weights, from which the model is created.
const SOURCE: &str = "llmjob--source";

/// `request` has all but the files.
pub(super) async fn import(
    client: &EngineClient,
    root: &Path,
    ggufs: &[File],
    mut request: Value,
) -> Result<()> {
    let ggufs: Vec<_> = ggufs
        .iter()
        .map(|file| (file, Digest::of(file.path.as_os_str().as_encoded_bytes())))
        .collect();
    for (file, digest) in &ggufs {
        copy_header(&file.path, &registry::blob(root, *digest))?;
    }

    // Newer releases rewrite files that they are given by name, which would fill the disk with the copy's zeros.
    request["from"] = SOURCE.into();
    let manifest = registry::describe(root, SOURCE, &ggufs)?;
    client
        .post("/api/create", &request)
        .await?
        .success()
        .context("Ollama cannot import the model")?;
    fs::remove_file(manifest).ok();

    for (file, digest) in &ggufs {
        crate::store::link(&file.path, &registry::blob(root, *digest))?;
    }
    Ok(())
}

fn copy_header(model: &Path, copy: &Path) -> Result<()> {
    let length = GgufHeader::of_file(model)?.data_start;
    copy.parent().map(files::private_folder).transpose()?;
    let write = || {
        // After an earlier import this is the link to the real file, which must not be written through.
        fs::remove_file(copy).ok();
        let source = fs::File::open(model)?;
        let mut copy = fs::File::create_new(copy)?;
        let size = source.metadata()?.len();
        std::io::copy(&mut source.take(length), &mut copy)?;
        copy.set_len(size)
    };
    write().context(format!("cannot write {}", copy.display()))
}
