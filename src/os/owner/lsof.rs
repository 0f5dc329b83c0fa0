//! This user's TCP sockets on a system without `/proc`, as `lsof` lists them. macOS comes with it.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::os::lock;

/// One listing serves a burst of connections. A closed connection's port is not given out again so soon.
const LISTING_LIFETIME: Duration = Duration::from_secs(1);

static LATEST: Mutex<Option<(Instant, String)>> = Mutex::new(None);

pub(super) fn is_ours(local: SocketAddr, remote: Option<SocketAddr>) -> bool {
    let spell = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let is_listed = |listing: &str| {
        let mut names = listing.lines().filter_map(|line| line.strip_prefix('n'));
        match remote {
            Some(remote) => {
                names.any(|name| name == format!("{}->{}", spell(local), spell(remote)))
            }
            None => names
                .any(|name| !name.contains("->") && name.ends_with(&format!(":{}", local.port()))),
        }
    };
    let mut latest = lock(&LATEST);
    if latest
        .as_ref()
        .is_some_and(|(at, listing)| at.elapsed() < LISTING_LIFETIME && is_listed(listing))
    {
        return true;
    }
    is_listed(&latest.insert((Instant::now(), list())).1)
}

/// Empty if `lsof` cannot be run. Every client then needs the key.
fn list() -> String {
    let user = rustix::process::geteuid().as_raw().to_string();
    let output = Command::new("lsof")
        .env("PATH", "/usr/sbin:/usr/bin:/usr/local/sbin:/usr/local/bin")
        .args(["-n", "-P", "-w", "-a", "-u", &user, "-iTCP", "-Fn"])
        .output();
    output.map_or(String::new(), |output| {
        String::from_utf8_lossy(&output.stdout).into()
    })
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::process::CommandExt;

    use super::*;

    #[test]
    fn lsof_tells_our_connection_from_another_users() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let _ours = TcpStream::connect(server).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert!(is_ours(server, None) && is_ours(peer, Some(server)));

        // Only root can be another user.
        if rustix::process::geteuid().is_root() {
            let script = format!(
                "exec 3<>/dev/tcp/127.0.0.1/{}; echo >&3; read -u 3",
                server.port()
            );
            let mut stranger = Command::new("bash")
                .args(["-c", &script])
                .uid(65534)
                .spawn()
                .unwrap();
            let (mut accepted, peer) = listener.accept().unwrap();
            accepted.read_exact(&mut [0]).unwrap();
            assert!(!is_ours(peer, Some(server)));
            drop(accepted);
            stranger.wait().unwrap();
        }
    }
}
