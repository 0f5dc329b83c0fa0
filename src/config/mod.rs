//! What the user wants: from flags, profiles or a program, to the desired state of an endpoint.
//!
//! Options are merged here as maps, layer over layer. Everything above gets them as structs.

mod catalogue;
mod changes;
mod checks;
mod command_line;
mod desired;
mod file;
mod home;
mod layer;
mod model;
mod pool;
mod resolve;
mod settings;

pub(crate) use self::catalogue::Catalogue;
pub use self::catalogue::CatalogueEntry;
pub(crate) use self::changes::{ChangeSet, End};
pub(crate) use self::desired::{DesiredState, Supervision};
pub(crate) use self::file::{Config, parse_toml};
pub(crate) use self::home::Home;
pub(crate) use self::layer::{Layer, groups};
pub(crate) use self::model::Model;
pub(crate) use self::pool::PoolSpec;
pub(crate) use self::resolve::resolve;
pub(crate) use self::settings::{ModelOptions, Settings};
