//! Hugging Face repositories: listing one, and the addresses of its files.

use reqwest::Url;
use serde::Deserialize;

use super::choice::{FileChoice, base_name};
use super::web::{self, Web};
use super::{FileKind, Provenance, Remote};
use crate::error::{Context, Result};

const MAX_PAGES: usize = 50;

#[derive(Deserialize)]
struct HubEntry {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LfsPointer>,
}

#[derive(Deserialize)]
struct LfsPointer {
    oid: String,
}

pub(super) struct Repository {
    /// What a file's path follows in its URL.
    base: String,
    entries: Vec<HubEntry>,
}

impl Repository {
    pub async fn list(web: &Web, repo: &str, revision: Option<&str>) -> Result<Self> {
        let hub = web.origins.hub();
        let revision = revision.unwrap_or("main").replace('/', "%2F");
        let mut entries: Vec<HubEntry> = Vec::new();
        let mut query = Some("recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let Some(page) = query else { break };
            let response = web
                .get(
                    &format!("{hub}/api/models/{repo}/tree/{revision}?{page}"),
                    &[],
                )
                .await?;
            query = next_query(web::text(response.headers(), "link"), response.url());
            entries.extend(web::json::<Vec<HubEntry>>(response).await?);
        }
        Ok(Self {
            base: format!("{hub}/{repo}/resolve/{revision}"),
            entries,
        })
    }

    /// The commit that a revision is at, and who may read it.
    pub async fn provenance(web: &Web, repo: &str, revision: Option<&str>) -> Provenance {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            #[serde(default)]
            private: bool,
        }
        let revision = revision.unwrap_or("main").replace('/', "%2F");
        let url = format!(
            "{}/api/models/{repo}/revision/{revision}",
            web.origins.hub()
        );
        let described = async { web::json::<Revision>(web.get(&url, &[]).await?).await };
        match described.await {
            Ok(revision) => Provenance {
                revision: Some(revision.sha),
                is_private: revision.private,
                ..Provenance::default()
            },
            // Some mirrors do not tell. What they give without a token is public.
            Err(_) => Provenance {
                is_private: web.origins.has_token(),
                ..Provenance::default()
            },
        }
    }

    pub fn paths(&self) -> Vec<String> {
        self.entries
            .iter()
            .map(|entry| entry.path.clone())
            .collect()
    }

    pub fn files(&self, choice: FileChoice) -> Result<Vec<Remote>> {
        let remote = |(role, path): (FileKind, String)| {
            let entry = self
                .entries
                .iter()
                .find(|entry| entry.path == path)
                .context(format!("{path} is missing"))?;
            let keeps_folders = matches!(role, FileKind::Unconverted | FileKind::Safetensors);
            Ok(Remote {
                role,
                url: format!("{}/{path}", self.base),
                size: entry.size,
                digest: entry
                    .lfs
                    .as_ref()
                    .and_then(|pointer| pointer.oid.parse().ok()),
                name: if keeps_folders {
                    path
                } else {
                    base_name(&path).into()
                },
            })
        };
        choice.into_iter().map(remote).collect()
    }
}

/// Only the query is taken from the link: a mirror passes on the hub's own address, which may be out of reach.
fn next_query(links: &str, page: &Url) -> Option<String> {
    let next = links
        .split(',')
        .find(|link| link.contains("rel=\"next\""))?;
    let (address, _) = next.split_once('<')?.1.split_once('>')?;
    page.join(address).ok()?.query().map(String::from)
}
