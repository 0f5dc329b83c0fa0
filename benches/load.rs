//! A load generator for `scripts/bench`: `load ADDRESS CLIENTS SECONDS <BODY`. ADDRESS may be a socket's path.
//!
//! Each client posts BODY as a chat, once and then until the time is up, on one connection. A token of the stand-in
//! engine that carries its send time gives its delay. The figures are printed as JSON.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Clients arrive over this long. Started in step, their paced tokens would all fall due at once.
const RAMP: Duration = Duration::from_millis(100);
/// Enough of a stream to hold its last event.
const TAIL: usize = 16;

/// In microseconds.
#[derive(Default)]
struct Tally {
    latencies: Vec<u64>,
    token_delays: Vec<u64>,
    tokens: usize,
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// The first request's time includes connecting.
async fn client(address: String, body: Bytes, start: Instant, until: Instant) -> Result<Tally> {
    tokio::time::sleep_until(start.into()).await;
    let mut sent = Instant::now();
    let mut sender = if address.starts_with('/') {
        speak_http(UnixStream::connect(&address).await?).await?
    } else {
        let stream = TcpStream::connect(&address).await?;
        stream.set_nodelay(true)?;
        speak_http(stream).await?
    };
    let mut tally = Tally::default();
    let key = format!(
        "Bearer {}",
        std::env::var("OPENAI_API_KEY").unwrap_or_default()
    );
    while tally.latencies.is_empty() || sent < until {
        let request = http::Request::post("/v1/chat/completions")
            .header("host", "localhost")
            .header("authorization", &key)
            .header("content-type", "application/json");
        sender.ready().await?;
        let mut response = sender
            .send_request(request.body(Full::new(body.clone()))?)
            .await?;
        if !response.status().is_success() {
            return Err(format!("the server answered {}", response.status()).into());
        }
        let is_stream = response
            .headers()
            .get("content-type")
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event"));
        let mut tail = Vec::new();
        while let Some(frame) = response.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
            tally.tokens += memmem::find_iter(&data, b"\"content\"").count();
            let stamps = memchr::memchr_iter(b'@', &data).filter_map(|at| {
                str::from_utf8(data.get(at + 1..at + 17)?)
                    .ok()?
                    .parse()
                    .ok()
            });
            tally
                .token_delays
                .extend(stamps.map(|stamp: u64| now.saturating_sub(stamp)));
            tail.extend(&data[data.len().saturating_sub(TAIL)..]);
            tail.drain(..tail.len().saturating_sub(TAIL));
        }
        if is_stream && !tail.trim_ascii_end().ends_with(b"[DONE]") {
            return Err("a stream was cut short".into());
        }
        tally.latencies.push(
            std::mem::replace(&mut sent, Instant::now())
                .elapsed()
                .as_micros() as u64,
        );
    }
    Ok(tally)
}

fn percentile(mut values: Vec<u64>, percent: usize) -> Option<u64> {
    values.sort_unstable();
    values.get(values.len() * percent / 100).copied()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, address, clients, seconds] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: load ADDRESS CLIENTS SECONDS <BODY".into());
    };
    let (clients, body): (u32, _) = (
        clients.parse()?,
        Bytes::from(std::io::read_to_string(std::io::stdin())?),
    );
    let started = Instant::now();
    let until = started + Duration::from_secs_f64(seconds.parse()?);
    let start = |number| started + RAMP * number / clients;
    let running: Vec<_> = (0..clients)
        .map(|number| tokio::spawn(client(address.clone(), body.clone(), start(number), until)))
        .collect();
    let mut all = Tally::default();
    for client in running {
        let tally = client.await??;
        all.latencies.extend(tally.latencies);
        all.token_delays.extend(tally.token_delays);
        all.tokens += tally.tokens;
    }
    let seconds = started.elapsed().as_secs_f64();
    let figures = serde_json::json!({
        "requests_per_second": all.latencies.len() as f64 / seconds,
        "tokens_per_second": all.tokens as f64 / seconds,
        "latency_p50_us": percentile(all.latencies, 50),
        "token_delay_max_ms": all.token_delays.iter().max().map(|delay| *delay as f64 / 1e3),
        "token_delay_p99_ms": percentile(all.token_delays, 99).map(|delay| delay as f64 / 1e3),
    });
    println!("{figures}");
    Ok(())
}
