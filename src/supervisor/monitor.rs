//! Once a second: what the jobs use and the gateway counts, as history and as warnings that lead to an action.

use std::time::Duration;

use tokio::time::Instant;

use super::status::{Counts, State, Status};
use crate::gateway::Gateway;
use crate::os::lock;
use crate::spec::units::{Size, Span};

/// A little under a second, so that each of a job's reports leads to a sample.
const EVERY: Duration = Duration::from_millis(900);
const LONG_IDLE: Duration = Duration::from_secs(15 * 60);
const NEAR_LIMIT: f64 = 0.9;

pub(super) struct Monitor {
    sampled_at: Instant,
    worked_at: Instant,
    /// Since the last sample.
    had_work: bool,
    /// For each model, its counts and its sum of first-token delays at the last sample.
    before: Vec<(Counts, (u64, f64))>,
}

impl Monitor {
    pub fn new() -> Self {
        Self { sampled_at: Instant::now(), worked_at: Instant::now(), had_work: false, before: Vec::new() }
    }

    pub fn note_work(&mut self, any: bool) {
        self.had_work |= any;
    }

    pub fn is_due(&self) -> bool {
        self.sampled_at.elapsed() >= EVERY
    }

    /// Adds a point to the history, and the idle time to the status. `lanes` gives each job's lane. Returns warnings.
    pub fn sample(&mut self, status: &mut Status, gateway: &Gateway, lanes: &[usize]) -> Vec<String> {
        let seconds = std::mem::replace(&mut self.sampled_at, Instant::now()).elapsed().as_secs_f64();
        let (mut values, mut warnings) = (Vec::new(), Vec::new());
        let now: Vec<_> = status
            .models
            .iter()
            .zip(&gateway.meters.0)
            .map(|(model, meter)| (model.counts.clone(), meter.delays()))
            .collect();
        for ((model, (counts, delays)), (earlier, earlier_delays)) in status.models.iter().zip(&now).zip(&self.before) {
            let rate = |count: fn(&Counts) -> u64| Some(count(counts).saturating_sub(count(earlier)) as f64 / seconds);
            let streams = Some(delays.0 - earlier_delays.0).filter(|streams| *streams > 0);
            let figures = [
                ("requests", rate(|counts| counts.requests)),
                ("errors", rate(|counts| counts.errors)),
                ("tokens_in", rate(|counts| counts.tokens_in)),
                ("tokens_out", rate(|counts| counts.tokens_out)),
                ("queued", Some(counts.queued as f64)),
                ("in_flight", Some(counts.in_flight as f64)),
                ("first_token", streams.map(|streams| (delays.1 - earlier_delays.1) / streams as f64)),
            ];
            values.extend(figures.map(|(name, value)| (format!("{name}/{}", model.name), value)));
        }
        self.before = now;

        let usages = || status.jobs.iter().zip(lanes).filter_map(|(job, lane)| Some((job.usage.as_ref()?, *lane)));
        let bytes = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64);
        for (usage, lane) in usages() {
            for gpu in &usage.gpus {
                // A successor carries on its predecessor's lines, so their number stays bounded.
                let label = if lanes.iter().any(|lane| *lane > 0) {
                    format!("GPU {lane}.{}", gpu.index)
                } else {
                    format!("GPU {}", gpu.index)
                };
                let figures = [
                    ("use", gpu.utilisation),
                    ("memory", bytes(gpu.memory_used)),
                    ("power", gpu.power),
                    ("temperature", gpu.temperature),
                ];
                values.extend(figures.map(|(name, value)| (format!("gpu_{name}/{label}"), value)));
            }
            for (what, used, limit, flag) in [
                ("memory", usage.memory, usage.memory_limit, "--mem"),
                ("disk", usage.disk, usage.disk_limit, "--disk"),
            ] {
                if let Some((used, limit)) =
                    used.zip(limit).filter(|(used, limit)| *used as f64 > *limit as f64 * NEAR_LIMIT)
                {
                    warnings.push(format!(
                        "a job uses {} of its {} of {what}, and may be killed: ask for more {flag}",
                        Size(used).rounded(),
                        Size(limit).rounded()
                    ));
                }
            }
        }
        let total = |figure: &dyn Fn(&super::status::Usage) -> Option<f64>| {
            usages().filter_map(|(usage, _)| figure(usage)).reduce(|a, b| a + b)
        };
        let totals = [
            ("cpu", total(&|usage| usage.cpu)),
            ("memory", total(&|usage| bytes(usage.memory))),
            ("disk", total(&|usage| bytes(usage.disk))),
            ("network_in", total(&|usage| usage.network_in)),
            ("network_out", total(&|usage| usage.network_out)),
        ];
        values.extend(totals.map(|(name, value)| (name.to_owned(), value)));
        lock(&gateway.history).add(
            jiff::Timestamp::now().as_second(),
            values.into_iter().filter_map(|(name, value)| Some((name, value?))),
        );

        let gpus: u32 = status.jobs.iter().filter(|job| job.state == "running").map(|job| job.gpus).sum();
        let worked = std::mem::take(&mut self.had_work) && status.state != State::Loading;
        if worked {
            status.busy_gpu_hours += f64::from(gpus) * seconds / 3600.0;
        }
        if worked || gpus == 0 || status.state != State::Ready {
            self.worked_at = Instant::now();
        } else if self.worked_at.elapsed() >= LONG_IDLE {
            warnings.push(format!(
                "the GPUs have had no request for {}: `llmjob stop` frees them, and --idle does so by itself",
                Span(LONG_IDLE)
            ));
        }
        warnings
    }
}
