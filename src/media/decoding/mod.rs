//! The decoders, each of which is a few calls to a library.

pub(crate) mod audio;
pub(crate) mod pdf;
pub(crate) mod picture;
