//! `-h` is one screen: a command's usual flags, and an example. `--help` has every flag.

use clap::{Command, CommandFactory};

use super::arguments::Arguments;

struct Summary {
    command: &'static str,
    /// The ids of the flags that `-h` shows.
    usual: &'static [&'static str],
    examples: &'static [&'static str],
}

/// For the commands that have too many flags for a screen.
const SUMMARIES: [Summary; 5] = [
    Summary {
        command: "launch",
        usual: &[
            "endpoint", "model", "on", "engine", "context", "gpus", "for", "idle", "budget",
        ],
        examples: &[
            "llmjob launch claude qwen3-coder:30b --on hpc",
            "llmjob launch codex --endpoint lab -- exec 'Fix the tests'",
        ],
    },
    Summary {
        command: "serve",
        usual: &[
            "detach",
            "unattended",
            "on",
            "engine",
            "context",
            "gpus",
            "time",
            "for",
        ],
        examples: &[
            "llmjob serve smollm2:135m",
            "llmjob serve llama3 --on hpc --time 4h --for 3d",
        ],
    },
    Summary {
        command: "run",
        usual: &[
            "keep_env", "on", "engine", "context", "gpus", "replicas", "time", "budget",
        ],
        examples: &["llmjob run llama3 --on hpc -- python evaluate.py"],
    },
    Summary {
        command: "batch",
        usual: &[
            "output",
            "endpoint",
            "unattended",
            "retry_failed",
            "limit",
            "prompt",
            "embed",
            "schema",
            "on",
            "replicas",
        ],
        examples: &[
            "llmjob batch in.csv -o out.csv llama3 --on hpc --prompt 'Is this positive? {text}'",
            "llmjob batch in.jsonl -o out.jsonl llama3 --on hpc --replicas 4",
        ],
    },
    Summary {
        command: "bench",
        usual: &[
            "endpoint",
            "step_time",
            "clients",
            "json",
            "on",
            "engine",
            "gpus",
        ],
        examples: &["llmjob bench llama3 --on hpc"],
    },
];

/// The whole command line.
pub(super) fn command() -> Command {
    let shorten = |root: Command, summary: &Summary| {
        root.mut_subcommand(summary.command, |command| summary.apply_to(command))
    };
    SUMMARIES.iter().fold(Arguments::command(), shorten)
}

impl Summary {
    fn apply_to(&self, command: Command) -> Command {
        let examples = format!("Examples:\n  {}", self.examples.join("\n  "));
        command
            .mut_args(|argument| {
                let is_shown =
                    argument.is_positional() || self.usual.contains(&argument.get_id().as_str());
                argument.hide_short_help(!is_shown)
            })
            .after_help(format!(
                "{examples}\n\n`llmjob {} --help` lists every option.",
                self.command
            ))
            .after_long_help(examples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_commands_short_help_fits_one_screen() {
        let mut root = command().term_width(120);
        root.build();
        for command in root.get_subcommands_mut() {
            let help = command.render_help().to_string();
            assert!(help.lines().count() <= 40, "{help}");
        }
    }

    #[test]
    fn the_usual_flags_exist_and_the_examples_parse() {
        for summary in &SUMMARIES {
            let root = command();
            let arguments = root
                .find_subcommand(summary.command)
                .unwrap()
                .get_arguments();
            let shown =
                arguments.filter(|argument| summary.usual.contains(&argument.get_id().as_str()));
            assert_eq!(shown.count(), summary.usual.len(), "{}", summary.command);
            for example in summary.examples {
                command()
                    .try_get_matches_from(shlex::split(example).unwrap())
                    .unwrap();
            }
        }
    }
}
