//! The formats of `state.json`. Each released version has its own types here, and a migration to the next.
//!
//! Only the newest is written. An older file is migrated as it is read, and stays as it is until its endpoint is next
//! saved.

mod v1;
pub(super) mod v2;

use std::path::Path;

use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::os::files;

pub(super) const VERSION: u32 = 2;

/// `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<v2::State>> {
    let Some(document) = files::read_json::<Value>(path)? else {
        return Ok(None);
    };
    let version = document["version"].as_u64().unwrap_or(0);
    files::check_version(path, version, VERSION)?;
    let unreadable = format!("cannot read {}", path.display());
    let state = match version {
        1 => serde_json::from_value::<v1::State>(document)
            .context(&unreadable)?
            .migrate()
            .context(&unreadable)?,
        _ => serde_json::from_value(document).context(&unreadable)?,
    };
    if !state.is_sound() {
        return Err(Error::new(format!("{} contradicts itself", path.display())));
    }
    Ok(Some(state))
}

pub(super) fn write(path: &Path, state: &v2::State) -> Result<()> {
    files::write_json(path, state, files::PRIVATE)
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;
    use crate::supervisor::Record;

    fn fixture(path: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures")
            .join(path)
    }

    /// As a supervisor would save it again.
    fn rewritten(path: &Path) -> Value {
        let record = Record::from(read(path).unwrap().unwrap());
        serde_json::to_value(v2::State::from(record)).unwrap()
    }

    #[test]
    fn version_2_is_written_as_it_was_read() {
        let path = fixture("state-v2.json");
        assert_eq!(Some(rewritten(&path)), files::read_json(&path).unwrap());
    }

    #[test]
    fn version_1_keeps_its_port_its_job_and_its_agents_protocol() {
        let path = fixture("released/home/endpoints/live/state.json");
        let before: Value = files::read_json(&path).unwrap().unwrap();
        let after = rewritten(&path);
        assert_eq!(
            (&after["version"], &after["port"]),
            (&2.into(), &before["port"])
        );
        let job = &after["plan"]["planner"]["jobs"][0];
        assert_eq!(job["scheduler_id"], before["status"]["jobs"][0]["id"]);
        assert_eq!(job["protocol"], 1);

        let migrated = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&migrated, after.to_string()).unwrap();
        assert_eq!(rewritten(migrated.path()), after);
    }
}
