//! `stop`.

use llmjob::{Client, Error, Result, Stopped};

use super::arguments::StopArgs;
use super::{Printer, interruptible};

pub(super) async fn stop(client: &Client, arguments: &StopArgs, printer: &Printer) -> Result<()> {
    let stopped = interruptible(stop_those_meant(client, arguments)).await?;
    if let (true, Some(on)) = (stopped.is_empty(), &arguments.place.on) {
        let called = arguments
            .endpoint
            .name
            .as_ref()
            .map(|name| format!(" as {name}"))
            .unwrap_or_default();
        printer.note(
            "note",
            format!("nothing was running there{called}; `llmjob ls --on {on}` lists what is"),
        );
    } else if stopped.is_empty() {
        printer.note(
            "note",
            "nothing was running; `--on TARGET` also finds jobs that this machine has no record of",
        );
    }
    for Stopped { what, .. } in stopped.iter().filter(|one| one.outcome.is_ok()) {
        printer.note("stopped", what);
    }
    stopped.into_iter().try_for_each(|one| one.outcome)
}

async fn stop_those_meant(
    client: &Client,
    StopArgs {
        endpoint,
        all,
        place,
    }: &StopArgs,
) -> Result<Vec<Stopped>> {
    if place.on.is_some() {
        if endpoint.name.is_none() && !all {
            return Err(Error::usage("which endpoint?").with_hint("give its name, or --all"));
        }
        return client
            .stop_on(&place.resolve(), endpoint.name.as_deref())
            .await;
    }
    if *all {
        return Ok(client.stop_all().await);
    }
    client.stop_each(&[&endpoint.resolve(client)?]).await
}
