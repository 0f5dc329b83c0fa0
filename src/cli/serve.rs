//! `serve` and `attach`.

use llmjob::{Client, Endpoint, Result, State, Status, Terminations};

use super::arguments::{Attach, Background, Serve};
use super::attended::Attended;
use super::{Printer, interruptible};

pub(super) async fn serve(client: &Client, arguments: Serve, printer: &Printer) -> Result<()> {
    let Serve {
        models,
        background,
        dry_run,
        flags,
    } = arguments;
    let spec = flags.spec(models);
    if dry_run {
        printer.data(interruptible(client.dry_run(&spec)).await?.trim_end());
        return Ok(());
    }
    if let Some(status) = client.find_running(&spec)? {
        return point_to(client, status, background, printer).await;
    }
    match background.until() {
        Some(until) => printer.data(client.start_detached(&spec, until).await?),
        None => stay_with(client.start(&spec), printer).await?,
    }
    Ok(())
}

pub(super) async fn attach(client: &Client, arguments: Attach, printer: &Printer) -> Result<()> {
    let Attach {
        endpoint,
        on,
        port,
        background,
    } = arguments;
    if let Some(on) = on {
        let forward = client
            .forward(
                &llmjob::Place::new().on(&on),
                endpoint.name.as_deref(),
                port,
            )
            .await?;
        let mut signals = Terminations::listen()?;
        let leads = format!(
            "{} leads to {} on {on}",
            forward.url(),
            forward.status().name
        );
        printer.note("attached", format!("{leads}; Ctrl-C leaves it running"));
        printer.data(forward.url());
        let interrupted = async {
            signals.next().await;
        };
        if let Some(last) = forward.run(interrupted).await? {
            printer.note("ended", last.detail);
        }
        return Ok(());
    }
    let name = endpoint.resolve(client)?;
    let status = client.status(&name).await?;
    if !matches!(status.state, State::Ended | State::Detached) {
        return point_to(client, status, background, printer).await;
    }
    match background.until() {
        Some(until) => printer.data(client.attach_detached(&name, port, until).await?),
        None => stay_with(client.attach(&name, port), printer).await?,
    }
    Ok(())
}

/// Prints the URL of an endpoint that another process supervises.
async fn point_to(
    client: &Client,
    status: Status,
    background: Background,
    printer: &Printer,
) -> Result<()> {
    printer.note(
        "note",
        format!("{} is already {}", status.name, status.state),
    );
    if background.until() == Some(llmjob::Until::Ready) && !status.is_ready() {
        client.wait(&status.name, None).await?;
    }
    printer.data(&status.url);
    Ok(())
}

async fn stay_with(start: impl Future<Output = Result<Endpoint>>, printer: &Printer) -> Result<()> {
    let signals = Terminations::listen()?;
    let endpoint = start.await?;
    Attended::new(&endpoint, signals, printer).finish().await
}
