//! `/metrics`, in Prometheus's text format.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Gateway;
use super::meter::{Labels, model_label};
use crate::types::status::{Counts, GpuUsage, State, Status, Usage};

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Registers a gauge with one sample for each figure that is known.
fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    figures: impl IntoIterator<Item = (Labels, Option<f64>)>,
) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, figure) in figures {
        if let Some(figure) = figure {
            family.get_or_create(&labels).set(figure);
        }
    }
    registry.register(name, help, family);
}

pub(super) fn render(gateway: &Gateway) -> String {
    let mut registry = Registry::with_prefix("llmjob");
    let status = gateway.status.borrow().clone();
    let models: Vec<_> = gateway
        .models()
        .iter()
        .map(|model| (model_label(&model.name), gateway.counts(model)))
        .collect();
    register_counts(&mut registry, &models);
    let help = "From a request's arrival to its stream's first event";
    registry.register(
        "first_token_seconds",
        help,
        gateway.delays.histograms.clone(),
    );
    let keys: Vec<_> = gateway
        .keys()
        .into_iter()
        .map(|key| (vec![("key", key.name)], key.counts))
        .collect();
    register_counts(registry.sub_registry_with_prefix("key"), &keys);
    let mut single =
        |name, help, figure: f64| gauges(&mut registry, name, help, [(Vec::new(), Some(figure))]);
    single(
        "ready",
        "1 while every model is served",
        f64::from(status.state == State::Ready),
    );
    let tasks = tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks();
    single("tasks", "The supervisor's asynchronous tasks", tasks as f64);
    single("gpu_hours", "GPU-hours held so far", status.gpu_hours);
    register_jobs(&mut registry, &status);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).ok();
    text
}

fn register_counts(registry: &mut Registry, all: &[(Labels, Counts)]) {
    let mut counter = |name: &str, help: &str, pick: fn(&Counts) -> u64| {
        let family = Family::<Labels, Counter>::default();
        for (labels, counts) in all {
            family.get_or_create(labels).inc_by(pick(counts));
        }
        registry.register(name, help, family);
    };
    counter("requests", "Inference requests", |counts| counts.requests);
    counter("errors", "Requests that ended in an error", |counts| {
        counts.errors
    });
    counter("recoveries", "Broken streams that were resumed", |counts| {
        counts.recoveries
    });
    counter("input_tokens", "Prompt tokens", |counts| counts.tokens_in);
    counter("output_tokens", "Generated tokens", |counts| {
        counts.tokens_out
    });
    let mut gauge = |name, help, pick: fn(&Counts) -> usize| {
        gauges(
            registry,
            name,
            help,
            all.iter()
                .map(|(labels, counts)| (labels.clone(), Some(pick(counts) as f64))),
        );
    };
    gauge("queued", "Requests that wait", |counts| counts.queued);
    gauge("in_flight", "Requests being served", |counts| {
        counts.in_flight
    });
}

fn register_jobs(registry: &mut Registry, status: &Status) {
    let jobs = || {
        status
            .jobs
            .iter()
            .filter_map(|job| Some((("job_id", job.id.clone()?), job.usage.as_ref()?)))
    };
    let mut of_jobs = |name, help, pick: fn(&Usage) -> Option<f64>| {
        gauges(
            registry,
            name,
            help,
            jobs().map(|(id, usage)| (vec![id], pick(usage))),
        );
    };
    of_jobs("cpu_cores", "Cores in use", |usage| usage.cpu);
    of_jobs("memory_bytes", "Memory in use", |usage| {
        usage.memory.map(|bytes| bytes as f64)
    });
    let mut of_gpus = |name, help, pick: fn(&GpuUsage) -> Option<f64>| {
        let all = jobs().flat_map(|(id, usage)| {
            usage
                .gpus
                .iter()
                .map(move |gpu| (vec![id.clone(), ("gpu", gpu.index.to_string())], pick(gpu)))
        });
        gauges(registry, name, help, all);
    };
    of_gpus("gpu_use_percent", "GPU utilisation", |gpu| gpu.utilisation);
    of_gpus("gpu_memory_bytes", "GPU memory in use", |gpu| {
        gpu.memory_used.map(|bytes| bytes as f64)
    });
    of_gpus("gpu_power_watts", "GPU power", |gpu| gpu.power);
    of_gpus("gpu_temperature_celsius", "GPU temperature", |gpu| {
        gpu.temperature
    });
}
