//! What each rank has shown in one run of an engine, and from that, which of them failed first.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::engine::fit::Shortage;
use crate::engine::{Blame, Engine};
use crate::error::Error;

const TAIL_LINES: usize = 12;
/// A rank that lives this long after it has printed an error has got over it.
const COMPLAINT_LASTS: Duration = Duration::from_secs(120);

pub(super) struct RankHealth {
    rank: u32,
    node: String,
    tail: VecDeque<String>,
    printed_at: Instant,
    shortage: Option<(Shortage, Instant)>,
    first_error: Option<Complaint>,
    /// The last line that gave the reason for a failure.
    cause: Option<(String, Instant)>,
    /// How far it has got with loading.
    pub stage: Option<&'static str>,
    exit: Option<(Error, Instant)>,
    /// For a rank on another node: the CPU time that it has used.
    pub cpu_ticks: u64,
}

struct Complaint {
    blame: Blame,
    at: Instant,
    /// The output up to it. What follows is mostly the noise of shutting down.
    tail: String,
}

/// A failure, with the output that explains it.
pub(super) struct Diagnosis {
    pub error: Error,
    pub output: String,
}

impl RankHealth {
    pub fn new(rank: u32, node: String) -> Self {
        Self {
            rank,
            node,
            tail: VecDeque::new(),
            printed_at: Instant::now(),
            shortage: None,
            first_error: None,
            cause: None,
            stage: None,
            exit: None,
            cpu_ticks: 0,
        }
    }

    /// What stands before its lines in the job's log.
    pub fn label(&self) -> String {
        format!("[rank {} on {}]", self.rank, self.node)
    }

    pub fn note_line(&mut self, line: &str, engine: Engine) {
        let now = Instant::now();
        self.printed_at = now;
        self.tail.push_back(line.into());
        if self.tail.len() > TAIL_LINES {
            self.tail.pop_front();
        }
        self.stage = engine.stage(line).or(self.stage);
        if engine.is_cause(line) {
            self.cause = Some((line.into(), now));
        }
        if let Some(shortage) = engine.shortage(line) {
            self.shortage = Some((shortage, now));
        }
        if let Some(blame) = engine.blame(line).filter(|_| self.complaint().is_none()) {
            self.first_error = Some(Complaint {
                blame,
                at: now,
                tail: self.last_lines(),
            });
        }
    }

    pub fn note_exit(&mut self, error: Error) {
        self.exit.get_or_insert((error, Instant::now()));
    }

    /// It has loaded, so nothing that it printed on the way was fatal.
    pub fn note_ready(&mut self) {
        self.first_error = None;
        self.cause = None;
    }

    /// Its last lines, after the reason for a failure if a long traceback has pushed that out of them. They are only of
    /// this run of this engine, whereas the job's log may quote what others were asked.
    pub fn output(&self) -> String {
        self.with_cause(self.last_lines())
    }

    fn with_cause(&self, output: String) -> String {
        match &self.cause {
            Some((line, at)) if at.elapsed() < COMPLAINT_LASTS && !output.contains(line) => {
                format!("{line}\n...\n{output}")
            }
            _ => output,
        }
    }

    pub fn exit(&self) -> Option<&Error> {
        self.exit.as_ref().map(|(error, _)| error)
    }

    pub fn shortage(&self) -> Option<Shortage> {
        let (shortage, at) = self.shortage?;
        (at.elapsed() < COMPLAINT_LASTS).then_some(shortage)
    }

    fn complaint(&self) -> Option<&Complaint> {
        let is_recent = |complaint: &&Complaint| complaint.at.elapsed() < COMPLAINT_LASTS;
        self.first_error.as_ref().filter(is_recent)
    }

    fn last_lines(&self) -> String {
        Vec::from(self.tail.clone()).join("\n")
    }

    fn blames_another(&self) -> bool {
        self.complaint()
            .is_some_and(|complaint| complaint.blame == Blame::AnotherRank)
    }

    fn failed_at(&self) -> Option<Instant> {
        let complained_at = self.complaint().map(|complaint| complaint.at);
        complained_at.or(self.exit.as_ref().map(|(_, at)| *at))
    }
}

/// Traces a failure of the whole to one rank. The first to exit is often another, which has merely lost that one.
pub(super) fn trace(ranks: &[RankHealth], error: Error) -> Diagnosis {
    let mut suspects: Vec<_> = ranks.iter().filter(|one| !one.blames_another()).collect();
    if suspects.is_empty() {
        suspects.extend(ranks);
    }
    let failed = suspects.iter().filter(|one| one.failed_at().is_some());
    if let Some(first) = failed.min_by_key(|one| one.failed_at()) {
        let cause = first.exit().cloned().unwrap_or(error);
        let complaint = first.complaint().map(|complaint| complaint.tail.clone());
        return Diagnosis {
            error: cause.during(format!(
                "rank {} on {} failed first",
                first.rank, first.node
            )),
            output: complaint.unwrap_or_else(|| first.with_cause(first.last_lines())),
        };
    }
    match suspects.iter().min_by_key(|one| one.printed_at) {
        Some(first) => Diagnosis {
            error: error.during(format!(
                "rank {} on {} fell silent first",
                first.rank, first.node
            )),
            output: first.last_lines(),
        },
        None => Diagnosis {
            error,
            output: String::new(),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOST: &str = "RuntimeError: Connection closed by peer";

    /// Each event is a rank and a line that it prints, or `exit`.
    fn verdict(events: &[(usize, &str)]) -> (String, String) {
        let mut ranks = [0, 1, 2].map(|rank| RankHealth::new(rank, format!("n{rank}")));
        for (rank, event) in events {
            std::thread::sleep(Duration::from_millis(1));
            match *event {
                "exit" => ranks[*rank].note_exit(Error::new("it exited")),
                line => ranks[*rank].note_line(line, Engine::FOR_SEVERAL_NODES),
            }
        }
        let Diagnosis { error, output } = trace(&ranks, Error::new("it hangs"));
        (error.to_string(), output)
    }

    #[test]
    fn a_rank_that_only_lost_another_is_not_blamed_for_exiting_first() {
        let events = [
            (0, LOST),
            (0, "exit"),
            (2, "ValueError: bad weights"),
            (2, LOST),
        ];
        assert_eq!(
            verdict(&events),
            (
                "rank 2 on n2 failed first".into(),
                "ValueError: bad weights".into()
            )
        );
    }

    #[test]
    fn a_rank_that_is_killed_prints_nothing_and_is_still_found() {
        let events = [(1, "loading"), (0, LOST), (0, "exit"), (1, "exit")];
        assert_eq!(
            verdict(&events),
            ("rank 1 on n1 failed first".into(), "loading".into())
        );
    }

    #[test]
    fn of_ranks_that_hang_the_one_that_fell_silent_first_is_shown() {
        let events = [
            (1, "starting"),
            (2, "waiting"),
            (0, "DistStoreError: Timed out"),
            (0, "exit"),
        ];
        assert_eq!(
            verdict(&events),
            ("rank 1 on n1 fell silent first".into(), "starting".into())
        );
    }
}
