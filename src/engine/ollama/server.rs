//! A running Ollama: importing its model, and making up for what its API passes over.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use serde_json::{Map, Value, json};

use super::too_long;
use crate::engine::client::Reply;
use crate::engine::proof::{self, Proof};
use crate::engine::{Client, Invocation, Launch, Load, Placement, Server};
use crate::error::{Context, Error, Result};
use crate::openai::{ApiError, Fields};
use crate::os::files;
use crate::os::sockets::Address;
use crate::store::gguf::Header;
use crate::store::{Digest, FileKind, registry};
use crate::types::slug;

/// The name of the bare weights, from which the model is created.
const SOURCE: &str = "llmjob--source";
/// A change in any of these makes Ollama load the model again.
const LOAD_OPTIONS: [&str; 7] = [
    "num_ctx",
    "num_gpu",
    "num_thread",
    "num_batch",
    "main_gpu",
    "use_mmap",
    "draft_num_predict",
];

pub(super) struct OllamaServer {
    launch: Launch,
    load: Load,
    /// The model's name, if Ollama accepts it, or else one like it.
    name: String,
}

/// An Ollama that keeps everything in `folder`.
pub(super) fn server(program: &str, folder: &Path, listen: &Address) -> Invocation {
    let mut server = Invocation::of(program);
    server.arg("serve").env("OLLAMA_HOST", listen);
    server
        .env("OLLAMA_MODELS", models_in(folder).display())
        .env("HOME", folder.display());
    server.env("OLLAMA_NOPRUNE", 1).env("OLLAMA_NO_CLOUD", 1);
    // Ollama reaches its runners over HTTP, and has no other business on the network.
    server.env("NO_PROXY", "*");
    server
}

pub(super) fn models_in(folder: &Path) -> PathBuf {
    folder.join("models")
}

impl OllamaServer {
    pub fn new(launch: Launch, load: Load) -> Self {
        let parts: Vec<_> = launch.name.split(':').collect();
        let accepted = parts.len() <= 2
            && parts
                .iter()
                .all(|part| slug(part, "._-") == part.to_ascii_lowercase())
            && !matches!(parts.get(1), Some(&("cloud" | "local")));
        let name = if accepted {
            launch.name.clone()
        } else {
            slug(&launch.name, "._-")
        };
        Self { launch, load, name }
    }

    /// Creates the model without copying or touching its files.
    ///
    /// Ollama sets the time of each file that it imports, which fails on another user's. So it gets a sparse copy of
    /// the header, and the real file is linked in afterwards. It checks no digest, so the file need not be hashed.
    async fn import(&self, client: &Client) -> Result<()> {
        let root = models_in(&self.launch.folder);
        let ggufs = self
            .load
            .model
            .files
            .iter()
            .filter(|file| matches!(file.role, FileKind::Weights | FileKind::Projector));
        let ggufs: Vec<_> = ggufs
            .map(|file| (file, Digest::of(file.path.as_os_str().as_encoded_bytes())))
            .collect();
        ggufs.iter().try_for_each(|(file, digest)| {
            copy_header(&file.path, &registry::blob(&root, *digest))
        })?;
        let mut request = self.recipe()?;
        let needs_template = request["template"].is_null() && request["renderer"].is_null();
        let manifest = if needs_template
            && self
                .version(client)
                .await
                .is_some_and(|version| lacks_jinja(&version))
        {
            // Only an import of files finds a template of Ollama's own that is like the file's.
            let named = ggufs
                .iter()
                .enumerate()
                .map(|(index, (_, digest))| (format!("{index}.gguf"), json!(digest)));
            request["files"] = named.collect();
            None
        } else {
            // Newer releases rewrite files that they import, which would fill the disk with the copy's zeros.
            request["from"] = SOURCE.into();
            Some(registry::describe(&root, SOURCE, &ggufs)?)
        };
        client
            .post("/api/create", &request)
            .await?
            .success()
            .context("Ollama cannot import the model")?;
        manifest.map(fs::remove_file);
        ggufs.iter().try_for_each(|(file, digest)| {
            let blob = registry::blob(&root, *digest);
            let linked =
                fs::remove_file(&blob).and_then(|()| std::os::unix::fs::symlink(&file.path, &blob));
            linked.context(format!("cannot write {}", blob.display()))
        })
    }

    /// What a model from Ollama's registry brings beside its weights, and our own settings.
    fn recipe(&self) -> Result<Value> {
        let text = |role| {
            let read = |path: &Path| {
                fs::read_to_string(path).context(format!("cannot read {}", path.display()))
            };
            self.load
                .model
                .file(role)
                .map(|file| read(&file.path))
                .transpose()
        };
        let object = |role| {
            text(role).map(|text| {
                serde_json::from_str::<Map<_, _>>(&text.unwrap_or_default()).unwrap_or_default()
            })
        };
        let mut parameters = object(FileKind::Parameters)?;
        parameters.insert("num_ctx".into(), self.load.context.into());
        parameters.insert("num_thread".into(), self.launch.threads.into());
        if self.launch.gpus == 0 {
            parameters.insert("num_gpu".into(), 0.into());
        }
        let config = object(FileKind::Config)?;
        Ok(json!({
            "model": self.name, "stream": false, "parameters": parameters,
            "template": text(FileKind::Template)?, "system": text(FileKind::System)?,
            "renderer": config.get("renderer"), "parser": config.get("parser"),
        }))
    }
}

const RUNNER_DEATHS: [&str; 2] = [
    "runner has unexpectedly stopped",
    "runner process has terminated",
];

/// Whether a release is one before 0.30, which cannot use a GGUF's own chat template. A build from source says 0.0.0.
fn lacks_jinja(version: &str) -> bool {
    let minor = version
        .strip_prefix("0.")
        .and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    minor.is_some_and(|minor| (1..30).contains(&minor))
}

/// A client must not unload the model, or have it loaded again in another size.
fn confine_native(fields: &mut Fields) {
    for name in ["keep_alive", "shift"] {
        fields.remove(name);
    }
    if let Some(mut options) = fields.get::<Map<String, Value>>("options") {
        options.retain(|name, _| !LOAD_OPTIONS.contains(&name.as_str()));
        fields.set("options", &options);
    }
    fields.set("truncate", &fields.get("truncate").unwrap_or(false));
}

/// Makes up for the parts of OpenAI's API that Ollama passes over in silence.
fn adapt(fields: &mut Fields, path: &str, context: u32) -> Result<(), ApiError> {
    if fields.get::<u64>("n") > Some(1) {
        return Err(ApiError::invalid(
            "Ollama gives one choice: send the request n times, or use --engine llamacpp",
        ));
    }
    if path.ends_with("/completions") {
        // With no limit Ollama forgets the start of the context and writes on, for ten times its length.
        let limit = fields
            .get::<u64>("max_completion_tokens")
            .or_else(|| fields.get("max_tokens"));
        fields.set("max_tokens", &limit.unwrap_or(u64::MAX).min(context.into()));
    }
    Ok(())
}

fn copy_header(model: &Path, copy: &Path) -> Result<()> {
    let length = Header::of_file(model)?.data_start;
    copy.parent().map(files::private_folder).transpose()?;
    let write = || {
        // After a restart this is the link to the real file, which must not be written through.
        fs::remove_file(copy).ok();
        let source = fs::File::open(model)?;
        let mut copy = fs::File::create_new(copy)?;
        let size = source.metadata()?.len();
        std::io::copy(&mut source.take(length), &mut copy)?;
        copy.set_len(size)
    };
    write().context(format!("cannot write {}", copy.display()))
}

#[async_trait]
impl Server for OllamaServer {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let mut invocation = server(&self.launch.program, &self.launch.folder, listen);
        invocation
            .env("OLLAMA_CONTEXT_LENGTH", self.load.context)
            .env("OLLAMA_NUM_PARALLEL", self.load.parallel);
        invocation
            .env("OLLAMA_KEEP_ALIVE", -1)
            .env("OLLAMA_LOAD_TIMEOUT", "1h");
        Ok(invocation)
    }

    fn note(&self, line: &str) -> bool {
        !(line.starts_with("[GIN]") && line.contains("| 200 |"))
    }

    async fn load(&self, client: &Client) -> Result<Proof> {
        client.wait_for("/").await?;
        self.import(client).await?;
        proof::of(client, &self.name, self.load.model.shape.embeds).await
    }

    async fn version(&self, client: &Client) -> Option<String> {
        Some(
            client.get("/api/version").await.ok()?.json()["version"]
                .as_str()?
                .into(),
        )
    }

    async fn placement(&self, client: &Client) -> Result<Placement> {
        let running = client.get("/api/ps").await?.success()?.json();
        let bytes = |field: &str| running["models"][0][field].as_u64();
        Ok(match (bytes("size"), bytes("size_vram").unwrap_or(0)) {
            (None, _) => Placement::Unloaded,
            (Some(_), 0) => Placement::Cpu("Ollama put none of the model on the GPU".into()),
            (Some(size), on_gpu) if on_gpu >= size => Placement::Gpu,
            (Some(size), on_gpu) => Placement::Cpu(format!(
                "Ollama put {}% of the model on the GPU",
                on_gpu.saturating_mul(100) / size
            )),
        })
    }

    async fn forward(
        &self,
        client: &Client,
        mut request: Request<Bytes>,
    ) -> Result<Response<Body>> {
        if let Ok(mut fields) = Fields::parse(request.body()) {
            fields.set("model", &self.name);
            let path = request.uri().path();
            let context = self.load.context;
            if path.starts_with("/api/") {
                confine_native(&mut fields);
            } else if let Err(refusal) = adapt(&mut fields, path, context) {
                return Ok(refusal.into_response());
            } else if too_long::would_be_cut(client, path, &fields, context).await? {
                return Ok(ApiError::too_long(context).into_response());
            }
            *request.body_mut() = fields.to_bytes();
        }
        let response = client.send(request).await?;
        if response.status() != StatusCode::INTERNAL_SERVER_ERROR {
            return Ok(response.map(Body::new));
        }
        let headers = response.headers().clone();
        let reply = Reply::of(response).await?;
        // Ollama itself lives on, and starts another runner for the next request.
        if RUNNER_DEATHS
            .iter()
            .any(|words| reply.text().contains(words))
        {
            return Err(Error::new("Ollama's runner has died"));
        }
        Ok((reply.status, headers, reply.body).into_response())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_before_0_30_is_given_files_to_import() {
        assert_eq!(["0.9.6", "0.24.0"].map(lacks_jinja), [true; 2]);
        assert_eq!(
            ["0.30.0-rc1", "1.2.0", "0.0.0", ""].map(lacks_jinja),
            [false; 4]
        );
    }
}
