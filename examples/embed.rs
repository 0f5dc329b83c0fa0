//! Embeds llmjob in a program: gets an endpoint, chats through async-openai, and gives the GPUs back.
//!
//!     cargo run --example embed -- smollm2:135m
//!     cargo run --example embed -- llama3 slurm:hpc

use async_openai::Client;
use async_openai::config::OpenAIConfig;
use async_openai::types::chat::{
    ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs,
};
use futures_util::StreamExt;
use llmjob::{Endpoint, Event, Spec};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    // This makes the program its own relay and agent, so the cluster needs nothing installed.
    llmjob::init();
    tokio::runtime::Runtime::new()?.block_on(chat())
}

async fn chat() -> Result {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: embed MODEL [TARGET]")?;
    let spec = Spec::new(format!("helper={model}"))
        .on(arguments.next().unwrap_or("local".into()))
        .port(0);
    let endpoint = Endpoint::start(spec).await?;
    tokio::spawn(endpoint.events().for_each(async |event| {
        if let Event::Changed(change) = event {
            eprintln!("{}: {}", change.state, change.detail);
        }
    }));
    endpoint.ready().await?;

    let client = Client::with_config(
        OpenAIConfig::new()
            .with_api_base(endpoint.url())
            .with_api_key(endpoint.api_key()),
    );
    let question = ChatCompletionRequestUserMessage::from("What is the capital of France?");
    let request = CreateChatCompletionRequestArgs::default()
        .model("helper")
        .messages([question.into()])
        .temperature(0.0)
        .build()?;
    for choice in client.chat().create(request).await?.choices {
        println!("{}", choice.message.content.unwrap_or_default());
    }

    endpoint.shutdown().await?;
    Ok(())
}
