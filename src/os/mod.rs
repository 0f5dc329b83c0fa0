//! What every role needs from the operating system.

pub(crate) mod archive;
pub(crate) mod cgroup;
pub(crate) mod clock;
pub(crate) mod cluster_node;
pub(crate) mod disk;
pub(crate) mod draft;
pub(crate) mod files;
pub(crate) mod interface;
pub(crate) mod log_writer;
pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod owner;
pub(crate) mod process;
pub(crate) mod process_tree;
pub(crate) mod read_ahead;
pub(crate) mod readers;
pub(crate) mod role;
pub(crate) mod signals;
pub(crate) mod sockets;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Context, Result};

/// `bytes` random bytes from the operating system, as hex.
pub(crate) fn random_hex(bytes: usize) -> Result<String> {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).context("cannot get random bytes")?;
    Ok(hex::encode(buffer))
}

pub(crate) fn hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// An environment variable, where empty means unset.
pub(crate) fn var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The first folder on `PATH` that holds `program`, or `program` itself if it is a path.
pub(crate) fn which(program: &str) -> Option<std::path::PathBuf> {
    let runnable = |path: &std::path::PathBuf| {
        path.is_file() && rustix::fs::access(path.as_path(), rustix::fs::Access::EXEC_OK).is_ok()
    };
    let found = if program.contains('/') {
        Some(program.into()).filter(runnable)
    } else {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(runnable)
    };
    std::path::absolute(found?).ok()
}

/// Raises the limit on open files, which is usually 1024, and returns how many of them connections may take.
pub(crate) fn spare_descriptors() -> usize {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum
        .unwrap_or(u64::MAX)
        .min(if cfg!(target_os = "macos") {
            10_240
        } else {
            65_536
        });
    if current.is_some_and(|current| current < wanted) {
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                maximum,
            },
        )
        .ok();
    }
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(wanted) as usize;
    // The rest are for saving state, running commands and refusing connections.
    limit - (limit / 2).min(256)
}

/// One thread is enough to forward tokens, and saves the hand-offs between several.
pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the async runtime")
}

/// Runs file work off the runtime's only thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .context("a background task failed")?
}

/// Locks data that stays valid even if another holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
