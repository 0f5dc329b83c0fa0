//! The formats of `state.json`. Each released version has its own types here, and a migration to the next.
//!
//! Only the newest is written. An older file is migrated as it is read, and stays as it is until its endpoint is next
//! saved.

mod v1;
mod v2;

use std::path::Path;

use serde_json::Value;

pub(crate) use self::v2::*;
use crate::error::{Context, Error, Result};
use crate::os::files;

/// `None` if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Option<Record>> {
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

pub(super) fn write(path: &Path, state: &Record) -> Result<()> {
    files::write_json(path, state, files::PRIVATE)
}
