//! Before 0.30, Ollama cannot read a model's chat template. It takes a template of its own that is much like it, or else
//! gives the model the bare prompt, without a word.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::private;
use crate::engine::EngineClient;
use crate::error::{Context, Result};
use crate::os::files;
use crate::store::modelfile::BARE_PROMPT;
use crate::store::{Digest, FileKind, Outline, gguf, registry};
use crate::types::Isolation;

pub(super) const LOST: &str =
    "its chat template would be lost, since that version reads no Jinja and has none like it";
const REHEARSAL_TIMEOUT: Duration = Duration::from_secs(60);
const NAME: &str = "rehearsal";
/// For these it has code in place of a template.
const WITH_BUILT_IN_FORMAT: [&str; 2] = ["gptoss", "gpt-oss"];

/// The template that Ollama must find a match for, if the model brings none in Ollama's own form.
pub(super) fn to_match(model: &Outline) -> Option<&str> {
    let is_provided = model.has(FileKind::Template)
        || WITH_BUILT_IN_FORMAT.contains(&model.shape.architecture.as_str());
    model
        .chat_template
        .as_deref()
        .filter(|_| !is_provided && !model.shape.embeds)
}

/// Whether a model that has been created got no template.
pub(super) async fn is_lost(client: &EngineClient, name: &str) -> Result<bool> {
    let shown = client
        .post("/api/show", &json!({ "model": name }))
        .await?
        .json();
    let has_renderer = shown["modelfile"]
        .as_str()
        .is_some_and(|lines| lines.contains("\nRENDERER "));
    Ok(shown["template"] == BARE_PROMPT && !has_renderer)
}

/// Has the program import a file that holds only the template. If it cannot be asked, the job will find out.
pub(super) async fn would_be_lost(program: &Path, model: &Outline) -> bool {
    // A model from Ollama's registry may name a renderer instead.
    let Some(template) = to_match(model).filter(|_| !model.has(FileKind::Config)) else {
        return false;
    };
    let file = gguf::with_only_template(&model.shape.architecture, template);
    let answer = tokio::time::timeout(REHEARSAL_TIMEOUT, rehearse(program, &file)).await;
    answer == Ok(Ok(true))
}

async fn rehearse(program: &Path, file: &[u8]) -> Result<bool> {
    let folder = files::socket_folder()?;
    let digest = Digest::of(file);
    let blob = registry::blob(&private::models_in(folder.path()), digest);
    files::private_folder(blob.parent().context("a blob has no folder")?)?;
    files::replace(&blob, file, files::PRIVATE)?;
    private::briefly(
        program,
        folder.path(),
        Isolation::Preferred,
        async |client| {
            let request = json!({ "model": NAME, "files": { "0.gguf": digest }, "stream": false });
            client.post("/api/create", &request).await?.success()?;
            is_lost(&client, NAME).await
        },
    )
    .await
}
