//! How a model is named, once the catalogue has had its say.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::types::units::serde_as_text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    /// A GGUF file, or a folder of safetensors, on the target.
    Path(String),
    Hub {
        repo: String,
        revision: Option<String>,
        quant: Option<String>,
    },
    Ollama {
        namespace: String,
        model: String,
        tag: String,
    },
}

serde_as_text!(Reference);

const HUB_HOSTS: [&str; 3] = ["hf.co/", "huggingface.co/", "www.huggingface.co/"];
const OLLAMA_HOSTS: [&str; 2] = ["ollama.com/", "registry.ollama.ai/"];

impl Reference {
    /// Whether it names a folder, or a repository's own weights.
    pub fn is_safetensors_by_name(&self) -> bool {
        match self {
            Self::Path(path) => !path.ends_with(".gguf"),
            Self::Hub { quant, .. } => quant.as_deref() == Some("safetensors"),
            Self::Ollama { .. } => false,
        }
    }

    /// What it goes by on a target that it has been pushed to: one spelling of the same path.
    pub fn once_pushed(&self) -> Self {
        let Self::Path(path) = self else {
            return self.clone();
        };
        let parts = Path::new(path)
            .components()
            .filter(|part| *part != Component::CurDir);
        let path = PathBuf::from_iter(parts).to_string_lossy().into_owned();
        let is_plain_file = path.ends_with(".gguf") && !path.contains('/');
        Self::Path(if is_plain_file || Self::is_rooted(&path) {
            path
        } else {
            format!("./{path}")
        })
    }

    /// Its path, if that depends on the current folder.
    pub fn relative_path(&self) -> Option<&Path> {
        match self {
            Self::Path(path) if !path.starts_with(['/', '~', '$']) => Some(Path::new(path)),
            _ => None,
        }
    }

    /// Whether it is written with a prefix or as an address, and so cannot be a path.
    pub fn names_its_origin(text: &str) -> bool {
        text.starts_with("ollama:") || page_at(&OLLAMA_HOSTS, text).is_some()
    }

    pub fn is_rooted(text: &str) -> bool {
        ["/", "./", "../", "~", "$"]
            .iter()
            .any(|start| text.starts_with(start))
    }
}

/// Whether text is safe as one part of a URL or a path.
pub(crate) fn is_plain(part: &str) -> bool {
    part.len() <= 200
        && part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c))
}

/// Whether a revision is a commit's full hash, and so cannot move.
pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit())
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator)
        .map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn hub(text: &str) -> Option<Reference> {
    let (text, quant) = split_off(text, ':');
    let (path, revision) = split_off(text, '@');
    let (owner, rest) = path.split_once('/')?;
    let (name, file) = split_off(rest, '/');
    if file.is_some() && quant.is_some() {
        return None;
    }
    let quant = quant.or(file);
    let with_folders = quant
        .into_iter()
        .chain(revision)
        .flat_map(|path| path.split('/'));
    let mut parts = [owner, name].into_iter().chain(with_folders);
    parts.all(is_plain).then(|| Reference::Hub {
        repo: format!("{owner}/{name}"),
        revision: revision.filter(|name| *name != "main").map(Into::into),
        // Ollama's word for no choice.
        quant: quant.filter(|quant| *quant != "latest").map(Into::into),
    })
}

/// What follows one of these hosts in an address, which may lack its scheme.
fn page_at<'a>(hosts: &[&str], text: &'a str) -> Option<&'a str> {
    let address = ["https://", "http://", "ollama:"]
        .iter()
        .find_map(|scheme| text.strip_prefix(scheme))
        .unwrap_or(text);
    hosts.iter().find_map(|host| address.strip_prefix(host))
}

/// A model's page, the listing of a revision, or a file's page or download.
fn hub_page(page: &str) -> Option<Reference> {
    let (page, query) = split_off(split_off(page, '#').0, '?');
    let shown_file = query.and_then(|query| {
        query
            .split('&')
            .find_map(|field| field.strip_prefix("show_file_info="))
    });
    let with_tag = |repo: String, path: &str| match path {
        "" => hub(&repo),
        path => hub(&format!("{repo}:{path}")),
    };
    match page.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
        [owner, name] => {
            let file = shown_file.unwrap_or_default().replace("%2F", "/");
            with_tag(format!("{owner}/{name}"), model_of_file(&file))
        }
        [
            owner,
            name,
            view @ ("tree" | "blob" | "resolve"),
            revision,
            ref path @ ..,
        ] => {
            let repo = format!("{owner}/{name}@{}", revision.replace("%2F", "/"));
            let path = path.join("/");
            with_tag(
                repo,
                if view == "tree" {
                    &path
                } else {
                    model_of_file(&path)
                },
            )
        }
        _ => None,
    }
}

/// A GGUF file is a model. Any other stands for the model in its folder.
fn model_of_file(path: &str) -> &str {
    if path.ends_with(".gguf") {
        return path;
    }
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// No name in a registry has two slashes, or ends in one.
fn is_path(text: &str) -> bool {
    let has_weights = [".gguf", ".safetensors"]
        .iter()
        .any(|ending| text.ends_with(ending));
    Reference::is_rooted(text)
        || has_weights
        || text == "."
        || text.ends_with('/')
        || text.matches('/').count() > 1
}

fn ollama(text: &str) -> Option<Reference> {
    let (text, tag) = split_off(text, ':');
    let (namespace, model) = text.split_once('/').unwrap_or(("library", text));
    let tag = tag.unwrap_or("latest");
    [namespace, model, tag]
        .into_iter()
        .all(is_plain)
        .then(|| Reference::Ollama {
            namespace: namespace.into(),
            model: model.into(),
            tag: tag.into(),
        })
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let reference = if let Some(page) = page_at(&HUB_HOSTS, text) {
            hub_page(page)
        } else if let Some(page) = page_at(&OLLAMA_HOSTS, text) {
            ollama(page.trim_end_matches('/'))
        } else {
            match text.split_once(':') {
                Some(("hf", rest)) => hub(rest.trim_start_matches("//")),
                Some(("ollama", rest)) => ollama(rest),
                _ if text.contains("://") => None,
                _ if is_path(text) => Some(Self::Path(text.into())),
                _ => ollama(text),
            }
        };
        reference.ok_or_else(|| {
            Error::usage(format!("{text:?} is not a model")).with_hint(
                "write a catalogue name, ollama:NAME[:TAG], hf:OWNER/REPO[@REVISION][:QUANT], a model page's URL, or the path of a GGUF file or a folder",
            )
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(path),
            Self::Hub {
                repo,
                revision,
                quant,
            } => {
                write!(f, "hf:{repo}")?;
                revision
                    .iter()
                    .try_for_each(|revision| write!(f, "@{revision}"))?;
                quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
            }
            Self::Ollama {
                namespace,
                model,
                tag,
            } if namespace == "library" => write!(f, "ollama:{model}:{tag}"),
            Self::Ollama {
                namespace,
                model,
                tag,
            } => write!(f, "ollama:{namespace}/{model}:{tag}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_kind_has_one_spelling() {
        let cases = [
            ("phi", "ollama:phi:latest"),
            ("me/m:q4", "ollama:me/m:q4"),
            ("hf:o/r@main:Q4_0", "hf:o/r:Q4_0"),
        ];
        for (text, shown) in cases.into_iter().chain([
            ("hf:o/r@refs/pr/1", "hf:o/r@refs/pr/1"),
            ("a.gguf", "a.gguf"),
        ]) {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_model_is_accepted_as_its_pages_print_it() {
        for (text, shown) in [
            ("hf.co/lab/m:Q8_0", "hf:lab/m:Q8_0"),
            ("ollama:hf.co/lab/m", "hf:lab/m"),
            ("https://huggingface.co/lab/m/", "hf:lab/m"),
            (
                "https://huggingface.co/lab/m?local-app=ollama#usage",
                "hf:lab/m",
            ),
            (
                "https://huggingface.co/lab/m?show_file_info=m-Q8_0.gguf",
                "hf:lab/m:m-Q8_0.gguf",
            ),
            ("https://huggingface.co/lab/m/tree/v2", "hf:lab/m@v2"),
            (
                "https://huggingface.co/lab/m/tree/main/Q8_0",
                "hf:lab/m:Q8_0",
            ),
            (
                "https://huggingface.co/lab/m/blob/main/config.json",
                "hf:lab/m",
            ),
            (
                "https://huggingface.co/lab/m/resolve/main/a/m-F16.gguf?download=true",
                "hf:lab/m:a/m-F16.gguf",
            ),
            (
                "https://huggingface.co/lab/m/blob/main/step-5/model.safetensors",
                "hf:lab/m:step-5",
            ),
            ("hf://lab/m/7b/m-Q8_0.gguf", "hf:lab/m:7b/m-Q8_0.gguf"),
            ("hf.co/lab/m:latest", "hf:lab/m"),
            ("https://ollama.com/library/phi:2.7b", "ollama:phi:2.7b"),
            ("runs/7/final", "runs/7/final"),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), shown);
        }
        assert!(
            "https://huggingface.co/datasets/lab/d"
                .parse::<Reference>()
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_downloadable_name_climbs_out_of_a_folder(text in "(hf:|ollama:)(a|\\.\\.|/|@|:|%2e){0,8}") {
            if let Ok(reference) = text.parse::<Reference>() {
                let shown = reference.to_string();
                prop_assert!(shown.split(['/', ':', '@']).all(|part| !part.is_empty() && !part.starts_with(['.', '%'])));
                prop_assert_eq!(shown.parse(), Ok(reference));
            }
        }
    }
}
