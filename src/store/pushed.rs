//! Finding a model that was pushed from another machine, by the path that it had there.

use std::path::PathBuf;

use super::upkeep::records_in;
use super::{File, ModelRecord, Store};
use crate::error::{Error, Result};
use crate::os::files;
use crate::types::Reference;

impl Store {
    /// The path, on its own machine, of what was pushed under exactly this name.
    pub(crate) fn original_of(&self, reference: &Reference) -> Option<PathBuf> {
        let mut records = records_in(&self.root).into_iter().map(|(_, record)| record);
        records
            .find(|record| record.reference == *reference)?
            .provenance
            .original
    }
    /// A name without folders also means the one model that was pushed under that name from any folder.
    pub(super) fn pushed(&self, reference: &Reference) -> Result<Option<Vec<File>>> {
        let wanted = reference.once_pushed();
        let name = files::name(wanted.to_string().as_ref());
        if Reference::Path(name.clone()).once_pushed() != wanted {
            return Ok(self.recorded(&wanted));
        }
        let has_name = |record: &ModelRecord| matches!(&record.reference, Reference::Path(path) if files::name(path.as_ref()) == name);
        let stores = std::iter::once(&self.root).chain(&self.model_dirs);
        let mut records: Vec<_> = stores
            .flat_map(|root| records_in(root))
            .map(|(_, record)| record)
            .filter(has_name)
            .collect();
        // Without its source, a record may be of a push from any folder, and a later one may have replaced it.
        let is_exact = |record: &ModelRecord| {
            record.reference == wanted && record.provenance.pushed_from.is_some()
        };
        if records.iter().any(is_exact) {
            return Ok(self.recorded(&wanted));
        }
        records.sort_by_key(|record| record.reference.to_string());
        records.dedup_by(|one, other| one.reference == other.reference);
        match &records[..] {
            [] => Ok(None),
            [only] => Ok(self.recorded(&only.reference)),
            several => {
                let paths: Vec<_> = several
                    .iter()
                    .map(|record| record.reference.to_string())
                    .collect();
                let error = Error::usage(format!("several models have been pushed as {name}"))
                    .because(paths.join(", "));
                Err(error.with_hint(
                    "give the path that you pushed, or drop the others with `llmjob models rm`",
                ))
            }
        }
    }
}
