//! GPUs: what their names tell, what their drivers say, and which of them a process may use.

mod driver;
mod inventory;
mod names;

pub(crate) use self::driver::Driver;
pub(crate) use self::inventory::{Device, Inventory, SELECTORS};
pub(crate) use self::names::by_name;
