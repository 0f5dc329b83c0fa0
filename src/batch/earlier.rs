//! The results that an output holds already, and whether they answer this input from these models.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::BufReader;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::item::{Item, ItemKey};
use super::model::BatchModel;
use super::origin::Origin;
use super::verdict::RowVerdict;
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::table::records::Records;
use crate::types::Sampling;

/// The version of the `llmjob` field of each result.
pub(super) const VERSION: u32 = 1;
/// Beyond any response that the gateway passes on.
const MAX_RESULT_LENGTH: usize = 1 << 30;
/// How every result of ours starts, which tells a torn one from a stranger's.
const START: &str = "{\"id\":\"batch_req_";
const ANOTHER_OUTPUT: &str = "name another output file, or remove that one";

/// As much of a result as resuming needs.
#[derive(Deserialize)]
pub(super) struct EarlierLine {
    pub custom_id: String,
    error: Option<serde::de::IgnoredAny>,
    pub llmjob: Origin,
}

impl EarlierLine {
    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }
}

/// Calls `take` with each result in a file, and with its JSON. A last one that a crash tore is left out.
///
/// Returns whether the file is laid out as we write it, so that more can be added at its end.
pub(super) fn read_results(
    path: &Path,
    mut take: impl FnMut(EarlierLine, &[u8]) -> Result<()>,
) -> Result<bool> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path)
        .context(unreadable())
        .hint(files::SPACE_HINT)?;
    let length = file.metadata().map_or(0, |file| file.len());
    let mut records = Records::new(BufReader::new(file), MAX_RESULT_LENGTH);
    let mut next = || records.read().context(unreadable()).hint(files::SPACE_HINT);
    let mut count = 0;
    let mut tidy_length = 0;
    let mut is_tidy = true;
    while let Some(record) = next()? {
        let line: EarlierLine = match serde_json::from_slice(&record.bytes) {
            Ok(line) => line,
            Err(error) if is_torn(&record.bytes, &error) && next()?.is_none() => return Ok(false),
            Err(_) => {
                let problem = format!(
                    "{} holds something other than a batch's results",
                    path.display()
                );
                return Err(Error::usage(problem)
                    .because(format!("line {} is not a result", record.line))
                    .with_hint(ANOTHER_OUTPUT));
            }
        };
        files::check_version(path, line.llmjob.version, VERSION)?;
        take(line, &record.bytes)?;
        count += 1;
        tidy_length += record.bytes.len() as u64 + 1;
        is_tidy &= record.line == count;
    }
    Ok(is_tidy && tidy_length == length && records.line() == count + 1)
}

/// A power cut can leave zeroes where the last writes should be, and an editor may since have added a newline.
fn is_torn(record: &[u8], error: &serde_json::Error) -> bool {
    let record = record.trim_ascii_end();
    let unspaced = record.iter().filter(|byte| **byte != b' ');
    let starts_like_ours = unspaced
        .zip(START.bytes())
        .all(|(byte, ours)| [ours, 0].contains(byte));
    let is_whole = error.is_data() && crate::openai::is_json(record);
    starts_like_ours && !is_whole && !record.contains(&b'\n')
}

#[derive(Clone, PartialEq)]
struct Answerer {
    name: Option<String>,
    source: Option<String>,
    max_tokens: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum ResultEnding {
    Whole { tokens: u32 },
    Cut,
    Failed,
}

#[derive(Clone)]
struct Answered {
    request: Option<NonZeroU64>,
    /// A position among the answerers, of which there are few.
    answerer: u32,
    ending: ResultEnding,
}

/// What is known of the weights that have given a model's answers.
#[derive(Default)]
struct AnsweringWeights {
    digest: Option<String>,
    stamp: Option<String>,
    adapter_stamp: Option<String>,
    /// By the engine, since each rounds them in its own way.
    default_sampling: HashMap<String, Sampling>,
}

/// A table's row may have a result from each of several models, and a line has only one.
fn key_of(custom_id: &str, model: Option<&str>, is_row: bool) -> ItemKey {
    ItemKey::of((custom_id, model.filter(|_| is_row)))
}

#[derive(Clone, Default)]
pub(super) struct AnsweredItems(Arc<BTreeMap<ItemKey, Answered>>);

impl AnsweredItems {
    pub fn has(&self, item: &Item, model: &BatchModel) -> bool {
        self.0
            .contains_key(&key_of(&item.custom_id, Some(&model.name), item.is_row))
    }
}

#[derive(Default)]
pub(super) struct Earlier {
    answered: Arc<BTreeMap<ItemKey, Answered>>,
    answerers: Vec<Answerer>,
    /// By the model's name.
    weights: HashMap<String, AnsweringWeights>,
}

impl Earlier {
    pub fn record(
        &mut self,
        line: EarlierLine,
        is_row: bool,
        verdict: &RowVerdict,
        path: &Path,
    ) -> Result<()> {
        let key = key_of(&line.custom_id, line.llmjob.model.as_deref(), is_row);
        let ending = match verdict {
            RowVerdict::Whole { tokens } => ResultEnding::Whole {
                tokens: u32::try_from(*tokens).unwrap_or(u32::MAX),
            },
            RowVerdict::Cut => ResultEnding::Cut,
            RowVerdict::Failed(_) => ResultEnding::Failed,
        };
        if ending != ResultEnding::Failed {
            self.check_weights(&line.llmjob, path)?;
        }
        let Origin {
            request,
            model,
            source,
            max_tokens,
            ..
        } = line.llmjob;
        let answerer = Answerer {
            name: model,
            source,
            max_tokens,
        };
        let answerer = self
            .answerers
            .iter()
            .position(|known| *known == answerer)
            .unwrap_or_else(|| {
                self.answerers.push(answerer);
                self.answerers.len() - 1
            }) as u32;
        let request = request.map(|hex| {
            let number = u64::from_str_radix(&hex, 16).ok();
            number.and_then(NonZeroU64::new).unwrap_or(NonZeroU64::MIN)
        });
        if Arc::make_mut(&mut self.answered)
            .insert(
                key,
                Answered {
                    request,
                    answerer,
                    ending,
                },
            )
            .is_some()
        {
            let problem = format!("{} has two results for one request", path.display());
            return Err(Error::usage(problem)
                .because(format!("its custom_id is {:?}", line.custom_id))
                .with_hint("remove one of them"));
        }
        Ok(())
    }

    pub fn len(&self) -> u64 {
        self.answered.len() as u64
    }

    pub fn failed(&self) -> u64 {
        self.count(ResultEnding::Failed)
    }

    pub fn cut(&self) -> u64 {
        self.count(ResultEnding::Cut)
    }

    fn count(&self, ending: ResultEnding) -> u64 {
        self.answered
            .values()
            .filter(|answered| answered.ending == ending)
            .count() as u64
    }

    /// How many results do not say which request they answer.
    pub fn untied(&self) -> u64 {
        self.answered
            .values()
            .filter(|answered| answered.request.is_none())
            .count() as u64
    }

    pub fn answered_items(&self) -> AnsweredItems {
        AnsweredItems(self.answered.clone())
    }

    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        self.answerers
            .iter()
            .filter_map(|answerer| answerer.name.as_deref())
    }

    /// Returns whether the item has a result. Refuses one under this item's id that answers another request, or is from another model.
    pub fn check(&mut self, item: &Item, model: &BatchModel, path: &Path) -> Result<bool> {
        let key = key_of(&item.custom_id, Some(&model.name), item.is_row);
        let Some(answered) = Arc::make_mut(&mut self.answered).get_mut(&key) else {
            return Ok(false);
        };
        let Answerer {
            name,
            source,
            max_tokens,
        } = &self.answerers[answered.answerer as usize];
        if item.refusal.is_some() {
            answered.ending = ResultEnding::Failed;
        }
        // An answer that ended by itself would have been the same under any limit that it fits.
        let fits_new_limit = match answered.ending {
            ResultEnding::Whole { tokens } => {
                item.is_row && item.max_tokens().is_none_or(|limit| limit >= tokens.into())
            }
            ResultEnding::Cut | ResultEnding::Failed => false,
        };
        let answers_it = |request: NonZeroU64| {
            request.get() == item.fingerprint().max(1)
                || (fits_new_limit && request.get() == item.fingerprint_under(*max_tokens).max(1))
        };
        let its_result = format!("its result in {}", path.display());
        let (problem, remedy) = if let Some(name) =
            name.as_ref().filter(|name| **name != model.name)
        {
            (
                format!("{its_result} is from the model {name}, not {}", model.name),
                "or name that model",
            )
        } else if let Some(source) = source.as_ref().filter(|source| **source != model.source) {
            (
                format!(
                    "{its_result} is from another model, {source}, not {}",
                    model.source
                ),
                "or name that model",
            )
        } else if !answered.request.is_none_or(answers_it) {
            let problem = format!(
                "{its_result}, {:?}, answers another request",
                item.custom_id
            );
            (
                problem,
                "or add new lines only at the end, or give each line a custom_id that stays with it",
            )
        } else {
            return Ok(true);
        };
        let remedy = if answered.ending == ResultEnding::Failed {
            "or ask the failed lines again with --retry-failed"
        } else {
            remedy
        };
        Err(Error::usage(problem).with_hint(format!("name another output file; {remedy}")))
    }

    /// Whether any of a model's answers tells the digest of its weights.
    pub fn has_digest(&self, model: &str) -> bool {
        self.weights
            .get(model)
            .is_some_and(|weights| weights.digest.is_some())
    }

    pub fn has_answers_from(&self, model: &str) -> bool {
        self.weights.contains_key(model)
    }

    /// Whether an answer cannot be checked yet, since its model's weights are still being hashed.
    pub fn needs_digest(&self, origin: &Origin) -> bool {
        let Some(earlier) = origin
            .model
            .as_ref()
            .and_then(|model| self.weights.get(model))
        else {
            return false;
        };
        let is_untouched = origin.stamp.is_some() && origin.stamp == earlier.stamp;
        origin.digest.is_none() && earlier.digest.is_some() && !is_untouched
    }

    /// Refuses an answer from other weights than the model's answers so far, as when its file has been replaced.
    pub fn check_weights(&mut self, origin: &Origin, path: &Path) -> Result<()> {
        let Some(model) = &origin.model else {
            return Ok(());
        };
        let earlier = self.weights.entry(model.clone()).or_default();
        let refuse = |why: String| {
            let problem = format!(
                "{} holds answers from another model called {model}",
                path.display()
            );
            Err(Error::usage(problem).because(why).with_hint(ANOTHER_OUTPUT))
        };
        if let (Some(before), Some(now)) = (&earlier.digest, &origin.digest) {
            if before != now {
                return refuse(format!("its weights were {before}, and now they are {now}"));
            }
        } else if let (Some(before), Some(now)) = (&earlier.stamp, &origin.stamp)
            && before != now
        {
            return refuse(
                "its files have been written again since, or its command has other arguments"
                    .into(),
            );
        }
        if let (Some(before), Some(now)) = (&earlier.adapter_stamp, &origin.adapter_stamp)
            && before != now
        {
            return refuse("its adapter has been written again since".into());
        }
        if let (Some(engine), Some(now)) = (&origin.engine, origin.default_sampling) {
            match earlier.default_sampling.get(engine) {
                Some(before) if *before != now => {
                    return refuse("its default sampling has changed since".into());
                }
                Some(_) => {}
                None => drop(earlier.default_sampling.insert(engine.clone(), now)),
            }
        }
        earlier.adapter_stamp = origin
            .adapter_stamp
            .clone()
            .or(earlier.adapter_stamp.take());
        earlier.digest = origin.digest.clone().or(earlier.digest.take());
        earlier.stamp = origin.stamp.clone().or(earlier.stamp.take());
        Ok(())
    }
}
