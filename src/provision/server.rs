//! The end that carries out the calls on a store.

use tokio::io::AsyncWriteExt;

use super::calls::{HostFacts, StoreRequest, Upload};
use crate::engine::convert;
use crate::engine::install::image;
use crate::error::{Context, Error, Result};
use crate::gpu::{self, Driver, Inventory};
use crate::os::sockets::Stream;
use crate::os::{self, cluster_node, files};
use crate::rpc::{Call, Encoded, Server};
use crate::store::partial::Partial;
use crate::store::{Reporter, Store};

/// Answers calls until the stream closes, which also abandons the one under way.
pub(crate) async fn serve(stream: Stream) -> Option<()> {
    let mut server = Server::<StoreRequest>::new(stream);
    // A set-up line's output may have left a line unfinished.
    server.stream().write_all(b"\n").await.ok()?;
    let StoreRequest::OpenStore(call) = server.next_request().await? else {
        return None;
    };
    let store = match Store::open(&call.settings) {
        Ok(store) => store,
        Err(error) => return server.finish(Err(error)).await,
    };
    server
        .finish(call.reply(survey(&store, &call.gpu_ids)))
        .await?;

    let report = server.caller().reporter();
    loop {
        match server.next_request().await? {
            StoreRequest::Upload(call) => match receive(&store, &call, &mut server).await {
                Ok(()) => server.finish(call.reply(())).await?,
                // The rest of the file may still be on its way, and must not be read as requests.
                Err(error) => return server.finish(Err(error)).await,
            },
            request => server.answer(perform(&store, request, &report)).await?,
        }
    }
}

fn survey(store: &Store, gpu_ids: &[String]) -> HostFacts {
    HostFacts {
        hostname: os::hostname(),
        store: store.root.clone(),
        user: os::var("USER"),
        free_space: store.free_space(),
        gpus: Inventory::take(&Driver::find(), gpu_ids),
        gpu_software: gpu::software(),
        rocm_version: gpu::rocm_version(),
        is_store_in_home: os::var("HOME").is_some_and(|home| store.root.starts_with(home)),
        login_node: cluster_node::can_submit() && !cluster_node::is_in_job(),
    }
}

async fn perform(store: &Store, request: StoreRequest, report: Reporter<'_>) -> Result<Encoded> {
    use StoreRequest::*;

    match request {
        OpenStore(_) | Upload(_) => Err(Error::new("this request is out of turn")),
        Locate(call) => call.reply(store.locate(&call.0)?),
        CheckName(call) => call.reply(call.0.check()?),
        HashWeights(call) => {
            let model = call.0.clone();
            call.reply(os::blocking(move || model.hash()).await?)
        }
        StampOf(call) => call.reply(call.0.stamp()),
        Resolve(call) => call.reply(store.resolve(&call.0).await?),
        Pull(call) => call.reply(store.pull(&call.0, report).await?),
        Adopt(call) => call.reply(store.adopt(&call.0).await?),
        FindConverted(call) => {
            let model = store.locate(&call.0)?;
            call.reply(model.and_then(|model| convert::earlier_result(store, &call.0, &model)))
        }
        Convert(call) => {
            let reference = &call.reference;
            let model = store
                .locate(reference)?
                .context(format!("{reference} has vanished"))?;
            call.reply(
                convert::run(
                    store,
                    reference,
                    &model,
                    &call.converter,
                    call.isolation,
                    report,
                )
                .await?,
            )
        }
        OriginalOf(call) => call.reply(store.original_of(&call.0)),
        BeginPush(call) => call.reply(store.record(
            &call.reference,
            call.pieces.clone(),
            call.provenance.clone(),
        )?),
        FinishPush(call) => call.reply(store.landed(&call.0)?),
        FindEngine(call) => call.reply(call.0.search(store).await),
        Examine(call) => call.reply(call.1.obstacle_to(&call.0)),
        FindProgram(call) if call.0.contains('/') => {
            call.reply(os::which(&files::expand(&call.0)?.to_string_lossy()))
        }
        FindProgram(call) => call.reply(os::which(&call.0)),
        VersionAt(call) => call.reply(call.0.version_at(&call.1).await),
        FetchArchives(call) => call.reply(call.0.fetch(store, report).await?),
        Install(call) => call.reply(call.0.install(store, &call.1, report).await?),
        PullImage(call) => call.reply(image::pull(store, &call.0, report).await?),
        ListModels(call) => call.reply(store.list(&call.0)),
        RemoveModel(call) => call.reply(store.remove(&call.0, &call.1)?),
        Prune(call) => call.reply(store.prune(call.0, &call.1)?),
        Reserve(call) => call.reply(store.reserve(&call.0)?),
    }
}

async fn receive(store: &Store, call: &Upload, server: &mut Server<StoreRequest>) -> Result<()> {
    let Upload { piece, is_private } = call;
    if store.holds(piece.digest, piece.size) {
        if *is_private {
            store.make_private(piece.digest);
        }
        return Ok(());
    }

    let mode = if *is_private {
        files::PRIVATE
    } else {
        files::DEFAULT
    };
    let partial = Partial::open(store, piece.digest, piece.size, mode)?;
    server.caller().parts_of(call).send(partial.missing.clone());
    server.flush().await;
    for chunk in &partial.missing {
        partial
            .fill(chunk.clone(), server.stream())
            .await?
            .context("the upload broke off")?;
    }

    partial.land(store, Some(piece.digest)).await.map(drop)
}
