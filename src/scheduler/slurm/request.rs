//! What `sbatch` is told, and what it answers.

use std::time::Duration;

use jiff::Timestamp;

use super::commands::{one_task_on_each, words};
use super::form::{DEFAULT_GPU_FLAG, FormPart, SbatchForm};
use super::options::SlurmOptions;
use crate::error::Error;
use crate::scheduler::Submitted;
use crate::transport::Output;
use crate::types::Resources;

/// After any of these the controller may or may not have taken the job.
pub(super) const DOUBTS: [&str; 7] = [
    "timed out",
    "Unexpected m",
    "Insane message",
    "Unable to contact",
    "Zero Bytes",
    "Connection re",
    "Transport endpoint",
];

pub(super) const FORM_TO_FILL_IN: &str = "copy what the site's own example of a GPU job has into a profile, from \
    account = \"...\", partition = \"...\", qos = \"...\", gpu-flag = \"--gres=gpu:{}\", cpus-flag = \"--cpus-per-task={}\", \
    mem-flag = \"--mem={}\" and sbatch-arg = [\"...\"]";

/// What a job asks for, in whatever form.
pub(super) struct SbatchRequest<'a> {
    pub partition: Option<&'a str>,
    pub resources: &'a Resources,
    pub walltime: Option<Duration>,
    pub time_min: Option<Duration>,
}

/// What `sbatch --test-only` says.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum TestAnswer {
    Accepted {
        start: Option<Timestamp>,
        partition: Option<String>,
    },
    /// It is busy, or is a site's wrapper that does not know the flag.
    Unclear,
    /// It says this of a job that no node could ever hold, but also of one whose nodes are drained or down. A real
    /// submission of the second is queued.
    NoNode(String),
    Refused(String),
}

impl TestAnswer {
    pub fn is_in(&self, name: &str) -> bool {
        matches!(self, Self::Accepted { partition: Some(own), .. } if own == name)
    }
}

/// Of a list of partitions.
pub(super) fn first_of(list: &str) -> &str {
    list.split(',').next().unwrap_or(list)
}

/// The options go on the command line, since `SBATCH_*` variables would override `#SBATCH` lines.
pub(super) fn arguments(
    options: &SlurmOptions,
    form: &SbatchForm,
    request: &SbatchRequest,
) -> Vec<String> {
    let Resources {
        nodes,
        cpus,
        mem,
        disk,
        ..
    } = request.resources;
    let minutes = |time: Duration| time.as_secs().div_ceil(60);
    let mut argv = words(["--no-requeue"]);
    argv.extend(one_task_on_each(*nodes));
    argv.extend(form.sends(FormPart::Export).then(|| "--export=ALL".into()));
    argv.extend(
        request
            .walltime
            .map(|time| format!("--time={}", minutes(time))),
    );
    let time_min = request.time_min.filter(|_| form.sends(FormPart::TimeMin));
    argv.extend(time_min.map(|time| format!("--time-min={}", minutes(time))));
    argv.extend(gpu_arguments(options, form, request.resources));
    if let Some(cpus) = cpus.filter(|_| form.sends(FormPart::Cpus)) {
        argv.extend(spelled(
            options.cpus_flag.as_deref().unwrap_or("--cpus-per-task={}"),
            &cpus.to_string(),
        ));
    }
    if let Some(mem) = mem.filter(|_| form.sends(FormPart::Mem)) {
        argv.extend(spelled(
            options.mem_flag.as_deref().unwrap_or("--mem={}"),
            &format!("{}M", mem.mebibytes()),
        ));
    }
    argv.extend(disk.map(|disk| format!("--tmp={}M", disk.mebibytes())));

    let mut partition = request
        .partition
        .filter(|_| form.sends(FormPart::Partition));
    if !form.sends(FormPart::PartitionList) {
        partition = partition.map(first_of);
    }
    let features: Vec<_> = form
        .constraint
        .iter()
        .chain(&form.gpu_feature)
        .map(String::as_str)
        .collect();
    let constraint = Some(features.join("&")).filter(|_| !features.is_empty());
    for (flag, value) in [
        ("constraint", constraint.as_deref()),
        ("partition", partition),
        (
            "account",
            options.account.as_deref().or(form.account.as_deref()),
        ),
        ("qos", options.qos.as_deref().or(form.qos.as_deref())),
    ] {
        argv.extend(value.map(|value| format!("--{flag}={value}")));
    }
    argv.extend(users_arguments(options));
    argv
}

/// A spelling has `{}` where the value goes, and is empty to leave the flag out.
fn spelled(spelling: &str, value: &str) -> Vec<String> {
    spelling
        .replace("{}", value)
        .split_whitespace()
        .map(String::from)
        .collect()
}

fn gpu_arguments(options: &SlurmOptions, form: &SbatchForm, resources: &Resources) -> Vec<String> {
    let spelling = options
        .gpu_flag
        .as_deref()
        .or(form.gpu_flag.as_deref())
        .unwrap_or(DEFAULT_GPU_FLAG);
    let mut gpus = resources.gpus.clone();
    if gpus.count == 0 {
        return Vec::new();
    }
    // A profile's own spelling may name a type already.
    if spelling.ends_with("={}") || spelling.ends_with(" {}") || spelling.ends_with("gpu:{}") {
        gpus.kind = gpus.kind.or(form.gpu_type.clone());
    }
    if counts_for_whole_job(spelling) {
        gpus.count = gpus.count.saturating_mul(resources.nodes);
    }
    spelled(spelling, &gpus.to_string())
}

/// The other ways to ask for GPUs count them for each node or task.
fn counts_for_whole_job(gpu_flag: &str) -> bool {
    gpu_flag
        .split([' ', '='])
        .any(|word| word == "--gpus" || word.starts_with("-G"))
}

/// `--sbatch-arg '-C a100'` means two words, and `--sbatch-arg '--comment=a b'` one.
fn users_arguments(options: &SlurmOptions) -> Vec<String> {
    let mut argv = Vec::new();
    for argument in &options.sbatch_arg {
        match argument
            .split_once(' ')
            .filter(|(flag, _)| flag.starts_with('-') && !flag.contains('='))
        {
            Some((flag, value)) => argv.extend(words([flag, value.trim()])),
            None => argv.push(argument.clone()),
        }
    }
    argv
}

/// Refuses those of the user's own arguments that would make something other than one job which runs our script.
/// Whatever else they change is read back from the job.
pub(super) fn check_users_arguments(options: &SlurmOptions) -> Result<(), Error> {
    // `sbatch` takes any beginning of a long option that is not also another's.
    let unusable = [
        (
            "--array",
            "--ar",
            Some("-a"),
            "for several copies of a model, use --replicas",
        ),
        (
            "--wait",
            "--wait",
            Some("-W"),
            "leave it out: llmjob follows the job itself",
        ),
        (
            "--wrap",
            "--wr",
            None,
            "for a server of your own, use --command",
        ),
        ("--test-only", "--te", None, "use --dry-run"),
    ];
    for word in users_arguments(options) {
        let name = word.split('=').next().unwrap_or_default();
        for (long, shortest, short, hint) in unusable {
            let is_long = long.starts_with(name) && name.starts_with(shortest);
            if is_long || short.is_some_and(|short| word.starts_with(short)) {
                return Err(Error::usage(format!(
                    "llmjob cannot follow a job that has sbatch's {long}"
                ))
                .with_hint(hint));
            }
        }
    }
    Ok(())
}

/// Reads the answer to `sbatch --parsable`, around which a site may print anything.
/// If there is no one clear id, the job is left to be found by its name.
pub(super) fn submitted(output: &Output) -> Submitted {
    let is_id = |line: &&str| {
        let (id, cluster) = line.split_once(';').unwrap_or((line, "x"));
        id.parse::<u32>().is_ok() && !cluster.is_empty() && !cluster.contains(char::is_whitespace)
    };
    let ids: Vec<_> = output.stdout.lines().map(str::trim).filter(is_id).collect();
    let refused = output.stderr.contains("error:")
        && !DOUBTS.iter().any(|doubt| output.stderr.contains(doubt));
    match ids[..] {
        [id] if output.success => Submitted::Accepted { id: id.into() },
        _ if !output.success && output.stderr.contains("(connect failure)") => {
            Submitted::Unsent(refusal(&words_of(output)))
        }
        [] if refused && !output.success => Submitted::Refused(refusal(&words_of(output))),
        _ => Submitted::Unknown(refusal(&words_of(output))),
    }
}

/// Reads the answer to `sbatch --test-only`.
pub(super) fn answer(output: &Output) -> TestAnswer {
    let word_after = |mark| output.stderr.split_once(mark)?.1.split_whitespace().next();
    if output.success {
        let start = word_after(" to start at ").and_then(|seconds| seconds.parse().ok());
        return TestAnswer::Accepted {
            start: start.and_then(|seconds| Timestamp::from_second(seconds).ok()),
            partition: word_after(" in partition ").map(String::from),
        };
    }
    let says = |words: &str| output.stderr.contains(words);
    if DOUBTS.into_iter().any(says) || says("test-only") {
        TestAnswer::Unclear
    } else if says("node configuration is not available") {
        TestAnswer::NoNode(words_of(output))
    } else {
        TestAnswer::Refused(words_of(output))
    }
}

fn words_of(output: &Output) -> String {
    format!("{}\n{}", output.stdout.trim(), output.stderr.trim())
        .trim()
        .into()
}

pub(super) fn refusal(words: &str) -> Error {
    let hints = [
        (
            "invalid partition",
            "choose a --partition from `llmjob gpus`",
        ),
        (
            "time limit is invalid",
            "ask for less --time; --for keeps an endpoint across several jobs",
        ),
        ("account", "give an --account that you may charge"),
        ("invalid qos", "give a --qos that you may use"),
        (
            "gres",
            "check --gpus; a profile's `gpu-flag` respells that request, or leaves it out",
        ),
        (
            "--gpus",
            "a profile's `gpu-flag` respells the request for GPUs, or leaves it out",
        ),
        (
            "mem",
            "check --mem; a profile's `mem-flag` respells that request, or leaves it out",
        ),
        (
            "node configuration",
            "no node there has that much: see `llmjob gpus`, and check --partition, --gpus, --cpus and --mem",
        ),
    ];
    let hint = hints
        .into_iter()
        .find(|(sign, _)| words.to_lowercase().contains(sign))
        .map(|(_, hint)| hint);
    Error::new("Slurm did not accept the job")
        .because(words)
        .with_hint(hint.unwrap_or("--dry-run shows what was asked for"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(success: bool, stdout: &str, stderr: &str) -> Submitted {
        submitted(&Output {
            success,
            stdout: stdout.into(),
            stderr: stderr.into(),
        })
    }

    #[test]
    fn the_id_is_found_inside_a_banner() {
        let id = |id: &str| Submitted::Accepted { id: id.into() };
        assert_eq!(
            answer(true, "Balance: 4000 SU\n123\nCall 555 0100\n", ""),
            id("123")
        );
        assert_eq!(answer(true, "123;gpu\n", ""), id("123;gpu"));
        assert!(matches!(
            answer(true, "2026\n123\n", ""),
            Submitted::Unknown(_)
        ));
    }

    #[test]
    fn a_time_out_is_no_refusal() {
        let failed = |why| {
            answer(
                false,
                "",
                &format!("sbatch: error: Batch job submission failed: {why}"),
            )
        };
        assert!(matches!(
            failed("Socket timed out on send/recv operation"),
            Submitted::Unknown(_)
        ));
        assert!(matches!(
            failed("Invalid account or account/partition combination"),
            Submitted::Refused(_)
        ));
        assert!(matches!(answer(false, "", ""), Submitted::Unknown(_)));
        assert!(matches!(
            failed("Unable to contact slurm controller (receive failure)"),
            Submitted::Unknown(_)
        ));
        assert!(matches!(
            failed("Unable to contact slurm controller (connect failure)"),
            Submitted::Unsent(_)
        ));
    }

    #[test]
    fn arguments_that_make_no_single_job_are_refused_however_they_are_spelt() {
        let check = |argument: &str| {
            check_users_arguments(&SlurmOptions {
                sbatch_arg: vec![argument.into()],
                ..SlurmOptions::default()
            })
        };
        for argument in [
            "--array=1-4",
            "--arr 1-4",
            "-a1-4",
            "-W",
            "--wait",
            "--wrap=true",
            "--test",
        ] {
            assert!(check(argument).is_err(), "{argument}");
        }
        for argument in [
            "--wait-all-nodes=1",
            "--account=a",
            "-A a",
            "--comment=--array",
            "--gres=gpu:4",
            "--tmp=1",
        ] {
            assert!(check(argument).is_ok(), "{argument}");
        }
    }

    #[test]
    fn an_answer_withstands_damage() {
        crate::testing::withstands_damage(
            &[
                "Hello\n123;gpu\n",
                "sbatch: Job 9 to start at 1767225600 using 4 processors",
            ],
            |text| {
                let output = Output {
                    success: true,
                    stdout: text.into(),
                    stderr: text.into(),
                };
                (submitted(&output), super::answer(&output))
            },
        );
    }
}
