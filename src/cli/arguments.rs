//! The commands and their flags. The options of an endpoint are in [`Flags`].

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand};
use llmjob::options::ModelSetting;
use llmjob::units::{Port, Replicas, Span};
use llmjob::{Client, CodingAgent, Result, Until};

use super::flags::Flags;
use super::set::{NewEnd, OrOff};

/// Serve a language model from a Slurm or Kubernetes GPU allocation on one localhost URL.
#[derive(Parser)]
#[command(name = "llmjob", version, max_term_width = 120)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: CliCommand,
    /// Print the supervisor's log to stderr as it is written: each command that is run, and each decision
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub(super) enum CliCommand {
    /// Serve models until stopped or out of time
    Serve(Serve),
    /// Serve models, run a command against them, release them, and exit as the command did
    Run(RunArgs),
    /// Run a coding agent against a model, and exit as the agent did
    Launch(LaunchArgs),
    /// Talk to an endpoint's model in the terminal, or have it answer what is piped in
    Chat(ChatArgs),
    /// Get an answer for each row of a table or line of a JSONL file, and resume if run again
    Batch(Box<BatchArgs>),
    /// Measure tokens a second, time to first token and GPU-hours for a million tokens, at rising concurrency
    Bench(BenchArgs),
    /// Change a running endpoint: its end, its replicas, its models or its limits
    Set(Set),
    /// Wait until an endpoint is ready, and any change to it has taken effect
    Wait(Wait),
    /// List endpoints, and jobs that have lost theirs
    Ls(List),
    /// Show an endpoint's state, jobs and history
    Status(StatusArgs),
    /// Print the output of an endpoint's jobs, or the log of its supervisor or its requests
    Logs(Logs),
    /// Print the variables that point OpenAI clients at an endpoint
    Env(Env),
    /// Watch an endpoint in the terminal
    Top(Named),
    /// Adopt an endpoint that has lost its supervisor, or bring one here from a login node
    Attach(Attach),
    /// Serve an ended endpoint again, with its options, its port and its keys
    Restart(Restart),
    /// End an endpoint, and confirm that its jobs are gone
    Stop(StopArgs),
    /// Give each person who shares an endpoint a key of their own
    Keys(KeysCommand),
    /// Show the GPUs that you can get, how soon, and at what charge
    Gpus(GpusArgs),
    /// Manage the models on a target
    Models(Models),
    /// Check a target, and give a fix for each fault
    Doctor(Doctor),
    /// Write a commented profile for a target
    Init(Init),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages, for a release archive
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

const MODEL_HELP: &str = "[ALIAS=]REF: a catalogue name, ollama:NAME[:TAG], hf:OWNER/REPO[@REVISION][:QUANT], a model page's URL, or the path of a GGUF file or a folder of safetensors on the target [default: the profile's `models`]";

#[derive(Args)]
pub(super) struct Serve {
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    pub models: Vec<String>,
    #[command(flatten)]
    pub background: Background,
    /// Run the supervisor on the login node, so that the endpoint outlives this machine. It needs --for or --time
    #[arg(long)]
    pub unattended: bool,
    /// Print the script or manifest, and the reasons for each choice; submit nothing
    #[arg(long, conflicts_with = "detach")]
    pub dry_run: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args, Clone, Copy)]
pub(super) struct Background {
    /// Return once every model is ready, and print the base URL
    #[arg(long)]
    pub detach: bool,
    /// With --detach, return once queued
    #[arg(long, requires = "detach")]
    pub no_wait: bool,
}

#[derive(Args)]
pub(super) struct RunArgs {
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    pub models: Vec<String>,
    /// Run the command once for each model, in order, in one allocation. LLMJOB_MODEL names the one that is served
    #[arg(long)]
    pub each: bool,
    /// The command, which gets the variables that `llmjob env` prints
    #[arg(value_name = "CMD", last = true, required = true)]
    pub words: Vec<std::ffi::OsString>,
    #[command(flatten)]
    pub keep: KeepEnv,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub(super) struct LaunchArgs {
    /// claude, codex, opencode or aider
    #[arg(value_parser = PossibleValuesParser::new(CodingAgent::names()), hide_possible_values = true)]
    pub agent: String,
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    pub models: Vec<String>,
    /// Use this running endpoint, and leave it running [default: the only one, if no MODEL or option is given]
    #[arg(long, value_name = "NAME", conflicts_with = "models")]
    pub endpoint: Option<String>,
    /// The model or adapter to ask [default: the first that chats]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// The agent's own arguments
    #[arg(value_name = "ARGS", last = true)]
    pub words: Vec<std::ffi::OsString>,
    #[command(flatten)]
    pub keep: KeepEnv,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub(super) struct ChatArgs {
    #[command(flatten)]
    pub endpoint: Named,
    /// The model or adapter to ask [default: the first that chats]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
}

#[derive(Args)]
pub(super) struct Restart {
    #[command(flatten)]
    pub endpoint: Named,
    #[command(flatten)]
    pub background: Background,
}

#[derive(Args)]
pub(super) struct BatchArgs {
    /// Lines in OpenAI's batch format, or plain ones; or with --prompt or --embed, a table, or a folder of shards, pictures, PDFs or recordings. More such files may follow. HOST:PATH is on the cluster, and - is standard input
    #[arg(value_name = "IN")]
    pub input: PathBuf,
    /// Where the results go. A table's format goes by this name, and - is standard output. With HOST:PATH the batch runs there, and its data stays there
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// The models to serve, in turns. Each answers every row of a table [default: those that the lines name, or else the only running endpoint's, or else the profile's]
    #[arg(value_name = "MODEL")]
    pub models: Vec<String>,
    /// Use this running endpoint, and leave it running
    #[arg(long, value_name = "NAME")]
    pub endpoint: Option<String>,
    /// The model or adapter to ask, if there are several. A line that names its own keeps it
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Send the input to the login node, and run there. The same command later fetches the output
    #[arg(long, conflicts_with = "endpoint")]
    pub unattended: bool,
    /// The folder at which the paths of pictures and recordings start [default: the input's, or this one for a pipe]
    #[arg(long, value_name = "FOLDER")]
    pub paths_from: Option<PathBuf>,
    /// Ask again each line whose result is an error
    #[arg(long)]
    pub retry_failed: bool,
    /// Ask only the first N. A later run without it keeps their answers
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
    /// Check the input, the models and the target, print the first request, estimate the work, and queue nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub table: super::table::TableFlags,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub(super) struct BenchArgs {
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    pub models: Vec<String>,
    /// Measure this running endpoint, and leave it running [default: the only one, if no MODEL is given]
    #[arg(long, value_name = "NAME", conflicts_with = "models")]
    pub endpoint: Option<String>,
    /// How long each step sends new requests [default: 10s]
    #[arg(long, value_name = "T")]
    pub step_time: Option<Span>,
    /// The clients of the last step [default: as many as the endpoint has slots]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub clients: Option<u32>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub(super) struct Set {
    #[command(flatten)]
    pub endpoint: Named,
    /// End this long from now; or with +, this much later than it would have. Jobs are renewed until then
    #[arg(long = "for", value_name = "[+]T")]
    pub keep_for: Option<NewEnd>,
    /// Copies of each model that has no count of its own
    #[arg(long, value_name = "N|MIN..MAX")]
    pub replicas: Option<Replicas>,
    /// Serve this model too: in the jobs that run if they have the room, and else in new ones
    #[arg(long, value_name = "MODEL")]
    pub add: Vec<String>,
    /// Stop serving the model of this name, once its requests are answered
    #[arg(long, value_name = "MODEL")]
    pub remove: Vec<String>,
    /// An added model's own value of any option under Engine or Resources
    #[arg(long, value_name = "NAME.KEY=VALUE")]
    pub model_option: Vec<ModelSetting>,
    /// Give the GPUs back after this long without requests
    #[arg(long, value_name = "T|off")]
    pub idle: Option<OrOff<Span>>,
    /// The cap on GPU-hours, those already spent included
    #[arg(long, value_name = "GPU_HOURS|off")]
    pub budget: Option<OrOff<f64>>,
    /// The walltime of later jobs
    #[arg(long, value_name = "T")]
    pub time: Option<OrOff<Span>>,
}

#[derive(Args)]
pub(super) struct Wait {
    #[command(flatten)]
    pub endpoint: Named,
    /// Give up after this long, and leave the endpoint as it is [default: never]
    #[arg(long, value_name = "T")]
    pub timeout: Option<Span>,
}

#[derive(Args)]
pub(super) struct GpusArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Args)]
pub(super) struct Doctor {
    /// Also run a job of a minute or less, to check the route to a node, its GPU and isolation
    #[arg(long)]
    pub job: bool,
    /// Also write a report for a maintainer or a support desk: versions, the site's answers and the logs, without keys or prompts
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Args)]
pub(super) struct Init {
    /// What to call the profile [default: from the target]
    #[arg(long)]
    pub name: Option<String>,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Args)]
pub(super) struct Named {
    /// The endpoint; may be left out where there is only one
    pub name: Option<String>,
}

/// A target, for commands that start no endpoint.
#[derive(Args)]
pub(super) struct PlaceArgs {
    /// local, ssh:HOST, slurm, slurm:HOST, k8s, k8s:CONTEXT, or a profile
    #[arg(long, value_name = "TARGET", global = true)]
    pub on: Option<String>,
    /// The Kubernetes namespace
    #[arg(long, global = true)]
    pub namespace: Option<String>,
}

#[derive(Args)]
pub(super) struct List {
    /// Include endpoints that have ended, with totals
    #[arg(long)]
    pub all: bool,
    /// As --all, and count only what was spent from this date or time on, such as 2026-07-01
    #[arg(long, value_name = "DATE", value_parser = super::list::start_of)]
    pub since: Option<jiff::Timestamp>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Args)]
pub(super) struct StatusArgs {
    #[command(flatten)]
    pub endpoint: Named,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Save the dashboard as a standalone report
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    pub html: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Logs {
    #[command(flatten)]
    pub endpoint: Named,
    /// Keep printing until the endpoint ends
    #[arg(short, long)]
    pub follow: bool,
    /// Print each command that was run, and each decision with its reason
    #[arg(long, conflicts_with = "requests")]
    pub supervisor: bool,
    /// Print a line for each request
    #[arg(long)]
    pub requests: bool,
}

#[derive(Args, Default)]
pub(super) struct KeepEnv {
    /// Leave this variable of yours as it is, as for a script whose judge is a hosted model
    #[arg(long, value_name = "NAME")]
    pub keep_env: Vec<String>,
}

#[derive(Args)]
pub(super) struct Env {
    #[command(flatten)]
    pub endpoint: Named,
    #[command(flatten)]
    pub keep: KeepEnv,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct Attach {
    #[command(flatten)]
    pub endpoint: Named,
    /// The login node where the endpoint's supervisor runs
    #[arg(long, value_name = "TARGET")]
    pub on: Option<String>,
    /// The port on this machine [default: the one that it had]
    #[arg(long, value_name = "N|auto")]
    pub port: Option<Port>,
    #[command(flatten)]
    pub background: Background,
}

#[derive(Args)]
pub(super) struct StopArgs {
    /// The endpoints; may be left out where there is only one
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// End every endpoint
    #[arg(long, conflicts_with = "names")]
    pub all: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Args)]
pub(super) struct KeysCommand {
    #[command(subcommand)]
    pub verb: KeysVerb,
    /// The endpoint; may be left out where there is only one
    #[arg(long, value_name = "NAME", global = true)]
    pub endpoint: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum KeysVerb {
    /// Make a key, and print it. It is shown only once
    Add {
        person: String,
        /// Serve at most this many of its requests at once; further ones wait [default: no limit]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        max_in_flight: Option<u32>,
    },
    /// Remove a key, and end its requests
    Rm { person: String },
    /// List the keys, with what each has used
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(super) struct Models {
    #[command(subcommand)]
    pub verb: ModelsVerb,
    #[command(flatten)]
    pub place: PlaceArgs,
    /// Where models live on the target
    #[arg(long, value_name = "DIR", global = true)]
    pub store: Option<String>,
    /// On Kubernetes, the volume claim that holds the store
    #[arg(long, value_name = "PVC", global = true)]
    pub claim: Option<String>,
    /// On Kubernetes, the image of the pod that works on the claim
    #[arg(long, global = true)]
    pub image: Option<String>,
    /// Never install an engine to convert a model with
    #[arg(long, global = true)]
    pub no_install: bool,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub(super) enum ModelsVerb {
    /// List the models on the target
    Ls {
        /// List the models that are known by name instead
        #[arg(long)]
        catalogue: bool,
    },
    /// Download models, and print their paths
    Pull {
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<String>,
    },
    /// Copy models from this machine, and print their paths there
    Push {
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<String>,
    },
    /// Remove models that llmjob stored and nothing uses
    Rm {
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<String>,
    },
    /// Remove what interrupted transfers left behind
    Prune {
        /// Also remove models that have not been used for this long
        #[arg(long, value_name = "T")]
        unused: Option<Span>,
    },
    /// Print a model's path, or the store's
    Path {
        #[arg(value_name = "MODEL")]
        model: Option<String>,
    },
}

impl Background {
    /// `None` for the foreground.
    pub fn until(self) -> Option<Until> {
        match (self.detach, self.no_wait) {
            (false, _) => None,
            (true, true) => Some(Until::Queued),
            (true, false) => Some(Until::Ready),
        }
    }
}

impl Named {
    pub fn resolve(&self, client: &Client) -> Result<String> {
        match &self.name {
            Some(name) => Ok(name.clone()),
            None => client.default_name(),
        }
    }

    /// For a command that takes the name after `--endpoint`.
    pub fn resolve_flag(&self, client: &Client) -> Result<String> {
        self.resolve(client).map_err(|error| match error.hint() {
            Some(choice) if error.is_usage() => {
                let hint = format!("{choice}, with --endpoint NAME");
                error.with_hint(hint)
            }
            _ => error,
        })
    }
}

impl PlaceArgs {
    pub fn resolve(&self) -> llmjob::Place {
        with_given(
            llmjob::Place::new(),
            [("on", &self.on), ("namespace", &self.namespace)],
        )
    }
}

impl Models {
    pub fn place(&self) -> llmjob::Place {
        let place = with_given(
            self.place.resolve(),
            [
                ("store", &self.store),
                ("claim", &self.claim),
                ("image", &self.image),
            ],
        );
        if self.no_install {
            place.option("no-install", true)
        } else {
            place
        }
    }
}

fn with_given<const N: usize>(
    mut place: llmjob::Place,
    flags: [(&str, &Option<String>); N],
) -> llmjob::Place {
    for (key, value) in flags {
        if let Some(value) = value {
            place = place.option(key, value.as_str());
        }
    }
    place
}
