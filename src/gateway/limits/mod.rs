//! How much one client may ask of the gateway. Past a limit it is refused at once, and the others are still served.

mod bodies;
mod connections;
mod shape;

pub(super) use self::bodies::Bodies;
pub(super) use self::connections::ConnectionLimit;
pub(crate) use self::connections::max_connections;
pub(super) use self::shape::{BUFFER, check_head, check_shape};
