//! Getting models and engines onto a target: by its own network, or else through this machine.

pub(crate) mod calls;
mod client;
mod engines;
mod server;
use std::path::Path;

pub(crate) use self::calls::HostFacts;
use self::calls::StoreRequest;
pub(crate) use self::client::StoreClient;
pub(crate) use self::server::serve;
use crate::engine::convert;
use crate::engine::install::Need;
use crate::error::{Context, Error, Kind, Result};
use crate::os::role::Role;
use crate::os::{self, files};
use crate::rpc::Call;
use crate::store::{
    self, BareWord, Blob, Digest, Outline, Progress, Provenance, Reporter, Source, Stored,
};
use crate::transport::{Command, Host};
use crate::types::{Isolation, Reference, StoreSettings};

/// Where a model can be had.
pub(crate) enum Found {
    Target(Stored),
    /// The target can download it.
    Network(Source),
    /// The target is offline, and this machine has it...
    Here(Stored),
    /// ...or can download it.
    NetworkFromHere(Source),
}

impl Found {
    pub fn outline(&self) -> &Outline {
        match self {
            Self::Target(stored) | Self::Here(stored) => &stored.outline,
            Self::Network(source) | Self::NetworkFromHere(source) => &source.outline,
        }
    }

    pub fn provenance(&self) -> &Provenance {
        match self {
            Self::Target(stored) | Self::Here(stored) => &stored.provenance,
            Self::Network(source) | Self::NetworkFromHere(source) => &source.provenance,
        }
    }

    pub fn comes_through_here(&self) -> bool {
        matches!(self, Self::Here(_) | Self::NetworkFromHere(_))
    }

    /// Whether it is on the target, and needs no download.
    pub fn is_in_place(&self) -> bool {
        matches!(self, Self::Target(_))
    }
}

pub(crate) struct Provisioner<'a> {
    pub target: StoreClient,
    /// This machine's own store, if the target is another machine.
    pub local_settings: Option<StoreSettings>,
    pub may_install: bool,
    pub report: Reporter<'a>,
}

impl<'a> Provisioner<'a> {
    async fn here(&mut self, error: Error) -> Result<Provisioner<'a>> {
        let Some(settings) = &self.local_settings else {
            return Err(error);
        };
        let host = Host::here(None, false).await?;
        let stream = host
            .pipe(Command::new(Role::Store.argv(&host.installed.agent, &[])))
            .await?;
        let target = StoreClient::open(stream, settings, &[]).await?;
        Ok(Provisioner {
            target,
            local_settings: None,
            ..*self
        })
    }

    pub async fn call<C: Call + Into<StoreRequest>>(&mut self, call: C) -> Result<C::Reply> {
        self.target.call(call, self.report).await
    }

    /// Refuses a name that is a path on the target too.
    pub async fn check_names(&mut self, words: &[BareWord]) -> Result<()> {
        for word in words {
            self.call(calls::CheckName(word.clone())).await?;
        }
        Ok(())
    }

    /// A model that is on the target. A copy that was pushed counts only while its original here is the same.
    pub async fn locate(&mut self, reference: &Reference) -> Result<Option<Stored>> {
        let stored: Option<Stored> = self.call(calls::Locate(reference.clone())).await?;
        if let (Reference::Path(path), Some(copy)) = (reference, &stored)
            && copy.path().starts_with(&self.target.host.store)
            && self.local_settings.is_some()
        {
            self.check_pushed_copy(path, copy).await?;
        }
        Ok(stored)
    }

    /// Refuses a copy that is not of the files which `path` means on this machine.
    async fn check_pushed_copy(&mut self, path: &str, copy: &Stored) -> Result<()> {
        let meant = files::expand(path)?;
        let is_only_a_name = !path
            .trim_start_matches("./")
            .trim_end_matches('/')
            .contains('/');
        let original = match &copy.provenance.original {
            _ if meant.exists() => meant,
            Some(original) if is_only_a_name => original.clone(),
            Some(original) if *original != meant && original.exists() => {
                let hint = format!("to serve that copy, name it {}", copy.path().display());
                return Err(pushed_from_elsewhere(path, original).with_hint(hint));
            }
            _ => return Ok(()),
        };
        if !original.exists() {
            return Ok(());
        }
        let shown = original.display();
        let mut here = self
            .here(Error::new("the model is on this machine"))
            .await?;
        let original: Option<Stored> = here
            .call(calls::Locate(Reference::Path(shown.to_string())))
            .await?;
        if let Some(original) = original
            && Some(original.fingerprint()) != copy.provenance.pushed_from
            && !self.is_copy_of(copy, &original).await?
        {
            let problem = format!(
                "{shown} differs from the copy that was pushed to {}",
                self.target.host.hostname
            );
            let hint = format!(
                "push it again with `llmjob models push` and the same --on; or, to serve the copy, name it {}",
                copy.path().display()
            );
            return Err(Error::new(problem).with_hint(hint));
        }
        Ok(())
    }

    /// The same relative path from another folder would replace a copy that may be the only one left.
    async fn check_replaces_no_other(
        &mut self,
        reference: &Reference,
        original: &Path,
    ) -> Result<()> {
        let earlier = self.call(calls::OriginalOf(reference.clone())).await?;
        match earlier.filter(|earlier| earlier != original) {
            Some(earlier) => {
                let hint = format!(
                    "push this one as {}, or first run `llmjob models rm {reference}`",
                    original.display()
                );
                Err(pushed_from_elsewhere(&reference.to_string(), &earlier).with_hint(hint))
            }
            None => Ok(()),
        }
    }

    async fn is_copy_of(&mut self, copy: &Stored, original: &Stored) -> Result<bool> {
        // A path in the store is that of the file itself, on a machine that shares the disk.
        if copy.path() == original.path() {
            return Ok(true);
        }
        let sizes = |model: &Stored| {
            model
                .files
                .iter()
                .filter(|file| file.role.is_gguf())
                .map(|file| file.size)
                .collect::<Vec<_>>()
        };
        if sizes(copy) != sizes(original) {
            return Ok(false);
        }
        if !copy.outline.is_gguf() {
            let original = original.clone();
            (self.report)(Progress::step(format!(
                "hashing {}",
                original.path().display()
            )));
            return Ok(copy.digest() == Some(os::blocking(move || original.hash()).await?));
        }
        let digests = self
            .pieces_of(original)
            .await?
            .into_iter()
            .map(|piece| Some(piece.digest));
        Ok(digests.eq(copy.files.iter().map(|file| file.digest)))
    }

    /// Finds a model and its shape, and downloads no more than its header.
    pub async fn find(&mut self, reference: &Reference) -> Result<Found> {
        if let Some(stored) = self.locate(reference).await? {
            return Ok(Found::Target(stored));
        }
        if let Reference::Path(path) = reference {
            let only_here = self.local_settings.is_some()
                && files::expand(path).is_ok_and(|path| path.exists());
            let error = store::no_such_file(path, &self.target.host.hostname);
            if !only_here {
                return Err(error);
            }
            let hint = format!(
                "it is on this machine: copy it there with `llmjob models push {path}` and the same --on"
            );
            return Err(error.with_hint(hint));
        }
        match self.call(calls::Resolve(reference.clone())).await {
            Err(error) if error.kind() == Kind::Offline => self.find_here(reference, error).await,
            source => source.map(Found::Network),
        }
    }

    /// Finds a model on this machine or its network, to be uploaded. Fails with `otherwise` if this is the target.
    pub async fn find_here(&mut self, reference: &Reference, otherwise: Error) -> Result<Found> {
        let mut here = self.here(otherwise).await?;
        match here.call(calls::Locate(reference.clone())).await? {
            Some(stored) => Ok(Found::Here(stored)),
            None => here
                .call(calls::Resolve(reference.clone()))
                .await
                .map(Found::NetworkFromHere),
        }
    }

    /// Puts a model in the target's store, and converts a download that awaits it.
    pub async fn obtain(&mut self, reference: &Reference, found: Found) -> Result<Stored> {
        let on_this_machine = match found {
            Found::Target(stored) => return self.settled(reference, stored).await,
            Found::Network(source) => match self.call(calls::Pull(source.clone())).await {
                // Some sites let the listing through, and not the files.
                Err(error) if error.kind() == Kind::Offline && self.local_settings.is_some() => {
                    Found::Network(source)
                }
                pulled => return self.settled(reference, pulled?).await,
            },
            Found::Here(stored) => Found::Target(stored),
            Found::NetworkFromHere(source) => {
                match self.call(calls::Adopt(source.clone())).await? {
                    Some(stored) => return self.settled(reference, stored).await,
                    None => Found::Network(source),
                }
            }
        };
        let mut here = self
            .here(Error::new("the model is on this machine already"))
            .await?;
        let stored = Box::pin(here.obtain(reference, on_this_machine)).await?;
        self.push(reference, &stored).await
    }

    async fn settled(&mut self, reference: &Reference, stored: Stored) -> Result<Stored> {
        // Whoever serves a private model converts it, since only they can waive the converter's isolation.
        if self.target.host.login_node
            || stored.provenance.is_private
            || !convert::is_awaited(&stored.outline)
        {
            return Ok(stored);
        }
        self.convert(reference, stored, Isolation::Required).await
    }

    /// Turns safetensors on the target into GGUF. A login node gets only the converter, and leaves the work to the first job.
    pub async fn convert(
        &mut self,
        reference: &Reference,
        stored: Stored,
        isolation: Isolation,
    ) -> Result<Stored> {
        if let Some(converted) = self.call(calls::FindConverted(reference.clone())).await? {
            return Ok(converted);
        }
        let converter = self
            .engine(&Need::converter(self.may_install))
            .await
            .context(format!("cannot convert {reference}"))?;
        if self.target.host.login_node {
            return Ok(stored);
        }
        self.call(calls::Convert {
            reference: reference.clone(),
            converter,
            isolation,
        })
        .await
    }

    /// The files of a model on this machine, each with its digest.
    async fn pieces_of(&mut self, stored: &Stored) -> Result<Vec<Blob>> {
        let mut pieces = Vec::new();
        for store::File {
            role,
            name,
            path,
            size,
            digest,
        } in stored.files.iter().cloned()
        {
            let digest = match digest {
                Some(digest) => digest,
                None => {
                    (self.report)(Progress::step(format!("hashing {name}")));
                    os::blocking(move || Digest::of_file(&path)).await?
                }
            };
            pieces.push(Blob {
                role,
                name,
                size,
                digest,
            });
        }
        Ok(pieces)
    }

    /// Copies a model from this machine. A file of the user's own is known there by the path that it has here.
    pub async fn push(&mut self, reference: &Reference, stored: &Stored) -> Result<Stored> {
        let original = match reference {
            Reference::Path(path) => Some(files::expand(path)?),
            _ => None,
        };
        let reference = reference.once_pushed();
        if let Some(original) = &original {
            self.check_replaces_no_other(&reference, original).await?;
        }
        let provenance = Provenance {
            original,
            pushed_from: Some(stored.fingerprint()),
            ..stored.provenance.clone()
        };
        let pieces = self.pieces_of(stored).await?;
        self.call(calls::BeginPush {
            reference: reference.clone(),
            pieces: pieces.clone(),
            provenance,
        })
        .await?;
        for (piece, file) in pieces.iter().zip(&stored.files) {
            self.target
                .upload(piece, &file.path, self.report)
                .await
                .context(format!("cannot upload {reference}"))?;
        }
        self.call(calls::FinishPush(reference)).await
    }
}

fn pushed_from_elsewhere(path: &str, original: &Path) -> Error {
    Error::new(format!(
        "a model called {path} has been pushed from another folder"
    ))
    .because(format!("it is a copy of {}", original.display()))
}
