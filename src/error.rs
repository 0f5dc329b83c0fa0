//! The error type: what failed, why, and what to do next.
//!
//! Errors cross process and machine boundaries, so they are plain, serialisable text.

use std::any::Any;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// What most of llmjob's functions return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation, the chain of its causes, and a hint.
///
/// `{}` shows the operation alone, and `{:#}` appends the causes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    message: String,
    cause: Option<Box<Error>>,
    hint: Option<String>,
    kind: Kind,
}

/// The distinctions that callers act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Failed,
    /// The request itself is wrong.
    Usage,
    /// This machine has no route to a download; another machine may.
    Offline,
    /// The target or its scheduler did not answer, which says nothing about what it was asked.
    Unanswered,
    /// The site has said, several times, that it allows no connection to a job.
    Unreachable,
    /// ssh was denied. Trying again could lock the account.
    LoginRefused,
    /// No node can take a job now, but one may wait in the queue.
    OutOfService,
    /// The engine does not suit the model or the machine, so starting it again cannot help.
    Unsuitable,
    /// A later release wrote the file, which must be left as it is.
    TooNew,
}

impl Error {
    /// An operation that failed.
    pub fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            cause: None,
            hint: None,
            kind: Kind::Failed,
        }
    }

    /// A request that is wrong in itself.
    pub fn usage(message: impl Display) -> Self {
        Self::new(message).of_kind(Kind::Usage)
    }

    pub(crate) fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Says what the user can do about it.
    #[must_use]
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self {
            hint: Some(hint.to_string()),
            ..self
        }
    }

    /// Puts a hint in place of any that it or its causes have.
    pub(crate) fn rehinted(mut self, hint: impl Display) -> Self {
        let mut next = self.cause.as_deref_mut();
        while let Some(cause) = next {
            cause.hint = None;
            next = cause.cause.as_deref_mut();
        }
        self.with_hint(hint)
    }

    /// Gives it a hint, unless it has one.
    pub(crate) fn or_hint(self, hint: impl Display) -> Self {
        if self.hint().is_some() {
            self
        } else {
            self.with_hint(hint)
        }
    }

    /// Passes on another program's own words, if it said any.
    #[must_use]
    pub fn because(self, words: impl Display) -> Self {
        match words.to_string().trim() {
            "" => self,
            words => Self {
                cause: Some(Box::new(Self::new(words))),
                ..self
            },
        }
    }

    /// Makes this error the cause of a wider one.
    pub(crate) fn during(self, operation: impl Display) -> Self {
        Self {
            kind: self.kind,
            cause: Some(Box::new(self)),
            ..Self::new(operation)
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether the target was out of reach, so that nothing has been learnt about what it was asked.
    pub(crate) fn is_unanswered(&self) -> bool {
        matches!(self.kind, Kind::Offline | Kind::Unanswered)
    }

    /// What the user can do about it. The hint nearest the root cause is the most specific.
    pub fn hint(&self) -> Option<&str> {
        self.cause
            .as_ref()
            .and_then(|cause| cause.hint())
            .or(self.hint.as_deref())
    }

    /// Whether the request itself was wrong, so that repeating it cannot help.
    pub fn is_usage(&self) -> bool {
        self.kind == Kind::Usage
    }

    /// Its causes, nearest first.
    pub fn causes(&self) -> impl Iterator<Item = &Error> {
        std::iter::successors(self.cause.as_deref(), |error| error.cause.as_deref())
    }

    fn capture(error: &dyn std::error::Error) -> Self {
        Self {
            cause: error.source().map(|source| Box::new(Self::capture(source))),
            ..Self::new(error)
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if f.alternate() {
            self.causes()
                .try_for_each(|cause| write!(f, ": {}", cause.message))?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

/// Names the operation that a failure interrupted.
pub(crate) trait Context<T> {
    fn context(self, operation: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Context<T> for Result<T, E> {
    fn context(self, operation: impl Display) -> Result<T> {
        self.map_err(|error| {
            let ours = (&error as &dyn Any).downcast_ref::<Error>().cloned();
            ours.unwrap_or_else(|| Error::capture(&error))
                .during(operation)
        })
    }
}

impl<T> Context<T> for Option<T> {
    fn context(self, operation: impl Display) -> Result<T> {
        self.ok_or_else(|| Error::new(operation))
    }
}

/// Says what to do about a failure.
pub(crate) trait Hint {
    fn hint(self, hint: impl Display) -> Self;
}

impl<T> Hint for Result<T> {
    fn hint(self, hint: impl Display) -> Self {
        self.map_err(|error| error.with_hint(hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_keeps_the_kind_and_the_most_specific_hint() {
        let inner: Result<()> = Err(Error::usage("bad port")
            .because("99999")
            .with_hint("use 1 to 65535"));
        let error = inner
            .context("cannot read the profile")
            .hint("see the manual")
            .unwrap_err();
        assert_eq!(
            format!("{error:#}"),
            "cannot read the profile: bad port: 99999"
        );
        assert_eq!(error.hint(), Some("use 1 to 65535"));
        assert!(error.is_usage());
    }
}
