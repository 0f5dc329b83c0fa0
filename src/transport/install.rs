//! Getting a binary that can be relay and agent onto a host.

use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::BaseStrategy;

use super::shell::{ScriptResult, Shell};
use crate::error::{Context, Error, Hint, Result};
use crate::os::role::{self, Role};
use crate::text::{quote, quote_path};
use crate::types::{self, PROTOCOL};
use crate::{os, store};

/// Where llmjob may keep its own files, best first, as shell words. Home can be full, read-only or `noexec`.
pub(crate) const HOME_FOLDERS: &str = r#""${XDG_DATA_HOME:-$HOME/.local/share}/llmjob" ${WORK:+"$WORK/.llmjob"} ${SCRATCH:+"$SCRATCH/.llmjob"}"#;

/// While a process relies on an uploaded copy, it rewrites a mark beside it. To touch the copy itself would make NFS
/// drop its pages on every node that runs it.
const IN_USE_SUFFIX: &str = ".in-use";
const MARK_EVERY: Duration = Duration::from_secs(120);
/// This leaves room for the clocks of a file server and a login node to differ.
const UNUSED_AFTER_MINUTES: u32 = 15;

/// What running a candidate for the agent has shown.
enum AgentProbe {
    Runs { path: String },
    Unusable { why: String },
}

#[derive(Clone, Debug)]
pub(crate) struct Installed {
    /// The path of a binary that runs on the host.
    pub agent: String,
    /// A private, writable folder that outlives the connection.
    pub base: String,
}

impl Installed {
    /// This executable, where it is.
    pub fn in_place() -> Result<Self> {
        let base = match os::var("LLMJOB_HOME") {
            Some(folder) => os::files::expand(&folder)?,
            None => etcetera::choose_base_strategy()
                .context("cannot find your home folder")?
                .data_dir()
                .join("llmjob"),
        };
        Ok(Self {
            agent: role::executable()?.to_string_lossy().into(),
            base: base.to_string_lossy().into(),
        })
    }

    /// A script that removes the uploaded copies which no process has marked lately. It keeps those for which the shell
    /// function `is_needed` succeeds.
    pub fn prune_script(&self) -> String {
        format!(
            "for copy in {}/bin/llmjob-*; do case $copy in *{IN_USE_SUFFIX}|{}) continue;; esac; \
             [ -n \"$(find \"$copy\" \"$copy{IN_USE_SUFFIX}\" -mmin -{UNUSED_AFTER_MINUTES} 2>/dev/null)\" ] || \
             is_needed \"$copy\" || rm -f \"$copy\" \"$copy{IN_USE_SUFFIX}\"; done",
            quote(&self.base),
            quote(&self.agent),
        )
    }
}

/// Keeps an uploaded copy from being pruned, until this is dropped. A binary that was installed otherwise has no mark.
pub(crate) async fn keep_in_use(agent: PathBuf) {
    let mut mark = agent.into_os_string();
    mark.push(IN_USE_SUFFIX);
    loop {
        tokio::time::sleep(MARK_EVERY).await;
        tokio::fs::File::options()
            .write(true)
            .truncate(true)
            .open(&mark)
            .await
            .ok();
    }
}

/// Finds or uploads the agent, and proves that it runs there before anything is queued.
pub(crate) async fn ensure(
    shell: &mut Shell,
    configured: Option<&str>,
    folders: &str,
) -> Result<Installed> {
    // A folder that has become read-only comes last. Its agent can still release jobs.
    let script = format!(
        "uname -sm; for d in {folders}; do (umask 077; mkdir -p \"$d/bin\") 2>/dev/null && [ -w \"$d/bin\" ] && echo \"$d\"; done; \
         for d in {folders}; do [ -d \"$d/bin\" ] && ! [ -w \"$d/bin\" ] && echo \"$d\"; done"
    );
    let listing = shell.run(&script).await?.output;
    let mut lines = listing.lines();
    let platform = lines.next().unwrap_or_default();
    let bases: Vec<_> = lines.filter(|line| line.starts_with('/')).collect();
    let first = bases
        .first()
        .context("there is no writable folder for llmjob's own files");
    let first = first
        .hint("free some space in your home there, or set XDG_DATA_HOME in your login profile")?
        .to_string();

    if let Some(path) = configured {
        match greet(shell, &quote_path(path)).await? {
            AgentProbe::Runs { path } => {
                return Ok(Installed {
                    agent: path,
                    base: first,
                });
            }
            // An upgrade on this machine alone must not put running jobs out of reach.
            AgentProbe::Unusable { why } if why.contains("llmjob protocol") => {
                tracing::warn!(path, why, "skipping the profile's agent");
            }
            AgentProbe::Unusable { why } => {
                return Err(Error::new(format!("cannot use {path} as the agent"))
                    .because(why)
                    .with_hint(
                        "point the profile's `agent` at this release of llmjob, or remove that key",
                    ));
            }
        }
    }
    let mut why = format!(
        "this build is for {}, and the host is {platform}",
        own_triple()
    );
    for file in builds_for(platform) {
        let name = format!("llmjob-{}", fingerprint(&file).await?);
        for base in &bases {
            match place(shell, &file, &format!("{base}/bin"), &name).await? {
                AgentProbe::Runs { path } => {
                    return Ok(Installed {
                        agent: path,
                        base: base.to_string(),
                    });
                }
                AgentProbe::Unusable { why: problem } => why = problem,
            }
        }
    }
    match greet(shell, "llmjob").await? {
        AgentProbe::Runs { path } => Ok(Installed {
            agent: path,
            base: first,
        }),
        AgentProbe::Unusable { .. } => Err(Error::new("no llmjob binary runs on the target")
            .because(why)
            .with_hint(format!(
                "build one for it: in llmjob's source, run `LLMJOB_AGENTS={} pip install .`",
                triple(platform)
            ))),
    }
}

/// Uses the copy that is already in `folder`, or else uploads one.
async fn place(shell: &mut Shell, file: &Path, folder: &str, name: &str) -> Result<AgentProbe> {
    let path = format!("{folder}/{name}");
    let mark = quote(&format!("{path}{IN_USE_SUFFIX}"));
    shell.run(&format!("touch {mark}")).await?;
    if let runs @ AgentProbe::Runs { .. } = greet(shell, &quote(&path)).await? {
        return Ok(runs);
    }

    let upload = shell.upload(file, &path).await?;
    let probe = if upload.success {
        greet(shell, &quote(&path)).await?
    } else {
        AgentProbe::Unusable { why: upload.output }
    };
    if matches!(probe, AgentProbe::Unusable { .. }) {
        shell.run(&format!("rm -f {} {mark}", quote(&path))).await?;
    }
    Ok(probe)
}

/// Runs a candidate, and finds its full path if it speaks our protocol.
async fn greet(shell: &mut Shell, word: &str) -> Result<AgentProbe> {
    let hello = Role::Hello.arguments().join(" ");
    let ScriptResult { success, output } = shell
        .run(&format!("{word} {hello} && command -v {word}"))
        .await?;
    if !success {
        return Ok(AgentProbe::Unusable { why: output });
    }

    Ok(match output.lines().rev().collect::<Vec<_>>()[..] {
        [path, greeting, ..] if greeting == types::greeting() => {
            AgentProbe::Runs { path: path.into() }
        }
        _ => AgentProbe::Unusable {
            why: format!(
                "it does not speak protocol {PROTOCOL}: {}",
                output.lines().next().unwrap_or_default()
            ),
        },
    })
}

/// The files on this machine that may run on `platform`, as `uname -sm` prints it.
fn builds_for(platform: &str) -> Vec<PathBuf> {
    let Ok(executable) = role::executable() else {
        return Vec::new();
    };
    // macOS names the link that was run, and an archive's agents lie beside the file itself.
    let executable = executable.canonicalize().unwrap_or(executable);
    let beside = executable.with_file_name(format!("llmjob-{}", triple(platform)));
    let own = (triple(platform) == own_triple()).then_some(executable);
    own.into_iter()
        .chain(beside.exists().then_some(beside))
        .collect()
}

fn triple(platform: &str) -> String {
    let (system, machine) = platform.split_once(' ').unwrap_or(("Linux", platform));
    let system = if matches!(system, "Darwin" | "macos") {
        "apple-darwin"
    } else {
        "unknown-linux-gnu"
    };
    format!("{}-{system}", machine.replace("arm64", "aarch64"))
}

fn own_triple() -> String {
    triple(&format!(
        "{} {}",
        std::env::consts::OS,
        std::env::consts::ARCH
    ))
}

async fn fingerprint(file: &Path) -> Result<String> {
    let file = file.to_owned();
    os::blocking(move || Ok(store::Digest::of_file(&file)?.hex()[..16].to_owned())).await
}
