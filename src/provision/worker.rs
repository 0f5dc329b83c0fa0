//! The end that carries store requests out.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, ReadHalf};
use tokio::sync::mpsc;

use super::requests::{Site, StoreMessage, StoreRequest};
use crate::engine::convert;
use crate::error::{Context, Error, Result};
use crate::gpu::{self, Driver, Inventory};
use crate::os::sockets::{self, Stream};
use crate::os::{self, cluster_node, files};
use crate::store::partial::Partial;
use crate::store::{Blob, Reporter, Store};

type Input = BufReader<ReadHalf<Stream>>;

/// Answers requests until the stream closes, which also abandons the one under way.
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
    // Either ends only when the other end has gone, which leaves nobody to tell.
    let _ = tokio::join!(answer_requests(BufReader::new(input), sender), write);
}

async fn answer_requests(
    mut input: Input,
    sender: mpsc::UnboundedSender<StoreMessage>,
) -> Option<()> {
    let answer = |answer: Result<Value>| sender.send(StoreMessage::Answer(answer)).ok();
    let report = |progress| {
        sender.send(StoreMessage::Progress(progress)).ok();
    };
    let StoreRequest::Survey { settings, gpu_ids } = sockets::receive(&mut input).await.ok()?
    else {
        return None;
    };
    let store = Store::open(&settings);
    answer(store.clone().map(|store| json!(survey(&store, &gpu_ids))))?;
    let store = store.ok()?;
    loop {
        match sockets::receive(&mut input).await.ok()? {
            StoreRequest::Receive { piece, is_private } => {
                let outcome = receive(&store, &piece, is_private, &mut input, |missing| {
                    answer(Ok(missing))
                })
                .await;
                answer(outcome.clone().map(|()| Value::Null))?;
                // The rest of the file may still be on its way, and must not be read as requests.
                outcome.ok()?;
            }
            request => tokio::select! {
                outcome = perform(&store, request, &report) => answer(outcome)?,
                _ = input.fill_buf() => return None,
            },
        }
    }
}

fn survey(store: &Store, gpu_ids: &[String]) -> Site {
    Site {
        hostname: os::hostname(),

        store: store.root.clone(),
        user: os::var("USER"),
        free_space: store.free_space(),
        gpus: Inventory::take(&Driver::find(), gpu_ids),
        gpu_software: gpu::software(),
        is_store_in_home: os::var("HOME").is_some_and(|home| store.root.starts_with(home)),
        login_node: cluster_node::can_submit() && !cluster_node::is_in_job(),
    }
}

async fn perform(store: &Store, request: StoreRequest, report: Reporter<'_>) -> Result<Value> {
    Ok(match request {
        StoreRequest::Survey { .. } | StoreRequest::Receive { .. } => {
            return Err(Error::new("this request is out of turn"));
        }
        StoreRequest::Locate(reference) => json!(store.locate(&reference)?),
        StoreRequest::CheckName(word) => json!(word.check()?),
        StoreRequest::Hash(model) => json!(os::blocking(move || model.hash()).await?),
        StoreRequest::Stamp(model) => json!(model.stamp()),
        StoreRequest::Resolve(reference) => json!(store.resolve(&reference).await?),
        StoreRequest::Pull(source) => json!(store.pull(&source, report).await?),
        StoreRequest::Adopt(source) => json!(store.adopt(&source).await?),
        StoreRequest::Converted(reference) => {
            json!(
                store
                    .locate(&reference)?
                    .and_then(|model| convert::earlier_result(store, &reference, &model))
            )
        }
        StoreRequest::Convert {
            reference,
            converter,
            isolation,
        } => {
            let model = store
                .locate(&reference)?
                .context(format!("{reference} has vanished"))?;
            json!(convert::run(store, &reference, &model, &converter, isolation, report).await?)
        }
        StoreRequest::Record {
            reference,
            pieces,
            provenance,
        } => json!(store.record(&reference, pieces, provenance)?),
        StoreRequest::Landed(reference) => json!(store.landed(&reference)?),
        StoreRequest::FindEngine(need) => json!(need.search(store).await),
        StoreRequest::Examine(program, need) => json!(need.obstacle_to(&program).await),
        StoreRequest::FindProgram(name) if name.contains('/') => {
            json!(os::which(&files::expand(&name)?.to_string_lossy()))
        }
        StoreRequest::FindProgram(name) => json!(os::which(&name)),
        StoreRequest::VersionAt(engine, path) => json!(engine.version_at(&path).await),
        StoreRequest::FetchArchives(release) => json!(release.fetch(store, report).await?),
        StoreRequest::Install(build, archives) => {
            json!(build.install(store, &archives, report).await?)
        }
        StoreRequest::Reserve(reservation) => json!(store.reserve(&reservation)?),
        StoreRequest::OriginalOf(reference) => json!(store.original_of(&reference)),
        StoreRequest::List(uses) => json!(store.list(&uses)),
        StoreRequest::Remove(reference, uses) => json!(store.remove(&reference, &uses)?),
        StoreRequest::Prune(unused, uses) => json!(store.prune(unused, &uses)?),
    })
}

async fn receive(
    store: &Store,
    piece: &Blob,
    is_private: bool,
    input: &mut Input,
    ask_for: impl Fn(Value) -> Option<()>,
) -> Result<()> {
    if store.holds(piece.digest, piece.size) {
        if is_private {
            store.make_private(piece.digest);
        }
        ask_for(json!([]));
        return Ok(());
    }
    let mode = if is_private {
        files::PRIVATE
    } else {
        files::DEFAULT
    };
    let partial = Partial::open(store, piece.digest, piece.size, mode)?;
    ask_for(json!(partial.missing));
    for chunk in &partial.missing {
        partial
            .fill(chunk.clone(), input)
            .await?
            .context("the upload broke off")?;
    }
    partial.land(store, Some(piece.digest)).await.map(drop)
}
