//! `logs`.

use llmjob::text::printable;
use llmjob::{Client, Log, Result};

use super::Printer;
use super::arguments::Logs;

pub(super) async fn logs(client: &Client, arguments: &Logs, printer: &Printer) -> Result<()> {
    let name = arguments.endpoint.resolve(client)?;
    let (log, nothing) = if arguments.supervisor {
        (Log::Supervisor, "no supervisor has logged anything")
    } else if arguments.requests {
        (Log::Requests, "no request has been logged")
    } else {
        (Log::Jobs, "no job has printed anything")
    };
    let mut reader = client.logs(&name, log).await?;
    let mut has_printed = false;
    while let Some(lines) = if arguments.follow {
        reader.follow().await
    } else {
        reader.read()
    } {
        printer.data(printable(&lines));
        has_printed = true;
        if !arguments.follow {
            break;
        }
    }
    if !has_printed {
        let status = client
            .glance(&name)
            .await
            .map(|inspection| inspection.status);
        let state =
            status.map(|status| format!("; the endpoint is {}: {}", status.state, status.detail));
        printer.note("note", format!("{nothing}{}", state.unwrap_or_default()));
    }
    Ok(())
}
