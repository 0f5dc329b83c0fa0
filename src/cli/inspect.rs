//! `status`.

use llmjob::text::printable;
use llmjob::{Client, Error, Inspection, Result, State};

use super::{Printer, arguments, describe};

const JOBS_SHOWN: usize = 10;
const CHANGES_SHOWN: usize = 30;

pub(super) async fn status(
    client: &Client,
    arguments: &arguments::StatusArgs,
    printer: &Printer,
) -> Result<()> {
    let inspection = client.inspect(&arguments.endpoint.resolve(client)?).await?;
    if let Some(path) = &arguments.html {
        return inspection.save_html(path);
    }
    if arguments.json {
        printer.json(&inspection.status);
        return Ok(());
    }
    for (label, text) in fields(
        &inspection,
        key_for_browser(client, &inspection.status.name),
    ) {
        printer.data(format!(
            "{label:9} {}",
            printable(&text).replace('\n', "\n          ")
        ));
    }
    printer.data("");
    for change in last(&inspection.status.history, CHANGES_SHOWN) {
        let at = change.at.to_zoned_datetime(jiff::tz::TimeZone::system());
        printer.data(format!(
            "{}  {:12} {}",
            at.strftime("%b %e %H:%M:%S"),
            change.state,
            printable(&change.detail)
        ));
    }
    Ok(())
}

/// Under WSL the browser runs on Windows, and its connections are not the owner's.
fn key_for_browser(client: &Client, name: &str) -> Option<String> {
    std::env::var_os("WSL_DISTRO_NAME")?;
    let mut variables = client.variables(name).ok()?.into_iter();
    variables
        .find(|(name, _)| *name == "OPENAI_API_KEY")
        .map(|(_, key)| key)
}

fn last<T>(items: &[T], count: usize) -> &[T] {
    &items[items.len().saturating_sub(count)..]
}

fn fields(
    Inspection {
        status,
        error,
        settings,
        ..
    }: &Inspection,
    browser_key: Option<String>,
) -> Vec<(&'static str, String)> {
    let detail = error
        .as_ref()
        .map_or(status.detail.clone(), |error| format!("{error:#}"));
    let mut fields = vec![
        ("endpoint", format!("{} on {}", status.name, status.target)),
        ("state", format!("{}: {detail}", describe::state(status))),
    ];
    fields.extend(
        error
            .as_ref()
            .and_then(Error::hint)
            .map(|hint| ("hint", hint.into())),
    );
    if !matches!(status.state, State::Ended | State::Detached) {
        if status.url.is_empty() {
            fields.push((
                "url",
                format!(
                    "none on this machine: `llmjob attach {}` brings its port here",
                    status.name
                ),
            ));
        } else {
            fields.push(("url", status.url.clone()));
            let fragment = browser_key
                .map(|key| format!("#key={key}"))
                .unwrap_or_default();
            fields.push(("dashboard", format!("{}/{fragment}", status.origin())));
        }
        if let (Some(host), Some(url)) = (&status.host, &status.remote_url) {
            fields.push((
                "host",
                format!("its supervisor is on {host}, where it answers at {url}"),
            ));
        }
    }
    fields.extend(describe::time_left(status).map(|left| ("left", left.to_string())));
    fields.extend(
        status
            .batches
            .iter()
            .map(|batch| ("batch", describe::batch(batch))),
    );
    fields.push(("options", describe::settings(settings)));
    fields.extend(
        status
            .models
            .iter()
            .map(|model| ("model", describe::model(model))),
    );
    fields.extend(
        last(&status.jobs, JOBS_SHOWN)
            .iter()
            .map(|job| ("job", describe::job(job, status))),
    );
    fields.extend(
        status
            .jobs
            .iter()
            .filter_map(|job| job.usage.as_ref())
            .flat_map(llmjob::Usage::by_node)
            .map(|usage| ("using", describe::usage(usage))),
    );
    if status.keys.len() > 1 {
        fields.extend(status.keys.iter().map(|key| ("key", describe::key(key))));
    }
    if status.counts.requests > 0 {
        fields.push(("in all", describe::traffic(&status.counts)));
    }
    fields.push(("used", describe::cost(status)));
    fields.extend(
        status
            .warnings
            .iter()
            .map(|warning| ("warning", warning.clone())),
    );
    fields
}
