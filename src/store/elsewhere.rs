//! Models that are already on the machine, outside the store. They are used in place, and never changed.

use std::path::{Path, PathBuf};

use super::choice::{self, SAFETENSORS};
use super::documents::{ADAPTER_CONFIG, CONFIG, Documents, INDEX};
use super::folder::{self, below};
use super::gguf::GgufHeader;
use super::registry::Manifest;
use super::{Digest, File, FileKind, Reference, Remote};
use crate::os::{self, files};

const OLLAMA_MANIFESTS: &str = "manifests/registry.ollama.ai";
/// Where Ollama keeps what it has pulled from Hugging Face, under either of that site's names.
const OLLAMA_HUB_MANIFESTS: [&str; 2] = ["manifests/hf.co", "manifests/huggingface.co"];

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
            let cached = root.join(format!("models--{}", repo.replace('/', "--")));
            in_snapshot(
                &snapshot(&cached, revision.as_deref().unwrap_or("main")),
                repo,
                quant.as_deref(),
            )
            .or_else(|| {
                let mut pulled = pulled_by_ollama(root).into_iter();
                let is_meant = |name: &Reference| {
                    name.to_string()
                        .eq_ignore_ascii_case(&reference.to_string())
                };
                pulled
                    .find(|(name, _)| is_meant(name))
                    .map(|(_, files)| files)
            })
        }
    })
}

/// What Ollama has pulled from Hugging Face, each under a name with its quantisation. Only the GGUF files are taken, as
/// in a download.
fn pulled_by_ollama(root: &Path) -> Vec<(Reference, Vec<File>)> {
    let read = |manifests: &Path, path: &str| {
        let (repo, tag) = path.rsplit_once('/')?;
        let mut files = in_ollama(root, &manifests.join(path))?;
        let quant = if tag == "latest" {
            let config = files.iter().find(|file| file.role == FileKind::Config)?;
            let config: serde_json::Value = files::read_json(&config.path).ok()??;
            config["file_type"]
                .as_str()
                .filter(|quant| *quant != "unknown")?
                .to_owned()
        } else {
            tag.to_owned()
        };
        files.retain(|file| file.role.is_gguf());
        Some((format!("hf:{repo}:{quant}").parse().ok()?, files))
    };
    let mut pulled = Vec::new();
    for manifests in OLLAMA_HUB_MANIFESTS.map(|folder| root.join(folder)) {
        pulled.extend(
            below(&manifests, 3)
                .iter()
                .filter_map(|path| read(&manifests, path)),
        );
    }
    pulled
}

/// The name of everything that may be a model, in Ollama's stores, the hub's caches and the user's `model-dirs`.
pub(super) fn all(model_dirs: &[PathBuf]) -> Vec<Reference> {
    let mut references = Vec::new();
    for root in roots(model_dirs) {
        for path in below(&root.join(OLLAMA_MANIFESTS), 3) {
            let name = path
                .rsplit_once('/')
                .map(|(model, tag)| format!("ollama:{model}:{tag}"));
            references.extend(name.and_then(|name| name.parse().ok()));
        }
        references.extend(pulled_by_ollama(&root).into_iter().map(|(name, _)| name));
    }
    references.extend(in_hub_caches(model_dirs));
    for root in model_dirs
        .iter()
        .filter(|root| !root.join(super::MARKER).exists())
    {
        let loose = folder::models_below(root, 4)
            .into_iter()
            .filter(|name| !name.contains("models--"));
        let paths = loose
            .map(|name| root.join(name))
            .chain(root.join(CONFIG).exists().then(|| root.clone()));
        references.extend(paths.map(|path| Reference::Path(path.to_string_lossy().into())));
    }
    references
}

/// A name for each model in the hub's caches, which means it for certain.
pub(super) fn in_hub_caches(model_dirs: &[PathBuf]) -> Vec<Reference> {
    let mut references = Vec::new();
    for cached in roots(model_dirs)
        .iter()
        .flat_map(|root| files::entries(root))
    {
        let Some(repo) = files::name(&cached)
            .strip_prefix("models--")
            .map(|name| name.replacen("--", "/", 1))
        else {
            continue;
        };
        for revision in revisions(&cached) {
            let paths = below(&snapshot(&cached, &revision), 3);
            let quants = choice::gguf_models(&paths)
                .into_iter()
                .map(|path| choice::tag_of(&repo, path));
            let unconverted =
                choice::safetensors(&paths, FileKind::Safetensors).map(|_| SAFETENSORS);
            let names = quants
                .chain(unconverted)
                .map(|tag| format!("hf:{repo}@{revision}:{tag}"));
            references.extend(names.filter_map(|name| name.parse::<Reference>().ok()));
        }
    }
    references
}

/// The branches that are cached, and the commits that none of them is at.
fn revisions(cached: &Path) -> Vec<String> {
    let branches = below(&cached.join("refs"), 3);
    let at_branches: Vec<_> = branches
        .iter()
        .map(|branch| snapshot(cached, branch))
        .collect();
    let others = files::entries(&cached.join("snapshots"))
        .into_iter()
        .filter(|commit| !at_branches.contains(commit));
    branches
        .into_iter()
        .chain(others.map(|commit| files::name(&commit)))
        .collect()
}

fn snapshot(cached: &Path, revision: &str) -> PathBuf {
    let commit =
        std::fs::read_to_string(cached.join("refs").join(revision)).unwrap_or(revision.into());
    cached.join("snapshots").join(commit.trim())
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

/// A snapshot holds only the files that someone has asked for. So it answers only where the rest could not matter.
fn in_snapshot(snapshot: &Path, repo: &str, quant: Option<&str>) -> Option<Vec<File>> {
    if quant == Some(SAFETENSORS) {
        let files = folder::safetensors_in(snapshot).ok()?;
        let has = |start: &str| files.iter().any(|file| file.name.starts_with(start));
        let index = files
            .iter()
            .find(|file| file.name == INDEX)
            .and_then(|file| file.read_as_document().ok());
        let has_all_shards = match index {
            Some(index) => Documents::from_iter([index])
                .shards()
                .iter()
                .all(|shard| has(shard)),
            None => !has("model-0"),
        };
        let is_whole = has(ADAPTER_CONFIG) || (has(CONFIG) && has("tokenizer") && has_all_shards);
        return is_whole.then_some(files);
    }
    let best = choice::choose(repo, &below(snapshot, 3), quant)
        .ok()?
        .into_iter()
        .next()?;
    let files = folder::files_of(snapshot, best)?;
    let first = files
        .first()
        .filter(|first| choice::is_certain(repo, &first.name, quant))?;
    GgufHeader::of_file(&first.path)
        .ok()?
        .accessory()
        .is_none()
        .then_some(files)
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
    // Where there are no symbolic links, the hub's cache keeps its files in the snapshots themselves.
    let repos = roots(model_dirs)
        .into_iter()
        .flat_map(|root| files::entries(&root));
    let in_snapshots = repos
        .flat_map(|repo| files::entries(&repo.join("snapshots")))
        .map(|snapshot| snapshot.join(&remote.name));
    let mut by_contents = in_lab_folders
        .chain(in_snapshots)
        .filter(same_size)
        .filter(|path| Digest::of_file(path) == Ok(digest));
    by_digest
        .into_iter()
        .find(same_size)
        .or_else(|| by_contents.next())
}
