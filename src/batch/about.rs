//! `OUT.about.json`: how a table was made, in enough detail for a paper's methods section.

use serde_json::{Map, Value, json};

use super::answerers::{Answerer, Answerers};
use super::input_table::InputTable;
use super::questions::TooLong;
use super::report::Score;
use crate::store::Digest;

pub(super) const VERSION: u32 = 1;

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
        "answered_by": Vec::from_iter(answerers.with_digests().iter().map(describe_one)),
        "output_digest": output,
    })
}
