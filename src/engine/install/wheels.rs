//! An engine from upstream's wheels, in a Python of its own.
//!
//! pip installs them, since a site that mirrors packages has told pip of it.

use std::path::Path;
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::conda;
use crate::error::{Context, Error, Hint, Result};
use crate::store::partial::Workspace;
use crate::store::{Progress, Reporter, Store};
use crate::text;
use crate::types::units::GIB;

/// The wheels, and what they unpack to.
const ROOM: u64 = 16 * GIB;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wheels {
    pub python: String,
    /// As pip takes it.
    pub requirement: String,
    /// Beside the usual one.
    pub indexes: Vec<String>,
    /// A command in the prefix that fetches what the engine would otherwise compile in each first job.
    pub warm_up: Vec<String>,
}

impl Wheels {
    pub(super) async fn install(
        &self,
        prefix: &Path,
        store: &Store,
        report: Reporter<'_>,
    ) -> Result<()> {
        store.check_room(ROOM)?;
        conda::install(
            &[format!("python={}", self.python), "pip".into()],
            prefix,
            store,
        )
        .await?;
        report(Progress::step(format!(
            "fetching {} and PyTorch: several gigabytes, once",
            self.requirement
        )));

        let mut pip: Vec<_> = [
            "python",
            "-m",
            "pip",
            "install",
            "--no-cache-dir",
            "--no-input",
            "--prefer-binary",
        ]
        .map(String::from)
        .into();
        pip.extend(
            self.indexes
                .iter()
                .map(|index| format!("--extra-index-url={index}")),
        );
        pip.push(self.requirement.clone());
        let installed = run(&pip, prefix, store)
            .await
            .context(format!("pip cannot install {}", self.requirement));
        installed.hint("check that the login node reaches a package index; or use an --image that holds the engine")?;

        if let Err(error) = run(&self.warm_up, prefix, store).await {
            let last_words = text::last_lines(&format!("{error:#}"), 1);
            report(Progress::step(format!(
                "its compiled kernels could not be fetched, so its first start will be slower: {last_words}"
            )));
        }
        Ok(())
    }
}

async fn run(words: &[String], prefix: &Path, store: &Store) -> Result<()> {
    let Some((program, arguments)) = words.split_first() else {
        return Ok(());
    };
    let scratch = Workspace::claim(store, "wheels")?;
    let mut command = tokio::process::Command::new(prefix.join("bin").join(program));
    command
        .args(arguments)
        .env("TMPDIR", &scratch.0)
        .env("XDG_CACHE_HOME", &scratch.0);
    // The user's own packages would otherwise count as installed, or be written to.
    command
        .env_remove("PYTHONPATH")
        .env_remove("PYTHONHOME")
        .env_remove("PIP_PREFIX")
        .env_remove("PIP_TARGET");
    command
        .env("PYTHONNOUSERSITE", "1")
        .env("PIP_USER", "0")
        .env("PIP_REQUIRE_VIRTUALENV", "0");
    let output = command
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await;
    scratch.remove();
    let output = output.context(format!("cannot run {program}"))?;
    if !output.status.success() {
        return Err(Error::new(text::last_lines(
            &String::from_utf8_lossy(&output.stderr),
            6,
        )));
    }
    Ok(())
}
