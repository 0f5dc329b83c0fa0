//! The result of a row that was cut or split: the answer about each piece of its longest cell.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::questions::TooLong;

/// The body of a result that answers a row in pieces.
#[derive(Serialize, Deserialize)]
pub(super) struct Pieces {
    pub too_long: TooLong,
    pub pieces: Vec<Piece>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Piece {
    /// In characters of the cell.
    pub range: Range<usize>,
    pub body: Box<RawValue>,
}

impl Pieces {
    pub fn of(body: &[u8]) -> Option<Self> {
        memchr::memmem::find(body, b"\"too_long\"").and_then(|_| serde_json::from_slice(body).ok())
    }
}
