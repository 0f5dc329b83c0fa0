//! `ls`, `status` and `env`.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::Printer;
use super::arguments::{self, Env, List};
use crate::error::{Context, Error, Hint, Result};
use crate::gateway::dashboard;
use crate::os;
use crate::os::process::Liveness;
use crate::spec::Options;
use crate::spec::config::Home;
use crate::spec::units::{Size, Span};
use crate::supervisor::history::History;
use crate::supervisor::record::{Folder, Record};
use crate::supervisor::status::{Event, JobStatus, ModelStatus, State, Status, Usage};
use crate::supervisor::{blueprint, unattended};
use crate::text::{clock, counted, printable, quote, quote_all};

fn time_left(status: &Status) -> Option<Span> {
    let end = status.ends_at.filter(|_| status.state != State::Ended)?;
    let seconds = end.duration_since(Timestamp::now()).as_secs().max(0).unsigned_abs();
    Some(Span(Duration::from_secs(if seconds > 600 { seconds / 60 * 60 } else { seconds })))
}

pub(super) fn cost(status: &Status) -> String {
    let started = status.jobs.iter().filter(|job| job.started_at.is_some()).count() as u64;
    let charge = status.charge.map(|charge| format!(", charged as {charge:.3}")).unwrap_or_default();
    let idle = status
        .idle_share
        .map(|share| format!("; the GPUs were idle {:.0}% of the time", share * 100.0))
        .unwrap_or_default();
    format!(
        "{:.3} GPU-hours and {:.3} node-hours in {}{charge}{idle}",
        status.gpu_hours,
        status.node_hours,
        counted(started, "job")
    )
}

/// All that the dashboard shows.
#[derive(serde::Deserialize)]
pub(super) struct Snapshot {
    pub status: Status,
    pub history: History,
    pub log: String,
}

impl Snapshot {
    /// From a supervisor on this machine, whose figures are a second old; else from what it last saved.
    pub async fn take(folder: &Folder, record: &Record) -> Self {
        let live = async {
            record
                .supervisor
                .as_ref()
                .filter(|process| record.is_supervised() && process.liveness() == Liveness::Alive)?;
            let url = format!("{}/dashboard.json", record.status.origin());
            let request = super::local_client().ok()?.get(url).bearer_auth(folder.secrets().ok()?.api_key);
            request.timeout(Duration::from_secs(2)).send().await.ok()?.json().await.ok()
        };
        let saved = || Self {
            status: record.status.clone(),
            history: folder.history(),
            log: dashboard::log_tail(&folder.job_log().path),
        };
        live.await.unwrap_or_else(saved)
    }
}

pub(super) async fn list(home: &Home, arguments: &List, printer: &Printer) -> Result<()> {
    let archived = if arguments.all { Folder::archived(home) } else { Vec::new() };
    let refreshed = archived
        .into_iter()
        .chain(Folder::all(home))
        .map(async |(folder, record)| unattended::refresh(&folder, record).await.status);
    let mut statuses = futures_util::future::join_all(refreshed).await;
    for (folder, error) in Folder::unreadable(home) {
        printer.event(&Event::Warning(format!("{error:#}; `llmjob stop {}` releases its jobs", folder.name())));
    }
    statuses.retain(|status| arguments.all || status.state != State::Ended);
    if arguments.place.on.is_some() {
        let reached = arguments.place.reach(home, Options::default(), printer).await?;
        let target = reached.target.to_string();
        statuses.retain(|status| status.target == target);
        statuses.extend(reached.visit(unattended::strays(home, &*reached.backend)).await?.into_iter().map(|job| {
            Status {
                name: blueprint::endpoint_of(&job.name).unwrap_or(&job.name).into(),
                state: State::Detached,
                detail: "this machine has no record of its endpoint".into(),
                target: target.clone(),
                jobs: vec![JobStatus { id: job.id, name: job.name, state: "unknown".into(), ..JobStatus::default() }],
                ..Status::default()
            }
        }));
    }
    if arguments.json {
        printer.json(&statuses);
    } else if statuses.is_empty() {
        printer.note("note", "there are no endpoints; --all includes those that have ended");
    } else {
        let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
        let row = |status: &Status| {
            let jobs: Vec<_> =
                status.jobs.iter().filter(|job| job.state != "ended").filter_map(|job| job.id.as_deref()).collect();
            let state = status.end_reason.map_or(status.state.to_string(), |reason| format!("ended ({reason})"));
            let (left, url) = (time_left(status).map(|left| left.to_string()), status.pid.map(|_| status.url.clone()));
            let cells = [
                status.name.clone(),
                state,
                status.target.clone(),
                jobs.join(","),
                left.unwrap_or_default(),
                format!("{:.2}", status.gpu_hours),
                url.unwrap_or_default(),
            ];
            cells.map(or_dash)
        };
        let total = format!("{:.2}", statuses.iter().map(|status| status.gpu_hours).sum::<f64>());
        let total = arguments.all.then(|| ["total", "", "", "", "", &total, ""].map(String::from));
        printer.table(
            ["NAME", "STATE", "TARGET", "JOBS", "LEFT", "GPU-HOURS", "URL"],
            statuses.iter().map(row).chain(total),
        );
    }
    Ok(())
}

pub(super) async fn status(home: &Home, arguments: &arguments::Status, printer: &Printer) -> Result<()> {
    let (folder, record) = Folder::find(home, arguments.endpoint.name.as_deref())?;
    let record = unattended::refresh(&folder, record).await;
    let Snapshot { status, history, log } = &Snapshot::take(&folder, &record).await;
    if let Some(path) = &arguments.html {
        let written = std::fs::write(path, dashboard::page(&dashboard::data(status, history, log)));
        return written.context(format!("cannot write {}", path.display())).hint("check that its folder exists");
    }
    if arguments.json {
        printer.json(status);
        return Ok(());
    }
    let field =
        |label: &str, text: &str| printer.data(format!("{label:9} {}", printable(text).replace('\n', "\n          ")));
    let reason = status.end_reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    field("endpoint", &format!("{} on {}", status.name, status.target));
    field(
        "state",
        &format!(
            "{}{reason}: {}",
            status.state,
            record.error.as_ref().map_or(status.detail.clone(), |error| format!("{error:#}"))
        ),
    );
    record.error.iter().filter_map(Error::hint).for_each(|hint| field("hint", hint));
    if record.is_supervised() {
        field("url", &status.url);
        field("dashboard", &format!("{}/", status.origin()));
    }
    time_left(status).into_iter().for_each(|left| field("left", &left.to_string()));
    field("options", &flags(&record.spec.options));
    status.models.iter().for_each(|model| field("model", &describe_model(model)));
    status.jobs.iter().skip(status.jobs.len().saturating_sub(10)).for_each(|job| field("job", &describe_job(job)));
    status.jobs.iter().filter_map(|job| job.usage.as_ref()).for_each(|usage| field("using", &describe_usage(usage)));
    field("used", &cost(status));
    status.warnings.iter().for_each(|warning| field("warning", warning));
    printer.data("");
    for change in status.history.iter().skip(status.history.len().saturating_sub(30)) {
        let at = change.at.to_zoned_datetime(jiff::tz::TimeZone::system());
        printer.data(format!("{}  {:12} {}", at.strftime("%b %e %H:%M:%S"), change.state, printable(&change.detail)));
    }
    Ok(())
}

/// Options as they would be typed: as a flag, or else as a profile's key. The values of variables may be secret.
fn flags(options: &Options) -> String {
    let command = <Options as clap::Args>::augment_args(clap::Command::default());
    let words = options.given().into_iter().flat_map(|(key, value)| {
        let values = value.as_array().cloned().unwrap_or(vec![value]).into_iter();
        let is_flag = command.get_arguments().any(|flag| flag.get_long() == Some(&key));
        let name = if is_flag { format!("--{key} ") } else { format!("{key}=") };
        values.map(move |value| match value {
            Value::Bool(_) => format!("--{key}"),
            Value::String(pair) if key == "env" => format!("--env {}=...", pair.split('=').next().unwrap_or_default()),
            Value::String(text) => format!("{name}{}", quote(&text)),
            other => format!("{name}{other}"),
        })
    });
    Some(words.collect::<Vec<_>>().join(" ")).filter(|flags| !flags.is_empty()).unwrap_or("the defaults".into())
}

fn describe_model(model: &ModelStatus) -> String {
    let engine = model
        .engine
        .as_ref()
        .map(|engine| quote_all(&[engine].into_iter().chain(&model.engine_version).collect::<Vec<_>>()));
    let slots = model
        .parallel
        .zip(model.context)
        .map(|(slots, context)| format!("{} of {context} tokens", counted(slots, "slot")));
    let replicas = (model.replicas > 1).then(|| counted(model.replicas as u64, "replica"));
    let path = model.path.as_ref().map(|path| path.display().to_string()).or(model.source.clone());
    let facts =
        [Some(model.name.clone()), engine, replicas, slots, path].into_iter().flatten().collect::<Vec<_>>().join(", ");
    let (requests, errors) = (counted(model.counts.requests, "request"), counted(model.counts.errors, "error"));
    format!("{facts}\n{requests}, {errors}, {} tokens in and {} out", model.counts.tokens_in, model.counts.tokens_out)
}

pub(super) fn figure(value: Option<f64>, digits: usize, unit: &str) -> String {
    value.map_or("unknown".into(), |value| format!("{value:.digits$}{unit}"))
}

pub(super) fn portion(used: Option<u64>, limit: Option<u64>) -> String {
    let limit = limit.map(|limit| format!(" / {}", Size(limit).rounded())).unwrap_or_default();
    used.map_or("unknown".into(), |used| Size(used).rounded() + &limit)
}

fn describe_usage(usage: &Usage) -> String {
    let gpus = usage.gpus.iter().map(|gpu| {
        let (on_node, memory) =
            (figure(gpu.node_index.map(f64::from), 0, ""), portion(gpu.memory_used, gpu.memory_total));
        format!("\nGPU {} ({on_node} on the node): use {}, memory {memory}", gpu.index, figure(gpu.utilisation, 0, "%"))
    });
    format!(
        "CPU {}, memory {}{}",
        figure(usage.cpu, 1, " cores"),
        portion(usage.memory, usage.memory_limit),
        gpus.collect::<String>()
    )
}

fn describe_job(job: &JobStatus) -> String {
    let state = format!(
        "{} {}{}",
        job.id.as_deref().unwrap_or("?"),
        job.state,
        job.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default()
    );
    let gpus = job.gpu.as_ref().map_or(counted(job.gpus, "GPU"), |name| format!("{} x {name}", job.gpus));
    let times = job.started_at.map(|start| {
        format!("from {}{}", clock(start), job.ends_at.map(|end| format!(" to {}", clock(end))).unwrap_or_default())
    });
    [Some(state), job.reason.clone(), Some(gpus), times].into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The Python SDK would send even loopback requests through a proxy.
pub(super) fn variables(url: &str, key: &str) -> [(&'static str, String); 4] {
    let existing = os::var("no_proxy").or_else(|| os::var("NO_PROXY")).unwrap_or_default();
    let host = url.parse::<http::Uri>().ok().and_then(|url| Some(url.host()?.to_owned())).unwrap_or_default();
    let mut hosts: Vec<_> = existing.split(',').filter(|host| !host.is_empty()).collect();
    for host in ["localhost", "127.0.0.1", host.trim_matches(['[', ']'])] {
        if !hosts.contains(&host) && hosts != ["*"] {
            hosts.push(host);
        }
    }
    [
        ("OPENAI_BASE_URL", url.into()),
        ("OPENAI_API_KEY", key.into()),
        ("no_proxy", hosts.join(",")),
        ("NO_PROXY", hosts.join(",")),
    ]
}

pub(super) fn env(home: &Home, arguments: &Env, printer: &Printer) -> Result<()> {
    let (folder, record) = Folder::find(home, arguments.endpoint.name.as_deref())?;
    record.check_supervised()?;
    let variables = variables(&record.status.url, &folder.secrets()?.api_key);
    if arguments.json {
        printer.json(&variables.into_iter().map(|(name, value)| (name.into(), json!(value))).collect::<Map<_, _>>());
    } else {
        variables.iter().for_each(|(name, value)| printer.data(format!("export {name}={}", quote(value))));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_a_flag_is_shown_as_one() {
        let mut options = Options::default();
        for (key, value) in [("for", "2h"), ("env", "TOKEN=secret"), ("setup", "module load x")] {
            options.set(key, value.into()).unwrap();
        }
        let shown = flags(&options);
        for part in ["--for 2h", "--env TOKEN=...", " setup='module load x'"] {
            assert!(shown.contains(part), "{shown}");
        }
    }
}
