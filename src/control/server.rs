//! Answering one call on this machine's endpoints, whoever has made it.

use std::sync::Arc;

use tokio::io::AsyncReadExt;

use super::batch_dir::BatchDir;
use super::calls::ControlRequest;
use super::this_machine::ThisMachine;
use crate::error::{Context, Error, Result};
use crate::os::sockets::Stream;
use crate::registry::keys;
use crate::registry::mailbox::{Amend, call_supervisor};
use crate::rpc::{Call, Caller, Encoded, Server};

/// Answers calls until the stream closes. The machine's events go to the caller.
pub(crate) async fn serve(mut machine: ThisMachine, stream: Stream) -> Option<()> {
    let mut server = Server::<ControlRequest>::new(stream);
    let caller = server.caller();
    machine.listener = Arc::new(caller.reporter());
    loop {
        match server.next_request().await? {
            ControlRequest::PutBatchFile(call) => {
                let mut contents = server.stream().take(call.length);
                let written = async {
                    BatchDir::of(&machine.home, &call.name)?
                        .write(&call.file, &mut contents)
                        .await
                };
                let written = written.await;
                // The sender reads no reply until it has sent all.
                tokio::io::copy_buf(&mut contents, &mut tokio::io::sink())
                    .await
                    .ok()?;
                server.finish(written.and_then(|()| call.reply(()))).await?;
            }
            ControlRequest::GetBatchFile(call) => {
                match BatchDir::of(&machine.home, &call.name).and_then(|dir| dir.open(&call.file)) {
                    Ok((length, mut contents)) => {
                        server.finish(call.reply(length)).await?;
                        tokio::io::copy_buf(&mut contents, server.stream())
                            .await
                            .ok()?;
                    }
                    Err(error) => server.finish(Err(error)).await?,
                }
            }
            // A stop that has begun is seen through, even if the caller goes.
            request @ ControlRequest::StopEndpoints(_) => {
                let outcome = perform(&machine, request, &caller).await;
                server.finish(outcome).await?;
            }
            request => server.answer(perform(&machine, request, &caller)).await?,
        }
    }
}

async fn perform(
    machine: &ThisMachine,
    request: ControlRequest,
    caller: &Caller<ControlRequest>,
) -> Result<Encoded> {
    use ControlRequest::*;

    let emit = |event| machine.emit(event);
    let batch = |name: &str| BatchDir::of(&machine.home, name);
    match request {
        Ping(call) => call.reply(()),
        ReadRecord(call) => call.reply(machine.saved_snapshot(&call.0)?),
        GetStatus(call) => call.reply(machine.status(&call.0).await?),
        Inspect(call) => call.reply(machine.inspect(&call.name, call.may_ask_target).await?),
        ListEndpoints(call) => call.reply(machine.list(call.with_ended).await),
        WatchEndpoint(call) => call.reply(machine.watch(&call, &caller.parts_of(&*call)).await?),
        WaitUntilReady(call) => {
            call.reply(machine.wait_until_ready(&call.name, call.timeout).await?)
        }
        ChangeEndpoint(call) => {
            let (dir, _) = machine.current(&call.name).await?;
            let events = call_supervisor(&dir, Amend(call.changes.clone())).await;
            events
                .context(format!("cannot change {}", call.name))?
                .into_iter()
                .for_each(emit);
            call.reply(machine.saved_snapshot(&call.name)?)
        }
        StopEndpoints(call) => call.reply(machine.stop_matching(&call).await),
        ReadLog(call) => call.reply(machine.follow_log(&call, &caller.parts_of(&*call)).await?),

        ListKeys(call) => {
            let counted = machine.status(&call.0).await?.status.keys;
            call.reply(keys::list(&machine.dir(&call.0)?, &counted, &emit)?)
        }
        AddKey(call) => {
            let (dir, _) = machine.current(&call.name).await?;
            let key = keys::add(&dir, &call.person, call.max_in_flight, &emit).await;
            call.reply(key.context(format!("cannot add a key to {}", call.name))?)
        }
        RemoveKey(call) => {
            // A key can be removed even if the endpoint's state cannot be read.
            machine.current(&call.name).await.ok();
            call.reply(keys::remove(&machine.dir(&call.name)?, &call.person).await?)
        }

        FindBatch(call) => call.reply(
            batch(call.0.assignment.name())?
                .compare_with(&call.0)
                .await?,
        ),
        CheckBatch(call) => call.reply(machine.check_batch(&call).await?),
        SetBatchAside(call) => call.reply(batch(&call.0)?.set_aside(machine)?),
        StartBatch(call) => call.reply(
            batch(call.0.assignment.name())?
                .start(machine, &call.0)
                .await?,
        ),
        FollowBatch(call) => {
            let last = batch(&call.0)?
                .follow(machine, &caller.parts_of(&*call))
                .await?;
            call.reply((last, machine.saved_snapshot(&call.0).ok()))
        }
        RemoveBatch(call) => call.reply(batch(&call.0)?.remove()?),
        PutBatchFile(_) | GetBatchFile(_) => {
            Err(Error::new("this request needs the stream to itself"))
        }
    }
}
