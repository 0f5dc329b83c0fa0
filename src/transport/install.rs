//! Getting a binary that can be relay and agent onto a host.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use super::shell::Shell;
use crate::error::{Context, Error, Hint, Result};
use crate::os::role::{self, Role};
use crate::text::{quote, quote_path};
use crate::types::{self, PROTOCOL};
use crate::{os, store};

/// Where llmjob may keep its own files, best first, as shell words. Home can be full, read-only or `noexec`.
pub(crate) const HOME_FOLDERS: &str = r#""${XDG_DATA_HOME:-$HOME/.local/share}/llmjob" ${WORK:+"$WORK/.llmjob"} ${SCRATCH:+"$SCRATCH/.llmjob"}"#;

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
    let (Ok(listing) | Err(listing)) = shell.run(&script).await?;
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
            Ok(agent) => return Ok(Installed { agent, base: first }),
            // An upgrade on this machine alone must not put running jobs out of reach.
            Err(why) if why.contains("llmjob protocol") => {
                tracing::warn!(path, why, "skipping the profile's agent");
            }
            Err(why) => {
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
                Ok(agent) => {
                    return Ok(Installed {
                        agent,
                        base: base.to_string(),
                    });
                }
                Err(problem) => why = problem,
            }
        }
    }
    match greet(shell, "llmjob").await? {
        Ok(agent) => Ok(Installed { agent, base: first }),
        Err(_) => Err(Error::new("no llmjob binary runs on the target").because(why).with_hint(format!(
            "use a release archive, which runs on old clusters; or put a build that runs there beside this executable \
             as llmjob-{}; or run `cargo install --path .` in a checkout there",
            triple(platform)
        ))),
    }
}

/// Uses the copy that is already in `folder`, or else uploads one.
async fn place(
    shell: &mut Shell,
    file: &Path,
    folder: &str,
    name: &str,
) -> Result<Result<String, String>> {
    let path = format!("{folder}/{name}");
    // A build that nobody has used for 60 days has outlived any job that could need it.
    let tidy = format!(
        "touch -c {}; find {} -name 'llmjob-*' -mtime +60 -exec rm -f {{}} +",
        quote(&path),
        quote(folder)
    );
    shell.run(&tidy).await?.ok();
    if let Ok(agent) = greet(shell, &quote(&path)).await? {
        return Ok(Ok(agent));
    }
    if let Err(why) = shell.upload(file, &path).await? {
        return Ok(Err(why));
    }
    let greeting = greet(shell, &quote(&path)).await?;
    if greeting.is_err() {
        shell.run(&format!("rm -f {}", quote(&path))).await?.ok();
    }
    Ok(greeting)
}

/// Runs a candidate, and returns its full path if it speaks our protocol.
async fn greet(shell: &mut Shell, word: &str) -> Result<Result<String, String>> {
    let reply = shell
        .run(&format!(
            "{word} {} && command -v {word}",
            Role::Hello.arguments().join(" ")
        ))
        .await?;
    Ok(
        reply.and_then(|reply| match reply.lines().rev().collect::<Vec<_>>()[..] {
            [path, greeting, ..] if greeting == types::greeting() => Ok(path.to_owned()),
            _ => Err(format!(
                "it does not speak protocol {PROTOCOL}: {}",
                reply.lines().next().unwrap_or_default()
            )),
        }),
    )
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
