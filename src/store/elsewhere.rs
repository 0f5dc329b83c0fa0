//! Models that are already on the machine, outside the store. They are used in place, and never changed.

use std::path::{Path, PathBuf};

use super::registry::Manifest;
use super::{Digest, File, FileKind, Reference, Remote, hub};
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};

const OLLAMA_MANIFESTS: &str = "manifests/registry.ollama.ai";

/// The folders that may be an Ollama store or a Hugging Face cache.
fn roots(model_dirs: &[PathBuf]) -> Vec<PathBuf> {
    let cache = os::var("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
    let usual = [
        os::var("OLLAMA_MODELS"),
        Some("~/.ollama/models".into()),
        os::var("HF_HUB_CACHE"),
        Some(format!(
            "{}/hub",
            os::var("HF_HOME").unwrap_or(format!("{cache}/huggingface"))
        )),
    ];
    let mut roots = model_dirs.to_vec();
    for root in usual
        .into_iter()
        .flatten()
        .filter_map(|path| files::expand(&path).ok())
    {
        if !roots.contains(&root) {
            roots.push(root);
        }
    }
    roots
}

/// A GGUF file and, if it is split, its other parts; or a folder of safetensors.
pub(super) fn model_at(path: &Path) -> Result<Option<Vec<File>>> {
    if !path
        .try_exists()
        .context(format!("cannot reach {}", path.display()))
        .hint("check its folder's permissions")?
    {
        return Ok(None);
    }
    if path.is_dir() {
        let neither = |_| {
            Error::new(format!("{} is a folder", path.display()))
                .with_hint("name the GGUF file in it")
        };
        let chosen = hub::choose(&below(path, 2), Some(hub::SAFETENSORS))
            .map_err(neither)?
            .into_iter();
        return Ok(chosen
            .map(|(role, name)| {
                File::at(role, path.join(&name), None).map(|file| File { name, ..file })
            })
            .collect());
    }
    let parts = hub::parts_of(&files::name(path)).into_iter().map(|name| {
        let file = File::at(FileKind::Weights, path.with_file_name(&name), None)
            .context(format!("{name} is missing"));
        file.hint("keep all the parts of a split model in one folder")
    });
    parts.collect::<Result<_>>().map(Some)
}

pub(super) fn find(reference: &Reference, model_dirs: &[PathBuf]) -> Option<Vec<File>> {
    roots(model_dirs).iter().find_map(|root| match reference {
        Reference::Path(_) => None,
        Reference::Ollama {
            namespace,
            model,
            tag,
        } => in_ollama(
            root,
            &root
                .join(OLLAMA_MANIFESTS)
                .join(namespace)
                .join(model)
                .join(tag),
        ),
        Reference::Hub {
            repo,
            revision,
            quant,
        } => {
            let folder = root.join(format!("models--{}", repo.replace('/', "--")));
            in_hub_cache(
                &folder,
                revision.as_deref().unwrap_or("main"),
                quant.as_deref(),
            )
        }
    })
}

/// Every model in an Ollama store, and every GGUF repository in a Hugging Face cache.
pub(super) fn all(model_dirs: &[PathBuf]) -> Vec<(Reference, Vec<File>)> {
    let mut names = Vec::new();
    for root in roots(model_dirs) {
        let manifests = root.join(OLLAMA_MANIFESTS);
        let tags = below(&manifests, 3)
            .into_iter()
            .filter_map(|path| path.rsplit_once('/').map(|(a, b)| [a, b].join(":")));
        names.extend(tags.map(|name| format!("ollama:{name}")));
        let repos = files::entries(&root)
            .into_iter()
            .map(|path| files::name(&path));
        names.extend(repos.filter_map(|name| {
            Some(format!(
                "hf:{}",
                name.strip_prefix("models--")?.replacen("--", "/", 1)
            ))
        }));
    }
    let references = names.iter().filter_map(|name| name.parse().ok());
    references
        .filter_map(|reference| find(&reference, model_dirs).map(|files| (reference, files)))
        .collect()
}

/// The relative paths of the files under a folder, down to `depth`.
fn below(folder: &Path, depth: u32) -> Vec<String> {
    let paths = files::entries(folder).into_iter().flat_map(|path| {
        match (files::name(&path), path.is_dir()) {
            (name, false) => vec![name],
            (name, true) if depth > 1 => below(&path, depth - 1)
                .iter()
                .map(|rest| format!("{name}/{rest}"))
                .collect(),
            _ => Vec::new(),
        }
    });
    paths.collect()
}

pub(super) fn ollama_blob(root: &Path, digest: Digest) -> PathBuf {
    root.join(format!("blobs/sha256-{}", digest.hex()))
}

/// The files of the model that an Ollama manifest describes, if all are there.
pub(super) fn in_ollama(root: &Path, manifest: &Path) -> Option<Vec<File>> {
    let pieces = files::read_json::<Manifest>(manifest)
        .ok()??
        .pieces()
        .ok()?
        .into_iter();
    pieces
        .map(|piece| {
            let file = File::at(
                piece.role,
                ollama_blob(root, piece.digest),
                Some(piece.digest),
            )?;
            (file.size == piece.size).then_some(File {
                name: piece.name,
                ..file
            })
        })
        .collect()
}

fn in_hub_cache(folder: &Path, revision: &str, quant: Option<&str>) -> Option<Vec<File>> {
    let commit =
        std::fs::read_to_string(folder.join("refs").join(revision)).unwrap_or(revision.into());
    let snapshot = folder.join("snapshots").join(commit.trim());
    let chosen = hub::choose(&below(&snapshot, 3), quant).ok()?;
    let in_snapshot = |(role, name): (FileKind, String)| {
        let path = snapshot.join(&name);
        let digest = std::fs::read_link(&path)
            .ok()
            .and_then(|blob| files::name(&blob).parse().ok());
        File::at(role, path, digest)
            .filter(|_| role != FileKind::Unconverted)
            .map(|file| File { name, ..file })
    };
    chosen.into_iter().map(in_snapshot).collect()
}

/// A file with the same contents as one that would otherwise be downloaded.
pub(super) fn twin(remote: &Remote, model_dirs: &[PathBuf]) -> Option<PathBuf> {
    let digest = remote.digest?;
    let same_size =
        |path: &PathBuf| std::fs::metadata(path).is_ok_and(|file| file.len() == remote.size);
    let by_digest = roots(model_dirs).into_iter().flat_map(|root| {
        let caches = files::entries(&root)
            .into_iter()
            .map(move |repo| repo.join("blobs").join(digest.hex()));
        caches.chain([ollama_blob(&root, digest), super::blob_in(&root, digest)])
    });
    let in_lab_folders = model_dirs
        .iter()
        .flat_map(|root| below(root, 3).into_iter().map(|name| root.join(name)));
    let mut by_contents = in_lab_folders
        .filter(same_size)
        .filter(|path| Digest::of_file(path) == Ok(digest));
    by_digest
        .into_iter()
        .find(same_size)
        .or_else(|| by_contents.next())
}
