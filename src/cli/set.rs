//! `set` and `wait`.

use std::str::FromStr;

use llmjob::text::clock;
use llmjob::units::Span;
use llmjob::{Changes, Client, Result};

use super::arguments::{Set, Wait};
use super::{Printer, interruptible};

/// What `set --for` takes.
#[derive(Clone, Copy)]
pub(super) enum NewEnd {
    FromNow(Span),
    Later(Span),
}

impl FromStr for NewEnd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_prefix('+') {
            Some(more) => more.parse().map(Self::Later),
            None => text.parse().map(Self::FromNow),
        }
    }
}

/// A value, or `off`.
#[derive(Clone, Copy)]
pub(super) struct OrOff<T> {
    value: Option<T>,
}

impl<T: FromStr> FromStr for OrOff<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        match text {
            "off" | "none" => Ok(Self { value: None }),
            _ => Ok(Self {
                value: Some(text.parse()?),
            }),
        }
    }
}

pub(super) async fn set(client: &Client, arguments: Set, printer: &Printer) -> Result<()> {
    let name = arguments.endpoint.resolve(client)?;
    let status = interruptible(client.set(&name, changes(&arguments))).await?;
    let until = status
        .ends_at
        .map(|end| format!(" until {}", clock(end)))
        .unwrap_or_default();
    let models: Vec<_> = status
        .models
        .iter()
        .map(|model| model.name.as_str())
        .collect();
    printer.note(
        "changed",
        format!("{name} serves {}{until}", models.join(", ")),
    );
    if arguments.time.is_some() {
        printer.note(
            "note",
            "--time is for later jobs; --for moves the endpoint's end",
        );
    }
    if arguments.replicas.is_some() || !arguments.add.is_empty() || !arguments.remove.is_empty() {
        printer.note(
            "note",
            format!("`llmjob wait {name}` returns once that has taken effect"),
        );
    }
    Ok(())
}

fn changes(arguments: &Set) -> Changes {
    let mut changes = match arguments.keep_for {
        Some(NewEnd::FromNow(length)) => Changes::new().keep_for(length.0),
        Some(NewEnd::Later(more)) => Changes::new().extend(more.0),
        None => Changes::new(),
    };
    if let Some(replicas) = arguments.replicas {
        changes = changes.replicas(replicas);
    }
    if let Some(idle) = arguments.idle {
        changes = changes.idle(idle.value.map(|span| span.0));
    }
    if let Some(budget) = arguments.budget {
        changes = changes.budget(budget.value);
    }
    if let Some(time) = arguments.time {
        changes = changes.time(time.value.map(|span| span.0));
    }
    for model in &arguments.add {
        changes = changes.add_model(model);
    }
    for name in &arguments.remove {
        changes = changes.remove_model(name);
    }
    for setting in &arguments.model_option {
        changes = changes.model_option(&setting.model, &setting.key, setting.value.as_str());
    }
    changes
}

pub(super) async fn wait(client: &Client, arguments: &Wait) -> Result<()> {
    let name = arguments.endpoint.resolve(client)?;
    client
        .wait(&name, arguments.timeout.map(|span| span.0))
        .await?;
    Ok(())
}
