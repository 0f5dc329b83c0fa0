//! Asking `sbatch --test-only` about one request after another, without being a nuisance.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::commands::{query, sbatch, words};
use super::request::{self, TestAnswer};
use crate::error::Result;
use crate::scheduler::job_dirs::JobDirs;

/// The trial of the job at its real size is the 24th.
const MAX_TRIES: usize = 23;
/// Between tries, once a site has refused one.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Trials<'a> {
    folders: &'a JobDirs,
    answers: HashMap<Vec<String>, TestAnswer>,
    /// The site's messages, each once, in the order in which they came.
    pub refusals: Vec<String>,
    next_at: Instant,
}

/// One try, at once.
pub(super) async fn ask(folders: &JobDirs, arguments: &[String]) -> Result<TestAnswer> {
    let arguments = [arguments, &words(["--wrap=true"])].concat();
    let output = sbatch(folders, "--test-only", arguments).await?;
    let answer = request::answer(&output);
    // The limit on queued jobs will pass, unless it is 0: that is how some sites say that an account is missing.
    if output.stderr.contains("MaxSubmitJob") {
        let queued = query(
            &folders.host,
            words(["squeue", "--noheader", "--me", "--format=%i"]),
        )
        .await;
        if !queued.is_ok_and(|jobs| jobs.trim().is_empty()) {
            return Ok(TestAnswer::Unclear);
        }
    }
    Ok(answer)
}

impl<'a> Trials<'a> {
    pub fn new(folders: &'a JobDirs) -> Self {
        Self {
            folders,
            answers: HashMap::new(),
            refusals: Vec::new(),
            next_at: Instant::now(),
        }
    }

    pub fn count(&self) -> usize {
        self.answers.len()
    }

    /// `None` once the tries are used up. Nothing is asked twice.
    pub async fn ask(&mut self, arguments: Vec<String>) -> Result<Option<TestAnswer>> {
        if let Some(answer) = self.answers.get(&arguments) {
            return Ok(Some(answer.clone()));
        }
        if self.count() >= MAX_TRIES {
            return Ok(None);
        }
        self.pause().await;
        let answer = ask(self.folders, &arguments).await?;
        if let TestAnswer::Refused(words) | TestAnswer::NoNode(words) = &answer {
            self.note_refusal(words);
        }
        if !self.refusals.is_empty() {
            self.next_at = Instant::now() + PAUSE;
        }
        self.answers.insert(arguments, answer.clone());
        Ok(Some(answer))
    }

    pub fn note_refusal(&mut self, words: &str) {
        if !self.refusals.iter().any(|known| known == words) {
            self.refusals.push(words.into());
        }
    }

    /// Waits until the next try is due.
    pub async fn pause(&self) {
        sleep_until(self.next_at).await;
    }
}
