//! Bringing the port of a supervisor that runs on a login node to this machine.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::site::Place;
use crate::config::Config;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::gateway::listener::Listener;
use crate::os::sockets::{self, Address};
use crate::transport::{Command, Host};
use crate::types::options::TargetOptions;
use crate::types::status::{Change, Event, State, Status};
use crate::types::units::Port;

const CHECK_EVERY: Duration = Duration::from_secs(3);

/// A port on this machine that leads to an endpoint whose supervisor runs on another.
pub struct Forward {
    client: Client,
    host: Arc<Host>,
    listener: Listener,
    far_port: u16,
    status: Status,
}

impl Client {
    /// Finds an endpoint on a host that ssh reaches, and takes a port here for it. With no name, it is the only one there.
    ///
    /// # Errors
    ///
    /// If it does not run there, or the port is taken.
    pub async fn forward(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
    ) -> Result<Forward> {
        let pool = self.locate(&Config::load(&self.home)?, place)?;
        let Some(address) = pool.target.ssh_host() else {
            return Err(Error::usage("attach --on needs a host that ssh reaches")
                .with_hint("write --on slurm:HOST"));
        };
        let agent = TargetOptions::from_options(&pool.options).agent;
        let host =
            Arc::new(Host::over_ssh(address, agent.as_deref(), self.prompter.clone()).await?);
        let open = async {
            let status = far_status(&host, name).await?;
            if matches!(status.state, State::Ended | State::Detached) {
                return Err(Error::new(format!(
                    "{} is {} on {}",
                    status.name, status.state, pool.target
                ))
                .because(&status.detail)
                .with_hint("start or attach it there first, with --detach"));
            }
            let far_port = status
                .url
                .parse::<http::Uri>()
                .ok()
                .and_then(|url| url.port_u16())
                .context("its URL has no port")?;
            let listener = Listener::bind(None, port, &[])?;
            Ok(Forward {
                client: self.clone(),
                host: host.clone(),
                listener,
                far_port,
                status,
            })
        };
        let opened = open.await;
        if opened.is_err() {
            host.close().await;
        }
        opened
    }
}

impl Forward {
    /// The base URL on this machine.
    pub fn url(&self) -> String {
        self.listener.url()
    }

    /// How the endpoint stood when it was found.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Passes connections on until `until` is done, which leaves the endpoint running; or until the endpoint ends, and
    /// then returns its last status. Its changes are the client's events.
    ///
    /// # Errors
    ///
    /// If its supervisor goes, or the host refuses a login.
    pub async fn run(self, until: impl Future<Output = ()>) -> Result<Option<Status>> {
        let Self {
            client,
            host,
            listener,
            far_port,
            status,
        } = self;
        let closing = CancellationToken::new();
        // Everything arrives there as the owner's, so nobody else may be let in here.
        let accept = listener.accept(&closing, |stream, is_owners| {
            if is_owners {
                tokio::spawn(join(host.clone(), stream, far_port));
            }
        });
        let outcome = tokio::select! {
            () = accept => Ok(None),
            () = until => Ok(None),
            last = watch(&client, &host, &status) => last.map(Some),
        };
        host.close().await;
        outcome
    }
}

impl std::fmt::Debug for Forward {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forward")
            .field("url", &self.url())
            .finish_non_exhaustive()
    }
}

async fn join(host: Arc<Host>, client: TcpStream, port: u16) {
    if let Ok(far) = host.connect(Address::loopback(port)).await {
        sockets::splice(client, far).await;
    }
}

async fn far_status(host: &Host, name: Option<&str>) -> Result<Status> {
    let words = [host.installed.agent.as_str(), "status", "--json", "--"]
        .into_iter()
        .chain(name);
    let output = host.run(Command::new(words)).await?;
    if !output.success {
        let words = output
            .stderr
            .lines()
            .next()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        return Err(Error::new("cannot find the endpoint there")
            .because(words)
            .with_hint("`llmjob ls` on that host lists its endpoints"));
    }
    serde_json::from_str(&output.stdout)
        .context("cannot understand the status there")
        .hint("use the same release on both sides")
}

/// Tells of the far endpoint's changes, until it ends or moves to another supervisor.
async fn watch(client: &Client, host: &Host, first: &Status) -> Result<Status> {
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        let (state, detail) = match far_status(host, Some(&first.name)).await {
            Ok(status) if status.state == State::Ended => return Ok(status),
            Ok(status) if status.pid != first.pid => {
                return Err(Error::new("its supervisor has gone")
                    .with_hint("attach it there again, with --detach"));
            }
            Ok(status) => (status.state, status.detail),
            Err(error) if error.kind() == Kind::LoginRefused => return Err(error),
            Err(error) => (State::Reconnecting, format!("{error:#}")),
        };
        client.tell(Event::Changed(Change {
            at: jiff::Timestamp::now(),
            state,
            detail,
        }));
    }
}
