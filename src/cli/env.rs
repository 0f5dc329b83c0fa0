//! `env`. What it prints is run by `eval`, which succeeds on empty text. So a failure prints something too.

use llmjob::text::quote;
use llmjob::{Client, Result};
use serde_json::{Map, Value};

use super::Printer;
use super::arguments::{Env, KeepEnv};

type Variables = Vec<(&'static str, String)>;

/// Each hosted service's key, and the variable that decides where it is sent.
const KEYS_AND_URLS: [(&str, &str); 2] = [
    ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
    ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
];

pub(super) async fn env(arguments: &Env, printer: &Printer) -> Result<()> {
    let kept = &arguments.keep;
    let variables = look_up(arguments, printer).await.inspect_err(|_| {
        if !arguments.json {
            print_dead_end(kept, printer);
        }
    })?;
    kept.note_half_kept(printer);
    if arguments.json {
        let members = kept
            .left_out_of(variables)
            .map(|(name, value)| (name.into(), Value::from(value)));
        printer.json(&members.collect::<Map<_, _>>());
    } else {
        for line in exports(variables, kept) {
            printer.data(line);
        }
    }
    Ok(())
}

/// For a command line that cannot be parsed, in case it was meant for `eval`.
pub(super) fn after_bad_usage() {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let command = words
        .iter()
        .find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    if command.is_some_and(|word| word == "env") && words.iter().all(|word| word != "--json") {
        print_dead_end(&KeepEnv::default(), &Printer::new(false));
    }
}

async fn look_up(arguments: &Env, printer: &Printer) -> Result<Variables> {
    let client = printer.attend_to(Client::new()?);
    let name = arguments.endpoint.resolve(&client)?;
    if let Ok(variables) = client.variables(&name) {
        return Ok(variables);
    }
    // This gives an unattended endpoint a new supervisor.
    client.status(&name).await?;
    client.variables(&name)
}

/// The semicolons are for an `eval` without quotes, which joins the lines.
fn print_dead_end(kept: &KeepEnv, printer: &Printer) {
    for line in exports(llmjob::dead_end_variables(), kept) {
        printer.data(format!("{line};"));
    }
    printer.data("false");
}

fn exports(variables: Variables, kept: &KeepEnv) -> impl Iterator<Item = String> {
    kept.left_out_of(variables)
        .map(|(name, value)| format!("export {name}={}", quote(&value)))
}

impl KeepEnv {
    fn keeps(&self, name: &str) -> bool {
        self.keep_env.iter().any(|kept| kept == name)
    }

    fn left_out_of(&self, variables: Variables) -> impl Iterator<Item = (&'static str, String)> {
        variables.into_iter().filter(|(name, _)| !self.keeps(name))
    }

    pub(super) fn note_half_kept(&self, printer: &Printer) {
        for (key, url) in KEYS_AND_URLS {
            if self.keeps(key) && !self.keeps(url) {
                printer.note(
                    "note",
                    format!(
                        "{url} still leads to llmjob: for the hosted service, add --keep-env {url}"
                    ),
                );
            }
        }
    }
}
