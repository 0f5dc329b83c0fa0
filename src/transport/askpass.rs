//! What ssh asks and says while it logs in, carried to whoever can answer.
//!
//! ssh runs outside the terminal's session, so it cannot ask by itself. It runs this executable as its `SSH_ASKPASS`,
//! which passes the question back over a private socket.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::ChildStderr;

use crate::error::{Context, Result};
use crate::os::{self, sockets};

/// Set in ssh's environment. It tells this executable that it was run to ask a question, and where.
pub(crate) const ASKPASS_SOCKET: &str = "LLMJOB_ASKPASS_SOCKET";
/// A login that goes quiet for this long may be waiting for the user to act on its last words. A quick one's banner
/// is never shown.
const QUIET: Duration = Duration::from_millis(1500);
const MAX_WORDS: usize = 4096;

type AnswerFn = dyn Fn(&str) -> Option<String> + Send + Sync;
type ShowFn = dyn Fn(&str) + Send + Sync;

/// The user, as far as a login can reach them.
#[derive(Clone, Default)]
pub(crate) struct Prompter {
    /// Answers a question, or refuses to.
    pub answer: Option<Arc<AnswerFn>>,
    /// Shows words that need no answer, such as a request to touch a key.
    pub show: Option<Arc<ShowFn>>,
}

impl fmt::Debug for Prompter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Prompter")
            .field(&self.answer.is_some())
            .finish()
    }
}

impl Prompter {
    /// Uses a thread of its own: a runtime that shuts down would wait for a pooled one, and so for the user.
    pub async fn ask(&self, question: String) -> Option<String> {
        let (answer, (sender, receiver)) = (self.answer.clone()?, tokio::sync::oneshot::channel());
        std::thread::Builder::new()
            .spawn(move || sender.send(answer(&question)))
            .ok()?;
        receiver.await.ok()?
    }
}

#[derive(Serialize, Deserialize)]
enum Prompt {
    Question(String),
    Notice(String),
}

#[derive(Debug, PartialEq)]
pub(super) enum Stuck {
    Unanswered(String),
    Silent,
}

/// One login's exchange with the user.
pub(super) struct Dialogue {
    prompts: UnixListener,
    /// `None` once it has closed.
    stderr: Option<ChildStderr>,
    /// The end of what ssh has said, and how many of those last bytes the user has not seen.
    words: Vec<u8>,
    unseen: usize,
    pub has_answered: bool,
}

impl Dialogue {
    pub fn new(prompts: UnixListener, stderr: Option<ChildStderr>) -> Self {
        Self {
            prompts,
            stderr,
            words: Vec::new(),
            unseen: 0,
            has_answered: false,
        }
    }

    /// Answers questions until one is refused, or ssh has been silent for `timeout`.
    pub async fn attend(&mut self, user: &Prompter, timeout: Duration) -> Stuck {
        loop {
            // ssh prints a second factor's menu before it asks for the choice.
            let stream = tokio::select! {
                            biased;
                            Some(words) = read(&mut self.stderr) => { self.note(&words); continue }
                            (stream, _) = sockets::accept(|| self.prompts.accept()) => stream,
                            () = tokio::time::sleep(QUIET), if self.unseen > 0 => {
                                let words = self.take_unseen();
            for show in user.show.iter().filter(|_| !words.trim().is_empty()) { show(words.trim()); }
                                continue;
                            }
                            () = tokio::time::sleep(timeout) => return Stuck::Silent,
                        };
            let mut stream = BufReader::new(stream);
            match sockets::receive(&mut stream).await {
                Ok(Prompt::Question(question)) => {
                    let Some(answer) = user.ask(self.take_unseen() + &question).await else {
                        return Stuck::Unanswered(question);
                    };
                    self.has_answered = true;
                    sockets::send(&mut stream, &answer).await.ok();
                }
                Ok(Prompt::Notice(notice)) => self.note(format!("{notice}\n").as_bytes()),
                Err(_) => {}
            }
        }
    }

    /// Reads ssh's stderr for as long as it lasts, so that ssh never blocks on it.
    pub async fn last_words(mut self) -> String {
        while let Some(words) = read(&mut self.stderr).await {
            self.note(&words);
        }
        crate::text::last_lines(&String::from_utf8_lossy(&self.words), 5)
    }

    fn note(&mut self, words: &[u8]) {
        self.words.extend(words);
        self.words
            .drain(..self.words.len().saturating_sub(MAX_WORDS));
        self.unseen = (self.unseen + words.len()).min(self.words.len());
    }

    fn take_unseen(&mut self) -> String {
        String::from_utf8_lossy(&self.words[self.words.len() - std::mem::take(&mut self.unseen)..])
            .into()
    }
}

async fn read(stderr: &mut Option<ChildStderr>) -> Option<Vec<u8>> {
    let mut words = Vec::with_capacity(MAX_WORDS);
    if !matches!(stderr.as_mut()?.read_buf(&mut words).await, Ok(1..)) {
        *stderr = None;
    }
    stderr.is_some().then_some(words)
}

/// The `SSH_ASKPASS` side.
pub(crate) async fn ask_supervisor(socket: &Path, text: &str) -> Result<String> {
    let unanswered = "llmjob got no answer to ssh's question";
    let prompt = match os::var("SSH_ASKPASS_PROMPT").as_deref() {
        Some("none") => Prompt::Notice(text.into()),
        Some("confirm") => Prompt::Question(format!("{} (yes/no) ", text.trim_end())),
        _ => Prompt::Question(text.into()),
    };
    let mut stream = BufReader::new(UnixStream::connect(socket).await.context(unanswered)?);
    sockets::send(&mut stream, &prompt)
        .await
        .context(unanswered)?;
    match prompt {
        Prompt::Question(_) => sockets::receive(&mut stream).await.context(unanswered),
        Prompt::Notice(_) => Ok(String::new()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_login_that_stays_silent_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let mut dialogue = Dialogue::new(
            UnixListener::bind(folder.path().join("askpass")).unwrap(),
            None,
        );
        assert_eq!(
            dialogue
                .attend(&Prompter::default(), Duration::from_millis(10))
                .await,
            Stuck::Silent
        );
    }
}
