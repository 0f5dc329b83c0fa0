//! A model at a path of the user's own: a GGUF file with its other parts, or a folder of safetensors.

use std::path::Path;

use super::choice::{self, FileChoice};
use super::{File, FileKind};
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;

const MAX_SUGGESTIONS: usize = 5;

/// `None` if there is nothing at the path.
pub(super) fn model_at(path: &Path) -> Result<Option<Vec<File>>> {
    let exists = path
        .try_exists()
        .context(format!("cannot reach {}", path.display()));
    if !exists.hint("check its folder's permissions")? {
        return Ok(None);
    }
    if path.is_dir() {
        return safetensors_in(path).map(Some);
    }
    let stands_for_its_folder = path
        .extension()
        .is_some_and(|ending| ending == "safetensors" || ending == "json");
    if let Some(folder) = path.parent().filter(|_| stands_for_its_folder) {
        return safetensors_in(folder).map(Some);
    }
    let parts = choice::parts_of(&files::name(path))
        .into_iter()
        .map(|name| {
            let file = File::at(FileKind::Weights, path.with_file_name(&name), None)
                .context(format!("{name} is missing"));
            file.hint("keep all the parts of a split model in one folder")
        });
    parts.collect::<Result<_>>().map(Some)
}

pub(super) fn safetensors_in(folder: &Path) -> Result<Vec<File>> {
    let names = below(folder, 2);
    let choice = choice::safetensors(&names, FileKind::Safetensors)
        .ok_or_else(|| no_model_in(folder, &names))?;
    files_of(folder, choice)
        .context(format!(
            "{} has a link that leads nowhere",
            folder.display()
        ))
        .hint("copy the model with its links followed, as `cp -L` does")
}

/// `None` if any is missing. In the hub's cache a link leads to a file that is named by its digest.
pub(super) fn files_of(folder: &Path, choice: FileChoice) -> Option<Vec<File>> {
    let file = |(role, name): (FileKind, String)| {
        let path = folder.join(&name);
        let digest = std::fs::read_link(&path)
            .ok()
            .and_then(|blob| files::name(&blob).parse().ok());
        Some(File {
            name,
            ..File::at(role, path, digest)?
        })
    };
    choice.into_iter().map(file).collect()
}

fn no_model_in(folder: &Path, names: &[String]) -> Error {
    let inside = models_below(folder, 3);
    let hint = if !inside.is_empty() {
        let paths: Vec<_> = inside
            .iter()
            .take(MAX_SUGGESTIONS)
            .map(|name| folder.join(name).display().to_string())
            .collect();
        format!("name a model in it: {}", paths.join(", "))
    } else if names.iter().any(|name| {
        [".bin", ".pt", ".pth"]
            .iter()
            .any(|ending| name.ends_with(ending))
    }) {
        "its weights are pickled, which llmjob does not load: save them again with `safe_serialization=True`".into()
    } else {
        "name a GGUF file, or a folder that holds config.json and *.safetensors".into()
    };
    Error::new(format!(
        "the folder {} holds no safetensors",
        folder.display()
    ))
    .with_hint(hint)
}

/// The relative path of each GGUF file and each folder of safetensors that may be a model.
pub(super) fn models_below(folder: &Path, depth: u32) -> Vec<String> {
    let names = below(folder, depth);
    let configured = names
        .iter()
        .filter_map(|name| name.strip_suffix("/config.json"));
    let has_weights = |inner: &&str| {
        choice::safetensors(&below(&folder.join(inner), 1), FileKind::Safetensors).is_some()
    };
    choice::gguf_models(&names)
        .into_iter()
        .chain(configured.filter(has_weights))
        .map(String::from)
        .collect()
}

/// The relative paths of the files under a folder, down to `depth`.
pub(super) fn below(folder: &Path, depth: u32) -> Vec<String> {
    let mut paths = Vec::new();
    for path in files::entries(folder) {
        let name = files::name(&path);
        if !path.is_dir() {
            paths.push(name);
        } else if depth > 1 {
            paths.extend(
                below(&path, depth - 1)
                    .iter()
                    .map(|rest| format!("{name}/{rest}")),
            );
        }
    }
    paths
}
