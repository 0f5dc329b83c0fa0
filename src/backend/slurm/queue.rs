//! Reading `squeue`, and the causes of a job's end.

use std::time::Duration;

use jiff::Timestamp;

use super::{query, words};
use crate::backend::{Cause, Seen};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::link::messages::{Ending, Epitaph};
use crate::spec::units::Span;

/// The reason and the name can hold anything, so they come last and the separator is unusual.
const FORMAT: &str = "--format=%i|~%T|~%N|~%M|~%L|~%S|~%b|~%r|~%j";

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub id: String,
    pub name: String,
    pub state: String,
    nodes: String,
    pub elapsed: Option<Duration>,
    pub time_left: Option<Duration>,
    start: Option<Timestamp>,
    pub gres: String,
    reason: String,
}

/// A job's id, and the option that names its cluster if `sbatch` gave one, as in `123;gpu`.
pub(super) fn split_id(id: &str) -> (&str, Option<String>) {
    id.split_once(';').map_or((id, None), |(id, cluster)| (id, Some(format!("--clusters={cluster}"))))
}

/// This user's jobs that match `filters`, those that have lately ended included.
pub(super) async fn rows(host: &Host, filters: impl IntoIterator<Item = String>) -> Result<Vec<Row>> {
    let mut argv = words(["squeue", "--noheader", "--all", "--me", "--states=all", FORMAT]);
    argv.extend(filters);
    Ok(query(host, argv).await?.lines().filter_map(Row::parse).collect())
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.trim().splitn(9, "|~").collect();
        let [id, state, nodes, elapsed, left, start, gres, reason, name] = fields[..] else { return None };
        let length = |text| Span::from_slurm(text).map(|span| span.0);
        Some(Self {
            id: id.into(),
            name: name.into(),
            state: state.into(),
            nodes: nodes.into(),
            elapsed: length(elapsed),
            time_left: length(left),
            start: start.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok()),
            gres: gres.into(),
            reason: reason.into(),
        })
    }

    /// `None` once the job has ended. A state that we do not know is taken for a wait.
    pub fn live(&self) -> Option<Seen> {
        Some(match self.state.as_str() {
            "COMPLETED" | "CANCELLED" | "FAILED" | "TIMEOUT" | "PREEMPTED" | "NODE_FAIL" | "BOOT_FAIL" | "DEADLINE"
            | "OUT_OF_MEMORY" | "REVOKED" => return None,
            "COMPLETING" | "STAGE_OUT" => Seen::Ending,
            "RUNNING" | "SUSPENDED" | "STOPPED" | "SIGNALING" | "RESIZING" => {
                Seen::Running { node: self.nodes.clone(), elapsed: self.elapsed, time_left: self.time_left }
            }
            "PENDING" => match hopeless(&self.reason) {
                Some(option) => Seen::Stuck(
                    Error::new(format!("job {} can never start", self.id))
                        .because(format!("Slurm holds it for {}", self.reason))
                        .with_hint(format!("change {option}")),
                ),
                None => Seen::Queued { reason: in_plain_words(&self.reason), expected: self.start },
            },
            "CONFIGURING" => Seen::Queued { reason: "its node is starting up".into(), expected: None },
            state => Seen::Queued { reason: format!("in state {state}"), expected: None },
        })
    }
}

/// The option to change, if a pending job's reason is one that waiting cannot clear.
fn hopeless(reason: &str) -> Option<&'static str> {
    let per_job = reason.contains("PerJob") || reason.contains("PerNode") || reason.starts_with("QOSMin");
    Some(match reason {
        "PartitionTimeLimit" | "QOSMaxWallDurationPerJobLimit" | "AssocMaxWallDurationPerJobLimit" => {
            "--time to less; --for keeps an endpoint across several jobs"
        }
        "InvalidAccount" | "AccountNotAllowed" => "--account",
        "InvalidQOS" | "QOSNotAllowed" => "--qos",
        "PartitionConfig" | "BadConstraints" => "--partition, --time, --gpus, --cpus or --mem",
        "DependencyNeverSatisfied" => "--sbatch-arg",
        _ if per_job && reason.contains("GRES") => "--gpus or --qos",
        _ if per_job && reason.contains("Cpu") => "--cpus or --qos",
        _ if per_job && reason.contains("Mem") => "--mem or --qos",
        _ if per_job => "--qos, or ask for less",
        _ => return None,
    })
}

fn in_plain_words(reason: &str) -> String {
    match reason {
        "None" | "" => "waiting for the scheduler".into(),
        "Resources" => "waiting for resources".into(),
        "Priority" => "waiting behind other jobs".into(),
        "JobHeldUser" | "JobHeldAdmin" => format!("on hold ({reason})"),
        _ if reason.starts_with("QOS") || reason.starts_with("Assoc") => format!("waiting under a limit ({reason})"),
        _ => format!("waiting ({reason})"),
    }
}

/// Why a job ended: from its final state if Slurm still knows it, else from its output and its agent's last word.
pub(super) fn cause(state: Option<&str>, epitaph: Option<Epitaph>, log: &str) -> Cause {
    let notice = log.lines().rfind(|line| line.contains("*** JOB ") && line.contains(" CANCELLED AT "));
    let due_to = |words: &str| notice.is_some_and(|line| line.contains(words));
    match (state, epitaph.map(|epitaph| epitaph.ending)) {
        (Some("PREEMPTED"), _) => Cause::Preempted,
        _ if due_to("DUE TO PREEMPTION") => Cause::Preempted,
        (Some("TIMEOUT" | "DEADLINE"), _) => Cause::Walltime,
        (Some("NODE_FAIL" | "BOOT_FAIL"), _) => Cause::lost("the job's node failed", ""),
        (Some("OUT_OF_MEMORY"), _) => {
            Cause::Failed(Error::new("the job ran out of memory").with_hint("ask for more --mem"))
        }
        (Some("CANCELLED"), _) => Cause::Cancelled,
        _ if due_to("DUE TO TIME LIMIT") => Cause::Walltime,
        _ if due_to("DUE TO NODE FAILURE") => Cause::lost("the job's node failed", ""),
        _ if notice.is_some() => Cause::Cancelled,
        (None, Some(Ending::Signalled)) => Cause::Unknown,
        (_, Some(ending)) => ending.into(),
        (Some("FAILED"), None) => Cause::lost("the job failed", log),
        (_, None) => Cause::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn live(state: &str, times: &str, reason: &str) -> Option<Seen> {
        Row::parse(&format!("7|~{state}|~b04-[09-10]|~{times}|~gres:gpu:2|~{reason}|~a|~b")).unwrap().live()
    }

    #[test]
    fn odd_times_and_unknown_states_are_tolerated() {
        let running = |elapsed: Option<u64>, left: Option<u64>| {
            let (elapsed, time_left) = (elapsed.map(Duration::from_secs), left.map(Duration::from_secs));
            Some(Seen::Running { node: "b04-[09-10]".into(), elapsed, time_left })
        };
        assert_eq!(live("RUNNING", "4:00|~2-12:00:00|~N/A", "None"), running(Some(240), Some(216_000)));
        assert_eq!(live("RUNNING", "INVALID|~UNLIMITED|~Unknown", "None"), running(None, None));
        assert_eq!(
            live("NEW", "0:00|~1:00|~N/A", ""),
            Some(Seen::Queued { reason: "in state NEW".into(), expected: None })
        );
        assert!(Row::parse("CLUSTER: gpu").is_none());
    }

    #[test]
    fn only_a_limit_on_each_job_is_hopeless() {
        assert_eq!(hopeless("QOSMaxGRESPerJob"), Some("--gpus or --qos"));
        for reason in ["QOSMaxGRESPerUser", "QOSMaxJobsPerUserLimit", "AssocGrpGRES", "ReqNodeNotAvail, Reserved"] {
            assert_eq!(hopeless(reason), None);
        }
    }

    #[test]
    fn a_purged_jobs_cause_comes_from_its_output() {
        let signalled = || Some(Epitaph { ending: Ending::Signalled, ran: Duration::ZERO });
        let purged = |suffix| {
            cause(None, signalled(), &format!("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 1 {suffix}***"))
        };
        assert_eq!(purged("DUE TO PREEMPTION "), Cause::Preempted);
        assert_eq!(purged("DUE TO TIME LIMIT "), Cause::Walltime);
        assert_eq!(purged(""), Cause::Cancelled);
        assert_eq!(cause(None, signalled(), ""), Cause::Unknown);
    }

    #[test]
    fn a_row_withstands_damage() {
        let rows =
            ["7|~RUNNING|~n[1-2]|~4:00|~2-12:00:00|~1767225600|~gpu:2|~None|~a", "7|~PENDING|~|~0|~5|~99|~|~QOSMin|~a"];
        crate::testing::withstands_damage(&rows, |text| Row::parse(text).map(|row| row.live()));
    }
}
