//! Who owns a TCP socket on this machine.

mod lsof;

use std::net::SocketAddr;

/// Whether this user holds the TCP socket at `local` that is connected to `remote`, or that listens if there is no
/// `remote`. A socket that cannot be found is not ours.
pub(crate) fn is_ours(local: SocketAddr, remote: Option<SocketAddr>) -> bool {
    if !cfg!(target_os = "linux") {
        return lsof::is_ours(local, remote);
    }
    #[cfg(target_os = "linux")]
    if let Some(Ok(Some(owner))) = remote.map(|remote| ask_kernel(local, remote)) {
        return owner == rustix::process::geteuid().as_raw();
    }
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .into_iter()
        .filter_map(|path| std::fs::read_to_string(path).ok());
    let owner = tables
        .into_iter()
        .find_map(|table| owner_in(&table, local, remote));
    owner == Some(rustix::process::geteuid().as_raw())
}

/// Looks one connection up by `sock_diag`. The tables in `/proc` are slow on a busy node, and skip rows as they change.
#[cfg(target_os = "linux")]
fn ask_kernel(local: SocketAddr, remote: SocketAddr) -> std::io::Result<Option<u32>> {
    use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
    use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
    use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
    use rustix::net::{
        self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink,
    };

    const ANY_COOKIE: [u8; 8] = [0xff; 8];

    let socket_id = SocketId {
        source_address: local.ip().to_canonical(),
        source_port: local.port(),
        destination_address: remote.ip().to_canonical(),
        destination_port: remote.port(),
        interface_id: 0,
        cookie: ANY_COOKIE,
    };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if socket_id.source_address.is_ipv4() {
            AF_INET
        } else {
            AF_INET6
        },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id,
    }));
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut request = vec![0; message.buffer_len()];
    message.serialize(&mut request);

    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 1024];
    let (length, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    let reply = NetlinkMessage::<SockDiagMessage>::deserialize(&reply[..length])
        .map_err(std::io::Error::other)?;
    let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) = reply.payload else {
        return Ok(None);
    };
    // Failing a connection, the kernel offers a listener on that port. A closed socket has no inode.
    let is_it = found.header.socket_id.destination_port == remote.port() && found.header.inode != 0;
    Ok(is_it.then_some(found.header.uid))
}

fn owner_in(table: &str, local: SocketAddr, remote: Option<SocketAddr>) -> Option<u32> {
    const LISTENING: &str = "0A";
    let same = |a: SocketAddr, b: SocketAddr| {
        a.port() == b.port() && a.ip().to_canonical() == b.ip().to_canonical()
    };
    table.lines().skip(1).find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, here, there, state, _, _, _, uid, _, inode, ..] = fields[..] else {
            return None;
        };
        let here = kernel_address(here)?;
        let matches = match remote {
            Some(remote) => same(here, local) && same(kernel_address(there)?, remote),
            None => state == LISTENING && here.port() == local.port(),
        };
        // A closed socket has no inode, and shows as root's whoever made it.
        (matches && inode != "0").then(|| uid.parse().ok())?
    })
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn kernel_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let printed = hex::decode(words).ok()?;
    let words = printed.as_chunks::<4>().0.iter();
    let bytes: Vec<u8> = words
        .flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes())
        .collect();
    let ip = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(v4) => std::net::IpAddr::from(v4),
        Err(_) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_table_withstands_damage() {
        let table = "header\n 0: 0100007F:0050 0100007F:0050 0A 0:0 0:0 0 1000 0 77";
        let address = SocketAddr::from(([127, 0, 0, 1], 80));
        crate::testing::withstands_damage(&[table], |text| {
            [None, Some(address)].map(|remote| owner_in(text, address, remote))
        });
    }

    #[test]
    fn an_open_socket_of_ours_is_recognised_and_a_closed_one_is_not() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let client = std::net::TcpStream::connect(server).unwrap();
        let peer = client.local_addr().unwrap();
        assert!(is_ours(server, None));
        assert!(is_ours(peer, Some(server)));
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        assert_eq!(
            ask_kernel(peer, server).unwrap(),
            owner_in(&table, peer, Some(server))
        );
        client.shutdown(std::net::Shutdown::Both).unwrap();
        drop(client);
        assert!(!is_ours(peer, Some(server)));
    }
}
