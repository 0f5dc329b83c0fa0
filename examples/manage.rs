//! Manages an endpoint that another process has started: doubles it, runs a batch on it, and stops it.
//!
//!     cargo run --example manage -- NAME in.jsonl out.jsonl

use std::time::Duration;

use llmjob::{Batch, Changes, Client, Log};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, input, output] = arguments.as_slice() else {
        return Err("usage: manage NAME IN OUT".into());
    };
    let client = Client::new()?;
    for status in client.list().await {
        println!("{} is {} on {}", status.name, status.state, status.target);
    }

    let changes = Changes::new()
        .replicas(2)
        .keep_for(Duration::from_secs(3600));
    client.set(name, changes).await?;
    let status = client.wait(name, Some(Duration::from_secs(600))).await?;
    println!("{} replicas serve", status.models[0].replicas);

    let counts = client.batch(name, &Batch::new(input, output)).await?;
    println!("{} of {} lines are done", counts.done(), counts.total);

    client.stop(name).await?;
    let requests = client.logs(name, Log::Requests).await?.read();
    println!("{}", requests.unwrap_or_default());
    Ok(())
}
