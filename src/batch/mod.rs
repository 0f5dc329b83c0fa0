//! Pushing a file of requests through an endpoint: for `llmjob batch`, and behind OpenAI's Batch API.
//!
//! | Step | Modules |
//! |---|---|
//! | The input gives items, each of which is one request | [`input`], from [`lines`] or from an [`input_table`] and its [`questions`] |
//! | They are checked and measured before anything is queued | [`survey`], [`resume`] |
//! | Equal ones are merged, and those that start alike are grouped | [`feed`], with the pure [`plan`] |
//! | They are asked, as many at once as suits the engine | [`run`], with the pure [`schedule`]; [`ask`], [`cutter`], [`attacher`], [`transcription`] |
//! | Each result is filed as it comes | [`output`] |
//! | A table's rows are written with their answers, and scored | [`assemble`], [`report`] |

mod about;
mod advice;
mod answer;
mod answerers;
pub(crate) mod api;
mod ask;
mod assemble;
mod attacher;
mod attachment;
mod cell_path;
mod counts;
mod cutter;
mod earlier;
mod feed;
mod input;
mod input_table;
mod item;
mod job;
mod lines;
mod mistakes;
mod model;
mod open;
mod origin;
mod output;
mod pace;
mod packing;
mod pieces;
mod plan;
mod properties;
mod providers;
mod questions;
mod questions_file;
mod report;
mod resume;
mod row_id;
mod row_question;
mod row_results;
mod run;
mod schedule;
mod sink;
mod source;
mod spec;
mod statistics;
mod store;
mod summary;
mod survey;
mod template;
mod transcript;
mod transcription;
mod verdict;
mod watch;

pub(crate) use self::answer::Answer;
pub(crate) use self::counts::AllCounts;
pub use self::counts::BatchCounts;
pub(crate) use self::job::BatchJob;
pub(crate) use self::model::BatchModel;
pub use self::open::OpenBatch;
pub(crate) use self::origin::Origin;
pub(crate) use self::output::BatchOutput;
pub use self::pace::Forecast;
pub use self::questions::{Questions, TooLong};
pub use self::report::{Comparison, Score};
pub(crate) use self::source::AnswerSource;
pub use self::spec::Batch;
pub use self::statistics::Estimate;
pub(crate) use self::store::BatchStore;
pub(crate) use self::summary::BatchNeeds;
pub use self::summary::BatchSummary;
pub(crate) use self::summary::RESUME_HINT;
