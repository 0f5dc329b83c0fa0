//! `OUT.about.json`: how a table was made, in enough detail for a paper's methods section.

use serde_json::{Map, Value, json};

use super::input_table::InputTable;
use super::origin::Origin;
use super::questions::TooLong;
use super::report::Score;
use crate::store::Digest;

pub(super) const VERSION: u32 = 1;

/// A model on an engine and a GPU, and the question that it answered there.
#[derive(Clone, PartialEq)]
struct Answerer {
    question: String,
    origin: Origin,
}

/// Each of those, with how many answers it gave. There are few of them.
#[derive(Default)]
pub(super) struct Answerers(Vec<(Answerer, u64)>);

impl Answerers {
    pub fn count(&mut self, question: &str, origin: Origin) {
        self.add(
            Answerer {
                question: question.into(),
                origin: Origin {
                    request: None,
                    time: None,
                    ..origin
                },
            },
            1,
        );
    }

    fn add(&mut self, answerer: Answerer, rows: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == answerer) {
            Some((_, count)) => *count += rows,
            None => self.0.push((answerer, rows)),
        }
    }

    /// The user's own files are hashed while they serve, so the first answers may lack the digest.
    fn with_digests(&self) -> Self {
        let mut merged = Self::default();
        for (answerer, rows) in &self.0 {
            let mut answerer = answerer.clone();
            let origin = &mut answerer.origin;
            let has_same_files = |other: &&Origin| {
                (&other.source, &other.stamp, &other.revision)
                    == (&origin.source, &origin.stamp, &origin.revision)
            };
            let mut same = self
                .0
                .iter()
                .map(|(other, _)| &other.origin)
                .filter(has_same_files);
            origin.digest = origin
                .digest
                .clone()
                .or_else(|| same.find_map(|other| other.digest.clone()));
            merged.add(answerer, *rows);
        }
        merged
    }
}

/// The settings that were in effect: the user's, over the model's own, over the API's. `None` where only the user's
/// command knows.
fn sampling(
    Answerer { question, origin }: &Answerer,
    input_table: &InputTable,
) -> Option<Map<String, Value>> {
    let question = input_table
        .questions
        .iter()
        .find(|known| known.name == *question)?;
    let is_sampled = !question.embeds() && question.asked.labels.is_none();
    let mut settings = origin.default_sampling.filter(|_| is_sampled)?.to_map();
    settings.extend(question.asked.settings.clone());
    settings.retain(|name, _| name != "model" && name != "max_tokens");
    settings.extend(
        origin
            .max_tokens
            .map(|limit| ("max_tokens".into(), limit.into())),
    );
    Some(settings)
}

pub(super) fn describe(
    input_table: &InputTable,
    rows: u64,
    answerers: &Answerers,
    scores: &[Score],
    input: Digest,
    output: Digest,
) -> Value {
    let mut questions = json!(input_table.asked);
    if let Some(fields) = questions.as_object_mut() {
        fields.retain(|name, _| name != "reading" && name != "allows_formulas");
    }
    let columns = Vec::from_iter(input_table.added.iter().map(|column| &column.name));
    let is_split = input_table.asked.too_long == Some(TooLong::Split);
    let part_column = usize::from(!input_table.models.is_empty())
        + usize::from(input_table.asked.samples.is_some());
    let describe_one = |(answerer, rows): &(Answerer, u64)| {
        let origin = &answerer.origin;
        json!({
            "question": answerer.question,
            "model": origin.model,
            "source": origin.source,
            "revision": origin.revision,
            "file": origin.file,
            "digest": origin.digest,
            "engine": origin.engine,
            "engine_version": origin.engine_version,
            "gpu": origin.gpu,
            "context": origin.context,
            "sampling": sampling(answerer, input_table),
            "rows": rows,
        })
    };
    json!({
        "version": VERSION,
        "llmjob": env!("CARGO_PKG_VERSION"),
        "written_at": jiff::Timestamp::now(),
        "input": input_table.table.path.to_string_lossy(),
        "input_digest": input,
        "rows": rows,
        "questions": questions,
        "columns": columns,
        "copies": input_table.copies(),
        "part_column": columns.get(part_column).filter(|_| is_split),
        "scores": scores,
        "answered_by": Vec::from_iter(answerers.with_digests().0.iter().map(describe_one)),
        "output_digest": output,
    })
}
