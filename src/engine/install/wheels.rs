//! An engine from upstream's wheels, in a Python of its own.
//!
//! pip installs them, since a site that mirrors packages has told pip of it.

use std::path::Path;
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::conda;
use crate::engine::Engine;
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::store::partial::Workspace;
use crate::store::{Progress, Reporter, Store};
use crate::text;
use crate::types::units::GIB;

/// The wheels, and what they unpack to.
const ROOM: u64 = 16 * GIB;
/// Triton and PyTorch compile as the engine starts, and a node need not have a compiler.
const TOOLS: [&str; 3] = ["python=3.12", "pip", "gxx=13"];
const LOCKS: [(&str, &str); 2] = [
    ("vllm-0.32.0", include_str!("locks/vllm-0.32.0.txt")),
    ("vllm-0.35.0", include_str!("locks/vllm-0.35.0.txt")),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Wheels {
    /// As pip takes it.
    requirement: String,
    /// Beside the usual one.
    indexes: Vec<String>,
    /// The name of the file that pins its dependencies.
    pub(super) lock: Option<String>,
    /// Dependencies that have no wheel for every system.
    from_conda: Vec<String>,
    /// Dependencies that are removed again.
    without: Vec<String>,
    /// Whether its `download-kernels` fetches what it would otherwise compile in each first job.
    has_kernels: bool,
}

impl Wheels {
    pub(super) fn constraints(&self) -> &'static str {
        let is_named = |(name, _): &(&str, &str)| Some(*name) == self.lock.as_deref();
        LOCKS
            .into_iter()
            .find(is_named)
            .map_or("", |(_, pins)| pins)
    }

    pub(super) async fn install(
        &self,
        engine: Engine,
        prefix: &Path,
        store: &Store,
        report: Reporter<'_>,
    ) -> Result<()> {
        store.check_room(ROOM)?;
        let packages = [&TOOLS.map(String::from)[..], &self.from_conda].concat();
        conda::install(&packages, prefix, store).await?;
        report(Progress::step(format!(
            "fetching {} and PyTorch: several gigabytes, once",
            self.requirement
        )));

        let scratch = Workspace::claim(store, "wheels")?;
        let environment = Environment {
            engine,
            prefix,
            scratch: &scratch.0,
        };
        let installed = self.install_in(&environment, report).await;
        scratch.remove();
        installed
    }

    async fn install_in(&self, environment: &Environment<'_>, report: Reporter<'_>) -> Result<()> {
        let constraints = environment.scratch.join("constraints.txt");
        files::replace(&constraints, self.constraints().as_bytes(), files::SHARED)?;
        let mut options = vec![format!("--constraint={}", constraints.display())];
        options.extend(
            self.indexes
                .iter()
                .map(|index| format!("--extra-index-url={index}")),
        );
        options.push(self.requirement.clone());
        // A build from source would need compilers that a login node may lack, and hours.
        environment
            .run("python -m pip install --no-cache-dir --no-input --only-binary=:all:", &options)
            .await
            .context(format!("pip cannot install {}", self.requirement))
            .hint("check that the login node reaches a package index; or use an --image that holds the engine")?;
        if !self.without.is_empty() {
            environment
                .run("python -m pip uninstall --yes", &self.without)
                .await?;
        }

        let program = environment.engine.program().unwrap_or_default();
        if self.has_kernels
            && let Err(error) = environment
                .run(&format!("{program} download-kernels"), &[])
                .await
        {
            let last_words = text::last_lines(&format!("{error:#}"), 1);
            report(Progress::step(format!(
                "its compiled kernels could not be fetched, so it will do without some: {last_words}"
            )));
        }
        environment
            .run(&format!("{program} serve --help"), &[])
            .await
            .context("it was installed, but does not start")
    }
}

/// A prefix with a Python in it.
struct Environment<'a> {
    engine: Engine,
    prefix: &'a Path,
    scratch: &'a Path,
}

impl Environment<'_> {
    /// `line` starts with one of its programs.
    async fn run(&self, line: &str, more: &[String]) -> Result<()> {
        let mut words = line.split(' ');
        let program = words.next().unwrap_or_default();
        let mut command = tokio::process::Command::new(self.prefix.join("bin").join(program));
        command
            .args(words)
            .args(more)
            .envs(self.engine.offline_env().iter().copied())
            .env("TMPDIR", self.scratch)
            .env("XDG_CACHE_HOME", self.scratch);
        // The user's own packages would otherwise count as installed, or be written to.
        command
            .env_remove("PYTHONPATH")
            .env_remove("PYTHONHOME")
            .env_remove("PIP_PREFIX")
            .env_remove("PIP_TARGET")
            .env("PYTHONNOUSERSITE", "1")
            .env("PIP_USER", "0")
            .env("PIP_REQUIRE_VIRTUALENV", "0");
        let output = command
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await;
        let output = output.context(format!("cannot run {program}"))?;
        if !output.status.success() {
            return Err(Error::new(text::last_lines(
                &String::from_utf8_lossy(&output.stderr),
                6,
            )));
        }
        Ok(())
    }
}
