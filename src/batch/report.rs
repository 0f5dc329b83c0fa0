//! A table's scores: each model against the gold column, against each other model, and against its own other samples.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::input_table::InputTable;
use super::row_question::RowQuestion;
use super::row_results::OutputRow;
use super::statistics::{Class, Estimate, Pairs, RowPairs};
use crate::error::{Error, Result};
use crate::table::Cell;
use crate::text::counted;

/// Without a gold column, longer answers, or more kinds of them, are taken for prose, and are not compared.
const MAX_CLASS_BYTES: usize = 100;
const MAX_CLASSES: usize = 1000;

/// How well one model's answers to one question agree with something.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The question's name.
    pub question: String,
    /// The model, if there are several.
    pub model: Option<String>,
    /// What its answers are compared with.
    pub against: Comparison,
    /// The input's rows that have anything to compare.
    pub rows: u64,
    /// The comparisons, of which a row has several if there are samples or parts.
    pub pairs: u64,
    /// The rows that are left out, since their answers have failed or their gold cell is empty.
    pub rows_left_out: u64,
    /// The share of the pairs that are equal.
    pub accuracy: Estimate,
    /// The mean F1 of the classes that occur on either side. It is given only against a gold column.
    pub macro_f1: Option<Estimate>,
    /// Cohen's kappa. There is none if there is only one class.
    pub kappa: Option<Estimate>,
}

/// What a [`Score`] compares a model's answers with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Comparison {
    /// The column of this name.
    Gold(String),
    /// The model of this name, sample by sample.
    Model(String),
    /// Each of its own later samples.
    Samples,
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} ({:.3} to {:.3})", self.value, self.low, self.high)
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.question)?;
        if let Some(model) = &self.model {
            write!(f, ", {model}")?;
        }
        match &self.against {
            Comparison::Gold(column) => write!(f, " against {column}: accuracy")?,
            Comparison::Model(other) => write!(f, " against {other}: agreement")?,
            Comparison::Samples => write!(f, " between samples: agreement")?,
        }
        write!(f, " {}", self.accuracy)?;
        for (name, estimate) in [("macro-F1", self.macro_f1), ("kappa", self.kappa)] {
            if let Some(estimate) = estimate {
                write!(f, ", {name} {estimate}")?;
            }
        }
        write!(f, ", on {}", counted(self.rows, "row"))?;
        if self.rows_left_out > 0 {
            write!(
                f,
                " without {} that have no answer or no gold",
                self.rows_left_out
            )?;
        }
        Ok(())
    }
}

/// What is compared of a cell: neither spaces or JSON's quotes around it, its case, a full stop after it, nor how a
/// whole number or a truth value is spelt.
fn class_name(cell: &Cell) -> String {
    let text = cell.text().trim();
    let text = serde_json::from_str::<String>(text).unwrap_or_else(|_| text.into());
    let text = text.strip_suffix('.').unwrap_or(&text);
    // 2.00 is 2, but a codebook's 1.10 is not its 1.1.
    let text = match text.split_once('.') {
        Some((whole, zeros))
            if whole.parse::<i64>().is_ok() && zeros.trim_matches('0').is_empty() =>
        {
            whole
        }
        _ => text,
    };
    match text.to_lowercase().as_str() {
        "true" => "1".into(),
        "false" => "0".into(),
        other => other.into(),
    }
}

/// R writes `NA` for a row that nobody has coded. But it is a class like any other, if the question offers it.
fn is_coded(gold: &Cell, question: &RowQuestion) -> bool {
    const MISSING: &str = "NA";
    let is_offered = || {
        let asked = serde_json::to_string(&question.asked)
            .unwrap_or_default()
            .replace("\\n", " ");
        asked
            .split(|letter: char| !letter.is_alphanumeric())
            .any(|word| word == MISSING)
    };
    !gold.is_empty() && (gold.text() != MISSING || is_offered())
}

/// Refuses a gold column that has none of its question's labels. Returns a note for each that has some other values.
pub(super) fn check_gold(table: &InputTable) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for question in &table.questions {
        let (Some(gold), Some(labels)) = (question.gold, &question.asked.labels) else {
            continue;
        };
        let classes = BTreeSet::from_iter(
            labels
                .iter()
                .map(|label| class_name(&Cell::Text(label.clone()))),
        );
        let (mut matching, mut others) = (0, 0);
        for row in table.rows()? {
            match &row?[gold] {
                cell if !is_coded(cell, question) => {}
                cell if classes.contains(&class_name(cell)) => matching += 1,
                _ => others += 1_u64,
            }
        }
        let (column, labels) = (table.name_of_cell(gold), labels.join(", "));
        if matching == 0 {
            return Err(Error::usage(format!(
                "no cell of the gold column {column} is one of the labels {labels}"
            ))
            .with_hint("write that column's values as the labels are written"));
        }
        if others > 0 {
            notes.push(format!(
                "{column} is none of the labels {labels} in {}, where every answer counts as wrong",
                counted(others, "row")
            ));
        }
    }
    Ok(notes)
}

/// What a model is compared with, in the order of the report.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rival {
    Gold,
    Model(usize),
    Samples,
}

#[derive(Default)]
struct QuestionTally {
    classes: HashMap<String, Class>,
    is_prose: bool,
    /// By what is compared, and the model's position.
    pairs: BTreeMap<(Rival, usize), Pairs>,
}

impl QuestionTally {
    fn class_of(&mut self, cell: &Cell) -> Class {
        let next = self.classes.len() as Class;
        *self.classes.entry(class_name(cell)).or_insert(next)
    }

    fn add_row(&mut self, gold: Option<&Cell>, answers: &[(&OutputRow, &Cell)]) {
        let gold = gold.map(|cell| self.class_of(cell));
        let answers = Vec::from_iter(answers.iter().map(|(row, cell)| (row, self.class_of(cell))));
        let mut of_row = BTreeMap::<_, RowPairs>::new();
        let mut add = |rival, model, pair| {
            *of_row
                .entry((rival, model))
                .or_default()
                .entry(pair)
                .or_default() += 1
        };
        for (position, (row, class)) in answers.iter().enumerate() {
            if let Some(gold) = gold {
                add(Rival::Gold, row.model, (gold, *class));
            }
            for (later, other) in answers[position + 1..]
                .iter()
                .filter(|(later, _)| later.extent == row.extent)
            {
                if later.model == row.model {
                    add(Rival::Samples, row.model, (*class, *other));
                } else if later.sample == row.sample {
                    add(Rival::Model(later.model), row.model, (*class, *other));
                }
            }
        }
        for (key, pairs) in of_row {
            self.pairs.entry(key).or_default().add_row(pairs);
        }
    }
}

pub(super) struct Report<'a> {
    table: &'a InputTable,
    rows: u64,
    tallies: Vec<QuestionTally>,
}

impl<'a> Report<'a> {
    pub fn new(table: &'a InputTable) -> Self {
        Self {
            table,
            rows: 0,
            tallies: table
                .questions
                .iter()
                .map(|_| QuestionTally::default())
                .collect(),
        }
    }

    /// `cells` are the input row's needed ones.
    pub fn add_row(&mut self, cells: &[Cell], output_rows: &[OutputRow]) {
        self.rows += 1;
        for (index, (question, tally)) in self
            .table
            .questions
            .iter()
            .zip(&mut self.tallies)
            .enumerate()
        {
            let has_rivals = question.gold.is_some() || self.table.copies() > 1;
            let Some(column) = question
                .scored_column()
                .filter(|_| has_rivals && !tally.is_prose)
            else {
                continue;
            };
            let answered = output_rows
                .iter()
                .filter_map(|row| Some((row, row.answers[index].as_ref()?)));
            let answers = Vec::from_iter(
                answered
                    .filter(|(_, answer)| !answer.has_failed)
                    .map(|(row, answer)| (row, &answer.cells[column])),
            );
            let gold = question.gold.map(|gold| &cells[gold]);
            tally.add_row(gold.filter(|gold| is_coded(gold, question)), &answers);
            let is_long = answers
                .iter()
                .any(|(_, cell)| cell.text().len() > MAX_CLASS_BYTES);
            if question.gold.is_none()
                && question.asked.labels.is_none()
                && (is_long || tally.classes.len() > MAX_CLASSES)
            {
                *tally = QuestionTally {
                    is_prose: true,
                    ..QuestionTally::default()
                };
            }
        }
    }

    pub fn scores(&self) -> Vec<Score> {
        let mut scores = Vec::new();
        for (question, tally) in self.table.questions.iter().zip(&self.tallies) {
            // Labels are not sampled, so their samples agree by construction.
            let is_telling = |((rival, _), _): &(&(Rival, usize), _)| {
                *rival != Rival::Samples || question.asked.labels.is_none()
            };
            for ((rival, model), pairs) in tally.pairs.iter().filter(is_telling) {
                let agreement = pairs.agreement();
                scores.push(Score {
                    question: question.name.clone(),
                    model: self.table.models.get(*model).cloned(),
                    against: match rival {
                        Rival::Gold => {
                            Comparison::Gold(question.asked.gold.clone().unwrap_or_default())
                        }
                        Rival::Model(other) => Comparison::Model(self.table.models[*other].clone()),
                        Rival::Samples => Comparison::Samples,
                    },
                    rows: pairs.rows(),
                    pairs: pairs.count(),
                    rows_left_out: self.rows - pairs.rows(),
                    accuracy: agreement.accuracy,
                    macro_f1: agreement.macro_f1.filter(|_| *rival == Rival::Gold),
                    kappa: agreement.kappa,
                });
            }
        }
        scores
    }
}
