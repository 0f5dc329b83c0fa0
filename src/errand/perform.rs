//! The end that does errands.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, ReadHalf};
use tokio::sync::mpsc;

use super::{Errand, Message, Site};
use crate::engine::driver::Driver;
use crate::engine::gpus::Inventory;
use crate::engine::{convert, install};
use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::os::{self, files};
use crate::spec::target;
use crate::store::partial::Partial;
use crate::store::{Piece, Reporter, Store};

type Input = BufReader<ReadHalf<Stream>>;

/// Does errands until the stream closes, which also abandons the one under way.
pub(crate) async fn serve(stream: Stream) {
    let (input, mut output) = tokio::io::split(stream);
    let (sender, mut messages) = mpsc::unbounded_channel();
    let write = async {
        // A set-up line's output may have left a line unfinished.
        output.write_all(b"\n").await?;
        while let Some(message) = messages.recv().await {
            sockets::send(&mut output, &message).await?;
        }
        Ok::<_, std::io::Error>(())
    };
    tokio::join!(attend(BufReader::new(input), sender), write).1.ok();
}

async fn attend(mut input: Input, sender: mpsc::UnboundedSender<Message>) -> Option<()> {
    let answer = |answer: Result<Value>| sender.send(Message::Answer(answer)).ok();
    let report = |progress| drop(sender.send(Message::Progress(progress)));
    let Errand::Survey { settings, gpu_ids } = sockets::receive(&mut input).await.ok()? else { return None };
    let store = Store::open(&settings);
    answer(store.clone().map(|store| json!(survey(&store, &gpu_ids))))?;
    let store = store.ok()?;
    loop {
        match sockets::receive(&mut input).await.ok()? {
            Errand::Receive(piece) => {
                let outcome = receive(&store, &piece, &mut input, |missing| answer(Ok(missing))).await;
                answer(outcome.clone().map(|()| Value::Null))?;
                // The rest of the file may still be on its way, and must not be read as errands.
                outcome.ok()?;
            }
            errand => tokio::select! {
                outcome = perform(&store, errand, &report) => answer(outcome)?,
                _ = input.fill_buf() => return None,
            },
        }
    }
}

fn survey(store: &Store, gpu_ids: &[String]) -> Site {
    Site {
        hostname: os::hostname(),
        platform: install::Platform::here(),
        store: store.root.clone(),
        user: os::var("USER"),
        free_space: store.free_space(),
        gpus: Inventory::take(&Driver::find(), gpu_ids),
        login_node: target::is_slurm_client() && !target::on_compute_node(),
        has_conda: install::conda_client().is_some(),
    }
}

async fn perform(store: &Store, errand: Errand, report: Reporter<'_>) -> Result<Value> {
    Ok(match errand {
        Errand::Survey { .. } | Errand::Receive(_) => return Err(Error::new("this errand is out of turn")),
        Errand::Locate(reference) => json!(store.locate(&reference)?),
        Errand::Resolve(reference) => json!(store.resolve(&reference).await?),
        Errand::Pull(source) => json!(store.pull(&source, report).await?),
        Errand::Convert { reference, ollama } => {
            json!(convert::convert(store, &reference, &store.landed(&reference)?, &ollama, report).await?)
        }
        Errand::Record { reference, pieces } => json!(store.record(&reference, pieces)?),
        Errand::Landed(reference) => json!(store.landed(&reference)?),
        Errand::FindEngine(build) => json!(build.find(store)),
        Errand::FindProgram(name) if name.contains('/') => json!(os::which(&files::expand(&name)?.to_string_lossy())),
        Errand::FindProgram(name) => json!(os::which(&name)),
        Errand::InstallFromConda(build) => json!(build.install_from_conda(store, report).await?),
        Errand::FetchArchives(build, platform) => json!(build.fetch_archives(&platform, store, report).await?),
        Errand::Unpack(build, archives) => json!(build.unpack(store, &archives)?),
        Errand::Reserve(reservation) => json!(store.reserve(&reservation)?),
        Errand::List(claims) => json!(store.list(&claims)),
        Errand::Remove(reference, claims) => json!(store.remove(&reference, &claims)?),
        Errand::Prune(unused, claims) => json!(store.prune(unused, &claims)?),
    })
}

async fn receive(store: &Store, piece: &Piece, input: &mut Input, ask_for: impl Fn(Value) -> Option<()>) -> Result<()> {
    if store.holds(piece.digest, piece.size) {
        ask_for(json!([]));
        return Ok(());
    }
    let partial = Partial::open(store, piece.digest, piece.size)?;
    ask_for(json!(partial.missing));
    for chunk in &partial.missing {
        partial.fill(chunk.clone(), input).await?.context("the upload broke off")?;
    }
    partial.land(store, Some(piece.digest)).await.map(drop)
}
