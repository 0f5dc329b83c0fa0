//! `--too-long`: asking about the pieces of a row's longest cell, each as large as the engine's own count allows.
//!
//! The answers to the pieces are filed together, as one result. The pieces leave room for every question about the cell,
//! so that the answers of one model stand side by side in the output.

use std::ops::Range;

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::answer::Answer;
use super::input_table::InputTable;
use super::item::{BYTES_PER_TOKEN, CHAT, Item};
use super::pieces::{Piece, Pieces};
use super::questions::TooLong;
use super::row_id::RowId;
use super::row_question::RowQuestion;
use super::source::{AnswerSource, Setback, post_json, refusal};
use crate::openai;
use crate::table::Cell;

/// Tokens can merge or part where a cell meets the text around it.
const MARGIN: u64 = 8;
/// An answer that has no limit gets a quarter of the context, up to this.
const MAX_ANSWER_ROOM: u64 = 4096;
/// A piece ends at the best of these in its last fifth.
const BREAKS: [&str; 6] = ["\n\n", "\n", ". ", "。", ", ", " "];

/// One model's room for prompts.
#[derive(Clone, Copy)]
struct Room {
    context: u64,
    /// What its template adds.
    overhead: u64,
}

pub(super) struct Cutter<'a> {
    table: &'a InputTable,
    remedy: TooLong,
    room: OnceCell<Room>,
}

async fn count_tokens(source: &impl AnswerSource, item: &Item, text: &str) -> Result<u64, Setback> {
    let request = json!({ "model": item.model(), "prompt": text, "add_special_tokens": false });
    let answer = post_json(source, "/tokenize", &request).await?;
    let reply: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let tokens = reply["tokens"]
        .as_array()
        .ok_or_else(|| refusal("the engine does not count tokens, which --too-long needs"))?;
    Ok(tokens.len() as u64)
}

/// The length of a piece of at most `limit` bytes, and of at least one character.
fn piece_length(text: &str, limit: usize) -> usize {
    if limit >= text.len() {
        return text.len();
    }
    let end = text
        .floor_char_boundary(limit)
        .max(text.ceil_char_boundary(1));
    let after =
        |mark: &&str| Some(text[..end].rfind(mark)? + mark.len()).filter(|at| *at > end / 5 * 4);
    BREAKS.iter().find_map(after).unwrap_or(end)
}

impl<'a> Cutter<'a> {
    pub fn new(table: &'a InputTable) -> Option<Self> {
        Some(Self {
            table,
            remedy: table.asked.too_long?,
            room: OnceCell::new(),
        })
    }

    /// `None` if the row fits as it is.
    pub async fn ask_if_too_long(
        &self,
        source: &impl AnswerSource,
        item: &Item,
    ) -> Result<Option<Answer>, Setback> {
        let Some((question, id)) = self
            .table
            .question_of(&item.custom_id)
            .zip(RowId::parse(&item.custom_id))
        else {
            return Ok(None);
        };
        let Some(longest) = question
            .used_cells()
            .max_by_key(|cell| item.cells[*cell].len())
        else {
            return Ok(None);
        };
        let text = &item.cells[longest];
        let mut row = Vec::from_iter(item.cells.iter().cloned().map(Cell::Text));
        let room = *self
            .room
            .get_or_try_init(|| measure_room(source, item))
            .await?;
        let sharing = Vec::from_iter(
            self.table
                .questions
                .iter()
                .filter(|other| other.used_cells().any(|cell| cell == longest)),
        );
        // No token is shorter than a byte.
        if sharing
            .iter()
            .all(|other| other.text(&row).len() as u64 <= room.for_prompt_of(other))
        {
            return Ok(None);
        }

        row[longest] = Cell::Null;
        let mut allowed = u64::MAX;
        for other in sharing {
            let around = count_tokens(source, item, &other.text(&row)).await?;
            let uses = other.used_cells().filter(|cell| *cell == longest).count() as u64;
            allowed = allowed.min(room.for_prompt_of(other).saturating_sub(around) / uses);
        }
        let ranges = self.divide(source, item, text, allowed).await?;
        if ranges.first() == Some(&(0..text.len())) {
            return Ok(None);
        }

        let (mut pieces, mut last, mut characters) = (Vec::new(), None, 0);
        for range in ranges {
            let start = characters;
            characters += text[range.clone()].chars().count();
            row[longest] = Cell::Text(text[range].into());
            let mut body = question.body(&row, id.sample);
            body.set("model", &item.model());
            let answer = post_json(source, &item.url, &body.to_value()).await?;
            let json = openai::without_lone_surrogates(&answer.body).unwrap_or(answer.body.clone());
            let body = serde_json::from_slice(&json)
                .map_err(|_| refusal("the engine's answer is not JSON"))?;
            pieces.push(Piece {
                range: start..characters,
                body,
            });
            last = Some(answer);
        }
        let body = serde_json::to_vec(&Pieces {
            too_long: self.remedy,
            pieces,
        })
        .unwrap_or_default()
        .into();
        Ok(last.map(|answer| Answer { body, ..answer }))
    }

    /// The bytes of each piece that is to be asked about, of at most `allowed` tokens.
    async fn divide(
        &self,
        source: &impl AnswerSource,
        item: &Item,
        text: &str,
        allowed: u64,
    ) -> Result<Vec<Range<usize>>, Setback> {
        let mut ranges = Vec::new();
        let mut start = 0;
        while start < text.len() && (ranges.is_empty() || self.remedy == TooLong::Split) {
            let rest = &text[start..];
            // The first guess is mostly too long, and its count shows by how much.
            let mut length = piece_length(rest, (allowed * BYTES_PER_TOKEN * 4) as usize);
            loop {
                let tokens = count_tokens(source, item, &rest[..length]).await?;
                if tokens <= allowed {
                    break;
                }
                let shorter = piece_length(rest, (length as u64 * allowed / tokens) as usize);
                if shorter == length {
                    return Err(refusal(
                        "the rest of the prompt and the answer leave no room for the row's longest cell: serve with a larger --context",
                    ));
                }
                length = shorter;
            }
            ranges.push(start..start + length);
            start += length;
        }
        Ok(ranges)
    }
}

impl Room {
    fn for_prompt_of(self, question: &RowQuestion) -> u64 {
        let answer = match &question.asked.labels {
            _ if question.embeds() => 0,
            Some(labels) => labels
                .iter()
                .map(|label| label.len() as u64)
                .max()
                .unwrap_or(0),
            None => question
                .max_tokens()
                .unwrap_or(MAX_ANSWER_ROOM.min(self.context / 4))
                .min(self.context / 2),
        };
        self.context.saturating_sub(self.overhead + answer + MARGIN)
    }
}

/// It asks the shortest question, which also waits for the model to be served.
async fn measure_room(source: &impl AnswerSource, item: &Item) -> Result<Room, Setback> {
    let model = item.model().unwrap_or_default();
    let (url, request) = if item.embeds() {
        (item.url.as_str(), json!({ "model": model, "input": "a" }))
    } else {
        (
            CHAT,
            json!({ "model": model, "messages": [{ "role": "user", "content": "a" }], "max_tokens": 1 }),
        )
    };
    let answer = post_json(source, url, &request).await?;
    let context = answer.origin.context.ok_or_else(|| {
        refusal("the model's context is not known, which --too-long needs: serve it with --context")
    })?;
    // A system message takes a few tokens more than its text.
    Ok(Room {
        context: context.into(),
        overhead: answer.prompt_tokens() + if item.embeds() { 0 } else { MARGIN },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_ends_at_a_break_near_its_limit_and_never_inside_a_character() {
        assert_eq!(piece_length("One two three. Four five", 17), 15);
        assert_eq!(piece_length("One. Two three four five", 21), 20);
        assert_eq!(piece_length("事例事例事例", 7), 6);
        assert_eq!(piece_length("事例", 0), 3);
    }
}
