//! This machine and the login nodes that it knows of: reaching each, and keeping their endpoints' names apart.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::calls::{ControlRequest, Ping};
use super::server::serve;
use super::this_machine::ThisMachine;
use crate::config::PoolSpec;
use crate::error::{Context, Error, Kind, Result};
use crate::os::sockets::{Address, Stream};
use crate::registry::Pointer;
use crate::rpc;
use crate::scheduler::Target;
use crate::transport::{Host, Prompter};

/// For a forwarder's connection to show that it is up.
const PING_TIMEOUT: Duration = Duration::from_secs(15);
const BUFFER_SIZE: usize = 256 << 10;

pub(crate) type ControlClient = rpc::Client<ControlRequest>;

#[derive(Clone)]
pub(crate) struct Machines {
    pub here: ThisMachine,
    /// They stay open, so that a second factor is asked for once.
    logins: Arc<tokio::sync::Mutex<Vec<OpenLogin>>>,
}

struct OpenLogin {
    target: Target,
    host: Host,
}

pub(crate) async fn log_in(pool: &PoolSpec, prompter: Prompter) -> Result<Host> {
    let address = pool
        .target
        .ssh_host()
        .context(format!("{} has no login node", pool.target))?;
    Host::over_ssh(address, pool.options.common.agent.as_deref(), prompter).await
}

/// Starts a process there that answers calls on that host's endpoints.
pub(crate) async fn connect_to(host: &Host) -> Result<ControlClient> {
    Ok(over_ssh(host.open_control().await?))
}

fn over_ssh(stream: Stream) -> ControlClient {
    rpc::Client::new(stream, |_| {
        Error::new("the connection to the login node was lost")
            .with_hint("whatever runs there carries on: `llmjob status` shows how it stands")
            .of_kind(Kind::Offline)
    })
}

impl Machines {
    pub fn new(here: ThisMachine) -> Self {
        Self {
            here,
            logins: Arc::default(),
        }
    }

    pub fn with_prompter(&self, prompter: Prompter) -> Self {
        let mut machines = self.clone();
        machines.here.prompter = prompter;
        machines
    }

    pub(super) fn connect_in_process(&self) -> ControlClient {
        let (near, far) = tokio::io::duplex(BUFFER_SIZE);
        tokio::spawn(serve(self.here.clone(), Box::new(far)));
        rpc::Client::new(Box::new(near), |_| {
            Error::new("the command has stopped unexpectedly").with_hint("run it again")
        })
    }

    pub(super) async fn connect_over_ssh(&self, pool: &PoolSpec) -> Result<ControlClient> {
        let mut logins = self.logins.lock().await;
        let host = match logins
            .iter()
            .position(|login| login.target.address == pool.target.address)
        {
            Some(position) => logins.swap_remove(position).host,
            None => log_in(pool, self.here.prompter.clone()).await?,
        };
        // A login that has stopped working is not kept.
        let client = connect_to(&host).await?;
        logins.push(OpenLogin {
            target: pool.target.clone(),
            host,
        });
        Ok(client)
    }

    /// Borrows the connection of the endpoint's forwarder, if it has one that works.
    pub(super) async fn connect_by_pointer(&self, pointer: &Pointer) -> Result<ControlClient> {
        let borrow = async {
            let mut client = over_ssh(
                Address::Unix(pointer.forwarder()?.socket)
                    .connect()
                    .await
                    .ok()?,
            );
            client.call(Ping(), drop).await.ok()?;
            Some(client)
        };
        if let Ok(Some(client)) = timeout(PING_TIMEOUT, borrow).await {
            return Ok(client);
        }
        let unreachable = format!(
            "{} is supervised on {}, which cannot be asked",
            pointer.name(),
            pointer.pool.target
        );
        self.connect_over_ssh(&pointer.pool)
            .await
            .context(unreachable)
    }
}
