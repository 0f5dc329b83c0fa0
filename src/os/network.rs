//! A private network for an engine that can only listen on a port, and the one way into it.
//!
//! A socket stays in the network where it was made. So a process inside connects to the engine, and hands the
//! connection out over a unix socket. No byte of a request passes through that process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixListener, UnixStream};

use super::sockets;
use crate::error::{Context, Result};

/// In a private network every port is free.
pub(crate) const PRIVATE_PORT: u16 = 8080;
const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// Moves this process into a network of its own, with only a loopback. It must still have one thread.
#[cfg(target_os = "linux")]
pub(crate) fn isolate() -> std::io::Result<()> {
    use std::os::fd::AsRawFd;

    use rustix::thread::UnshareFlags;

    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    // SAFETY: the hazard is in unsharing descriptors, which these flags do not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)? };
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;

    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: all zeroes is a valid `ifreq`, and SIOCSIFFLAGS only reads the one that it is given.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if result == 0 {
        Ok(())
    } else {
        Err(std::io::Error::last_os_error())
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn isolate() -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

/// From inside: gives each caller at `socket` a connection to the private port, or nothing if that is closed.
pub(crate) fn hand_off_at(socket: &Path) -> Result<()> {
    let listener =
        UnixListener::bind(socket).context(format!("cannot listen on {}", socket.display()))?;
    tokio::spawn(async move {
        loop {
            let (caller, _) = sockets::accept(|| listener.accept()).await;
            tokio::spawn(hand_out(caller));
        }
    });
    Ok(())
}

async fn hand_out(caller: UnixStream) -> io::Result<()> {
    let connection = TcpStream::connect((Ipv4Addr::LOCALHOST, PRIVATE_PORT))
        .await?
        .into_std()?;
    connection.set_nodelay(true)?;
    let descriptors = [connection.as_fd()];
    let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(
        caller,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::empty(),
    )?;
    Ok(())
}

/// From outside: a connection to the private port behind a hand-off socket.
pub(crate) async fn enter(socket: &Path) -> io::Result<TcpStream> {
    // Callers take turns, since a unix socket whose backlog is full refuses at once.
    static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(16);
    let _turn = TURNS.acquire().await;
    let socket = UnixStream::connect(socket).await?;
    let receive = || {
        let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::empty(),
        )?;
        let handed = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        handed.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused))
    };
    let connection = socket.async_io(Interest::READABLE, receive).await?;
    rustix::io::fcntl_setfd(&connection, rustix::io::FdFlags::CLOEXEC)?;
    TcpStream::from_std(connection.into())
}
