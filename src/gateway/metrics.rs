//! `/metrics`, in Prometheus's text format.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Gateway;
use crate::supervisor::status::{GpuUsage, State, Usage};

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// The library writes a label's value as it is given.
fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

/// Registers a gauge with one sample for each figure that is known.
fn gauges(registry: &mut Registry, name: &str, help: &str, figures: impl IntoIterator<Item = (Labels, Option<f64>)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, figure) in figures {
        figure.map(|figure| family.get_or_create(&labels).set(figure));
    }
    registry.register(name, help, family);
}

pub(super) fn render(gateway: &Gateway) -> String {
    let (mut registry, status) = (Registry::with_prefix("llmjob"), gateway.status.borrow().clone());
    let by_model = |index: usize| vec![("model", escaped(&gateway.models[index]))];
    let meters = || gateway.meters.0.iter().enumerate();
    type Pick = fn(&super::meter::ModelMeter) -> u64;
    let counters: [(&str, &str, Pick); 5] = [
        ("requests", "Inference requests", |meter| meter.requests.get()),
        ("errors", "Requests that ended in an error", |meter| meter.errors.get()),
        ("recoveries", "Broken streams that were resumed", |meter| meter.recoveries.get()),
        ("input_tokens", "Prompt tokens", |meter| meter.tokens_in.get()),
        ("output_tokens", "Generated tokens", |meter| meter.tokens_out.get()),
    ];
    for (name, help, pick) in counters {
        let family = Family::<Labels, prometheus_client::metrics::counter::Counter>::default();
        for (index, meter) in meters() {
            family.get_or_create(&by_model(index)).inc_by(pick(meter));
        }
        registry.register(name, help, family);
    }
    registry.register(
        "first_token_seconds",
        "From a request's arrival to its stream's first event",
        gateway.meters.1.clone(),
    );
    let pressure: Vec<_> = meters().map(|(index, _)| (by_model(index), gateway.pool.pressure(index))).collect();
    gauges(
        &mut registry,
        "queued",
        "Requests that wait",
        pressure.iter().map(|(labels, (queued, _))| (labels.clone(), Some(*queued as f64))),
    );
    gauges(
        &mut registry,
        "in_flight",
        "Requests being served",
        pressure.iter().map(|(labels, (_, served))| (labels.clone(), Some(*served as f64))),
    );
    gauges(
        &mut registry,
        "ready",
        "1 while every model is served",
        [(Vec::new(), Some(f64::from(status.state == State::Ready)))],
    );
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    gauges(&mut registry, "tasks", "The supervisor's asynchronous tasks", [(Vec::new(), Some(tasks as f64))]);
    gauges(&mut registry, "gpu_hours", "GPU-hours held so far", [(Vec::new(), Some(status.gpu_hours))]);

    let jobs = || status.jobs.iter().filter_map(|job| Some((("job_id", job.id.clone()?), job.usage.as_ref()?)));
    let mut of_jobs = |name, help, pick: fn(&Usage) -> Option<f64>| {
        gauges(&mut registry, name, help, jobs().map(|(id, usage)| (vec![id], pick(usage))))
    };
    of_jobs("cpu_cores", "Cores in use", |usage| usage.cpu);
    of_jobs("memory_bytes", "Memory in use", |usage| usage.memory.map(|bytes| bytes as f64));
    let mut of_gpus = |name, help, pick: fn(&GpuUsage) -> Option<f64>| {
        let all = jobs().flat_map(|(id, usage)| {
            usage.gpus.iter().map(move |gpu| (vec![id.clone(), ("gpu", gpu.index.to_string())], pick(gpu)))
        });
        gauges(&mut registry, name, help, all);
    };
    of_gpus("gpu_use_percent", "GPU utilisation", |gpu| gpu.utilisation);
    of_gpus("gpu_memory_bytes", "GPU memory in use", |gpu| gpu.memory_used.map(|bytes| bytes as f64));
    of_gpus("gpu_power_watts", "GPU power", |gpu| gpu.power);
    of_gpus("gpu_temperature_celsius", "GPU temperature", |gpu| gpu.temperature);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).ok();
    text
}

/// The first-token histograms, by model.
pub(super) type Delays = Family<Labels, prometheus_client::metrics::histogram::Histogram>;

pub(super) fn delays_of(delays: &Delays, model: &str) -> prometheus_client::metrics::histogram::Histogram {
    delays.get_or_create(&vec![("model", escaped(model))]).clone()
}
