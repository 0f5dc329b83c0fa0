//! Hugging Face repositories: listing one, and choosing the files that make a model.

use serde::Deserialize;

use super::web::{self, Web};
use super::{FileKind, Remote};
use crate::error::{Context, Error, Result};

pub(super) const CONFIG: &str = "config.json";
/// In place of a quantisation: the repository's own weights, unconverted.
pub(crate) const SAFETENSORS: &str = "safetensors";
/// Tried in order where the user names none.
const USUAL_QUANTS: [&str; 4] = ["Q4_K_M", "Q4_K_XL", "Q4_0", "Q8_0"];
/// What Ollama's converter reads beside the weights.
const CONVERTER_INPUTS: [&str; 10] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
];
const MOST_PAGES: usize = 50;

#[derive(Deserialize)]
struct Entry {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Pointer>,
}

#[derive(Deserialize)]
struct Pointer {
    oid: String,
}

pub(super) async fn files(
    web: &Web,
    repo: &str,
    revision: Option<&str>,
    quant: Option<&str>,
) -> Result<Vec<Remote>> {
    let hub = web.origins.hub();
    let revision = revision.unwrap_or("main").replace('/', "%2F");
    let mut entries: Vec<Entry> = Vec::new();
    let mut page = Some(format!(
        "{hub}/api/models/{repo}/tree/{revision}?recursive=true"
    ));
    for _ in 0..MOST_PAGES {
        let Some(url) = page else { break };
        let response = web.get(&url, &[]).await?;
        let next = web::text(response.headers(), "link")
            .split(',')
            .find(|link| link.contains("rel=\"next\""));
        page = next.and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.to_owned()));
        entries.extend(web::json::<Vec<Entry>>(response).await?);
    }
    let paths: Vec<_> = entries.iter().map(|entry| entry.path.clone()).collect();
    let remote = |(role, path): (FileKind, String)| {
        let entry = entries
            .iter()
            .find(|entry| entry.path == path)
            .context(format!("{path} is missing"))?;
        Ok(Remote {
            role,
            url: format!("{hub}/{repo}/resolve/{revision}/{path}"),
            size: entry.size,
            digest: entry
                .lfs
                .as_ref()
                .and_then(|pointer| pointer.oid.parse().ok()),
            name: if matches!(role, FileKind::Unconverted | FileKind::Safetensors) {
                path
            } else {
                base_name(&path).into()
            },
        })
    };
    choose(&paths, quant)?.into_iter().map(remote).collect()
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// All the parts of `NAME-00002-of-00003.gguf`, in order. Any other file is its own only part.
pub(super) fn parts_of(path: &str) -> Vec<String> {
    let split = || {
        let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parts = count
            .parse::<u16>()
            .ok()
            .filter(|parts| *parts > 0 && count.len() == 5 && number.len() == 5)?;
        Some(
            (1..=parts)
                .map(|part| format!("{stem}-{part:05}-of-{count}.gguf"))
                .collect(),
        )
    };
    split().unwrap_or_else(|| vec![path.into()])
}

/// Whether `quant` stands in the path as a word, so that `F16` is not found in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_quant(path: &str, quant: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let quant = quant.to_ascii_lowercase();
    path.match_indices(&quant).any(|(at, _)| {
        let before = &path[..at];
        let after = &path[at + quant.len()..];
        !before.ends_with(|c: char| c.is_ascii_alphanumeric())
            && (after.is_empty() || after.starts_with(['.', '-', '/']))
    })
}

/// Picks a GGUF with its parts and projector, or else what the converter needs.
pub(super) fn choose(paths: &[String], quant: Option<&str>) -> Result<Vec<(FileKind, String)>> {
    let ggufs = paths
        .iter()
        .filter(|path| path.ends_with(".gguf") && !path.contains("imatrix"));
    let (projectors, mut models): (Vec<_>, Vec<_>) =
        ggufs.partition(|path| path.contains("mmproj"));
    models.retain(|path| {
        parts_of(path).first() == Some(path) && !base_name(path).starts_with("mtp-")
    });
    let is_weights = |path: &&String| {
        path.ends_with(".safetensors") && !path.contains('/') && !path.starts_with("consolidated")
    };
    if quant == Some(SAFETENSORS) && paths.iter().any(|path| is_weights(&path)) {
        // A repository's own code is never fetched.
        let describes = |path: &str| {
            !path.contains('/')
                && [".json", ".jinja", ".txt", ".model", ".tiktoken"]
                    .iter()
                    .any(|end| path.ends_with(end))
        };
        let inputs = paths.iter().filter(|path| {
            is_weights(path) || describes(path) || CONVERTER_INPUTS.contains(&path.as_str())
        });
        return Ok(inputs
            .map(|path| (FileKind::Safetensors, path.clone()))
            .collect());
    }
    if models.is_empty() && quant.is_none() && paths.iter().any(|path| is_weights(&path)) {
        let inputs = paths
            .iter()
            .filter(|path| is_weights(path) || CONVERTER_INPUTS.contains(&path.as_str()));
        return Ok(inputs
            .map(|path| (FileKind::Unconverted, path.clone()))
            .collect());
    }
    let with = |files: &[&String], quant: &str| {
        files
            .iter()
            .filter(|path| has_quant(path, quant))
            .min_by_key(|path| path.len())
            .map(|path| path.to_string())
    };
    let first = |files: &[&String]| files.first().map(|path| path.to_string());
    let model = match quant {
        Some(quant) => with(&models, quant),
        None => USUAL_QUANTS
            .iter()
            .find_map(|quant| with(&models, quant))
            .or(first(&models)),
    };
    let Some(model) = model else {
        let names: Vec<_> = models.iter().map(|path| base_name(path)).collect();
        return Err(match quant.filter(|_| !names.is_empty()) {
            Some(quant) => Error::new(format!("it has no {quant} file"))
                .with_hint(format!("it has {}", names.join(", "))),
            None => Error::new("it has no GGUF file")
                .with_hint("name a GGUF repository, or a safetensors one without :QUANT"),
        });
    };
    let projector = ["F16", "BF16"]
        .iter()
        .find_map(|quant| with(&projectors, quant))
        .or(first(&projectors));
    let weights = parts_of(&model)
        .into_iter()
        .map(|path| (FileKind::Weights, path));
    Ok(weights
        .chain(projector.map(|path| (FileKind::Projector, path)))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(paths: &str, quant: Option<&str>) -> Result<Vec<String>> {
        let paths: Vec<_> = paths.split(' ').map(String::from).collect();
        Ok(choose(&paths, quant)?
            .into_iter()
            .map(|(_, path)| path)
            .collect())
    }

    #[test]
    fn a_quantisation_matches_only_as_a_whole_word() {
        let repo = "m-BF16.gguf m-F16.gguf m-IQ4_K_M.gguf m-Q4_K_M.gguf m-UD-Q4_K_XL.gguf";
        assert_eq!(chosen(repo, Some("f16")).unwrap(), ["m-F16.gguf"]);
        assert_eq!(
            chosen(repo, Some("UD-Q4_K_XL")).unwrap(),
            ["m-UD-Q4_K_XL.gguf"]
        );
        assert_eq!(chosen(repo, None).unwrap(), ["m-Q4_K_M.gguf"]);
        assert!(
            chosen(repo, Some("Q4_K"))
                .unwrap_err()
                .hint()
                .unwrap()
                .contains("m-Q4_K_M.gguf")
        );
    }

    #[test]
    fn a_split_model_comes_with_all_its_parts_and_its_projector() {
        let repo =
            "Q8_0/m-00002-of-00002.gguf Q8_0/m-00001-of-00002.gguf mmproj-F32.gguf mmproj-F16.gguf";
        let expected = [
            "Q8_0/m-00001-of-00002.gguf",
            "Q8_0/m-00002-of-00002.gguf",
            "mmproj-F16.gguf",
        ];
        assert_eq!(chosen(repo, Some("Q8_0")).unwrap(), expected);
    }

    #[test]
    fn safetensors_come_with_only_what_the_converter_reads() {
        let repo =
            "README.md config.json model.safetensors onnx/model.safetensors pytorch_model.bin";
        assert_eq!(
            chosen(repo, None).unwrap(),
            ["config.json", "model.safetensors"]
        );
    }

    #[test]
    fn a_listing_withstands_damage() {
        let listings = [
            "Q4_K_M a/m-Q4_K_M-00001-of-00002.gguf a/m-Q4_K_M-00002-of-00002.gguf mmproj-F16.gguf",
            "x config.json model.safetensors",
        ];
        crate::testing::withstands_damage(&listings, |text| {
            text.split_once(' ')
                .map(|(quant, paths)| (chosen(paths, Some(quant)), chosen(paths, None)))
        });
    }
}
