//! Calls from one process to another, each with a typed reply and typed progress.
//!
//! Over a byte stream, a [`Client`] sends a request as one line of JSON. The [`Server`] answers with any number of
//! lines of progress and of parts, and then one with the outcome. The stream may be a socket, a pipe, ssh's stdio or a
//! buffer in this process. Where only a folder is shared, a [`Mailbox`] carries a call and its outcome.
//!
//! Both ends are always the same build, so no message has a version.

mod client;
mod mailbox;
mod server;
#[cfg(test)]
mod tests;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use self::client::{Client, Pending, Received};
pub(crate) use self::mailbox::{Mailbox, Ticket};
pub(crate) use self::server::{Caller, Parts, Server};
use crate::error::{Context, Hint, Result};

pub(crate) trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Message for T {}

/// One thing that can be asked for, with its arguments. [`calls!`] declares these.
pub(crate) trait Call: Message {
    const NAME: &str;
    /// What it yields while it runs, such as the lines of a log.
    type Part: Message;
    type Reply: Message;

    /// Lets a server answer different calls in one `match`, each with its own type.
    fn reply(&self, reply: Self::Reply) -> Result<Encoded> {
        Encoded::new(&reply)
    }
}

/// All the calls that one server takes, as an enum. [`service!`] declares it.
pub(crate) trait Service: Message {
    /// What any of its calls may report for the user to see.
    type Progress: Message;
}

/// A message in JSON, whose type both ends know from the call.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Encoded(Box<RawValue>);

impl Encoded {
    fn new(message: &impl Serialize) -> Result<Self> {
        serde_json::value::to_raw_value(message)
            .map(Self)
            .context("cannot encode a message")
    }

    pub fn decode<T: Message>(&self) -> Result<T> {
        serde_json::from_str(self.0.get())
            .context("cannot understand the other llmjob's answer")
            .hint("if the profile sets `agent`, put this release there")
    }
}

/// One line from a server.
#[derive(Serialize, Deserialize)]
enum Frame {
    Progress(Encoded),
    Part(Encoded),
    Done(Result<Encoded>),
}

/// Declares calls, each as `Name(Argument) -> Reply;` or `Name { argument: Type } -> Reply, yields Part;`.
macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident $arguments:tt -> $reply:ty $(, yields $part:ty)?;)+) => {$(
        $crate::rpc::calls!(@struct $(#[$doc])* $name $arguments);

        impl $crate::rpc::Call for $name {
            const NAME: &str = stringify!($name);
            type Part = $crate::rpc::calls!(@part $($part)?);
            type Reply = $reply;
        }
    )+};
    (@struct $(#[$doc:meta])* $name:ident ($($type:ty),*)) => {
        $(#[$doc])*
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) struct $name($(pub $type),*);
    };
    (@struct $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) struct $name { $(pub $field: $type),* }
    };
    (@part) => { () };
    (@part $part:ty) => { $part };
}

/// Declares [`calls!`], and the enum that a server reads them as.
macro_rules! service {
    (
        enum $service:ident reports $progress:ty;
        $($(#[$doc:meta])* $name:ident $arguments:tt -> $reply:ty $(, yields $part:ty)?;)+
    ) => {
        $crate::rpc::calls! { $($(#[$doc])* $name $arguments -> $reply $(, yields $part)?;)+ }

        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) enum $service {
            $($name(Box<$name>)),+
        }

        impl $crate::rpc::Service for $service {
            type Progress = $progress;
        }

        $(impl From<$name> for $service {
            fn from(call: $name) -> Self {
                Self::$name(call.into())
            }
        })+
    };
}

pub(crate) use {calls, service};
