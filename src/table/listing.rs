//! What a batch's input paths stand for: the shards of one table, or files that are each a row.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::Format;
use crate::error::{Context, Error, Hint, Result};
use crate::media::Medium;
use crate::text::counted;

pub(crate) struct ListedFile {
    pub path: PathBuf,
    /// Within the folder that was named, or else as it was named.
    pub name: String,
    pub medium: Medium,
}

pub(crate) enum Listing {
    Shards {
        root: PathBuf,
        /// There is at least one.
        paths: Vec<PathBuf>,
        /// The files beside them in their folder.
        skipped: Vec<PathBuf>,
    },
    Files {
        root: PathBuf,
        files: Vec<ListedFile>,
        others: u64,
        /// Among those others.
        first_table: Option<PathBuf>,
    },
}

/// Alone, a `.txt` file is a table. Among others, it is a document.
fn is_table(path: &Path) -> bool {
    Format::of(path).is_ok_and(|format| format != Format::Npy) && Medium::of_name(path).is_none()
}

/// Whether a word of the command line names data, and not a model.
pub(crate) fn is_data_name(path: &Path) -> bool {
    is_table(path) || Medium::of_name(path).is_some()
}

/// Office keeps a lock of this kind beside a file that it has open.
fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b".") || name.starts_with(b"~$")
}

/// In the order of their names, without those that are hidden.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let walk = WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter();
    let mut files = Vec::new();
    for entry in walk.filter_entry(|entry| {
        entry.depth() == 0 || !is_hidden(entry.file_name().as_encoded_bytes())
    }) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => files.push(entry.into_path()),
            Err(error) if error.loop_ancestor().is_some() => {}
            // A link that leads nowhere fails in its own row.
            Err(error)
                if error
                    .path()
                    .is_some_and(|path| path.is_symlink() && !path.exists()) =>
            {
                files.extend(error.path().map(Into::into))
            }
            Err(error) => {
                return Err(error)
                    .context(format!("cannot list {}", folder.display()))
                    .hint("check who may read it");
            }
        }
    }
    Ok(files)
}

impl Listing {
    /// `inputs` is not empty. The `output`, and the files beside it, are no part of a folder that they lie in.
    pub fn of(inputs: &[PathBuf], output: &Path) -> Result<Self> {
        if let [only] = inputs
            && !only.is_dir()
            && Medium::of_name(only).is_none_or(|_| Format::of(only).is_ok())
        {
            return Ok(Self::Shards {
                root: only.clone(),
                paths: inputs.to_vec(),
                skipped: Vec::new(),
            });
        }
        let real = |path: &Path| {
            std::path::absolute(path)
                .ok()?
                .parent()?
                .canonicalize()
                .ok()
        };
        let (name, folder) = (
            output.file_name().unwrap_or_default().as_encoded_bytes(),
            real(output),
        );
        let is_output = |path: &Path| {
            let rest = path
                .file_name()
                .and_then(|own| own.as_encoded_bytes().strip_prefix(name));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"."))
                && real(path) == folder
        };
        let mut paths = Vec::new();
        for input in inputs {
            if input.is_dir() {
                paths.extend(files_in(input)?.into_iter().filter(|path| !is_output(path)));
            } else {
                std::fs::metadata(input)
                    .context(format!("cannot read {}", input.display()))
                    .hint("check the input's path")?;
                paths.push(input.clone());
            }
        }

        let count = |is_such: fn(&Path) -> bool| paths.iter().filter(|path| is_such(path)).count();
        let texts = count(|path| Medium::of_name(path) == Some(Medium::Text));
        let media = count(|path| Medium::of_name(path).is_some()) - texts;
        if media == 0 && count(is_table) >= texts.max(1) {
            return Ok(Self::of_tables(inputs, paths));
        }
        if media + texts == 0 {
            return Err(Error::usage(format!(
                "{} holds no table, picture, PDF, recording or text",
                inputs[0].display()
            ))
            .with_hint("check the input's path; hidden files are left out"));
        }

        let root = if inputs.len() == 1 && inputs[0].is_dir() {
            inputs[0].as_path()
        } else {
            Path::new("")
        };
        let others = (paths.len() - media - texts) as u64;
        let listed = |path: PathBuf| {
            let name = path
                .strip_prefix(root)
                .unwrap_or(&path)
                .to_string_lossy()
                .into();
            Some(ListedFile {
                medium: Medium::of_name(&path)?,
                name,
                path,
            })
        };
        Ok(Self::Files {
            root: inputs[0].clone(),
            first_table: paths.iter().find(|path| is_table(path)).cloned(),
            files: paths.into_iter().filter_map(listed).collect(),
            others,
        })
    }

    /// A file that was named is never skipped.
    fn of_tables(inputs: &[PathBuf], files: Vec<PathBuf>) -> Self {
        // A data set's folder describes itself in JSON, beside its shards.
        let is_json = |path: &Path| {
            path.extension()
                .is_some_and(|extension| extension == "json")
        };
        let has_other_tables = files.iter().any(|path| is_table(path) && !is_json(path));
        let named = HashSet::<&PathBuf>::from_iter(inputs);
        let (paths, skipped) = files.into_iter().partition(|path| {
            named.contains(path) || (is_table(path) && !(is_json(path) && has_other_tables))
        });
        Self::Shards {
            root: inputs[0].clone(),
            paths,
            skipped,
        }
    }

    /// What its user should know, if it is of shards.
    pub fn note(&self) -> Option<String> {
        let Self::Shards { skipped, .. } = self else {
            return None;
        };
        let example = skipped.first()?.display();
        Some(format!(
            "skipping {} beside the table's shards, such as {example}",
            counted(skipped.len() as u64, "file")
        ))
    }

    pub fn shards(&self) -> &[PathBuf] {
        match self {
            Self::Shards { paths, .. } => paths,
            Self::Files { .. } => &[],
        }
    }

    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Shards { paths, .. } => paths.iter().map(PathBuf::as_path).collect(),
            Self::Files { files, .. } => files.iter().map(|file| file.path.as_path()).collect(),
        }
    }
}
