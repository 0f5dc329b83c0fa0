//! `ls`, `status` and `env`.

use llmjob::text::{printable, quote};
use llmjob::{Client, Error, Inspection, Result, State, Status};
use serde_json::{Map, Value};

use super::arguments::{self, Env, List};
use super::describe::{self, or_dash};
use super::{Printer, failed, visit};

const JOBS_SHOWN: usize = 10;
const CHANGES_SHOWN: usize = 30;

pub(super) async fn list(client: &Client, arguments: &List, printer: &Printer) -> Result<()> {
    let mut statuses = if arguments.all {
        client.list_all().await
    } else {
        client.list().await
    };
    if arguments.place.on.is_some() {
        let site = client.reach(&arguments.place.resolve()).await?;
        statuses.retain(|status| status.target == site.target());
        statuses.extend(visit(&site, site.orphans()).await?);
    }
    if arguments.json {
        printer.json(&statuses);
    } else if statuses.is_empty() {
        printer.note(
            "note",
            "there are no endpoints; --all includes those that have ended",
        );
    } else {
        let mut rows: Vec<_> = statuses.iter().map(row).collect();
        if arguments.all {
            let total = format!(
                "{:.2}",
                statuses.iter().map(|status| status.gpu_hours).sum::<f64>()
            );
            rows.push(["total", "", "", "", "", &total, ""].map(String::from));
        }
        printer.table(
            [
                "NAME",
                "STATE",
                "TARGET",
                "JOBS",
                "LEFT",
                "GPU-HOURS",
                "URL",
            ],
            rows,
        );
    }
    Ok(())
}

fn row(status: &Status) -> [String; 7] {
    let live = status.jobs.iter().filter(|job| job.state != "ended");
    let jobs: Vec<_> = live.filter_map(|job| job.id.as_deref()).collect();
    [
        status.name.clone(),
        describe::state(status),
        status.target.clone(),
        if jobs.is_empty() {
            "-".into()
        } else {
            jobs.join(",")
        },
        or_dash(describe::time_left(status)),
        format!("{:.2}", status.gpu_hours),
        or_dash(status.pid.map(|_| &status.url)),
    ]
}

pub(super) async fn status(
    client: &Client,
    arguments: &arguments::Status,
    printer: &Printer,
) -> Result<()> {
    let inspection = client.inspect(&arguments.endpoint.resolve(client)?).await?;
    if let Some(path) = &arguments.html {
        let written = std::fs::write(path, inspection.html())
            .map_err(failed(format!("cannot write {}", path.display())));
        return written.map_err(|error| error.with_hint("check that its folder exists"));
    }
    if arguments.json {
        printer.json(&inspection.status);
        return Ok(());
    }
    for (label, text) in fields(&inspection) {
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
        fields.push(("url", status.url.clone()));
        fields.push(("dashboard", format!("{}/", status.origin())));
    }
    fields.extend(describe::time_left(status).map(|left| ("left", left.to_string())));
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
    fields.push(("used", describe::cost(status)));
    fields.extend(
        status
            .warnings
            .iter()
            .map(|warning| ("warning", warning.clone())),
    );
    fields
}

pub(super) fn env(client: &Client, arguments: &Env, printer: &Printer) -> Result<()> {
    let variables = client.variables(&arguments.endpoint.resolve(client)?)?;
    if arguments.json {
        printer.json(
            &variables
                .into_iter()
                .map(|(name, value)| (name.into(), Value::from(value)))
                .collect::<Map<_, _>>(),
        );
        return Ok(());
    }
    for (name, value) in variables {
        printer.data(format!("export {name}={}", quote(&value)));
    }
    Ok(())
}
