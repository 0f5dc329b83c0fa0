//! Turning the items of one model that have no result yet into groups, on a thread of its own.
//!
//! The planner looks at prompts in any order, and there may be too many to hold. So they are first written to a file that
//! has no name, beside the results.

use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use bytes::Bytes;
use tempfile::SpooledTempFile;
use tokio::sync::mpsc;

use super::earlier::AnsweredItems;
use super::input::Items;
use super::item::{Item, ItemKey};
use super::job::BatchJob;
use super::model::model_of;
use super::packing;
use super::plan::{Plan, Prompts, RequestIndex, WORTH_SHARING};
use super::schedule::{Group, Request};
use crate::error::{Context, Error, Result};
use crate::openai::Fields;

/// A larger batch is planned in parts of this many requests, or of this many bytes.
const WINDOW_REQUESTS: usize = 1 << 20;
const WINDOW_BYTES: u64 = 4 << 30;
const SPOOLED_BYTES: usize = 8 << 20;
const GROUPS_AHEAD: usize = 8;

pub(super) type Groups = mpsc::Receiver<Result<Group>>;

/// `base` names the model whose items are wanted, with those of its adapters. The thread ends when the receiver is dropped.
pub(super) fn start(job: BatchJob, answered: AnsweredItems, base: String) -> Result<Groups> {
    let (sender, groups) = mpsc::channel(GROUPS_AHEAD);
    let feeder = Feeder {
        job,
        answered,
        base,
        sender,
    };
    let feed = move || {
        if let Err(error) = feeder.feed() {
            // A changed input would explain any other error.
            let error = feeder.job.watch.check().err().unwrap_or(error);
            feeder.sender.blocking_send(Err(error)).ok();
        }
    };
    std::thread::Builder::new()
        .spawn(feed)
        .context("cannot start the batch's planner")?;
    Ok(groups)
}

struct Feeder {
    job: BatchJob,
    answered: AnsweredItems,
    base: String,
    sender: mpsc::Sender<Result<Group>>,
}

impl Feeder {
    fn feed(&self) -> Result<()> {
        let items = Items::open(&self.job.input)?.take(self.job.survey.asked as usize);
        let mut items = items
            .filter_map(|item| self.if_wanted(item).transpose())
            .peekable();
        while items.peek().is_some() && !self.sender.is_closed() {
            let mut window = Window::fill(&mut items, &self.job.results)?;
            self.job.watch.check()?;
            self.send(&mut window)?;
        }
        Ok(())
    }

    fn if_wanted(&self, item: Result<Item>) -> Result<Option<Item>> {
        let mut item = item?;
        let model = model_of(&self.job.models, &item)?;
        if model.base != self.base || self.answered.has(&item, model) {
            return Ok(None);
        }
        // Some APIs repeat the request's model in their answer.
        item.fall_back_on(&model.name);
        Ok(Some(item))
    }

    fn send(&self, window: &mut Window) -> Result<()> {
        let distinct = window.merge_equal();
        let plan = if window.has_long_prompts {
            Plan::of(distinct, window)?
        } else {
            Plan::ungrouped(distinct, window)
        };
        let is_sent = |group| self.sender.blocking_send(Ok(group)).is_ok();
        let mut pack: Vec<Item> = Vec::new();
        for (members, shared_bytes) in plan.groups() {
            let mut requests = Vec::new();
            for member in members {
                let item = window.item_with_copies(*member)?;
                if !packing::can_be_packed(&item) {
                    requests.push(Request(vec![item]));
                    continue;
                }
                if !packing::can_join(&pack, &item) {
                    requests.push(Request(std::mem::take(&mut pack)));
                }
                pack.push(item);
            }
            if !requests.is_empty()
                && !is_sent(Group {
                    requests: requests.into(),
                    shared_bytes,
                })
            {
                return Ok(());
            }
        }
        if !pack.is_empty() {
            is_sent(Group {
                requests: [Request(pack)].into(),
                shared_bytes: 0,
            });
        }
        Ok(())
    }
}

/// The items that are planned together.
struct Window {
    /// For each item: a line of JSON with all but its body, and then that.
    file: SpooledTempFile,
    /// Where each item starts, and where the last one ends.
    offsets: Vec<u64>,
    weights: Vec<u32>,
    has_long_prompts: bool,
    /// Of the items whose answer is settled by their request, until they have been merged.
    settled: Vec<(ItemKey, RequestIndex)>,
    /// The first of some equal items, with each of the others. It is sorted.
    copies: Vec<(RequestIndex, RequestIndex)>,
}

fn unwritable(error: std::io::Error) -> Error {
    Error::new("cannot write the requests beside the output, to plan them")
        .because(error)
        .with_hint("make room, and run it again: it resumes")
}

impl Window {
    fn fill(items: &mut impl Iterator<Item = Result<Item>>, results: &Path) -> Result<Self> {
        let folder = std::path::absolute(results)
            .map_err(unwritable)?
            .with_file_name("");
        let mut writer = BufWriter::new(tempfile::spooled_tempfile_in(SPOOLED_BYTES, folder));
        let (mut offsets, mut weights, mut settled) = (vec![0], Vec::new(), Vec::new());
        let mut has_long_prompts = false;
        let mut length = 0;
        while weights.len() < WINDOW_REQUESTS
            && length < WINDOW_BYTES
            && let Some(item) = items.next().transpose()?
        {
            let body = item.body.to_bytes();
            let mut record = serde_json::to_vec(&item).context("cannot encode a request")?;
            record.push(b'\n');
            record.extend(&body);
            writer.write_all(&record).map_err(unwritable)?;
            length += record.len() as u64;
            offsets.push(length);
            if item.is_settled() {
                settled.push((
                    ItemKey::of((&item.url, &body, item.question_of_long_row())),
                    weights.len() as RequestIndex,
                ));
            }
            weights.push(item.weight());
            has_long_prompts |= item.size() >= WORTH_SHARING && !item.embeds();
        }
        let file = writer
            .into_inner()
            .map_err(|error| unwritable(error.into_error()))?;
        Ok(Self {
            file,
            offsets,
            weights,
            has_long_prompts,
            settled,
            copies: Vec::new(),
        })
    }

    /// Returns the items that are to be asked.
    fn merge_equal(&mut self) -> Vec<RequestIndex> {
        let mut settled = std::mem::take(&mut self.settled);
        settled.sort_unstable();
        let mut is_copy = vec![false; self.weights.len()];
        for equal in settled.chunk_by(|one, other| one.0 == other.0) {
            for (_, copy) in &equal[1..] {
                self.copies.push((equal[0].1, *copy));
                is_copy[*copy as usize] = true;
            }
        }
        self.copies.sort_unstable();
        (0..is_copy.len() as RequestIndex)
            .filter(|request| !is_copy[*request as usize])
            .collect()
    }

    fn item(&mut self, request: RequestIndex) -> Result<Item> {
        const UNREADABLE: &str = "cannot read back the planned requests";
        let (start, end) = (
            self.offsets[request as usize],
            self.offsets[request as usize + 1],
        );
        let mut record = vec![0; (end - start) as usize];
        self.file.seek(SeekFrom::Start(start)).context(UNREADABLE)?;
        self.file.read_exact(&mut record).context(UNREADABLE)?;
        let mut head = Bytes::from(record);
        let body = head.split_off(memchr::memchr(b'\n', &head).context(UNREADABLE)?);
        Ok(Item {
            body: Fields::parse(&body).context(UNREADABLE)?,
            ..serde_json::from_slice(&head).context(UNREADABLE)?
        })
    }

    fn item_with_copies(&mut self, request: RequestIndex) -> Result<Item> {
        let mut item = self.item(request)?;
        let mut next = self.copies.partition_point(|(first, _)| *first < request);
        while let Some((_, copy)) = self.copies.get(next).filter(|(first, _)| *first == request) {
            item.copies.push(self.item(*copy)?.custom_id);
            next += 1;
        }
        Ok(item)
    }
}

impl Prompts for Window {
    fn prompt(&mut self, request: RequestIndex) -> Result<Vec<u8>> {
        Ok(self.item(request)?.cacheable_prompt())
    }

    fn weight(&self, request: RequestIndex) -> u32 {
        self.weights[request as usize]
    }
}
