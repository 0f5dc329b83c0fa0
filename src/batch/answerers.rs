//! What has answered a table's rows, for its description.

use super::origin::Origin;

/// A model on an engine and a GPU, and the question that it answered there.
#[derive(Clone, PartialEq)]
pub(super) struct Answerer {
    pub question: String,
    pub origin: Origin,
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
    pub fn with_digests(&self) -> Vec<(Answerer, u64)> {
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
        merged.0
    }
}
