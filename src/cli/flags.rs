//! The options of an endpoint as flags, made from the library's own table of them.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use llmjob::Spec;
use llmjob::options::{self, Arity, Key};
use serde_json::Value;

const UNSET: &str = "unset";
/// The one flag that may be repeated although its key has one value. The further ones go under a key of their own.
const ON: &str = "on";
const ALSO_ON: &str = "also-on";

/// The options that were given, each with its value. `null` turns one off.
#[derive(Default)]
pub(super) struct Flags {
    given: Vec<(String, Value)>,
}

impl Flags {
    pub fn is_empty(&self) -> bool {
        self.given.is_empty()
    }

    /// For a command that uses a running endpoint.
    pub fn refuse_any(&self) -> llmjob::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let error = llmjob::Error::usage("a running endpoint keeps its own options");
        Err(error.with_hint("leave them out, or leave out --endpoint"))
    }

    pub fn spec(self, models: Vec<String>) -> Spec {
        let mut spec = models.into_iter().fold(Spec::default(), Spec::model);
        for (key, value) in self.given {
            spec = spec.option(&key, value);
        }
        spec
    }
}

/// Each key that is also a flag, with its heading in the help.
fn keys() -> impl Iterator<Item = (&'static str, &'static Key)> {
    let groups = options::groups().into_iter();
    groups
        .flat_map(|group| group.keys.iter().map(move |key| (group.heading, key)))
        .filter(|(_, key)| key.value_name.is_some())
}

fn flag(heading: &'static str, key: &'static Key) -> Arg {
    let read = move |text: &str| key.read(&text.into()).map_err(|error| format!("{error:#}"));
    let flag = Arg::new(key.name)
        .long(key.name)
        .short(key.short)
        .value_name(key.value_name)
        .help(key.help)
        .help_heading(heading)
        .allow_hyphen_values(key.is_argument);
    let flag = match key.choices {
        Some(choices) => flag.value_parser(PossibleValuesParser::new(choices()).map(Value::from)),
        None => flag.value_parser(read),
    };
    match key.arity {
        Arity::Switch => flag
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        Arity::One if key.name != ON => flag,
        Arity::One | Arity::Many => flag.action(ArgAction::Append),
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let unset = Arg::new(UNSET)
            .long(UNSET)
            .value_name("KEY")
            .action(ArgAction::Append)
            .help("Turn off what the profile sets for this key");
        command
            .arg(unset)
            .args(keys().map(|(heading, key)| flag(heading, key)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        // These come first, so that a list can be emptied and then begun again.
        for key in matches.get_many::<String>(UNSET).into_iter().flatten() {
            self.given.push((key.clone(), Value::Null));
        }
        for (_, key) in keys() {
            for (at, value) in matches
                .get_many::<Value>(key.name)
                .into_iter()
                .flatten()
                .enumerate()
            {
                let name = if key.name == ON && at > 0 {
                    ALSO_ON
                } else {
                    key.name
                };
                self.given.push((name.into(), value.clone()));
            }
        }
        Ok(())
    }
}
