//! What a row's answer amounts to: whether it counts, and the cells that it fills.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::input_table::InputTable;
use super::pieces::Pieces;
use super::row_question::RowQuestion;
use super::transcript::Transcript;
use crate::openai::{self, Fields};
use crate::table::Cell;
use crate::translate::Api;
use crate::translate::content::{self, Content, Finish};

/// From the best to the worst.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RowVerdict {
    /// It ended by itself, after this many tokens.
    Whole {
        tokens: u64,
    },
    /// The user's own `--max-tokens` ended it.
    Cut,
    Failed(String),
}

/// The body of the response in a line of results.
pub(super) fn body_of(result: &[u8]) -> serde_json::Result<&RawValue> {
    #[derive(Deserialize)]
    struct Line<'a> {
        #[serde(borrow)]
        response: Response<'a>,
    }
    #[derive(Deserialize)]
    struct Response<'a> {
        #[serde(borrow)]
        body: &'a RawValue,
    }
    serde_json::from_slice::<Line<'_>>(result).map(|line| line.response.body)
}

fn first_choice(body: &[u8]) -> Result<Content, String> {
    let repaired = openai::without_lone_surrogates(body);
    let choices = content::of_answer(Api::Chat, repaired.as_deref().unwrap_or(body))?;
    Ok(choices.into_iter().next().unwrap_or_default())
}

fn only_vector(body: &[u8]) -> Result<Vec<f32>, String> {
    Ok(content::vectors(body, 1)?.pop().unwrap_or_default())
}

fn transcript(body: &[u8]) -> Result<Transcript, String> {
    serde_json::from_slice(body).map_err(|_| "the engine's answer holds no transcript".into())
}

/// In the order of `labels`. Together they are above 0.
fn label_probabilities(body: &[u8], labels: &[String]) -> Result<Vec<f64>, String> {
    #[derive(Deserialize)]
    struct Scored {
        labels: Vec<ScoredLabel>,
    }
    #[derive(Deserialize)]
    struct ScoredLabel {
        label: String,
        probability: f64,
    }
    let scored = serde_json::from_slice::<Scored>(body)
        .map(|scored| scored.labels)
        .unwrap_or_default();
    if !scored.iter().map(|scored| &scored.label).eq(labels)
        || scored.iter().any(|scored| scored.probability < 0.0)
    {
        return Err("the engine gave no probabilities for these labels".into());
    }
    if scored.iter().all(|scored| scored.probability == 0.0) {
        return Err("the model gives none of the labels any probability".into());
    }
    Ok(scored
        .into_iter()
        .map(|scored| scored.probability)
        .collect())
}

/// The likeliest label, which is the first of any that tie; each one's share; and what they have together.
fn label_cells(labels: &[String], probabilities: &[f64]) -> Vec<Cell> {
    let mass: f64 = probabilities.iter().sum();
    let likeliest = labels
        .iter()
        .zip(probabilities)
        .rev()
        .max_by(|one, other| one.1.total_cmp(other.1));
    let mut cells = vec![likeliest.map_or(Cell::Null, |(label, _)| Cell::Text(label.clone()))];
    cells.extend(
        probabilities
            .iter()
            .map(|probability| number(probability / mass)),
    );
    cells.push(number(mass.min(1.0)));
    cells
}

fn number(value: f64) -> Cell {
    Cell::Json(serde_json::Value::from(value).to_string())
}

impl InputTable {
    /// For an answer that the engine gave as a success. `max_tokens` is what its result records, if it has been filed.
    pub(super) fn judge(
        &self,
        custom_id: &str,
        body: &[u8],
        max_tokens: Option<u64>,
    ) -> RowVerdict {
        // The result of another question is refused when it is compared with the input.
        let Some(question) = self.question_of(custom_id) else {
            return RowVerdict::Whole { tokens: 0 };
        };
        let max_tokens = max_tokens.or(question.max_tokens());
        let Some(Pieces { too_long, pieces }) = Pieces::of(body) else {
            return question.judge(body, max_tokens);
        };
        if Some(too_long) != self.asked.too_long {
            return RowVerdict::Failed(
                "it was answered under another --too-long: give that again, or --retry-failed"
                    .into(),
            );
        }
        let verdicts = pieces
            .iter()
            .map(|piece| question.judge(piece.body.get().as_bytes(), max_tokens));
        verdicts
            .max()
            .unwrap_or(RowVerdict::Failed("it has no pieces".into()))
    }
}

impl RowQuestion {
    fn judge(&self, body: &[u8], max_tokens: Option<u64>) -> RowVerdict {
        let verdict = match &self.asked.labels {
            _ if self.embeds() => only_vector(body).map(|_| RowVerdict::Whole { tokens: 0 }),
            _ if self.asked.transcribes => {
                transcript(body).map(|_| RowVerdict::Whole { tokens: 0 })
            }
            Some(labels) => {
                label_probabilities(body, labels).map(|_| RowVerdict::Whole { tokens: 0 })
            }
            None => self.judge_text(body, max_tokens),
        };
        verdict.unwrap_or_else(RowVerdict::Failed)
    }

    fn judge_text(&self, body: &[u8], max_tokens: Option<u64>) -> Result<RowVerdict, String> {
        let answer = first_choice(body)?;
        let tokens =
            openai::last_value(body, "\"completion_tokens\"").and_then(|count| count.as_u64());
        let is_empty = answer.text.trim().is_empty();
        match answer.finish {
            Some(Finish::Other(reason)) => Err(content::ended_early(&reason)),
            Some(Finish::Cut) if max_tokens.is_none_or(|limit| tokens.is_some_and(|count| count < limit)) => {
                Err("the answer ran out of context: serve the model with a larger --context".into())
            }
            Some(Finish::Cut) if is_empty => {
                Err("the tokens ran out before the answer began, as when a model reasons: raise --max-tokens".into())
            }
            Some(Finish::Cut) if self.check_schema(&answer.text).is_err() => {
                Err("the answer ran out of tokens before it fitted the schema: raise --max-tokens".into())
            }
            Some(Finish::Cut) => Ok(RowVerdict::Cut),
            _ if answer.is_refusal => Err(format!("the model refused: {}", answer.text)),
            _ if is_empty && (answer.has_reasoning || answer.calls_tools()) => {
                Err("the model reasoned or called a tool, and gave no answer".into())
            }
            _ => self.check_schema(&answer.text).map(|()| RowVerdict::Whole { tokens: tokens.unwrap_or(0) }),
        }
    }

    fn check_schema(&self, answer: &str) -> Result<(), String> {
        let Some(schema) = &self.schema else {
            return Ok(());
        };
        schema
            .check(answer)
            .map_err(|fault| format!("the answer does not fit the schema: {fault}"))?;
        if !self.is_typed {
            return Ok(());
        }
        let columns = &self.columns[self.columns.len() - self.properties.len()..];
        match self
            .properties_in(answer)
            .zip(columns)
            .find(|(cell, column)| !column.holds.can_hold(cell))
        {
            Some((cell, column)) => Err(format!(
                "Parquet's column {} would round {}",
                column.name,
                cell.text()
            )),
            None => Ok(()),
        }
    }

    fn properties_in(&self, answer: &str) -> impl Iterator<Item = Cell> {
        let fields = Fields::parse(&answer.to_owned().into()).unwrap_or_default();
        self.properties
            .iter()
            .map(move |name| fields.raw(name).map_or(Cell::Null, Cell::of_json))
    }

    /// A row's cells in its columns. One that has failed keeps whatever text it got.
    pub(super) fn cells_of(&self, body: &[u8], error: Option<String>) -> Vec<Cell> {
        let has_failed = error.is_some();
        let error = error.map_or(Cell::Null, Cell::Text);
        if self.embeds() {
            let vector = only_vector(body).ok().filter(|_| !has_failed);
            return vec![vector.map_or(Cell::Null, Cell::Vector), error];
        }
        if self.asked.transcribes {
            let Some(Transcript { text, segments, .. }) =
                transcript(body).ok().filter(|_| !has_failed)
            else {
                return vec![Cell::Null, Cell::Null, error];
            };
            return vec![
                Cell::Text(text),
                Cell::Json(serde_json::to_string(&segments).unwrap_or_default()),
                error,
            ];
        }
        if let Some(labels) = &self.asked.labels {
            let mut cells = match label_probabilities(body, labels)
                .ok()
                .filter(|_| !has_failed)
            {
                Some(probabilities) => label_cells(labels, &probabilities),
                None => vec![Cell::Null; labels.len() + 2],
            };
            cells.push(error);
            return cells;
        }
        let text = first_choice(body).ok().map(|answer| answer.text);
        let reason = openai::last_value(body, "\"finish_reason\"").filter(|_| text.is_some());
        let reason = reason.and_then(|reason| reason.as_str().map(String::from));
        let properties: Vec<_> = self
            .properties_in(text.as_deref().filter(|_| !has_failed).unwrap_or_default())
            .collect();
        let mut cells = vec![
            text.map_or(Cell::Null, Cell::Text),
            reason.map_or(Cell::Null, Cell::Text),
            error,
        ];
        cells.extend(properties);
        cells
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::{Value, json};

    use super::*;
    use crate::batch::questions::Questions;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_row_gets_the_engines_own_text_or_an_error(
            content in select(vec![json!("yes"), json!("é\n\"a\""), json!(7), json!(["yes"])]),
            reason in select(vec![json!("stop"), json!("length"), json!("abort"), json!(1)]),
            error in select(vec![Value::Null, Value::Null, json!({ "message": "no memory" })]),
            choices in 0..3usize,
            lost_bytes in select(vec![0, 0, 0, 1, 20]),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let input = folder.path().join("in.csv");
            std::fs::write(&input, "text\na\n").unwrap();
            let input_table = InputTable::open(crate::table::Listing::of(&[input], "out.csv".as_ref()).unwrap(), crate::batch::attachment::AttachmentFinder::new(None, &[]), "out.csv".as_ref(), &Questions::prompt("{text}"), &[]).unwrap();

            let choice = json!({ "message": { "content": content }, "finish_reason": reason });
            let body = json!({ "choices": vec![choice; choices], "error": error }).to_string();
            let body = &body.as_bytes()[..body.len() - lost_bytes];
            let is_answer = content.is_string() && reason == "stop" && error.is_null() && choices > 0 && lost_bytes == 0;
            prop_assert_eq!(matches!(input_table.judge("row-1", body, None), RowVerdict::Whole { .. }), is_answer);
            if is_answer {
                prop_assert_eq!(json!(input_table.questions[0].cells_of(body, None)[0].text()), content);
            }
        }
    }
}
