//! Names that people give things, and what to say of one that is not known.

use crate::error::{Error, Result};

const MAX_NAME_LENGTH: usize = 40;

pub(crate) fn checked_name(name: String) -> Result<String> {
    let suggestion = slug(&name, ".-_");
    if suggestion != name.to_ascii_lowercase() {
        return Err(
            Error::usage(format!("{name:?} cannot be an endpoint's name")).with_hint(format!(
                "use up to {MAX_NAME_LENGTH} letters, digits, `.`, `-` and `_`, such as {suggestion}"
            )),
        );
    }
    Ok(name)
}

/// Text reduced to a short name of lower-case letters, digits and the characters in `keep`.
pub(crate) fn slug(text: &str, keep: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || keep.contains(c) {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    let slug: String = text.chars().map(plain).take(MAX_NAME_LENGTH).collect();
    match slug.trim_matches(|c: char| !c.is_ascii_alphanumeric()) {
        "" => "model".into(),
        slug => slug.into(),
    }
}

/// The error for a word that is not among the `known` ones.
pub(crate) fn unknown<'a>(what: &str, word: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known: Vec<_> = known.collect();
    let likeness = |other: &&str| strsim::jaro_winkler(word, other);
    let nearest = known
        .iter()
        .copied()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    Error::usage(format!("unknown {what} `{word}`")).with_hint(match nearest {
        Some(nearest) if likeness(&nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("choose from {}", known.join(", ")),
        None => format!("there is no {what} yet"),
    })
}
