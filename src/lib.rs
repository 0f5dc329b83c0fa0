//! Serve a language model from a Slurm or Kubernetes GPU allocation on one localhost URL.
//!
//! A [`Spec`] says what to serve and where. An [`Endpoint`] gets the allocation, starts and checks the engine, serves
//! OpenAI clients, and gives the GPUs back. A [`Client`] lists, changes and stops endpoints, whichever process has
//! started them.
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
//!
//! The features `kubernetes` and `cli` are on by default. Without the first, a `k8s` target is refused; without the
//! second, the `llmjob` command is not built.

#![warn(missing_docs)]
#![cfg_attr(
    not(test),
    warn(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::print_stdout,
        clippy::print_stderr
    )
)]

mod agent;
mod api;
mod batch;
mod config;
mod control;
mod daemons;
mod engine;
mod error;
mod gateway;
mod gpu;
mod link;
mod logging;
mod media;
mod openai;
mod os;
mod provision;
mod registry;
mod rpc;
mod scheduler;
mod store;
mod supervisor;
mod table;
#[cfg(test)]
mod testing;
pub mod text;
mod translate;
mod transport;
mod types;

pub use api::{
    Bench, BenchReport, BenchStep, Changes, Chat, ChatPiece, Check, Checkup, Client, ClusterBatch,
    ClusterRun, CodingAgent, Endpoint, Inspection, LogEcho, LogReader, ModelSource, Place, Program,
    Setting, Site, Spec, StoredModel, Verdict, init,
};
pub use batch::BatchCounts;
pub use batch::{
    Batch, BatchSummary, Comparison, Estimate, Forecast, OpenBatch, Questions, Score, TooLong,
};
pub use config::CatalogueEntry;
pub use control::{Log, Stopped, Unattended, Until};
pub use daemons::Forward;
pub use error::{Error, Result};
pub use os::signals::Terminations;
pub use registry::variables::dead_end_variables;
pub use scheduler::Supply;
pub use store::upkeep::{Presence, Removed};
pub use types::history::History;
pub use types::status::{
    BatchStatus, Change, Counts, EndReason, Event, GpuUsage, JobStage, JobStatus, KeyStatus,
    ModelStatus, PromptCache, State, Status, Task, Usage,
};
pub use types::units;

/// The options that flags, profiles and [`Spec::option`] share, for a program that offers them to its own users.
pub mod options {
    pub use crate::api::option_groups as groups;
    pub use crate::types::options::{Arity, Group, Key, ModelSetting};
}
