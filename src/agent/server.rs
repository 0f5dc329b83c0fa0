//! The agent's end of the link: reports for the supervisor, and requests for the engines.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, UnixListener};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;

use super::Agent;
use crate::engine::{CacheOwner, Engine};
use crate::error::{Context, Kind, Result};
use crate::link::cork::Corked;
use crate::link::delta::Packer;
use crate::link::{ASSIGN_PATH, DECLINED_HEADER, ENGINE_HEADER, PACKED_HEADER, http2};
use crate::openai::{self, ApiError};
use crate::os::sockets::{self, Address, Io};
use crate::os::{cluster_node, lock};
use crate::types::{Listen, ReplicaId, Update};

/// A stranger who connects and says nothing holds a descriptor no longer than this.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Reports go out this often at least, which keeps the supervisor's idea of the deadline right.
const REPORT_GAP: Duration = Duration::from_secs(15);

/// In bytes a second. Of an engine that floods its output, the supervisor gets this much and the latest lines.
const LOG_RATE: f64 = 256.0 * 1024.0;

/// Starts accepting links, and returns where.
pub(super) async fn listen(agent: &Arc<Agent>, scratch: &Path) -> Result<Address> {
    let agent = agent.clone();
    let acceptor = agent.orders.identity.acceptor()?;
    let failed = "cannot listen for the supervisor";
    let listener = match agent.orders.listen {
        Listen::UnixSocket => {
            let path = scratch.join("link.sock");
            let listener = UnixListener::bind(&path).context(failed)?;
            tokio::spawn(async move {
                loop {
                    let (stream, _) = sockets::accept(|| listener.accept()).await;
                    tokio::spawn(converse(agent.clone(), acceptor.clone(), stream));
                }
            });
            return Ok(Address::Unix(path));
        }
        Listen::AnyPort => TcpListener::bind(("0.0.0.0", 0)).await,
        Listen::Loopback(port) => TcpListener::bind(("127.0.0.1", port)).await,
    };
    let listener = listener.context(failed)?;
    let port = listener.local_addr().context(failed)?.port();
    tokio::spawn(async move {
        loop {
            let (stream, _) = sockets::accept(|| listener.accept()).await;
            stream.set_nodelay(true).ok();
            tokio::spawn(converse(agent.clone(), acceptor.clone(), stream));
        }
    });
    Ok(Address::Tcp {
        host: cluster_node::name(),
        port,
    })
}

async fn converse(agent: Arc<Agent>, acceptor: TlsAcceptor, stream: impl Io + 'static) {
    let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await else {
        return;
    };
    let service = hyper::service::service_fn(move |request| {
        let agent = agent.clone();
        async move { Ok::<_, Infallible>(answer(agent, request).await) }
    });
    http2::server()
        .serve_connection(TokioIo::new(Corked::new(stream)), service)
        .await
        .ok();
}

async fn answer(agent: Arc<Agent>, mut request: Request<Incoming>) -> Response {
    if let Some(id) = request.headers_mut().remove(ENGINE_HEADER) {
        return forward(
            &agent,
            id.to_str()
                .ok()
                .and_then(|id| id.parse().ok())
                .map(ReplicaId),
            request,
        )
        .await;
    }
    if request.uri().path() == ASSIGN_PATH {
        let body = request
            .into_body()
            .collect()
            .await
            .unwrap_or_default()
            .to_bytes();
        let Ok(replicas) = serde_json::from_slice(&body) else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        agent.assign(replicas);
        return StatusCode::OK.into_response();
    }
    match request
        .uri()
        .path()
        .rsplit_once('/')
        .and_then(|(verb, number)| Some((verb, number.parse().ok()?)))
    {
        Some(("/watch", first_line)) => watch(agent, first_line).into_response(),
        Some(("/end-in", seconds)) => {
            agent
                .endpoint_end
                .send_replace(Instant::now().checked_add(Duration::from_secs(seconds)));
            StatusCode::OK.into_response()
        }
        Some(("/shorten", seconds)) => {
            let sooner = Instant::now().checked_add(Duration::from_secs(seconds));
            agent
                .deadline
                .send_modify(|deadline| *deadline = deadline.iter().copied().chain(sooner).min());
            agent.report.send_modify(|_| {});
            StatusCode::OK.into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

/// Streams the log and the reports until the supervisor leaves, or the agent has sent its last.
fn watch(agent: Arc<Agent>, mut next_line: u64) -> Body {
    let (mut writer, reader) = tokio::io::duplex(64 << 10);
    let watcher = agent.watchers.enter();
    let mut reports = agent.report.subscribe();
    let mut lines = agent.log.subscribe();
    let mut usage = agent.usage.subscribe();
    tokio::spawn(async move {
        let mut reports_due = tokio::time::interval(REPORT_GAP);
        reports_due.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut report_due = true;
        let mut lines_due_at = Instant::now();
        loop {
            let last = agent.stopping.is_cancelled();
            let mut updates = Vec::new();
            if last || Instant::now() >= lines_due_at {
                let mut bytes = 0;
                for (number, line) in lines.borrow_and_update().since(next_line) {
                    updates.push(Update::Log(number, line.clone()));
                    next_line = number + 1;
                    bytes += line.len() + 32;
                }
                lines_due_at = Instant::now() + Duration::from_secs_f64(bytes as f64 / LOG_RATE);
            }
            updates.extend((report_due || last).then(|| Update::Report(agent.current_report())));
            for update in &updates {
                sockets::send(&mut writer, update).await?;
            }
            if last {
                return Ok::<_, std::io::Error>(());
            }
            report_due = tokio::select! {
                            _ = reports.changed() => {
               // Whoever learns of a change looks in the log for its cause.
               lines_due_at = Instant::now();
               true
            }
                            _ = reports_due.tick() => true,
                            _ = usage.changed() => {
                                let latest = agent.usage_of_job();
                                sockets::send(&mut writer, &Update::Usage(latest)).await?;
                                false
                            }
                            _ = async { tokio::time::sleep_until(lines_due_at).await; lines.changed().await } => false,
                        };
        }
    });
    let body = Body::from_stream(tokio_util::io::ReaderStream::new(reader));
    Body::new(body.map_frame(move |frame| {
        let _held = &watcher;
        frame
    }))
}

fn engine_failed(why: impl ToString) -> Response {
    ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", why).into_response()
}

fn declined() -> Response {
    (
        StatusCode::SERVICE_UNAVAILABLE,
        [(DECLINED_HEADER, "not ready")],
    )
        .into_response()
}

async fn forward(
    agent: &Agent,
    replica: Option<ReplicaId>,
    request: Request<Incoming>,
) -> Response {
    let descriptor = agent.descriptors.clone().acquire_owned().await;
    let ready = replica.and_then(|id| lock(&agent.replicas).get(&id)?.ready());
    let Some(ready) = ready.filter(|_| agent.report.borrow().ending.is_none()) else {
        return declined();
    };
    if ready.is_in_doubt.load(Relaxed) && !ready.check_alive().await {
        return declined();
    }
    ready.requests.fetch_add(1, Relaxed);
    let counted = (descriptor, agent.in_flight.enter(), ready.in_flight.enter());
    let (mut head, body) = request.into_parts();

    let outcome = async {
        head.uri = head
            .uri
            .path_and_query()
            .cloned()
            .map(Into::into)
            .unwrap_or_default();
        let body = body
            .collect()
            .await
            .context("the request broke off")?
            .to_bytes();
        let owner = CacheOwner::take_from(&mut head.headers);
        let (server, request) = (&*ready.setup.server, Request::from_parts(head, body));
        if request.uri().path() == openai::LABELS_ROUTE && ready.setup.engine != Engine::COMMAND {
            return Box::pin(
                ready
                    .setup
                    .labeller
                    .answer(server, &ready.client, request, owner),
            )
            .await;
        }
        server.forward(&ready.client, request, owner).await
    };
    let mut response = match outcome.await {
        Ok(response) => response,
        // It has died, and will soon be known to have.
        Err(error) if error.kind() == Kind::Offline => {
            ready.requests.fetch_sub(1, Relaxed);
            return declined();
        }
        Err(error) => {
            ready.is_in_doubt.store(true, Relaxed);
            return engine_failed(format!("{error:#}"));
        }
    };
    if response.status() == StatusCode::INTERNAL_SERVER_ERROR && !ready.check_alive().await {
        return engine_failed("the engine has lost its model");
    }
    let mut packer = openai::is_stream(response.headers()).then(Packer::default);
    if packer.is_some() {
        response
            .headers_mut()
            .insert(PACKED_HEADER, HeaderValue::from_static("1"));
    }
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _held = &counted;
            ready.pieces.fetch_add(1, Relaxed);
            let Some(packer) = &mut packer else {
                return frame;
            };
            frame.map_data(|events| {
                let mut packed = Vec::with_capacity(events.len() / 8);
                packer.pack(&events, &mut packed);
                packed.into()
            })
        }))
    })
}
