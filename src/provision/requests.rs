//! Store requests: work on a target's store and engines, done there by the agent's binary before any GPU is charged.
//!
//! They travel as lines of JSON over that process's stdio, so they work over anything that can run a command.

use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};

use crate::engine::Engine;
use crate::engine::install::{Build, Need, Program, Release};
use crate::error::{Context, Error, Kind, Result};
use crate::gpu::Inventory;
use crate::os::sockets::{self, Stream};
use crate::store::upkeep::{ModelUse, Reservation};
use crate::store::{BareWord, Blob, Progress, Provenance, Reporter, Source, Stored};
use crate::text;
use crate::types::{Isolation, Reference, StoreSettings, Vendor};

/// Each is followed by the type of its answer.
#[derive(Serialize, Deserialize)]
pub(crate) enum StoreRequest {
    /// [`Site`]. It comes first, and opens the store.
    Survey {
        settings: StoreSettings,
        gpu_ids: Vec<String>,
    },
    /// `Option<Stored>`
    Locate(Reference),
    /// `()`, unless the word is a path there.
    CheckName(BareWord),
    /// `Digest`
    Hash(Stored),
    /// `String`: its stamp.
    Stamp(Stored),
    /// `Source`
    Resolve(Reference),
    /// `Stored`
    Pull(Source),
    /// `Option<Stored>`: the model, if each of its files is on the machine already.
    Adopt(Source),
    /// `Option<Stored>`: what these safetensors have been converted to.
    Converted(Reference),
    /// `Stored`
    Convert {
        reference: Reference,
        converter: PathBuf,
        isolation: Isolation,
    },
    /// `()`. The pieces' bytes follow by [`StoreRequest::Receive`].
    Record {
        reference: Reference,
        pieces: Vec<Blob>,
        provenance: Provenance,
    },
    /// `Stored`, once every piece is there.
    Landed(Reference),
    /// The missing byte ranges; and, once those have been sent raw, `()`.
    Receive { piece: Blob, is_private: bool },
    /// `Search`
    FindEngine(Need),
    /// `Option<String>`: what keeps the program from meeting the need.
    Examine(Program, Need),
    /// `Option<PathBuf>`: a program by its name or path.
    FindProgram(String),
    /// `Option<Version>`
    VersionAt(Engine, PathBuf),
    /// `Vec<Blob>`
    FetchArchives(Release),
    /// `Program`
    Install(Build, Vec<Blob>),
    /// `Vec<Listing>`
    List(Vec<ModelUse>),
    /// `Removed`
    Remove(Reference, Vec<ModelUse>),
    /// `Removed`
    Prune(Option<Duration>, Vec<ModelUse>),
    /// `()`
    Reserve(Reservation),
    /// `Option<PathBuf>`
    OriginalOf(Reference),
}

/// What a machine is like.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Site {
    pub hostname: String,

    pub store: PathBuf,
    pub user: Option<String>,
    /// In the store, if it can be written to.
    pub free_space: Option<u64>,
    pub gpus: Inventory,
    /// Whose toolkit it has, which on a login node hints at the cluster's GPUs.
    pub gpu_software: Option<Vendor>,
    pub is_store_in_home: bool,
    /// Whether it submits to a cluster, and is not itself in a job.
    pub login_node: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum StoreMessage {
    Progress(Progress),
    Answer(Result<serde_json::Value>),
}

/// The asking end. Dropping it abandons the request under way.
pub(crate) struct StoreClient {
    stream: BufReader<Stream>,
    pub site: Site,
}

fn connection_lost() -> Error {
    Error::new("the connection to the target was lost")
        .of_kind(Kind::Unanswered)
        .with_hint("run the command again; a transfer will resume")
}

impl StoreClient {
    pub async fn begin(
        stream: Stream,
        settings: &StoreSettings,
        gpu_ids: &[String],
    ) -> Result<Self> {
        let mut stream = BufReader::new(stream);
        // If a set-up line has failed there is no reader, and what it printed explains more than the failed write.
        sockets::send(
            &mut stream,
            &StoreRequest::Survey {
                settings: settings.clone(),
                gpu_ids: gpu_ids.into(),
            },
        )
        .await
        .ok();
        let site = answer(&mut stream, &drop).await?;
        Ok(Self { stream, site })
    }

    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        request: StoreRequest,
        report: Reporter<'_>,
    ) -> Result<T> {
        sockets::send(&mut self.stream, &request)
            .await
            .map_err(|error| connection_lost().because(error))?;
        answer(&mut self.stream, report).await
    }

    /// Copies a file of this machine into the far store, or as much as is missing there.
    pub async fn upload(&mut self, piece: &Blob, path: &Path, report: Reporter<'_>) -> Result<()> {
        let unreadable = format!("cannot read {}", path.display());
        let mut file = tokio::fs::File::open(path).await.context(&unreadable)?;
        let mode = file
            .metadata()
            .await
            .context(&unreadable)?
            .permissions()
            .mode();
        // Groups differ between machines, so a file that not everyone may read becomes its owner's alone.
        let request = StoreRequest::Receive {
            piece: piece.clone(),
            is_private: mode & 0o004 == 0,
        };
        let missing: Vec<Range<u64>> = self.ask(request, report).await?;
        let mut done = piece
            .size
            .saturating_sub(missing.iter().map(|chunk| chunk.end - chunk.start).sum());
        let mut buffer = vec![0; 1 << 20];
        'sending: for chunk in missing {
            file.seek(std::io::SeekFrom::Start(chunk.start))
                .await
                .context(&unreadable)?;
            for offset in chunk.clone().step_by(buffer.len()) {
                let length = buffer.len().min((chunk.end - offset) as usize);
                file.read_exact(&mut buffer[..length])
                    .await
                    .context(&unreadable)?;
                if self.stream.write_all(&buffer[..length]).await.is_err() {
                    // The far side has given up, and its answer says why.
                    break 'sending;
                }
                done += length as u64;
                report(Progress {
                    what: format!("uploading {}", piece.name),
                    bytes: Some((done, piece.size)),
                });
            }
        }
        self.stream.flush().await.ok();
        answer(&mut self.stream, report).await
    }
}

/// Any line that is not a message comes from a profile or a set-up line, and matters only if no answer follows.
async fn answer<T: DeserializeOwned>(
    stream: &mut BufReader<Stream>,
    report: Reporter<'_>,
) -> Result<T> {
    let mut noise = String::new();
    while let Ok(Some(line)) = sockets::read_line(stream).await {
        match serde_json::from_str(&line) {
            Ok(StoreMessage::Progress(progress)) => report(progress),
            Ok(StoreMessage::Answer(answer)) => {
                return serde_json::from_value(answer?)
                    .context("cannot understand the target's answer");
            }
            Err(_) => noise = text::last_lines(&format!("{noise}\n{line}"), 10),
        }
    }
    if noise.is_empty() {
        return Err(connection_lost());
    }
    Err(Error::new("cannot prepare the target")
        .because(noise)
        .with_hint("check the profile's `setup` lines"))
}
