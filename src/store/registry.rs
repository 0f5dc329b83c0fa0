//! Ollama's manifests, in its registry and on disk.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::documents::{MODELFILE_CONFIG, MODELFILE_PARAMETERS, MODELFILE_TEMPLATE};
use super::web::{self, Web};
use super::{Blob, Digest, File, FileKind, Remote};
use crate::error::{Error, Result};
use crate::os;

const MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
const LAYER_TYPE: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
pub(super) struct Manifest {
    config: ManifestLayer,
    layers: Vec<ManifestLayer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManifestLayer {
    media_type: String,
    digest: Digest,
    size: u64,
}

impl Manifest {
    pub fn pieces(self) -> Result<Vec<Blob>> {
        let unsupported =
            |problem| Err(Error::new(problem).with_hint("name a plain GGUF build of the model"));
        let mut pieces = Vec::new();
        for ManifestLayer {
            media_type,
            digest,
            size,
        } in self.layers.into_iter().chain([self.config])
        {
            let (role, name) = match media_type.strip_prefix(LAYER_TYPE) {
                Some("model") => (FileKind::Weights, "model.gguf"),
                Some("projector") => (FileKind::Projector, "projector.gguf"),
                Some("template" | "prompt") => (FileKind::Template, MODELFILE_TEMPLATE),
                Some("system") => (FileKind::System, "system"),
                Some("params") => (FileKind::Parameters, MODELFILE_PARAMETERS),
                Some("messages") => (FileKind::Messages, "messages.json"),
                Some("adapter") => (FileKind::Adapter, "adapter.gguf"),
                Some(_) => continue,
                None => (FileKind::Config, MODELFILE_CONFIG),
            };
            // Served without one of them, this would quietly be another model.
            if role == FileKind::Adapter && pieces.iter().any(|piece: &Blob| piece.role == role) {
                return unsupported(
                    "it has several LoRA adapters, and Ollama itself loads only one",
                );
            }
            pieces.retain(|piece: &Blob| piece.role != role);
            pieces.push(Blob {
                role,
                name: name.into(),
                size,
                digest,
            });
        }
        pieces.sort_by_key(|piece| piece.role != FileKind::Weights);
        if pieces
            .first()
            .is_none_or(|piece| piece.role != FileKind::Weights)
        {
            return unsupported("it has no GGUF weights");
        }
        Ok(pieces)
    }
}

pub(super) async fn files(
    web: &Web,
    namespace: &str,
    model: &str,
    tag: &str,
) -> Result<Vec<Remote>> {
    let base = format!("{}/v2/{namespace}/{model}", web.origins.registry());
    let manifest: Manifest = web::json(
        web.get(
            &format!("{base}/manifests/{tag}"),
            &[("accept", MANIFEST_TYPE)],
        )
        .await?,
    )
    .await?;
    let remote = |Blob {
                      role,
                      name,
                      size,
                      digest,
                  }| Remote {
        role,
        name,
        size,
        digest: Some(digest),
        url: format!("{base}/blobs/{digest}"),
    };
    Ok(manifest.pieces()?.into_iter().map(remote).collect())
}

fn manifest_path(root: &Path, name: &str) -> PathBuf {
    root.join(format!(
        "manifests/registry.ollama.ai/library/{name}/latest"
    ))
}

/// The files of a model that Ollama has created in its folder `root`.
pub(crate) fn created(root: &Path, name: &str) -> Option<Vec<File>> {
    super::elsewhere::in_ollama(root, &manifest_path(root, name))
}

/// Tells the Ollama in `root` that these GGUF files are a model. Returns the path of its manifest.
pub(crate) fn describe(root: &Path, name: &str, ggufs: &[(&File, Digest)]) -> Result<PathBuf> {
    let layer = |(file, digest): &(&File, Digest)| {
        let kind = match file.role {
            FileKind::Projector => "projector",
            FileKind::Adapter => "adapter",
            _ => "model",
        };
        json!({ "mediaType": format!("{LAYER_TYPE}{kind}"), "digest": digest, "size": file.size })
    };
    let path = manifest_path(root, name);
    let layers = Vec::from_iter(ggufs.iter().map(layer));
    path.parent().map(os::files::private_folder).transpose()?;
    let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "layers": layers });
    os::files::write_json(&path, &manifest, os::files::PRIVATE).map(|()| path)
}

/// Where Ollama looks for a file in its folder `root`.
pub(crate) fn blob(root: &Path, digest: Digest) -> PathBuf {
    super::elsewhere::ollama_blob(root, digest)
}
