//! Reading `squeue`, and the causes of a job's end.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::commands::{query, unexpected_output, words};
use super::grant::Allocation;
use crate::error::{Error, Result};
use crate::scheduler::job_dirs::SCRIPT;
use crate::scheduler::{Cause, JOB_PREFIX, JobState};
use crate::transport::Host;
use crate::types::units::Span;
use crate::types::{Ending, ExitRecord};

/// The last three can hold anything, so the separator is unusual.
const FIELDS: [&str; 24] = [
    "JobID",
    "State",
    "NodeList",
    "TimeUsed",
    "TimeLeft",
    "StartTime",
    "EndTime",
    "PreemptTime",
    "RestartCnt",
    "Partition",
    "TimeLimit",
    "NumNodes",
    "NumTasks",
    "Sockets",
    "OverSubscribe",
    EXCLUSIVE,
    "tres-alloc",
    "tres-per-job",
    "tres-per-node",
    "tres-per-socket",
    "tres-per-task",
    "Reason",
    "Command",
    "Name",
];
const SEPARATOR: &str = "|~";
/// Slurm has this field from 26.05. An older one complains of it, and leaves its column empty.
const EXCLUSIVE: &str = "Exclusive";
const REVOKED: &str = "REVOKED";
const MAX_NODES: usize = 4096;

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub id: String,
    /// Its owner can change this.
    pub name: String,
    script: String,
    pub state: String,
    nodes: String,
    pub elapsed: Option<Duration>,
    pub time_left: Option<Duration>,
    start: Option<Timestamp>,
    pub was_requeued: bool,
    was_preempted: bool,
    pub allocation: Allocation,
    reason: String,
}

/// The names in a list such as `a1,b04-[09-10,12]`. Only a name's first range is expanded.
pub(super) fn node_names(list: &str) -> Vec<String> {
    let mut names = Vec::new();
    let mut is_in_brackets = false;
    let is_between_items = |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        c == ',' && !is_in_brackets
    };
    for item in list.split(is_between_items).filter(|item| !item.is_empty()) {
        let Some((start, (ranges, end))) = item
            .split_once('[')
            .and_then(|(start, rest)| Some((start, rest.split_once(']')?)))
        else {
            names.push(item.into());
            continue;
        };
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len();
            let numbers = first.parse().unwrap_or(1u32)..=last.parse().unwrap_or(0);
            names.extend(
                numbers
                    .take(MAX_NODES)
                    .map(|number| format!("{start}{number:0width$}{end}")),
            );
        }
    }
    names
}

/// This user's jobs, those that have lately ended included. `cluster` is the option that names another cluster.
pub(super) async fn rows(host: &Host, cluster: Option<String>) -> Result<Vec<Row>> {
    // A size of 0 cuts nothing short.
    let format = format!("--Format={}:0", FIELDS.join(&format!(":0{SEPARATOR},")));
    let mut argv = words(["squeue", "--all", "--me", "--states=all", &format]);
    // A federation may start a job on a sibling cluster. Elsewhere the option changes nothing.
    argv.push(cluster.unwrap_or("--federation".into()));
    read_rows(&query(host, argv).await?)
}

/// A site may print a banner, and a user's own job may have any name. But to skip a row of ours would take its job for
/// gone. So would taking a wrapper's own text for an empty list, which is why the header must be there.
fn read_rows(listing: &str) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let mut has_header = false;
    for line in listing.lines() {
        match Row::parse(line) {
            Some(row) if row.id == "JOBID" => has_header = true,
            Some(row) => rows.push(row),
            None if line.contains(JOB_PREFIX)
                && line.trim_start().starts_with(|c: char| c.is_ascii_digit()) =>
            {
                return Err(unexpected_output("squeue", line));
            }
            None => {}
        }
    }

    if rows.is_empty() && !has_header {
        return Err(unexpected_output("squeue", listing));
    }

    // Each cluster of a federation that did not get a job keeps a revoked copy of it.
    let real: BTreeSet<_> = rows
        .iter()
        .filter(|row| row.state != REVOKED)
        .map(|row| row.id.clone())
        .collect();
    rows.retain(|row| row.state != REVOKED || !real.contains(&row.id));
    Ok(rows)
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let values: Vec<_> = line.trim().splitn(FIELDS.len(), SEPARATOR).collect();
        if values.len() < FIELDS.len() {
            return None;
        }
        let field = |name: &str| {
            FIELDS
                .iter()
                .position(|field| *field == name)
                .map_or("", |at| values[at].trim())
        };
        let length = |name| Span::from_slurm(field(name)).map(|span| span.0);
        // A job that has not started may give a range.
        let count = |name| {
            field(name)
                .rsplit('-')
                .next()
                .and_then(|count| count.parse().ok())
                .unwrap_or(1)
        };
        let moment = |name| {
            field(name)
                .parse()
                .ok()
                .and_then(|seconds| Timestamp::from_second(seconds).ok())
        };
        // `TimeLeft` goes by the limit in whole minutes, so it misses an end that was moved to an exact time.
        // A preemption moves the end too, to that of its grace, but is no walltime.
        let end = moment("EndTime").filter(|_| moment("PreemptTime").is_none());
        let until_end = || {
            let whole_length =
                Duration::try_from(end?.duration_since(moment("StartTime")?)).ok()?;
            Some(whole_length.saturating_sub(length("TimeUsed")?))
        };
        Some(Self {
            id: field("JobID").into(),
            name: field("Name").into(),
            script: field("Command").into(),
            state: field("State").into(),
            nodes: field("NodeList").into(),
            elapsed: length("TimeUsed"),
            time_left: length("TimeLeft").map(|left| left.min(until_end().unwrap_or(left))),
            start: moment("StartTime"),
            was_requeued: field("RestartCnt")
                .parse()
                .is_ok_and(|restarts: u32| restarts > 0),
            was_preempted: moment("PreemptTime").is_some(),
            reason: field("Reason").into(),
            allocation: Allocation {
                partition: field("Partition").into(),
                time_limit: length("TimeLimit"),
                nodes: count("NumNodes"),
                tasks: count("NumTasks"),
                sockets_per_node: count("Sockets"),
                is_exclusive: match field(EXCLUSIVE) {
                    "" => field("OverSubscribe") == "NO",
                    // Since there has been this field, `OverSubscribe` is NO for an ordinary job too.
                    scope => matches!(scope, "NODE" | "TOPO"),
                },
                has_started: !field("NodeList").is_empty(),
                totals: field("tres-alloc").into(),
                gpus_per_job: field("tres-per-job").into(),
                gpus_per_node: field("tres-per-node").into(),
                gpus_per_socket: field("tres-per-socket").into(),
                gpus_per_task: field("tres-per-task").into(),
            },
        })
    }

    /// The name under which llmjob submitted it, if it did.
    ///
    /// That is its script's folder, which nobody can change. Where a site's wrapper submits a copy of the script, only
    /// the job's name is left to go by.
    pub fn submitted_as(&self) -> Option<&str> {
        let folder = self
            .script
            .strip_suffix(SCRIPT)
            .and_then(|path| path.strip_suffix('/')?.rsplit_once("/jobs/"));
        let marks = [folder.map_or("", |(_, name)| name), &self.name];
        marks
            .into_iter()
            .find(|name| name.starts_with(JOB_PREFIX) && !name.contains('/'))
    }

    /// A preemption's grace starts with a signal to the job's steps. If they end at that, Slurm records a plain exit.
    pub fn final_state(&self) -> &str {
        match self.state.as_str() {
            "COMPLETED" | "FAILED" if self.was_preempted => "PREEMPTED",
            state => state,
        }
    }

    /// `None` once the job has ended. A state that we do not know is taken for a wait, unless the job has nodes.
    pub fn live(&self) -> Option<JobState> {
        Some(match self.state.as_str() {
            "COMPLETED" | "CANCELLED" | "FAILED" | "TIMEOUT" | "PREEMPTED" | "NODE_FAIL"
            | "BOOT_FAIL" | "DEADLINE" | "OUT_OF_MEMORY" => return None,
            REVOKED => JobState::Queued {
                reason: "another cluster of the federation has taken it".into(),
                expected: None,
            },
            "COMPLETING" | "STAGE_OUT" => JobState::Ending,
            "RUNNING" | "SUSPENDED" | "STOPPED" | "SIGNALING" | "RESIZING" => self.running(),
            "PENDING" => match hopeless(&self.reason) {
                Some(option) => JobState::Stuck(
                    Error::new(format!("job {} can never start", self.id))
                        .because(format!("Slurm holds it for {}", self.reason))
                        .with_hint(format!("change {option}")),
                ),
                None => JobState::Queued {
                    reason: in_plain_words(&self.reason),
                    expected: self.start,
                },
            },
            "CONFIGURING" => JobState::Queued {
                reason: "its node is starting up".into(),
                expected: None,
            },
            state
                if self.allocation.has_started
                    && !state.starts_with("REQUEUE")
                    && state != "SPECIAL_EXIT" =>
            {
                self.running()
            }
            state => JobState::Queued {
                reason: format!("in state {state}"),
                expected: None,
            },
        })
    }

    fn running(&self) -> JobState {
        JobState::Running {
            nodes: node_names(&self.nodes),
            elapsed: self.elapsed,
            time_left: self.time_left,
            is_suspended: matches!(self.state.as_str(), "SUSPENDED" | "STOPPED"),
        }
    }
}

/// The option to change, if a pending job's reason is one that waiting cannot clear.
fn hopeless(reason: &str) -> Option<&'static str> {
    let per_job =
        reason.contains("PerJob") || reason.contains("PerNode") || reason.starts_with("QOSMin");
    Some(match reason {
        "PartitionTimeLimit"
        | "QOSMaxWallDurationPerJobLimit"
        | "AssocMaxWallDurationPerJobLimit" => {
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
        _ if reason.starts_with("QOS") || reason.starts_with("Assoc") => {
            format!("waiting under a limit ({reason})")
        }
        _ => format!("waiting ({reason})"),
    }
}

/// Why a job ended: from its final state if Slurm still knows it, else from its output and its agent's last word.
pub(super) fn cause(state: Option<&str>, exit_record: Option<ExitRecord>, log: &str) -> Cause {
    let notice = log
        .lines()
        .rfind(|line| line.contains("*** JOB ") && line.contains(" CANCELLED AT "));
    let due_to = |words: &str| notice.is_some_and(|line| line.contains(words));
    let ending = exit_record.map(|exit_record| exit_record.ending);
    // One engine that was killed for its memory makes this the job's final state, however long it then went on serving.
    let has_outlived_it = matches!(
        ending,
        Some(Ending::Walltime | Ending::Abandoned | Ending::Signalled)
    );
    let state = state.filter(|state| !(*state == "OUT_OF_MEMORY" && has_outlived_it));
    match (state, ending) {
        (Some("PREEMPTED"), _) => Cause::Preempted,
        _ if due_to("DUE TO PREEMPTION") => Cause::Preempted,
        (Some("TIMEOUT" | "DEADLINE"), _) => Cause::Walltime,
        (Some("NODE_FAIL" | "BOOT_FAIL"), _) => Cause::lost("the job's node failed", ""),
        (Some("OUT_OF_MEMORY"), _) => {
            Cause::Failed(Error::new("the job ran out of memory").with_hint("ask for more --mem"))
        }
        (Some("CANCELLED"), _) => Cause::Cancelled,
        _ if due_to("DUE TO JOB REQUEUE") => Cause::Preempted,
        _ if due_to("DUE TO TIME LIMIT") => Cause::Walltime,
        _ if due_to("DUE TO NODE FAILURE") => Cause::lost("the job's node failed", ""),
        _ if notice.is_some() => Cause::Cancelled,
        (None, Some(Ending::Signalled)) => Cause::Unknown,
        (_, Some(ending)) => ending.into(),
        // `scancel JOB.STEP` kills the agents of several nodes outright.
        (_, None) if log.contains("*** STEP ") => Cause::Cancelled,
        (Some("FAILED"), None) => Cause::lost("the job failed", log),
        (_, None) => Cause::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOCATION: &str =
        "N/A|~N/A|~0|~gpu|~1:00:00|~1|~1|~*|~OK|~|~cpu=4,mem=5G|~N/A|~gres:gpu:2|~N/A|~N/A";

    fn live(state: &str, times: &str, reason: &str) -> Option<JobState> {
        Row::parse(&format!(
            "7|~{state}|~b04-[09-10]|~{times}|~{ALLOCATION}|~{reason}|~/a.sh|~a|~b"
        ))
        .unwrap()
        .live()
    }

    #[test]
    fn a_job_is_known_by_its_script_and_else_by_its_name() {
        let known_as = |script: &str, name: &str| {
            let row = Row::parse(&format!(
                "7|~PENDING|~|~0|~5|~N/A|~{ALLOCATION}|~None|~{script}|~{name}"
            ))
            .unwrap();
            row.submitted_as().map(String::from)
        };
        assert_eq!(
            known_as("/jobs/me/jobs/llmjob-a-1/job.sh", "llmjob-b-1").unwrap(),
            "llmjob-a-1"
        );
        assert_eq!(
            known_as("/tmp/copy.sh", "llmjob-b-1").unwrap(),
            "llmjob-b-1"
        );
        assert_eq!(known_as("/home/jobs/training/job.sh", "mine"), None);
    }

    #[test]
    fn odd_times_and_unknown_states_are_tolerated() {
        let running = |elapsed: Option<u64>, left: Option<u64>| {
            let elapsed = elapsed.map(Duration::from_secs);
            let time_left = left.map(Duration::from_secs);
            Some(JobState::Running {
                nodes: vec!["b04-09".into(), "b04-10".into()],
                elapsed,
                time_left,
                is_suspended: false,
            })
        };
        assert_eq!(
            live("RUNNING", "4:00|~2-12:00:00|~N/A", "None"),
            running(Some(240), Some(216_000))
        );
        assert_eq!(
            live("RUNNING", "INVALID|~UNLIMITED|~Unknown", "None"),
            running(None, None)
        );
        assert_eq!(
            live("NEW", "0:00|~1:00|~N/A", ""),
            running(Some(0), Some(60))
        );
        let without_nodes =
            Row::parse(&format!("7|~NEW|~|~0:00|~1:00|~N/A|~{ALLOCATION}|~|~a|~b")).unwrap();
        assert_eq!(
            without_nodes.live(),
            Some(JobState::Queued {
                reason: "in state NEW".into(),
                expected: None
            })
        );
        assert!(Row::parse("CLUSTER: gpu").is_none());
    }

    #[test]
    fn an_end_that_was_moved_to_an_exact_time_counts() {
        let line = format!("7|~RUNNING|~n|~0:04|~0:56|~1000|~{ALLOCATION}|~None|~a|~b")
            .replacen("N/A", "1022", 1);
        assert_eq!(
            Row::parse(&line).unwrap().time_left,
            Some(Duration::from_secs(18))
        );
        let preempted = line.replacen("N/A", "1004", 1);
        assert_eq!(
            Row::parse(&preempted).unwrap().time_left,
            Some(Duration::from_secs(56))
        );
    }

    #[test]
    fn a_list_of_nodes_is_expanded() {
        assert_eq!(
            node_names("a1,b[08-10,12]-ib,c"),
            ["a1", "b08-ib", "b09-ib", "b10-ib", "b12-ib", "c"]
        );
        assert!(node_names("").is_empty());
    }

    #[test]
    fn only_a_limit_on_each_job_is_hopeless() {
        assert_eq!(hopeless("QOSMaxGRESPerJob"), Some("--gpus or --qos"));
        for reason in [
            "QOSMaxGRESPerUser",
            "QOSMaxJobsPerUserLimit",
            "AssocGrpGRES",
            "ReqNodeNotAvail, Reserved",
        ] {
            assert_eq!(hopeless(reason), None);
        }
    }

    #[test]
    fn a_purged_jobs_cause_comes_from_its_output() {
        let signalled = || {
            Some(ExitRecord {
                is_second_hand: false,
                ending: Ending::Signalled,
                ran: Duration::ZERO,
            })
        };
        let purged = |suffix| {
            cause(
                None,
                signalled(),
                &format!("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 1 {suffix}***"),
            )
        };
        assert_eq!(purged("DUE TO PREEMPTION "), Cause::Preempted);
        assert_eq!(purged("DUE TO TIME LIMIT "), Cause::Walltime);
        assert_eq!(purged("DUE TO JOB REQUEUE "), Cause::Preempted);
        assert_eq!(purged(""), Cause::Cancelled);
        assert_eq!(cause(None, signalled(), ""), Cause::Unknown);
    }

    #[test]
    fn a_row_withstands_damage() {
        let running = format!(
            "7|~RUNNING|~n[1-2]|~4:00|~2-12:00:00|~1767225600|~{ALLOCATION}|~None|~/jobs/a/job.sh|~a"
        );
        let pending = format!("7|~PENDING|~|~0|~5|~99|~{ALLOCATION}|~QOSMin|~(null)|~a");
        crate::testing::withstands_damage(&[&running, &pending], |text| {
            Row::parse(text).map(|row| (row.live(), row.submitted_as().is_some()))
        });
    }

    #[test]
    fn a_banner_is_skipped_and_output_that_is_not_the_list_is_an_error() {
        let header = FIELDS.join(SEPARATOR).to_uppercase();
        assert!(
            read_rows(&format!("CLUSTER: gpu\n2 nodes are down today\n{header}\n"))
                .unwrap()
                .is_empty()
        );
        assert!(
            read_rows(&format!(
                "{header}\n  17 gpu llmjob-lab-0a1b-1 ada R 0:03 1 n1\n"
            ))
            .is_err()
        );
        for listing in ["", "Please do not run squeue so often.\n"] {
            assert!(read_rows(listing).is_err(), "{listing}");
        }
    }

    #[test]
    fn a_job_that_a_sibling_cluster_has_taken_has_not_ended() {
        let row = |state: &str| format!("7|~{state}|~|~0|~5|~N/A|~{ALLOCATION}|~None|~a|~b\n");
        let lives = |listing: String| -> Vec<_> {
            read_rows(&listing)
                .unwrap()
                .iter()
                .map(|row| row.live().is_some())
                .collect()
        };
        assert_eq!(lives(row("REVOKED")), [true]);
        assert_eq!(lives(row("REVOKED") + &row("RUNNING")), [true]);
        assert_eq!(lives(row("REVOKED") + &row("CANCELLED")), [false]);
    }

    #[test]
    fn an_engine_that_once_ran_out_of_memory_does_not_fail_a_job_that_went_on() {
        let ended_by = |ending| {
            let record = ExitRecord {
                is_second_hand: false,
                ending,
                ran: Duration::ZERO,
            };
            cause(Some("OUT_OF_MEMORY"), Some(record), "")
        };
        assert_eq!(ended_by(Ending::Walltime), Cause::Walltime);
        assert!(matches!(ended_by(Ending::Died), Cause::Failed(_)));
    }
}
