//! The login node's side: carrying out one request of the owner's other machine.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::mpsc;

use super::protocol::{RemoteObservation, Reply, Request, Route, VERSION, lost};
use super::runner::BatchFolder;
use crate::api::background::Task;
use crate::api::client::Client;
use crate::api::detach::{Background, Until};
use crate::api::logs::Log;
use crate::error::{Error, Result};
use crate::os::process::Liveness;
use crate::os::sockets::{self, Address, Stream};
use crate::supervisor::{Assignment, EndpointDir, Record, detached};
use crate::types::status::{State, Status};

const WHILE_CHANGING: Duration = Duration::from_millis(250);
const WHILE_READY: Duration = Duration::from_secs(1);
/// A site that keeps killing the supervisor means it.
const MAX_ADOPTIONS: u32 = 3;
const LINES_IN_A_PART: usize = 500;

/// Takes the parts of an answer, in order with its events.
#[derive(Clone)]
pub(super) struct Parts(mpsc::UnboundedSender<Reply>);

impl Parts {
    pub fn send(&self, part: impl Serialize) {
        self.0.send(Reply::Part(json!(part))).ok();
    }
}

pub(in crate::api) async fn answer(stream: Stream) -> Result<()> {
    let mut stream = BufReader::new(stream);
    sockets::send(&mut stream, &Reply::Hello { version: VERSION })
        .await
        .map_err(lost)?;
    let request = sockets::receive(&mut stream).await.map_err(lost)?;
    let (replies, mut queued) = mpsc::unbounded_channel();
    let parts = Parts(replies.clone());
    let mut client = match Client::new() {
        Ok(client) => client.on_event(move |event| drop(replies.send(Reply::Event(event)))),
        Err(error) => {
            return sockets::send(&mut stream, &Reply::Done(Err(error)))
                .await
                .map_err(lost);
        }
    };
    client.is_for_another_machine = true;
    match &request {
        Request::PutBatchFile { name, file, length } => {
            return BatchFolder::of(&client.home, name)?
                .take_in(file, *length, stream)
                .await;
        }
        Request::GetBatchFile { name, file } => {
            return BatchFolder::of(&client.home, name)?
                .hand_out(file, stream)
                .await;
        }
        _ => {}
    }
    // A stop that has begun is seen through, even if nobody is left to hear of it.
    let must_finish = matches!(request, Request::Stop { .. });
    let (mut input, mut output) = tokio::io::split(stream);
    let work = async {
        let outcome = perform(&client, request, &parts).await;
        parts.0.send(Reply::Done(outcome)).ok();
        std::future::pending().await
    };
    let write = async {
        while let Some(reply) = queued.recv().await {
            sockets::send(&mut output, &reply).await.ok();
            if matches!(reply, Reply::Done(_)) {
                break;
            }
        }
    };
    tokio::select! {
        () = work => {}
        () = write => {}
        _ = input.read_u8(), if !must_finish => {}
    }
    Ok(())
}

async fn perform(client: &Client, request: Request, parts: &Parts) -> Result<Value> {
    let named = |name: Option<String>| name.map_or_else(|| client.default_name(), Ok);
    let batch = |name: &str| BatchFolder::of(&client.home, name);
    Ok(match request {
        Request::Snapshot { name } => {
            let name = named(name)?;
            let status = client.status(&name).await?;
            json!(crate::supervisor::Snapshot {
                status,
                ..client.snapshot(&name)?
            })
        }
        Request::Inspect {
            name,
            may_ask_target,
        } => json!(client.dossier(&name, may_ask_target).await?),
        Request::List { with_ended: true } => json!(client.list_all().await),
        Request::List { with_ended: false } => json!(client.list().await),
        Request::Watch { name, start } => json!(watch(client, &named(name)?, start, parts).await?),
        Request::Wait { name, timeout } => {
            client.wait(&name, timeout).await?;
            json!(client.snapshot(&name)?)
        }
        Request::Set { name, changes } => {
            client.apply(&name, changes).await?;
            json!(client.snapshot(&name)?)
        }
        Request::Stop { name, target } => json!(
            client
                .stop_for_another(name.as_deref(), target.as_ref())
                .await
        ),
        Request::Logs { name, log } => json!(follow_log(client, &name, log, parts).await?),
        Request::Keys { name } => json!(client.keys(&name).await?),
        Request::AddKey {
            name,
            person,
            max_in_flight,
        } => json!(client.add_key(&name, &person, max_in_flight).await?),
        Request::RemoveKey { name, person } => json!(client.remove_key(&name, &person).await?),
        Request::HasBatch(order) => json!(
            batch(order.assignment.name())?
                .holds(client, &order)
                .await?
        ),
        Request::SetBatchAside { name } => json!(batch(&name)?.set_aside(client)?),
        Request::StartBatch(order) => json!(
            batch(order.assignment.name())?
                .start(client, &order)
                .await?
        ),
        Request::FollowBatch { name } => json!(batch(&name)?.follow(client, parts).await?),
        Request::RemoveBatch { name } => json!(batch(&name)?.remove()?),
        Request::PutBatchFile { .. } | Request::GetBatchFile { .. } => Value::Null,
    })
}

async fn follow_log(client: &Client, name: &str, log: Log, parts: &Parts) -> Result<()> {
    let send = |text: String| {
        for lines in text.split('\n').collect::<Vec<_>>().chunks(LINES_IN_A_PART) {
            parts.send(lines.join("\n"));
        }
    };
    let mut reader = client.logs(name, log).await?;
    reader.read().map(send);
    parts.send(Value::Null);
    while let Some(text) = reader.follow().await {
        send(text);
    }
    Ok(())
}

/// Starts the endpoint unless it runs already, and tells of it until it has ended.
async fn watch(
    client: &Client,
    name: &str,
    start: Option<Assignment>,
    parts: &Parts,
) -> Result<()> {
    let folder = EndpointDir::of(&client.home, name)?;
    folder.settle().await;
    let mut told = Status::default();
    if let Some(assignment) = start.filter(|assignment| !is_running(&folder, assignment)) {
        let mut supervisor = Background::launch(Task::Supervise(assignment), Until::Ready).await?;
        supervisor
            .receive_until_started(client, &client.prompter)
            .await?;
        // The other machine must know the URL before any event names it.
        parts.send(observation(client, &folder, folder.record()?)?);
        // Until it is ready the supervisor has more to tell than its record has, such as of downloads.
        tokio::select! {
            _ = supervisor.receive_until_done(client, &client.prompter) => {}
            ended = send_observations(client, name, parts, |_| {}) => return ended,
        }
        told = folder.record()?.status;
    }
    let tell_changes = |status: &Status| {
        if status.state != State::Ended {
            client.tell_differences(&told, status);
            told = status.clone();
        }
    };
    send_observations(client, name, parts, tell_changes).await
}

fn is_running(folder: &EndpointDir, assignment: &Assignment) -> bool {
    let (Ok(Some(record)), Assignment::Serve { desired, .. }) = (folder.read(), assignment) else {
        return false;
    };
    record.is_supervised() && record.is_meant_by(desired)
}

async fn send_observations(
    client: &Client,
    name: &str,
    parts: &Parts,
    mut then: impl FnMut(&Status),
) -> Result<()> {
    let folder = client.folder(name)?;
    let mut sent: Option<Status> = None;
    let mut adoptions = 0;
    loop {
        let record = if adoptions < MAX_ADOPTIONS {
            client.current(&folder).await?
        } else {
            detached::refresh(&folder, folder.record()?).await
        };
        let status = record.status.clone();
        if sent.as_ref() != Some(&status) {
            adoptions += u32::from(sent.is_some_and(|sent| sent.pid != status.pid));
            parts.send(observation(client, &folder, record)?);
            then(&status);
        }
        match status.state {
            State::Ended => return Ok(()),
            State::Detached => {
                return Err(
                    Error::new(format!("the supervisor of {name} has gone")).with_hint(format!(
                        "on its login node, `llmjob attach {name} --detach` adopts it"
                    )),
                );
            }
            _ => {
                tokio::time::sleep(if status.is_ready() {
                    WHILE_READY
                } else {
                    WHILE_CHANGING
                })
                .await
            }
        }
        sent = Some(status);
    }
}

fn observation(client: &Client, folder: &EndpointDir, record: Record) -> Result<RemoteObservation> {
    Ok(RemoteObservation {
        way: way_to(folder, &record),
        snapshot: client.snapshot_of(folder, record),
    })
}

fn way_to(folder: &EndpointDir, record: &Record) -> Result<Route> {
    let name = &record.desired.name;
    let Some(supervisor) = record
        .supervisor
        .as_ref()
        .filter(|_| record.is_supervised())
    else {
        let hint = if record.has_ended() {
            "serve it again".into()
        } else {
            format!("on that machine, `llmjob attach {name} --detach` adopts it")
        };
        let problem = format!(
            "{name} is {} on {}",
            record.status.state,
            crate::os::hostname()
        );
        return Err(Error::new(problem)
            .because(&record.status.detail)
            .with_hint(hint));
    };
    let is_on_this_node = supervisor.liveness() != Liveness::Elsewhere;
    let Some(port) = record.forwarding_port else {
        if is_on_this_node {
            return Ok(Route {
                address: Address::loopback(record.port),
                identity: None,
            });
        }
        let host = &supervisor.host;
        return Err(Error::new(format!(
            "{name} listens only on {host}, and this login has reached another node"
        ))
        .with_hint(format!(
            "name {host} in --on, or serve it with --unattended"
        )));
    };
    let address = if is_on_this_node {
        Address::loopback(port)
    } else {
        Address::Tcp {
            host: supervisor.host.clone(),
            port,
        }
    };
    Ok(Route {
        address,
        identity: Some(folder.secrets()?.link.supervisor),
    })
}
