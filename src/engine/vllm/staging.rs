//! Laying out what vLLM reads, so that it needs no network and finds its compiled kernels again.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::engine::Launch;
use crate::error::{Context, Hint, Result};
use crate::os::files;
use crate::store::{self, Stored};

const VOCABULARY: &str = "o200k_base.tiktoken";
/// The tokens after these are gpt-oss's special ones.
const VOCABULARY_SIZE: u32 = 199_998;

/// A folder with a repository's own layout. Its path is part of the key of the compile cache, so it is the same in each job.
pub(super) fn lay_out(model: &Stored, launch: &Launch) -> Result<PathBuf> {
    let folder = launch.cache.join("models").join(model.fingerprint());
    for file in &model.files {
        let path = folder.join(&file.name);
        files::private_folder(path.parent().unwrap_or(&folder))?;
        store::link(&file.path, &path)?;
    }
    Ok(folder)
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Merges,
}

#[derive(Deserialize)]
struct Merges {
    vocab: HashMap<String, u32>,
}

/// For gpt-oss, vLLM would download OpenAI's vocabulary. It is the model's own, in another form, so it is written from
/// that. Returns its folder.
pub(super) fn vocabulary(model: &Stored, launch: &Launch) -> Result<PathBuf> {
    let file = model
        .file_named("tokenizer.json")
        .context("the model has no tokenizer.json")
        .hint("save its tokenizer beside it")?;
    let tokenizer: Tokenizer =
        files::read_json(&file.path)?.context("the model's tokenizer has vanished")?;
    files::replace(
        &launch.folder.join(VOCABULARY),
        as_tiktoken(tokenizer.model.vocab).as_bytes(),
        files::PRIVATE,
    )?;
    Ok(launch.folder.clone())
}

/// A line for each token, in order: its bytes in Base64, and its number.
fn as_tiktoken(vocabulary: HashMap<String, u32>) -> String {
    // In a tokenizer a printable byte stands for itself, and the others are numbered from U+0100.
    let (printable, hidden): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    let as_themselves = printable.into_iter().map(|byte| (u32::from(byte), byte));
    let bytes: HashMap<u32, u8> = as_themselves.chain((0x100..).zip(hidden)).collect();

    let mut tokens: Vec<_> = vocabulary
        .into_iter()
        .filter(|(_, number)| *number < VOCABULARY_SIZE)
        .collect();
    tokens.sort_by_key(|(_, number)| *number);
    let mut text = String::new();
    for (token, number) in tokens {
        let token: Vec<u8> = token
            .chars()
            .filter_map(|c| bytes.get(&c.into()).copied())
            .collect();
        writeln!(text, "{} {number}", BASE64_STANDARD.encode(token)).ok();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_written_as_their_bytes_in_order_without_the_special_ones() {
        let tokens = [
            ("Ġthe", 290),
            ("!", 0),
            ("Ċ", 198),
            ("Ã©", 377),
            ("<|startoftext|>", 199_998),
        ];
        let text = as_tiktoken(
            tokens
                .map(|(token, number)| (token.to_owned(), number))
                .into(),
        );
        assert_eq!(text, "IQ== 0\nCg== 198\nIHRoZQ== 290\nw6k= 377\n");
    }
}
