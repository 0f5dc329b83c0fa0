//! `serve`, `attach` and `restart`.

use llmjob::{Client, Endpoint, Forward, Place, Result, State, Status, Terminations, Until};

use super::arguments::{Attach, Background, Restart, Serve};
use super::attended::Attended;
use super::{Printer, interruptible};

pub(super) async fn serve(client: &Client, arguments: Serve, printer: &Printer) -> Result<()> {
    let Serve {
        models,
        background,
        unattended,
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
    if unattended {
        if !background.detach
            && let Some(forward) = client.forward_unattended(&spec).await?
        {
            return keep_open(forward, printer).await;
        }
        printer.data(
            client
                .start_unattended(&spec, background.until().unwrap_or(Until::Ready))
                .await?,
        );
        return Ok(());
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
        let place = Place::new().on(on);
        let name = endpoint.name.as_deref();
        match background.until() {
            Some(until) => printer.data(client.forward_detached(&place, name, port, until).await?),
            None => keep_open(client.forward(&place, name, port).await?, printer).await?,
        }
        return Ok(());
    }
    let name = endpoint.resolve(client)?;
    if client.lacks_port(&name)? {
        match background.until() {
            Some(until) => printer.data(client.attach_detached(&name, port, until).await?),
            None => keep_open(client.forward_again(&name, port).await?, printer).await?,
        }
        return Ok(());
    }
    let status = client.status(&name).await?;
    if !matches!(status.state, State::Ended | State::Detached) {
        return point_to(client, status, background, printer).await;
    }
    match background.until() {
        Some(until) => printer.data(client.attach_detached(&name, port, until).await?),
        None => {
            enter_folder_of(&client.inspect(&name).await?);
            stay_with(client.attach(&name, port), printer).await?;
        }
    }
    Ok(())
}

pub(super) async fn restart(client: &Client, arguments: Restart, printer: &Printer) -> Result<()> {
    let Restart {
        endpoint,
        background,
    } = arguments;
    let name = endpoint.resolve(client)?;
    let last = client.inspect(&name).await?;
    if last.status.state != State::Ended {
        return attach(
            client,
            Attach {
                endpoint,
                on: None,
                port: None,
                background,
            },
            printer,
        )
        .await;
    }
    enter_folder_of(&last);
    match background
        .until()
        .or(last.is_unattended.then_some(Until::Ready))
    {
        Some(until) => printer.data(client.restart_detached(&name, until).await?),
        None => stay_with(client.restart(&name), printer).await?,
    }
    Ok(())
}

/// Its relative paths start there. If that folder has gone, its supervisor says whether that matters.
fn enter_folder_of(endpoint: &llmjob::Inspection) {
    if let Some(folder) = &endpoint.folder {
        std::env::set_current_dir(folder).ok();
    }
}

/// Keeps the port of an endpoint on a login node, until either it ends or the user leaves.
async fn keep_open(forward: Forward, printer: &Printer) -> Result<()> {
    let mut signals = Terminations::listen()?;
    let Status { name, target, .. } = forward.status().clone();
    printer.note(
        "attached",
        format!(
            "{} leads to {name} on {target}; Ctrl-C leaves it running",
            forward.url()
        ),
    );
    printer.data(forward.url());
    let interrupted = async {
        signals.next().await;
    };
    match forward.run(interrupted).await? {
        Some(last) => printer.note("ended", last.detail),
        None => printer.note("note", format!("{name} carries on: `llmjob attach {name}` brings its port back, and `llmjob stop {name}` ends it")),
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
    if background.until() == Some(Until::Ready) && !status.is_ready() {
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
