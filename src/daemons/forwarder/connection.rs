//! Passing one client's connection on to a forwarded endpoint.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::control::calls::PortRoute;
use crate::error::{Context, Result};
use crate::gateway::server;
use crate::openai::ApiError;
use crate::os::sockets::{self, Stream};
use crate::transport::Host;

/// How long a connection waits for the route there to open again.
const TIMEOUT: Duration = Duration::from_secs(45);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLOSED: &str = "the supervisor has closed the connection";

pub(super) async fn pass_on(
    host: Arc<Host>,
    route: watch::Receiver<Result<PortRoute>>,
    client: TcpStream,
    is_owners: bool,
) {
    let started = Instant::now();
    let error = loop {
        let current = route.borrow().clone();
        match async { connect(&host, current?, is_owners).await }.await {
            Ok(Some(far)) => return sockets::splice(client, far).await,
            Ok(None) => return,
            Err(error) if started.elapsed() > TIMEOUT || route.has_changed().is_err() => {
                break error;
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    let message = format!("the endpoint cannot be reached from here: {error:#}");
    let refusal = ApiError::new(
        http::StatusCode::SERVICE_UNAVAILABLE,
        "unavailable",
        message,
    );
    server::refuse(client, &refusal).await.ok();
}

/// `None` for someone else's connection, if it would count as the owner's there.
async fn connect(host: &Host, route: PortRoute, is_owners: bool) -> Result<Option<Stream>> {
    let Some(identity) = route.identity else {
        if !is_owners {
            return Ok(None);
        }
        return host.connect(route.address).await.map(Some);
    };
    let mut secured = identity.connect(host.connect(route.address).await?).await?;
    secured.write_u8(is_owners.into()).await.context(CLOSED)?;
    secured.flush().await.context(CLOSED)?;
    Ok(Some(secured))
}
