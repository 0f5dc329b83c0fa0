//! Container images from a registry. They are pulled into the store, since an engine runs without a network.

use std::path::PathBuf;
use std::process::Stdio;

use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::store::partial::Workspace;
use crate::store::{Digest, Progress, Reporter, Store};
use crate::text;
use crate::types::slug;

const FOLDER: &str = "images";

/// Whether it is an address such as `docker://NAME`, and no path.
pub(crate) fn is_remote(image: &str) -> bool {
    image.contains("://")
}

/// Apptainer, or its older name if that is all that the machine has.
pub(crate) fn runner() -> &'static str {
    if os::which("apptainer").is_none() && os::which("singularity").is_some() {
        "singularity"
    } else {
        "apptainer"
    }
}

/// Gives the image's file, which is pulled only if the store lacks it.
pub(crate) async fn pull(store: &Store, address: &str, report: Reporter<'_>) -> Result<PathBuf> {
    let last_part = address.rsplit('/').next().unwrap_or_default();
    let name = format!(
        "{}-{}.sif",
        slug(last_part, ".-_"),
        &Digest::of(address).hex()[..8]
    );
    let path = store.root.join(FOLDER).join(&name);
    if path.exists() {
        return Ok(path);
    }
    report(Progress::step(format!(
        "pulling {address} into {}",
        path.display()
    )));
    store.folder(FOLDER)?;
    let scratch = Workspace::claim(store, "image")?;
    let draft = scratch.0.join(name);
    let pulled = async {
        // Its layers would otherwise fill a small home.
        let output = tokio::process::Command::new(runner())
            .args(["pull", "--disable-cache"])
            .arg(&draft)
            .arg(address)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .context(format!("cannot run {}", runner()))
            .hint("give `setup` lines in the profile that put it on PATH")?;
        if !output.status.success() {
            let reason = text::last_lines(&String::from_utf8_lossy(&output.stderr), 3);
            return Err(Error::new(reason).with_hint(
                "check the image's name; or pull it yourself, and give --image its file",
            ));
        }
        std::fs::rename(&draft, &path)
            .context("cannot put it in the store")
            .hint(files::SPACE_HINT)
    };
    let pulled = pulled.await.context(format!("cannot pull {address}"));
    scratch.remove();
    pulled.map(|()| path)
}
