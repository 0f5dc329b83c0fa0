//! The calling end of a connection to a store.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use super::calls::{HostFacts, OpenStore, StoreRequest, Upload};
use crate::error::{Context, Error, Kind, Result};
use crate::os::sockets::Stream;
use crate::rpc::{self, Call, Pending};
use crate::store::{Blob, Progress, Reporter};
use crate::types::StoreSettings;

/// Dropping it abandons the call under way.
pub(crate) struct StoreClient {
    rpc: rpc::Client<StoreRequest>,
    pub host: HostFacts,
}

fn lost(stray_lines: &str) -> Error {
    if stray_lines.is_empty() {
        return Error::new("the connection to the target was lost")
            .of_kind(Kind::Unanswered)
            .with_hint("run the command again; a transfer will resume");
    }

    Error::new("cannot prepare the target")
        .because(stray_lines)
        .with_hint("check the profile's `setup` lines")
}

impl StoreClient {
    pub async fn open(
        stream: Stream,
        settings: &StoreSettings,
        gpu_ids: &[String],
    ) -> Result<Self> {
        let mut rpc = rpc::Client::new(stream, lost);
        let open = OpenStore {
            settings: settings.clone(),
            gpu_ids: gpu_ids.into(),
        };
        let host = rpc.call(open, drop).await?;
        Ok(Self { rpc, host })
    }

    pub async fn call<C: Call + Into<StoreRequest>>(
        &mut self,
        call: C,
        report: Reporter<'_>,
    ) -> Result<C::Reply> {
        self.rpc.call(call, report).await
    }

    /// Copies a file of this machine into the store, or as much as is missing there.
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
        let call = Upload {
            piece: piece.clone(),
            is_private: mode & 0o004 == 0,
        };
        let mut upload = Pending::<StoreRequest, _, _>::start(&mut self.rpc, call).await?;
        let Some(missing) = upload.next_part(report).await? else {
            return Ok(());
        };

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
                if upload.stream().write_all(&buffer[..length]).await.is_err() {
                    // The far side has given up, and its reply says why.
                    break 'sending;
                }
                done += length as u64;
                report(Progress {
                    what: format!("uploading {}", piece.name),
                    bytes: Some((done, piece.size)),
                });
            }
        }
        upload.stream().flush().await.ok();
        upload.reply(report).await
    }
}
