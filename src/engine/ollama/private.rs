//! An Ollama that keeps everything in one folder, for as long as one job or one task needs it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::engine::process::{EngineProcess, Wiring};
use crate::engine::{EngineClient, Invocation, ListensOn};
use crate::error::{Error, Result};
use crate::gpu;
use crate::os::files;
use crate::os::sockets::Address;
use crate::types::Isolation;

pub(super) fn invocation(program: &str, folder: &Path, listen: &Address) -> Invocation {
    let mut server = Invocation::of(program);
    server.arg("serve").env("OLLAMA_HOST", listen);
    server
        .env("OLLAMA_MODELS", models_in(folder).display())
        .env("HOME", folder.display());
    server.env("OLLAMA_NOPRUNE", 1).env("OLLAMA_NO_CLOUD", 1);
    // Vulkan would show it the GPUs that it has not been given.
    server.env("OLLAMA_VULKAN", 0);
    // Ollama reaches its runners over HTTP, and has no other business on the network.
    server.env("NO_PROXY", "*");
    server
}

pub(super) fn models_in(folder: &Path) -> PathBuf {
    folder.join("models")
}

/// Starts one that is given no GPU, does some work with it, and stops it.
pub(super) async fn briefly<T, Work: Future<Output = Result<T>>>(
    program: &Path,
    folder: &Path,
    isolation: Isolation,
    work: impl FnOnce(EngineClient) -> Work,
) -> Result<T> {
    let sockets = files::socket_folder()?;
    let wiring = Wiring::choose(ListensOn::Port, isolation, sockets.path()).await?;
    let mut invocation = invocation(&program.to_string_lossy(), folder, &wiring.listen);
    invocation
        .env("TMPDIR", folder.display())
        .env("CUDA_VISIBLE_DEVICES", -1);
    let panic = Arc::new(OnceLock::new());
    let noted = panic.clone();
    let note_panic = move |line: String| {
        if line.starts_with("panic:") {
            noted.get_or_init(|| line);
        }
    };
    let mut server = EngineProcess::start(&invocation, &gpu::SELECTORS, &wiring, note_panic)?;
    let client = EngineClient::new(wiring);
    let work = async {
        client.wait_for("/").await?;
        work(client).await
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        error = server.exited() => Err(error),
    };
    server.stop().await;
    match panic.get() {
        Some(line) if outcome.is_err() => Err(Error::new("Ollama has crashed").because(line)),
        _ => outcome,
    }
}
