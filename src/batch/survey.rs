//! What one reading of a batch's whole input shows, before anything is queued.

use std::collections::{BTreeMap, BTreeSet};

use super::input::{self, BatchInput};
use super::item::{BYTES_PER_TOKEN, Item, ItemKey, TRANSCRIPTIONS};
use super::model::{BatchModel, model_of};
use crate::error::Result;
use crate::openai::LABELS_ROUTE;
use crate::types::Workload;

/// More than a chat template adds to a prompt.
const TEMPLATE_TOKENS: u64 = 1024;
const CONTEXT_STEP: u64 = 512;

#[derive(Clone, Debug, Default)]
pub(crate) struct Survey {
    /// The items of the whole input.
    pub all: u64,
    /// Those within the limit, of which the other figures tell.
    pub asked: u64,
    /// How many there are for each model, with those for its adapters.
    pub by_model: BTreeMap<String, u64>,
    /// Estimated, as the next is.
    pub prompt_tokens: u64,
    pub longest_tokens: u64,
    pub workload: Workload,
    /// The ids of those items, if there is a limit.
    within_limit: Option<BTreeSet<ItemKey>>,
}

impl Survey {
    pub fn is_within_limit(&self, custom_id: &str) -> bool {
        self.within_limit
            .as_ref()
            .is_none_or(|ids| ids.contains(&ItemKey::of(custom_id)))
    }
    /// `limit` counts rows or lines. If no `models` are known, the items' are not checked. `check` may refuse any item.
    pub fn of(
        input: &BatchInput,
        models: &[BatchModel],
        limit: Option<u64>,
        check: impl Fn(&Item) -> Result<()>,
    ) -> Result<Self> {
        let table = input.input_table();
        let most = limit.map_or(u64::MAX, |limit| {
            limit.saturating_mul(table.map_or(1, |table| table.items_in_row()))
        });
        let mut survey = Self {
            within_limit: limit.map(|_| BTreeSet::new()),
            ..Self::default()
        };
        let mut sufficient = Some(0);
        let mut needs_sight = table.is_some_and(|table| table.table.folder().is_some());
        survey.all = input::validate(input, |item, items| {
            check(item)?;
            let model = (!models.is_empty())
                .then(|| model_of(models, item))
                .transpose()?;
            if survey.asked == most {
                return Ok(());
            }
            survey.asked += 1;
            if let Some(ids) = &mut survey.within_limit {
                ids.insert(ItemKey::of(item.custom_id.as_str()));
            }
            *survey
                .by_model
                .entry(model.map(|model| model.base.clone()).unwrap_or_default())
                .or_default() += 1;
            survey.workload.has_labels |= item.url == LABELS_ROUTE;
            survey.workload.labels_media |= item.url == LABELS_ROUTE && item.attachment.is_some();

            needs_sight &= item.refusal.is_some()
                || item
                    .attachment
                    .as_ref()
                    .is_some_and(|file| file.is_from_folder && !file.is_optional);
            survey.workload.needs_sight =
                needs_sight && item.url != TRANSCRIPTIONS && !item.embeds();

            let length = item.text_length();
            // No token is shorter than a byte.
            let bound = length
                .and(item.answer_limit())
                .map(|answer| answer.saturating_add(item.size() as u64));
            sufficient = sufficient
                .zip(bound)
                .map(|(so_far, bound)| bound.max(so_far));
            let tokens = length.unwrap_or(0) as u64 / BYTES_PER_TOKEN;
            survey.prompt_tokens += tokens;
            let is_list = ["input", "prompt"]
                .iter()
                .any(|name| matches!(item.body.raw(name), Some([b'[', ..])));
            survey.workload.count_prompt(if is_list {
                0
            } else {
                tokens.try_into().unwrap_or(u32::MAX)
            });
            if tokens > survey.longest_tokens || survey.asked == 1 {
                (survey.longest_tokens, survey.workload.longest) = (tokens, items.place());
            }
            Ok(())
        })?;
        let with_template = sufficient.and_then(|tokens| {
            tokens
                .checked_add(TEMPLATE_TOKENS)?
                .checked_next_multiple_of(CONTEXT_STEP)
        });
        survey.workload.sufficient_context =
            with_template.and_then(|tokens| tokens.try_into().ok());
        survey.workload.counts_tokens = table.is_some_and(|table| table.asked.too_long.is_some());
        Ok(survey)
    }
}
