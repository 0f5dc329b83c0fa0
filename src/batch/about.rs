//! `OUT.about.json`: how a table was made, in enough detail for a paper's methods section.

use serde_json::{Map, Value, json};

use super::input_table::InputTable;
use super::origin::Origin;
use crate::store::Digest;

pub(super) const VERSION: u32 = 1;

/// Each model, engine and GPU that gave an answer, with how many it gave. There are few of them.
#[derive(Default)]
pub(super) struct Answerers(Vec<(Origin, u64)>);

impl Answerers {
    pub fn count(&mut self, origin: Origin) {
        self.add(
            Origin {
                request: None,
                ..origin
            },
            1,
        );
    }

    fn add(&mut self, origin: Origin, rows: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == origin) {
            Some((_, count)) => *count += rows,
            None => self.0.push((origin, rows)),
        }
    }

    /// The user's own files are hashed while they serve, so the first answers may lack the digest.
    fn with_digests(&self) -> Self {
        let mut merged = Self::default();
        for (origin, rows) in &self.0 {
            let has_same_files = |other: &&Origin| {
                (&other.source, &other.stamp, &other.revision)
                    == (&origin.source, &origin.stamp, &origin.revision)
            };
            let mut same = self.0.iter().map(|(other, _)| other).filter(has_same_files);
            let digest = origin
                .digest
                .clone()
                .or_else(|| same.find_map(|other| other.digest.clone()));
            merged.add(
                Origin {
                    digest,
                    ..origin.clone()
                },
                *rows,
            );
        }
        merged
    }
}

/// The settings that were in effect: the user's, over the model's own, over the API's. `None` where only the user's
/// command knows.
fn sampling(origin: &Origin, input_table: &InputTable) -> Option<Map<String, Value>> {
    let mut settings = origin
        .default_sampling
        .filter(|_| !input_table.embeds())?
        .to_map();
    settings.extend(input_table.questions.settings.clone());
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
    input: Digest,
    output: Digest,
) -> Value {
    let describe_one = |(origin, rows): &(Origin, u64)| {
        json!({
            "model": origin.model,
            "source": origin.source,
            "revision": origin.revision,
            "file": origin.file,
            "digest": origin.digest,
            "engine": origin.engine,
            "engine_version": origin.engine_version,
            "gpu": origin.gpu,
            "context": origin.context,
            "sampling": sampling(origin, input_table),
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
        "questions": input_table.questions,
        "columns": Vec::from_iter(input_table.added.iter().map(|column| &column.name)),
        "answered_by": Vec::from_iter(answerers.with_digests().0.iter().map(describe_one)),
        "output_digest": output,
    })
}
