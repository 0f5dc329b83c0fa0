//! How a model is named, once the catalogue has had its say.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::types::units::serde_as_text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    /// A GGUF file on the target.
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

impl Reference {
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

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator)
        .map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn hub(text: &str) -> Option<Reference> {
    let (text, quant) = split_off(text, ':');
    let (repo, revision) = split_off(text, '@');
    let (owner, name) = repo.split_once('/')?;
    let mut parts = [owner, name]
        .into_iter()
        .chain(quant)
        .chain(revision.into_iter().flat_map(|name| name.split('/')));
    parts.all(is_plain).then(|| Reference::Hub {
        repo: repo.into(),
        revision: revision.filter(|name| *name != "main").map(Into::into),
        quant: quant.map(Into::into),
    })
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
        let reference = match text.split_once(':') {
            Some(("hf", rest)) => hub(rest),
            Some(("ollama", rest)) => ollama(rest),
            _ if text.contains("://") => None,
            _ if Self::is_rooted(text) || text.ends_with(".gguf") => Some(Self::Path(text.into())),
            _ => ollama(text),
        };
        reference.ok_or_else(|| {
            Error::usage(format!("{text:?} is not a model")).with_hint(
                "write a catalogue name, ollama:NAME[:TAG], hf:OWNER/REPO[@REVISION][:QUANT] or the path of a GGUF file",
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
