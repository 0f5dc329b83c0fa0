//! Bringing a model's files into the store.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use reqwest::{Response, StatusCode};

use super::partial::{self, Partial};
use super::web::{self, Web};
use super::{Blob, Digest, Progress, Remote, Reporter, Source, Store, Stored, elsewhere};
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files, lock};
use crate::types::units::Span;

const PARALLEL_RANGES: usize = 4;
/// A large file is asked for in this many ranges, or in ranges of [`MAX_CHUNKS`] if those are more. Servers count
/// requests, not bytes.
const USUAL_RANGES: usize = 16;
const MAX_CHUNKS: usize = 64;
const ATTEMPTS: u32 = 4;
const REPORT_EVERY: Duration = Duration::from_millis(250);
const BROKE_OFF: &str = "the download broke off";
const RESUME_HINT: &str = "run the command again; the download will resume";

impl Store {
    pub async fn pull(&self, source: &Source, report: Reporter<'_>) -> Result<Stored> {
        let pull = async {
            let web = self.web()?;
            let mode = if source.provenance.is_private {
                files::PRIVATE
            } else {
                files::DEFAULT
            };
            let mut pieces = Vec::new();
            for file in &source.files {
                let digest = match file.digest {
                    Some(digest) => digest,
                    None => self.fetch(&web, file, mode, report).await?,
                };
                pieces.push(file.as_blob(digest));
            }
            self.record(&source.reference, pieces, source.provenance.clone())?;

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
                self.fetch(&web, file, mode, report).await?;
            }
            self.landed(&source.reference)
        };
        pull.await
            .context(format!("cannot download {}", source.reference))
    }

    /// Takes in a model without the network, if this machine has a copy of each of its files.
    pub async fn adopt(&self, source: &Source) -> Result<Option<Stored>> {
        let mut pieces = Vec::new();
        for file in &source.files {
            match file.digest {
                Some(digest) if self.find_in_place(file).await? => {
                    pieces.push(file.as_blob(digest))
                }
                _ => return Ok(None),
            }
        }
        self.record(&source.reference, pieces, source.provenance.clone())?;
        self.landed(&source.reference).map(Some)
    }

    fn has_begun(&self, digest: Digest) -> bool {
        let transfers = files::entries(&self.root.join("partial"));
        transfers
            .iter()
            .any(|path| files::name(path).starts_with(&digest.hex()))
    }

    /// Whether the store has this file, or can link to a copy that is already on the machine.
    async fn find_in_place(&self, file: &Remote) -> Result<bool> {
        let store = self.clone();
        let file = file.clone();
        os::blocking(move || {
            let Some(digest) = file.digest else {
                return Ok(false);
            };
            if store.holds(digest, file.size) {
                return Ok(true);
            }
            let Some(twin) = elsewhere::twin(&file, &store.model_dirs) else {
                return Ok(false);
            };
            store.folder("sha256")?;
            super::link(&twin, &store.blob(digest)).map(|()| true)
        })
        .await
    }

    /// Downloads one file into the store, and returns its digest.
    pub async fn fetch(
        &self,
        web: &Web,
        file: &Remote,
        mode: u32,
        report: Reporter<'_>,
    ) -> Result<Digest> {
        if let Some(digest) = file.digest.filter(|digest| self.holds(*digest, file.size)) {
            return Ok(digest);
        }
        let partial = Partial::open(
            self,
            file.digest.unwrap_or_else(|| Digest::of(&file.url)),
            file.size,
            mode,
        )?;
        let emit = || {
            report(Progress {
                what: format!("downloading {}", file.name),
                bytes: Some(partial.progress()),
            });
        };
        let keep_telling = async {
            let mut was_limited = false;
            loop {
                let limit = web.limited_for();
                if let Some(wait) = limit.filter(|_| !was_limited) {
                    report(Progress::step(format!(
                        "the server limits requests: waiting {}",
                        Span(wait)
                    )));
                }
                was_limited = limit.is_some();
                emit();
                tokio::time::sleep(REPORT_EVERY).await;
            }
        };
        let transfer = Transfer {
            web,
            url: &file.url,
            storage: Mutex::default(),
            partial: &partial,
        };
        tokio::select! {
            outcome = transfer.run() => outcome?,
            () = keep_telling => {}
        }
        emit();
        partial.land(self, file.digest).await
    }
}

impl Remote {
    pub fn as_blob(&self, digest: Digest) -> Blob {
        Blob {
            role: self.role,
            name: self.name.clone(),
            size: self.size,
            digest,
        }
    }
}

struct Transfer<'a> {
    web: &'a Web,
    url: &'a str,
    /// Where `url` last led. The hub limits how often it is asked, and its storage does not.
    storage: Mutex<Option<String>>,
    partial: &'a Partial,
}

impl Transfer<'_> {
    async fn run(&self) -> Result<()> {
        let runs = runs(&self.partial.missing);
        let Some(first) = runs.first() else {
            return Ok(());
        };
        let response = self.get(first).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // The server ignores ranges, and is sending the whole file.
            let mut body = web::reader(response);
            for chunk in partial::chunks(self.partial.progress().1) {
                self.partial
                    .fill(chunk, &mut body)
                    .await?
                    .context(BROKE_OFF)
                    .hint("run the command again")?;
            }
            return Ok(());
        }
        let mut opened = Some(response);
        let fetches: Vec<_> = runs
            .iter()
            .map(|run| self.fetch_run(run, opened.take()))
            .collect();
        futures_util::stream::iter(fetches)
            .buffer_unordered(PARALLEL_RANGES)
            .try_collect()
            .await
    }

    /// Asks for chunks that follow each other.
    async fn get(&self, chunks: &[Range<u64>]) -> Result<Response> {
        let start = chunks.first().map_or(0, |chunk| chunk.start);
        let range = web::range(&(start..chunks.last().map_or(0, |chunk| chunk.end)));
        let headers = [("range", range.as_str())];
        let storage = lock(&self.storage).clone();
        // The storage's address is signed, and expires.
        if let Some(storage) = storage
            && let Ok(response) = self.web.get(&storage, &headers).await
        {
            return Ok(response);
        }
        let response = self.web.get(self.url, &headers).await?;
        *lock(&self.storage) = Some(response.url().to_string()).filter(|url| url != self.url);
        Ok(response)
    }

    async fn fetch_run(
        &self,
        mut chunks: &[Range<u64>],
        mut opened: Option<Response>,
    ) -> Result<()> {
        let mut attempt = 1;
        while !chunks.is_empty() {
            let response = match opened.take() {
                Some(response) => response,
                None => self.get(chunks).await?,
            };
            if response.status() != StatusCode::PARTIAL_CONTENT {
                return Err(
                    Error::new("the server stopped honouring ranges").with_hint(RESUME_HINT)
                );
            }
            let mut body = web::reader(response);
            while let Some((chunk, rest)) = chunks.split_first() {
                match self.partial.fill(chunk.clone(), &mut body).await? {
                    Ok(()) => {
                        chunks = rest;
                        attempt = 1;
                    }
                    Err(_) if attempt < ATTEMPTS => {
                        attempt += 1;
                        break;
                    }
                    broken => return broken.context(BROKE_OFF).hint(RESUME_HINT),
                }
            }
        }
        Ok(())
    }
}

/// Groups chunks that follow each other, for one request each.
fn runs(missing: &[Range<u64>]) -> Vec<&[Range<u64>]> {
    let length = (missing.len() / USUAL_RANGES).clamp(1, MAX_CHUNKS);
    let unbroken = missing.chunk_by(|one, next| one.end == next.start);
    unbroken.flat_map(|chunks| chunks.chunks(length)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_hundred_gigabytes_take_fewer_than_four_hundred_requests_and_a_gap_ends_one() {
        let mut missing: Vec<_> = partial::chunks(400_000_000_000).collect();
        missing.remove(10);
        let runs = runs(&missing);
        assert!(runs.len() < 400, "{}", runs.len());
        assert_eq!((runs[0].len(), runs.concat()), (10, missing.clone()));
    }
}
