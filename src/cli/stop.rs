//! `stop`.

use llmjob::{Client, Error, Place, Result, Stopped};

use super::arguments::StopArgs;
use super::{Printer, interruptible};

pub(super) async fn stop(client: &Client, arguments: &StopArgs, printer: &Printer) -> Result<()> {
    let stopped = interruptible(stop_those_meant(client, arguments)).await?;
    if let (true, Some(on)) = (stopped.is_empty(), &arguments.place.on) {
        printer.note(
            "note",
            format!("nothing was running there; `llmjob ls --on {on}` lists what is"),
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

async fn stop_those_meant(client: &Client, arguments: &StopArgs) -> Result<Vec<Stopped>> {
    let names: Vec<_> = arguments.names.iter().map(String::as_str).collect();
    match (&arguments.place.on, arguments.all) {
        (Some(_), true) => client.stop_on(&arguments.place.resolve(), None).await,
        (Some(on), false) => stop_named_on(client, on, &arguments.place.resolve(), &names).await,
        (None, true) => Ok(client.stop_all().await),
        (None, false) if names.is_empty() => client.stop_each(&[&client.default_name()?]).await,
        (None, false) => client.stop_each(&names).await,
    }
}

async fn stop_named_on(
    client: &Client,
    on: &str,
    place: &Place,
    names: &[&str],
) -> Result<Vec<Stopped>> {
    if names.is_empty() {
        return Err(Error::usage("which endpoint?").with_hint("give its name, or --all"));
    }

    let mut stopped = Vec::new();
    let mut unknown = Vec::new();
    for name in names {
        let of_name = client.stop_on(place, Some(name)).await?;
        // A mistyped name must not pass for one whose GPUs are now free.
        if of_name.is_empty() && client.glance(name).await.is_err() {
            unknown.push(*name);
        }
        stopped.extend(of_name);
    }

    if unknown.is_empty() {
        return Ok(stopped);
    }

    let error = Error::new(format!(
        "nothing called {} is running on {on}",
        unknown.join(" or ")
    ));
    Err(error.with_hint(format!("`llmjob ls --on {on}` lists what is")))
}
