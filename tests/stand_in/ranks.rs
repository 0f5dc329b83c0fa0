//! The stand-in as one of several ranks, with vLLM's flags. Rank 0 waits for the others, and any rank that loses
//! another exits, in vLLM's words.
//!
//! Variables: `FAILING_RANK` (it fails as it loads, and is slower to exit than the others), and `HANGING_RANK` (it never
//! reaches the rendezvous, until the note `mended` exists).

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::{note_path, var};

/// Returns for rank 0, once all have met.
pub async fn meet(flag: impl Fn(&str) -> Option<String>) {
    let Some(nodes) = flag("--nnodes") else {
        return;
    };
    let rank = flag("--node-rank").unwrap();
    let master = format!(
        "{}:{}",
        flag("--master-addr").unwrap(),
        flag("--master-port").unwrap()
    );
    eprintln!(
        "INFO rank {rank} uses {} at {}",
        var("GLOO_SOCKET_IFNAME"),
        var("VLLM_HOST_IP")
    );
    if var("HANGING_RANK") == rank && !note_path("mended").exists() {
        return std::future::pending().await;
    }
    if rank == "0" {
        let listener = TcpListener::bind(master).await.unwrap();
        for _ in 1..nodes.parse().unwrap() {
            tokio::time::sleep(Duration::from_millis(500)).await;
            eprintln!("INFO waiting for the other ranks");
            tokio::spawn(exit_with(listener.accept().await.unwrap().0));
        }
        if !var("FAILING_RANK").is_empty() {
            std::future::pending().await
        }
        return;
    }
    let head = connect(&master).await;
    if var("FAILING_RANK") == rank {
        eprintln!("ERROR ValueError: the weights of rank {rank} are damaged");
        drop(head);
        tokio::time::sleep(Duration::from_secs(60)).await;
        std::process::exit(1);
    }
    exit_with(head).await;
}

async fn connect(master: &str) -> TcpStream {
    loop {
        let socket = TcpSocket::new_v4().unwrap();
        socket
            .bind((var("VLLM_HOST_IP") + ":0").parse().unwrap())
            .unwrap();
        if let Ok(stream) = socket.connect(master.parse().unwrap()).await {
            return stream;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn exit_with(mut other: TcpStream) {
    other.read_u8().await.ok();
    eprintln!("ERROR RuntimeError: Connection closed by peer");
    std::process::exit(1);
}
