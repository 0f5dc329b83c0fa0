//! The parts of a status, in words.

use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;
use llmjob::options::Arity;
use llmjob::text::{clock, counted, quote, quote_all};
use llmjob::units::{Size, Span};
use llmjob::{
    BatchStatus, Counts, JobStatus, KeyStatus, ModelStatus, Setting, State, Status, Usage,
};

pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(super) fn figure(value: Option<f64>, digits: usize, unit: &str) -> String {
    value.map_or("unknown".into(), |value| format!("{value:.digits$}{unit}"))
}

pub(super) fn portion(used: Option<u64>, limit: Option<u64>) -> String {
    match (used.map(Size), limit.map(Size)) {
        (Some(used), Some(limit)) => format!("{} / {}", used.rounded(), limit.rounded()),
        (Some(used), None) => used.rounded(),
        (None, _) => "unknown".into(),
    }
}

/// In whole minutes, until the last ten.
pub(super) fn time_left(status: &Status) -> Option<Span> {
    let end = status.ends_at.filter(|_| status.state != State::Ended)?;
    let seconds = end
        .duration_since(Timestamp::now())
        .as_secs()
        .max(0)
        .unsigned_abs();
    Some(Span(Duration::from_secs(if seconds > 600 {
        seconds / 60 * 60
    } else {
        seconds
    })))
}

pub(super) fn state(status: &Status) -> String {
    match status.end_reason {
        Some(reason) => format!("{} ({reason})", status.state),
        None if status.changing => format!("{} (changing)", status.state),
        None => status.state.to_string(),
    }
}

pub(super) fn cost(status: &Status) -> String {
    let started = status
        .jobs
        .iter()
        .filter(|job| job.started_at.is_some())
        .count() as u64;
    let mut text = format!(
        "{:.3} GPU-hours and {:.3} node-hours in {}",
        status.gpu_hours,
        status.node_hours,
        counted(started, "job")
    );
    text.extend(
        status
            .charge
            .map(|charge| format!(", charged as {charge:.3}")),
    );
    text.extend(
        status
            .idle_share
            .map(|share| format!("; the GPUs were idle {:.0}% of the time", share * 100.0)),
    );
    text
}

/// As they would be typed: as a flag, or else as a profile's key.
pub(super) fn settings(settings: &[Setting]) -> String {
    let word = |Setting { key, value, .. }: &Setting| {
        // What stands in for a secret needs no quotes.
        let value = if value.ends_with("=...") {
            value.clone()
        } else {
            quote(value)
        };
        match (key.arity, key.value_name) {
            (Arity::Switch, _) if value == "false" => format!("--{}=false", key.name),
            (Arity::Switch, _) => format!("--{}", key.name),
            (_, Some(_)) => format!("--{} {value}", key.name),
            (_, None) => format!("{}={value}", key.name),
        }
    };
    if settings.is_empty() {
        return "the defaults".into();
    }
    settings.iter().map(word).collect::<Vec<_>>().join(" ")
}

pub(super) fn model(model: &ModelStatus) -> String {
    let mut facts = vec![model.name.clone()];
    if let Some(engine) = &model.engine {
        facts.push(quote_all(
            &[engine]
                .into_iter()
                .chain(&model.engine_version)
                .collect::<Vec<_>>(),
        ));
    }
    if !model.adapters.is_empty() {
        facts.push(format!("also as {}", model.adapters.join(" and ")));
    }
    if model.replicas > 1 {
        facts.push(counted(model.replicas as u64, "replica"));
    }
    if let (Some(slots), Some(context)) = (model.parallel, model.context) {
        facts.push(format!(
            "{} of up to {context} tokens",
            counted(slots, "slot")
        ));
    }
    facts.extend(
        model
            .path
            .as_ref()
            .map(|path| path.display().to_string())
            .or(model.source.clone()),
    );
    format!("{}\n{}", facts.join(", "), traffic(&model.counts))
}

pub(super) fn batch(batch: &BatchStatus) -> String {
    let progress = match batch.left {
        0 => "finished".into(),
        left => format!("{left} left, {} to go", time_to_go(batch)),
    };
    format!(
        "{}: {} done, {} failed, {progress}; {} tokens saved",
        batch.name, batch.done, batch.failed, batch.tokens_saved
    )
}

pub(super) fn time_to_go(batch: &BatchStatus) -> String {
    match batch.seconds_left {
        _ if batch.left == 0 => "finished".into(),
        Some(seconds) => Span(Duration::from_secs(seconds)).to_string(),
        None => "an unknown time".into(),
    }
}

pub(super) fn key(key: &KeyStatus) -> String {
    let remark = match key.max_in_flight {
        _ if key.removed => " (removed)".into(),
        Some(most) => format!(" ({most} at once)"),
        None => String::new(),
    };
    format!("{}{remark}: {}", key.name, traffic(&key.counts))
}

pub(super) fn traffic(counts: &Counts) -> String {
    format!(
        "{}, {}, {} tokens in and {} out",
        counted(counts.requests, "request"),
        counted(counts.errors, "error"),
        counts.tokens_in,
        counts.tokens_out
    )
}

pub(super) fn usage(usage: &Usage) -> String {
    let mut text = format!(
        "{}CPU {}, memory {}",
        usage
            .node
            .as_ref()
            .map(|node| format!("on {node}: "))
            .unwrap_or_default(),
        figure(usage.cpu, 1, " cores"),
        portion(usage.memory, usage.memory_limit)
    );
    for gpu in &usage.gpus {
        text += &format!(
            "\nGPU {} ({} on the node): use {}, memory {}",
            gpu.index,
            figure(gpu.node_index.map(f64::from), 0, ""),
            figure(gpu.utilisation, 0, "%"),
            portion(gpu.memory_used, gpu.memory_total)
        );
    }
    text
}

pub(super) fn job(job: &JobStatus, endpoint: &Status) -> String {
    let mut text = format!("{} {}", job.id.as_deref().unwrap_or("?"), job.state);
    if !job.target.is_empty() && job.target != endpoint.target {
        text += &format!(" at {}", job.target);
    }
    if !job.nodes.is_empty() {
        text += &format!(" on {}", job.nodes.join(","));
    }
    text.extend(job.reason.as_ref().map(|reason| format!(", {reason}")));
    text += &match &job.gpu {
        Some(name) => format!(", {} x {name}", job.gpus),
        None => format!(", {}", counted(job.gpus, "GPU")),
    };
    if let Some(start) = job.started_at {
        text += &format!(", from {}", clock(start));
        text.extend(job.ends_at.map(|end| format!(" to {}", clock(end))));
    }
    text
}
