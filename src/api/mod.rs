//! The public API. Whatever a command does, a program can do through this.

mod batch;
mod changes;
mod client;
mod detach;
mod doctor;
mod endpoint;
mod flags;
mod forward;
mod inspection;
mod logs;
mod models;
mod profile;
mod program;
mod remote;
mod roles;
mod site;
mod spec;
mod stop;

pub use self::batch::{Batch, OpenBatch};
pub use self::changes::Changes;
pub use self::client::Client;
pub use self::detach::Until;
pub use self::doctor::{Check, Checkup, Verdict};
pub use self::endpoint::Endpoint;
pub use self::flags::option_groups;
pub use self::forward::Forward;
pub use self::inspection::{Inspection, Setting};
pub use self::logs::{Log, LogEcho, LogReader};
pub use self::models::{ModelSource, StoredModel};
pub use self::program::Program;
pub use self::roles::init;
pub use self::site::{Place, Site};
pub use self::spec::Spec;
pub use self::stop::Stopped;
