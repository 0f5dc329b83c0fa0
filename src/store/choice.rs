//! Which of a repository's files make the model that a name means. Only the names are looked at here.

use std::collections::BTreeSet;

use super::FileKind;
use super::documents::{ADAPTER_CONFIG, CONFIG, INDEX};
use crate::error::{Error, Result};
use crate::types::Reference;

/// In place of a quantisation: the repository's own weights, unconverted.
pub(crate) const SAFETENSORS: &str = "safetensors";

/// The name of a model's own weights. `None` if it names a GGUF file.
pub(crate) fn as_safetensors(reference: &Reference) -> Option<Reference> {
    match reference.clone() {
        Reference::Hub {
            repo,
            revision,
            quant,
        } if quant.as_deref().is_none_or(|quant| quant == SAFETENSORS) => Some(Reference::Hub {
            repo,
            revision,
            quant: Some(SAFETENSORS.into()),
        }),
        Reference::Path(path) if !path.ends_with(".gguf") => Some(Reference::Path(path)),
        _ => None,
    }
}
/// Tried in order where the user names none.
const USUAL_QUANTS: [&str; 8] = [
    "Q4_K_M", "Q4_K_XL", "Q4_0", "Q8_0", "Q5_K_M", "Q4_K_S", "IQ4_XS", "Q6_K",
];
/// They mark a file that goes with a model and is none: a draft head, or an importance matrix.
const ACCESSORY_MARKS: [&str; 5] = ["mtp-", "dflash-", "eagle3-", "dspark-", "imatrix"];
const PROJECTOR_MARK: &str = "mmproj";
/// The endings of the files that may describe safetensors.
const DESCRIPTIONS: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"];
const WHOLE_WEIGHTS: &str = "model.safetensors";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// The files of one model.
pub(super) type FileChoice = Vec<(FileKind, String)>;

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// All the parts of `NAME-00002-of-00003.gguf`, in order. Any other file is its own only part.
pub(super) fn parts_of(path: &str) -> Vec<String> {
    match split_name(path) {
        Some((stem, count)) => (1..=count)
            .map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf"))
            .collect(),
        None => vec![path.into()],
    }
}

/// The stem of a split model's part, and how many parts there are.
fn split_name(path: &str) -> Option<(&str, u16)> {
    let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let parts = count.parse().ok().filter(|parts| *parts > 0)?;
    (count.len() == 5 && number.len() == 5).then_some((stem, parts))
}

/// A file's name without its folder, its part number and its ending.
fn stem(path: &str) -> &str {
    let name = base_name(path);
    split_name(name).map_or(name.trim_end_matches(".gguf"), |(stem, _)| stem)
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

/// The quantisation in a file that is named as is usual: the repository's name, a separator, and that.
fn quant_after_name<'a>(repo: &str, path: &'a str) -> Option<&'a str> {
    let name = base_name(repo).to_ascii_lowercase();
    let name = name.strip_suffix("-gguf").unwrap_or(&name);
    let (start, rest) = stem(path).split_at_checked(name.len())?;
    rest.strip_prefix(['-', '.', '_'])
        .filter(|_| start.eq_ignore_ascii_case(name))
}

/// Whether no other file could be preferred to this one, whatever else the repository holds.
pub(super) fn is_certain(repo: &str, path: &str, quant: Option<&str>) -> bool {
    let quant = quant.unwrap_or(USUAL_QUANTS[0]);
    let spellings = [
        Some(path),
        Some(base_name(path)),
        Some(stem(path)),
        quant_after_name(repo, path),
    ];
    spellings
        .into_iter()
        .flatten()
        .any(|spelling| spelling.eq_ignore_ascii_case(quant))
}

/// Whether a name fits `other` as well as the file that it has chosen, and that is another model: not the same one with
/// a word more, as `m-I-Compact` is beside `m-Compact`, but `m-7B-Q8_0` beside `m-1B-Q8_0`.
pub(super) fn is_rival(repo: &str, chosen: &str, other: &str, quant: Option<&str>) -> bool {
    let usual = || {
        USUAL_QUANTS
            .into_iter()
            .find(|usual| has_quant(chosen, usual))
    };
    let fits_as_well = quant
        .or_else(usual)
        .is_some_and(|quant| has_quant(other, quant))
        && is_certain(repo, chosen, quant) == is_certain(repo, other, quant)
        && doubt(chosen) == doubt(other);
    fits_as_well && !words(chosen).is_subset(&words(other))
}

/// Without the number of its part.
fn words(path: &str) -> BTreeSet<String> {
    let path = split_name(path).map_or(path.trim_end_matches(".gguf"), |(stem, _)| stem);
    path.split(['/', '-', '.'])
        .map(str::to_ascii_lowercase)
        .collect()
}

/// The shortest `:QUANT` that is certain to mean this file.
pub(super) fn tag_of<'a>(repo: &str, path: &'a str) -> &'a str {
    quant_after_name(repo, path).unwrap_or(stem(path))
}

/// How likely a file's name makes it that the file is no model.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    None,
    /// Whole models are named so too, such as `m-imatrix-Q4_0.gguf`.
    MarkedWithin,
    MarkedAtStart,
}

fn doubt(path: &str) -> Doubt {
    let name = base_name(path).to_ascii_lowercase();
    if ACCESSORY_MARKS.iter().any(|mark| name.starts_with(mark)) {
        return Doubt::MarkedAtStart;
    }
    if ACCESSORY_MARKS.iter().any(|mark| name.contains(mark)) {
        return Doubt::MarkedWithin;
    }
    Doubt::None
}

/// The first part of each GGUF file that may be a model.
pub(super) fn gguf_models(paths: &[String]) -> Vec<&str> {
    let is_first_part = |path: &str| split_name(path).is_none() || path.contains("-00001-of-");
    let mut models: Vec<_> = paths.iter().map(String::as_str).collect();
    models.retain(|path| {
        path.ends_with(".gguf") && !path.contains(PROJECTOR_MARK) && is_first_part(path)
    });
    if models
        .iter()
        .any(|path| doubt(path) != Doubt::MarkedAtStart)
    {
        models.retain(|path| doubt(path) != Doubt::MarkedAtStart);
    }
    models
}

/// The models that a name may mean, best first. It means the first whose header shows it to be a model.
pub(super) fn choose(repo: &str, paths: &[String], quant: Option<&str>) -> Result<Vec<FileChoice>> {
    if quant == Some(SAFETENSORS)
        && let Some(choice) = safetensors(paths, FileKind::Safetensors)
    {
        return Ok(vec![choice]);
    }
    let all = gguf_models(paths);
    let mut models = all.clone();
    models.retain(|path| quant.is_none_or(|quant| has_quant(path, quant)));
    models.sort_by_key(|path| {
        let usual = USUAL_QUANTS
            .iter()
            .position(|usual| has_quant(path, usual))
            .filter(|_| quant.is_none());
        // Of two that match, the shorter has less beside the quantisation: `m-Compact`, not `m-I-Compact`.
        let length = if quant.is_some() || usual.is_some() {
            path.len()
        } else {
            0
        };
        (
            !is_certain(repo, path, quant),
            doubt(path),
            usual.unwrap_or(usize::MAX),
            length,
        )
    });
    let mut choices: Vec<_> = models
        .into_iter()
        .map(|model| with_companions(model, paths))
        .collect();
    if quant.is_none() {
        choices.extend(safetensors(
            paths,
            if is_adapter(paths) {
                FileKind::Safetensors
            } else {
                FileKind::Unconverted
            },
        ));
    }
    if choices.is_empty() {
        return Err(nothing_to_choose(paths, quant));
    }
    Ok(choices)
}

pub(super) fn nothing_to_choose(paths: &[String], quant: Option<&str>) -> Error {
    let names = gguf_models(paths);
    let has_safetensors = paths.iter().any(|path| is_weights(path));
    let holds_safetensors = |folder: &str| {
        let mut inside = paths
            .iter()
            .filter_map(|path| path.strip_prefix(folder)?.strip_prefix('/'));
        inside.any(is_weights)
    };
    match quant {
        Some(folder) if holds_safetensors(folder) => Error::new(format!(
            "its safetensors in {folder} are not at the top of the repository"
        ))
        .with_hint("download that folder to the target, and give its path"),
        Some(SAFETENSORS) => Error::new("it has no safetensors").with_hint(
            "name the model's original repository; or use a GGUF engine, with no --engine",
        ),
        Some(quant) if !names.is_empty() => Error::new(format!("it has no {quant} file"))
            .with_hint(format!("it has {}", names.join(", "))),
        Some(quant) if has_safetensors => Error::new("it has no GGUF file").with_hint(format!(
            "leave out :{quant} to get its safetensors, or name a GGUF repository"
        )),
        _ => Error::new("it has no model in GGUF or safetensors")
            .with_hint("name a repository that has one"),
    }
}

fn with_companions(model: &str, paths: &[String]) -> FileChoice {
    let projectors = paths
        .iter()
        .filter(|path| path.ends_with(".gguf") && path.contains(PROJECTOR_MARK));
    let projector = projectors.min_by_key(|path| {
        (
            !has_quant(path, "F16"),
            !has_quant(path, "BF16"),
            path.len(),
        )
    });
    let weights = parts_of(model)
        .into_iter()
        .map(|path| (FileKind::Weights, path));
    weights
        .chain(projector.map(|path| (FileKind::Projector, path.clone())))
        .collect()
}

/// Mistral publishes its weights twice, and `consolidated` is the form that only its own code reads.
fn is_weights(path: &str) -> bool {
    path.ends_with(".safetensors") && !path.contains('/') && !path.starts_with("consolidated")
}

/// A model into which an adapter has been merged often has that adapter's files beside it still.
fn is_adapter(paths: &[String]) -> bool {
    let has_other_weights = paths
        .iter()
        .any(|path| is_weights(path) && path.starts_with("model"));
    !has_other_weights && paths.iter().any(|path| path == ADAPTER_CONFIG)
}

/// Whether Transformers would pass a file over for others that lie beside it.
fn is_passed_over(path: &str, paths: &[String]) -> bool {
    if is_adapter(paths) {
        return path == CONFIG;
    }
    let is_other_weights = path == INDEX || (is_weights(path) && path != WHOLE_WEIGHTS);
    [ADAPTER_CONFIG, ADAPTER_WEIGHTS].contains(&path)
        || (is_other_weights && paths.iter().any(|path| path == WHOLE_WEIGHTS))
}

/// The weights and what describes them, if there are any.
pub(super) fn safetensors(paths: &[String], kind: FileKind) -> Option<FileChoice> {
    let describes = |path: &str| DESCRIPTIONS.iter().any(|ending| path.ends_with(ending));
    let is_needed = |path: &str| match path.split_once('/') {
        None => (is_weights(path) || describes(path)) && !path.starts_with('.'),
        // Sentence Transformers keeps each later module in a numbered folder, such as `1_Pooling`.
        Some((folder, name)) => {
            folder.starts_with(|c: char| c.is_ascii_digit()) && (name == CONFIG || is_weights(name))
        }
    };
    let needed = paths
        .iter()
        .filter(|path| is_needed(path) && !is_passed_over(path, paths))
        .map(|path| (kind, path.clone()));
    paths
        .iter()
        .any(|path| is_weights(path))
        .then(|| needed.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(paths: &str, quant: Option<&str>) -> Result<Vec<Vec<String>>> {
        let paths: Vec<_> = paths.split(' ').map(String::from).collect();
        let names = |choice: FileChoice| choice.into_iter().map(|(_, path)| path).collect();
        Ok(choose("lab/m-GGUF", &paths, quant)?
            .into_iter()
            .map(names)
            .collect())
    }

    fn chosen(paths: &str, quant: Option<&str>) -> Vec<String> {
        ranked(paths, quant).unwrap().remove(0)
    }

    #[test]
    fn a_quantisation_matches_only_as_a_whole_word() {
        let repo = "m-BF16.gguf m-F16.gguf m-IQ4_K_M.gguf m-Q4_K_M.gguf m-UD-Q4_K_XL.gguf";
        assert_eq!(chosen(repo, Some("f16")), ["m-F16.gguf"]);
        assert_eq!(chosen(repo, Some("UD-Q4_K_XL")), ["m-UD-Q4_K_XL.gguf"]);
        assert_eq!(chosen(repo, Some("m-BF16.gguf")), ["m-BF16.gguf"]);
        assert_eq!(chosen(repo, None), ["m-Q4_K_M.gguf"]);
        assert!(
            ranked(repo, Some("Q4_K"))
                .unwrap_err()
                .hint()
                .unwrap()
                .contains("m-Q4_K_M.gguf")
        );
    }

    #[test]
    fn a_name_that_fits_two_models_has_a_rival_and_a_folder_settles_it() {
        let has_rival = |paths: &str, quant| {
            let ranked = ranked(paths, quant).unwrap();
            let is_rival =
                |other: &Vec<String>| is_rival("lab/m-GGUF", &ranked[0][0], &other[0], quant);
            ranked[1..].iter().any(is_rival)
        };
        let sizes = "1b/m-Q4_K_M.gguf 7b/m-Q4_K_M.gguf";
        assert!(has_rival(sizes, None) && has_rival(sizes, Some("m-Q4_K_M.gguf")));
        assert!(has_rival(
            "m-1B-Q8_0.gguf m-7B-Instruct-Q8_0.gguf",
            Some("Q8_0")
        ));
        assert!(!has_rival(
            "x-Compact.gguf x-I-Compact.gguf",
            Some("Compact")
        ));
        assert!(!has_rival("x-Q8_0.gguf x-Q4_K_M.gguf x-F16.gguf", None));
        assert!(!has_rival(
            "x-Q8_0.gguf Q8_0/x-Q8_0-00001-of-00002.gguf",
            None
        ));
        assert!(!has_rival("m-Q8_0.gguf other-Q8_0.gguf", Some("Q8_0")));
        assert_eq!(
            chosen(sizes, Some("7b/m-Q4_K_M.gguf")),
            ["7b/m-Q4_K_M.gguf"]
        );
        assert_eq!(
            chosen("m-IQ1_S.gguf m-Q5_K_M.gguf", None),
            ["m-Q5_K_M.gguf"]
        );
        let refusal = ranked("model.safetensors step-5/model.safetensors", Some("step-5"));
        assert!(refusal.unwrap_err().hint().unwrap().contains("that folder"));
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
        assert_eq!(chosen(repo, Some("Q8_0")), expected);
    }

    #[test]
    fn a_draft_head_never_wins_by_its_quantisation() {
        for head in [
            "eagle3-m",
            "mtp-m",
            "DFlash-m",
            "dspark-m",
            "MTP/mtp-m",
            "m-eagle3",
        ] {
            assert_eq!(
                chosen(&format!("{head}-Q8_0.gguf m-MXFP4.gguf"), None),
                ["m-MXFP4.gguf"]
            );
        }
        assert!(ranked("eagle3-m-Q8_0.gguf m-MXFP4.gguf", Some("Q8_0")).is_err());
        assert_eq!(
            chosen("imatrix.gguf m-imatrix-Q8_0.gguf", None),
            ["m-imatrix-Q8_0.gguf"]
        );
    }

    #[test]
    fn only_a_file_that_nothing_could_beat_is_certain() {
        assert_eq!(
            chosen("m-I-Compact.gguf m-Compact.gguf", Some("Compact")),
            ["m-Compact.gguf"]
        );
        let is_certain = |path, quant| is_certain("lab/M-GGUF", path, quant);
        assert!(is_certain("m-Compact.gguf", Some("compact")) && is_certain("m.Q4_K_M.gguf", None));
        assert!(
            !is_certain("m-I-Compact.gguf", Some("Compact")) && !is_certain("m-Q8_0.gguf", None)
        );
        for path in [
            "m-I-Compact.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "other.gguf",
        ] {
            assert!(is_certain(path, Some(tag_of("lab/M-GGUF", path))), "{path}");
        }
    }

    #[test]
    fn safetensors_come_with_what_may_describe_them() {
        let repo = "1_Pooling/config.json README.md chat_template.jinja config.json model.py model.safetensors onnx/model.safetensors pytorch_model.bin";
        assert_eq!(
            chosen(repo, None),
            [
                "1_Pooling/config.json",
                "chat_template.jinja",
                "config.json",
                "model.py",
                "model.safetensors"
            ]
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
                .map(|(quant, paths)| (ranked(paths, Some(quant)), ranked(paths, None)))
        });
    }
}
