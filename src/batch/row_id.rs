//! The `custom_id` of a table's result. It stays the same when a study grows, and the result names its model beside it.

use std::fmt;

/// What the question is called that flags ask.
pub(super) const ONLY_QUESTION: &str = "answer";

/// `row-7`, `row-7/tone`, or `row-7/tone/2`. Rows and samples count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RowId<'a> {
    pub row: u64,
    pub question: &'a str,
    pub sample: u32,
}

impl<'a> RowId<'a> {
    pub fn parse(id: &'a str) -> Option<Self> {
        let mut parts = id.strip_prefix("row-")?.split('/');
        Some(Self {
            row: parts.next()?.parse().ok()?,
            question: parts.next().unwrap_or(ONLY_QUESTION),
            sample: parts.next().map_or(Ok(1), str::parse).ok()?,
        })
    }
}

impl fmt::Display for RowId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            row,
            question,
            sample,
        } = self;
        match (*question, sample) {
            (ONLY_QUESTION, 1) => write!(f, "row-{row}"),
            (_, 1) => write!(f, "row-{row}/{question}"),
            _ => write!(f, "row-{row}/{question}/{sample}"),
        }
    }
}
