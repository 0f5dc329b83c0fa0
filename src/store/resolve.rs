//! Finding a model's files on the network, and reading no more of them than describes it.

use serde::{Deserialize, Serialize};

use super::choice::FileChoice;
use super::documents::{Documents, is_document};
use super::gguf::{self, GgufHeader};
use super::hub::Repository;
use super::web::{self, Web};
use super::{Digest, FileKind, Outline, Provenance, Reference, Store, choice, registry};
use crate::error::{Context, Error, Kind, Result};
use crate::os;

/// Each costs a request, so a repository of nothing but accessories is given up after these.
const MAX_HEADERS: usize = 8;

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
    pub outline: Outline,
    pub provenance: Provenance,
}

impl Store {
    pub async fn resolve(&self, reference: &Reference) -> Result<Source> {
        let look_up = async {
            let web = self.web()?;
            let mut provenance = Provenance::default();
            let (mut files, header) = match reference {
                Reference::Path(path) => return Err(super::no_such_file(path, &os::hostname())),
                Reference::Hub {
                    repo,
                    revision,
                    quant,
                } => {
                    let listed = Repository::list(&web, repo, revision.as_deref()).await;
                    let repository = listed.map_err(|error| self.with_cached_names(error, repo))?;
                    provenance = Repository::provenance(&web, repo, revision.as_deref()).await;
                    choose_by_header(&web, repo, &repository, quant.as_deref()).await?
                }
                Reference::Ollama {
                    namespace,
                    model,
                    tag,
                } => {
                    let listed = registry::files(&web, namespace, model, tag).await;
                    let files = listed
                        .map_err(|error| with_other_readings(error, &web, namespace, model, tag))?;
                    let header = read_header(&web, &files).await?;
                    (files, header)
                }
            };
            let outline = read_outline(&web, &mut files, header.as_ref()).await?;
            Ok(Source {
                reference: reference.clone(),
                files,
                outline,
                provenance,
            })
        };
        look_up.await.context(format!("cannot get {reference}"))
    }

    /// A cache holds only some of a repository's files, so without the hub it can answer only to their exact names.
    fn with_cached_names(&self, error: Error, repo: &str) -> Error {
        let is_of_repo = |reference: &Reference| matches!(reference, Reference::Hub { repo: other, .. } if other == repo);
        let cached = super::elsewhere::in_hub_caches(&self.model_dirs)
            .into_iter()
            .filter(is_of_repo);
        let names: Vec<_> = cached.map(|reference| reference.to_string()).collect();
        if names.is_empty() {
            return error;
        }
        error.rehinted(format!(
            "only the hub can tell which file that name means; its cache here has {}",
            names.join(", ")
        ))
    }
}

/// A bare name is taken for one in Ollama's registry, and may have been meant otherwise.
fn with_other_readings(error: Error, web: &Web, namespace: &str, model: &str, tag: &str) -> Error {
    let is_bare = namespace == "library";
    let written = if is_bare {
        model.to_owned()
    } else {
        format!("{namespace}/{model}")
    };

    if !is_bare {
        let quant = if tag == "latest" {
            String::new()
        } else {
            format!(":{tag}")
        };
        return error.rehinted(format!(
            "for a repository on Hugging Face, write hf:{written}{quant}"
        ));
    }
    if error.kind() == Kind::Offline && web.origins.has_hub_mirror() {
        return error.rehinted("HF_ENDPOINT mirrors only Hugging Face: name a copy of the model there, as hf:OWNER/REPO");
    }
    error
}

/// A name may mislead, so a file is a model only if its header says so. An adapter is taken only where no model is.
async fn choose_by_header(
    web: &Web,
    repo: &str,
    repository: &Repository,
    quant: Option<&str>,
) -> Result<(Vec<Remote>, Option<GgufHeader>)> {
    let mut paths = repository.paths();
    let mut adapter = None;
    let mut choices = choice::choose(repo, &paths, quant)?
        .into_iter()
        .take(MAX_HEADERS);
    while let Some(choice) = choices.next() {
        let chosen = first_path(&choice);
        paths.retain(|path| *path != chosen);
        let files = repository.files(choice)?;
        match read_header(web, &files).await? {
            Some(header) if header.accessory().is_some() => {}
            Some(header) if header.is_adapter() => {
                adapter = adapter.or(Some((files, Some(header))))
            }
            None if adapter.is_some() => break,
            header => {
                let is_rival =
                    |other: &FileChoice| choice::is_rival(repo, &chosen, &first_path(other), quant);
                let rivals = choices.filter(is_rival).collect();
                check_no_model_among(web, repository, &chosen, rivals).await?;
                return Ok((files, header));
            }
        }
    }
    adapter.ok_or_else(|| choice::nothing_to_choose(&paths, quant))
}

fn first_path(choice: &FileChoice) -> String {
    choice
        .first()
        .map(|(_, path)| path.clone())
        .unwrap_or_default()
}

async fn check_no_model_among(
    web: &Web,
    repository: &Repository,
    chosen: &str,
    rivals: Vec<FileChoice>,
) -> Result<()> {
    for rival in rivals {
        let other = first_path(&rival);
        let header = read_header(web, &repository.files(rival)?).await?;
        if header.is_some_and(|header| header.accessory().is_none() && !header.is_adapter()) {
            return Err(
                Error::new(format!("that name fits both {chosen} and {other}")).with_hint(format!(
                    "end it with the file that you mean, as in :{other}"
                )),
            );
        }
    }
    Ok(())
}

/// `None` for safetensors.
async fn read_header(web: &Web, files: &[Remote]) -> Result<Option<GgufHeader>> {
    let Some(file) = files.iter().find(|file| file.role == FileKind::Weights) else {
        return Ok(None);
    };
    let size = file.size;
    let range = web::range(&(0..size.min(gguf::MAX_HEADER_LENGTH)));
    let response = web.get(&file.url, &[("range", &range)]).await?;
    let body = tokio_util::io::SyncIoBridge::new(web::reader(response));
    os::blocking(move || GgufHeader::read(body, size))
        .await
        .context(format!("cannot use {}", file.name))
        .map(Some)
}

/// Drops the files that turn out to be no part of the model.
async fn read_outline(
    web: &Web,
    files: &mut Vec<Remote>,
    header: Option<&GgufHeader>,
) -> Result<Outline> {
    let mut documents = Vec::new();
    for file in files
        .iter()
        .filter(|file| is_document(file.role, &file.name))
    {
        documents.push((
            file.name.clone(),
            web::document(web.get(&file.url, &[]).await?).await?,
        ));
    }
    let documents = Documents::from_iter(documents);
    let is_used = documents.usage();
    files.retain(|file| is_used(&file.name));

    let names = files
        .iter()
        .map(|file| (file.role, file.name.clone()))
        .collect();
    let size = files
        .iter()
        .fold(0, |sum, file| file.size.saturating_add(sum));
    Outline::of(names, header, &documents, size)
}
