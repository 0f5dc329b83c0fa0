//! Serve a language model from a Slurm or Kubernetes GPU allocation on one localhost URL.
//!
//! A [`Spec`] says what to serve and where. An [`Endpoint`] gets the allocation, starts and checks the engine, serves
//! OpenAI clients, and gives the GPUs back.
//!
//! ```no_run
//! use llmjob::{Endpoint, Spec};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     llmjob::init();
//!     tokio::runtime::Runtime::new()?.block_on(async {
//!         let endpoint = Endpoint::start(Spec::new("llama3").on("slurm:hpc")).await?;
//!         endpoint.ready().await?;
//!         println!("point an OpenAI client at {}", endpoint.url());
//!         endpoint.shutdown().await?;
//!         Ok(())
//!     })
//! }
//! ```

#![warn(missing_docs)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::print_stdout, clippy::print_stderr)
)]

mod agent;
mod backend;
mod batch;
#[doc(hidden)]
pub mod cli;
mod endpoint;
mod engine;
mod errand;
mod error;
mod gateway;
mod host;
mod link;
mod logging;
mod openai;
mod os;
mod role;
mod spec;
mod store;
mod supervisor;
mod tally;
#[cfg(test)]
mod testing;
mod text;

pub use endpoint::Endpoint;
pub use error::Error;
pub use role::init;
pub use spec::Spec;
pub use supervisor::status::{
    Change, Counts, EndReason, Event, GpuUsage, JobStatus, ModelStatus, State, Status, Usage,
};
