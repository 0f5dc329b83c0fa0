//! Taking a port, and knowing whose each connection to it is.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::error::{Context, Error, Hint, Result};
use crate::os::{owner, sockets};
use crate::types::units::Port;

const DEFAULT_PORT: u16 = 11434;
const BACKLOG: u32 = 4096;
pub(crate) struct Listener {
    sockets: Vec<std::net::TcpListener>,
    pub address: SocketAddr,
}

impl Listener {
    /// `siblings` are the ports of the user's other endpoints, which the default port gives way to.
    pub fn bind(ip: Option<IpAddr>, port: Option<Port>, siblings: &[u16]) -> Result<Self> {
        let port = match port {
            Some(Port::Fixed(port)) => port,
            None if !siblings.contains(&DEFAULT_PORT) => DEFAULT_PORT,
            None => {
                let mut free = (DEFAULT_PORT..u16::MAX)
                    .filter(|port| !siblings.contains(port))
                    .take(1000);
                return free
                    .find_map(|port| Self::on(ip, port).ok())
                    .context("there is no free port")
                    .hint("use --port auto");
            }
            // The port that IPv4 is given may be taken on IPv6.
            Some(Port::Auto) => {
                return (0..8)
                    .find_map(|_| Self::on(ip, 0).ok())
                    .map_or_else(|| Self::explained(ip, 0), Ok);
            }
        };
        Self::explained(ip, port)
    }

    fn explained(ip: Option<IpAddr>, port: u16) -> Result<Self> {
        Self::on(ip, port).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::new(format!(
                "port {port} is taken by another program"
            ))
            .with_hint("use --port auto, or stop that program: clients would talk to it instead"),
            _ => Error::new(format!("cannot listen on port {port}"))
                .because(error)
                .with_hint("check --bind, or use --port auto"),
        })
    }

    fn on(ip: Option<IpAddr>, port: u16) -> io::Result<Self> {
        let first = listen((ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into())?;
        let address = first.local_addr()?;
        // `localhost` may resolve to either, but not every machine has IPv6.
        let second = match ip
            .is_none()
            .then(|| listen((Ipv6Addr::LOCALHOST, address.port()).into()))
        {
            Some(Err(error)) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            second => second.and_then(io::Result::ok),
        };
        Ok(Self {
            sockets: [first].into_iter().chain(second).collect(),
            address,
        })
    }

    /// The base URL for a client on this machine.
    pub fn url(&self) -> String {
        let ip = if self.address.ip().is_unspecified() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            self.address.ip()
        };
        format!("http://{}/v1", SocketAddr::new(ip, self.address.port()))
    }

    /// Hands each connection to `handle`, with whether it is the owner's, until `closing`.
    pub async fn accept(self, closing: &CancellationToken, handle: impl Fn(TcpStream, bool)) {
        let accepting = self
            .sockets
            .into_iter()
            .filter_map(|socket| TcpListener::from_std(socket).ok())
            .map(async |listener| {
                loop {
                    let (stream, peer) = sockets::accept(|| listener.accept()).await;
                    stream.set_nodelay(true).ok();
                    let is_owners = peer.ip().to_canonical().is_loopback()
                        && stream
                            .local_addr()
                            .is_ok_and(|local| owner::is_ours(peer, Some(local)));
                    handle(stream, is_owners);
                }
            });
        closing
            .run_until_cancelled(futures_util::future::join_all(accepting))
            .await;
    }
}

fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    // Outside Linux, a bind succeeds beside a server that listens on every address.
    if !cfg!(target_os = "linux")
        && address.port() != 0
        && std::net::TcpStream::connect(address).is_ok()
    {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}
