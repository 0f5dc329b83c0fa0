//! The steps that every batch on a login node takes: sending it a file, starting it, and following it.

use std::path::Path;

use tokio::io::{AsyncReadExt, BufReader};

use super::batch_order::{BatchOrder, BatchProgress};
use super::calls::{FollowBatch, GetStatus, PutBatchFile, StartBatch};
use super::handle::{Control, Route};
use crate::batch::BatchCounts;
use crate::error::{Context, Error, Hint, Result};
use crate::registry::{Pointer, Snapshot};
use crate::rpc::Received;
use crate::supervisor::Assignment;

impl Control {
    pub(super) async fn put_batch_file(&self, path: &Path, file: &str) -> Result<()> {
        let unreadable = format!("cannot read {}", path.display());
        let source = tokio::fs::File::open(path)
            .await
            .context(&unreadable)
            .hint("check the input's path")?;
        let length = source.metadata().await.context(&unreadable)?.len();
        let mut putting = self
            .start(PutBatchFile {
                name: self.name.clone(),
                file: file.into(),
                length,
            })
            .await?;
        let mut contents = BufReader::with_capacity(1 << 20, source.take(length));
        let sent = tokio::io::copy_buf(&mut contents, putting.stream()).await;
        if sent
            .context(format!("cannot send {}", path.display()))
            .hint("run the command again")?
            < length
        {
            return Err(
                Error::new(format!("{} changed while it was sent", path.display()))
                    .with_hint("run the command again"),
            );
        }
        putting.reply(drop).await
    }

    /// Returns once its first job is queued.
    pub(super) async fn start_batch(&self, order: BatchOrder) -> Result<()> {
        if let (Route::LoginNode(pool), Assignment::Serve { desired, .. }) =
            (&self.route, &order.assignment)
        {
            // From here on the endpoint may exist, and `stop` must find it.
            self.machines
                .point_at(pool, Snapshot::of_new(desired))
                .await?
                .save()?;
        }
        let mut starting = self.start(StartBatch(order)).await?;
        let error = match starting.reply(|event| self.emit(event)).await {
            Ok(snapshot) => {
                self.note_in_pointer(snapshot);
                return Ok(());
            }
            Err(error) => error,
        };
        if !starting.is_broken() {
            match self.call(GetStatus(self.name.clone())).await {
                Ok(snapshot) => self.note_in_pointer(snapshot),
                Err(_) => Pointer::forget(&self.machines.here.home, &self.name),
            }
        }
        Err(error)
    }

    /// Waits for its end. Returns its last progress, and how its endpoint ended.
    pub(super) async fn follow_batch(
        &self,
        progress: impl Fn(BatchCounts),
    ) -> Result<(BatchProgress, String)> {
        let mut following = self.start(FollowBatch(self.name.clone())).await?;
        let (last, endpoint) = loop {
            match following.receive(|event| self.emit(event)).await? {
                Received::Part(part) if part.counts.total > 0 => progress(part.counts),
                Received::Part(_) => {}
                Received::Reply(end) => break end,
            }
        };
        if last.counts.total > 0 {
            progress(last.counts);
        }
        let mut detail = String::new();
        if let Some(snapshot) = endpoint {
            detail.clone_from(&snapshot.status.detail);
            self.note_in_pointer(snapshot);
        }
        Ok((last, detail))
    }

    fn note_in_pointer(&self, snapshot: Snapshot) {
        if let Ok(Some(mut pointer)) = Pointer::read(&self.machines.here.home, &self.name) {
            pointer.update(snapshot);
        }
    }
}
