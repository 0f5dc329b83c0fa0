//! The formats of `state.json`. Each released version has its own types here, and a migration to the next.
//!
//! Only the newest is written. An older file is migrated as it is read, and stays as it is until its endpoint is next
//! saved, so a supervisor of an earlier release can go on using it.

mod v1;
pub(super) mod v2;

use std::path::Path;

use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::os::files;

pub(super) const VERSION: u32 = 2;

/// `None` if there is no such file. The result's `version` is the one that the file has.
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
