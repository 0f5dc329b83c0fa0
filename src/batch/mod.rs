//! Pushing a file of requests through an endpoint: for `llmjob batch`, and behind OpenAI's Batch API.
//!
//! An `input` gives items, from `lines` or from an `input_table`. `run` asks them, and `output` files each answer as it
//! comes. For a table, `assemble` then writes the rows with their answers.

mod about;
mod answer;
pub(crate) mod api;
mod assemble;
mod earlier;
mod input;
mod input_table;
mod item;
mod lines;
mod mistakes;
mod model;
mod open;
mod origin;
pub(crate) mod output;
mod packing;
mod properties;
mod providers;
pub(crate) mod questions;
mod run;
mod sink;
mod spec;
mod store;
mod template;
mod verdict;
mod watch;

pub(crate) use self::answer::Answer;
pub(crate) use self::model::BatchModel;
pub use self::open::OpenBatch;
pub(crate) use self::open::RESUME_HINT;
pub(crate) use self::origin::Origin;
pub(crate) use self::output::BatchCounts;
pub(crate) use self::run::AnswerSource;
pub use self::spec::Batch;
pub(crate) use self::store::BatchStore;
