//! Finding a model's files on the network, and bringing them into the store.

use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};

use super::partial::{self, Partial};
use super::web::{self, Web};
use super::{
    Blob, Digest, FileKind, Progress, Reference, Reporter, Shape, Store, Stored, elsewhere, gguf,
    hub, registry,
};
use crate::error::{Context, Error, Hint, Result};
use crate::os;

const PARALLEL_RANGES: usize = 4;
const ATTEMPTS: u32 = 4;
const REPORT_EVERY: Duration = Duration::from_millis(250);
const BROKE_OFF: &str = "the download broke off";
const RESUME_HINT: &str = "run the command again; the download will resume";

/// A file that can be downloaded. The hub publishes no SHA-256 for small ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remote {
    pub role: FileKind,
    pub name: String,
    pub url: String,
    pub size: u64,
    pub digest: Option<Digest>,
}

/// A model that can be downloaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub reference: Reference,
    pub files: Vec<Remote>,
    pub shape: Shape,
}

impl Source {
    pub fn size(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |sum, file| sum.saturating_add(file.size))
    }
}

impl Store {
    /// Looks a model up, and reads its header without downloading the rest.
    pub async fn resolve(&self, reference: &Reference) -> Result<Source> {
        let files = async |web: &Web| match reference {
            Reference::Path(path) => Err(super::no_such_file(path, &os::hostname())),
            Reference::Hub {
                repo,
                revision,
                quant,
            } => hub::files(web, repo, revision.as_deref(), quant.as_deref()).await,
            Reference::Ollama {
                namespace,
                model,
                tag,
            } => registry::files(web, namespace, model, tag).await,
        };
        let look_up = async {
            let web = self.web()?;
            let source = Source {
                reference: reference.clone(),
                files: files(&web).await?,
                shape: Shape::default(),
            };
            Ok::<_, Error>(Source {
                shape: read_shape(&web, &source).await?,
                ..source
            })
        };
        look_up.await.context(format!("cannot get {reference}"))
    }

    pub async fn pull(&self, source: &Source, report: Reporter<'_>) -> Result<Stored> {
        let pull = async {
            let web = self.web()?;
            let mut pieces = Vec::new();
            for file in &source.files {
                let digest = match file.digest {
                    Some(digest) => digest,
                    None => self.fetch(&web, file, report).await?,
                };
                pieces.push(Blob {
                    role: file.role,
                    name: file.name.clone(),
                    size: file.size,
                    digest,
                });
            }
            self.record(&source.reference, pieces)?;
            let mut needed = Vec::new();
            for file in &source.files {
                if file.digest.is_some() && !self.find_in_place(file).await? {
                    needed.push(file);
                }
            }
            // An interrupted download has reserved its space already.
            let fresh = needed
                .iter()
                .filter(|file| file.digest.is_none_or(|digest| !self.has_begun(digest)));
            self.check_room(fresh.fold(0, |sum, file| file.size.saturating_add(sum)))?;
            for file in needed {
                self.fetch(&web, file, report).await?;
            }
            self.landed(&source.reference)
        };
        pull.await
            .context(format!("cannot download {}", source.reference))
    }

    fn has_begun(&self, digest: Digest) -> bool {
        os::files::entries(&self.root.join("partial"))
            .iter()
            .any(|path| os::files::name(path).starts_with(&digest.hex()))
    }

    /// Whether the store has this file, or can link to a copy that is already on the machine.
    async fn find_in_place(&self, file: &Remote) -> Result<bool> {
        let store = self.clone();
        let file = file.clone();
        os::blocking(move || match file.digest {
            Some(digest) if store.holds(digest, file.size) => Ok(true),
            Some(digest) => match elsewhere::twin(&file, &store.model_dirs) {
                Some(twin) => store
                    .folder("sha256")
                    .and_then(|_| super::link(&twin, &store.blob(digest)))
                    .map(|()| true),
                None => Ok(false),
            },
            None => Ok(false),
        })
        .await
    }

    /// Downloads one file into the store, and returns its digest.
    pub async fn fetch(&self, web: &Web, file: &Remote, report: Reporter<'_>) -> Result<Digest> {
        if let Some(digest) = file.digest.filter(|digest| self.holds(*digest, file.size)) {
            return Ok(digest);
        }
        let partial = Partial::open(
            self,
            file.digest.unwrap_or_else(|| Digest::of(&file.url)),
            file.size,
        )?;
        let tell = || {
            report(Progress {
                what: format!("downloading {}", file.name),
                bytes: Some(partial.progress()),
            });
        };
        let keep_telling = async {
            loop {
                tell();
                tokio::time::sleep(REPORT_EVERY).await;
            }
        };
        tokio::select! {
            outcome = transfer(web, &file.url, &partial) => outcome?,
            () = keep_telling => {}
        }
        tell();
        partial.land(self, file.digest).await
    }
}

async fn get_range(web: &Web, url: &str, range: &Range<u64>) -> Result<reqwest::Response> {
    web.get(
        url,
        &[(
            "range",
            &format!("bytes={}-{}", range.start, range.end.saturating_sub(1)),
        )],
    )
    .await
}

async fn transfer(web: &Web, url: &str, partial: &Partial) -> Result<()> {
    let Some(first) = partial.missing.first() else {
        return Ok(());
    };
    let response = get_range(web, url, first).await?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        // The server ignores ranges, and is sending the whole file.
        let mut body = web::reader(response);
        for chunk in partial::chunks(partial.progress().1) {
            partial
                .fill(chunk, &mut body)
                .await?
                .context(BROKE_OFF)
                .hint("run the command again")?;
        }
        return Ok(());
    }
    let mut opened = Some(response);
    let chunks: Vec<_> = partial
        .missing
        .iter()
        .map(|chunk| fetch_chunk(web, url, partial, chunk, opened.take()))
        .collect();
    futures_util::stream::iter(chunks)
        .buffer_unordered(PARALLEL_RANGES)
        .try_collect()
        .await
}

async fn fetch_chunk(
    web: &Web,
    url: &str,
    partial: &Partial,
    chunk: &Range<u64>,
    mut opened: Option<reqwest::Response>,
) -> Result<()> {
    let mut attempt = 1;
    loop {
        let response = match opened.take() {
            Some(response) => response,
            None => get_range(web, url, chunk).await?,
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(Error::new("the server stopped honouring ranges").with_hint(RESUME_HINT));
        }
        match partial
            .fill(chunk.clone(), &mut web::reader(response))
            .await?
        {
            Err(_) if attempt < ATTEMPTS => attempt += 1,
            outcome => return outcome.context(BROKE_OFF).hint(RESUME_HINT),
        }
    }
}

async fn read_shape(web: &Web, source: &Source) -> Result<Shape> {
    let total = source.size();
    if let Some(file) = source
        .files
        .iter()
        .find(|file| file.role == FileKind::Weights)
    {
        let response = get_range(web, &file.url, &(0..file.size.min(gguf::LONGEST_HEADER))).await?;
        let body = tokio_util::io::SyncIoBridge::new(web::reader(response));
        let size = file.size;
        let header = os::blocking(move || gguf::Header::read(body, size))
            .await
            .context(format!("cannot use {}", file.name))?;
        return Ok(Shape::of_gguf(&header, total));
    }
    let config = source
        .files
        .iter()
        .find(|file| file.name == hub::CONFIG)
        .context("it has no config.json");
    let config = config.hint("name a GGUF build of the model")?;
    Ok(Shape::of_config(
        &web::json(web.get(&config.url, &[]).await?).await?,
        total,
    ))
}
