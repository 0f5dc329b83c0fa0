//! Once a second: what the jobs use and the gateway counts, as history and as warnings that lead to an action.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::agents::Linked;
use crate::gateway::Gateway;
use crate::os::lock;
use crate::supervisor::plan::Plan;
use crate::supervisor::planner::Job;
use crate::types::status::{Counts, Status, Usage};
use crate::types::units::{Size, Span};
use crate::types::{ChainId, JobId, ModelId};

/// A little under a second, so that each of a job's reports leads to a sample.
const EVERY: Duration = Duration::from_millis(900);
const LONG_IDLE: Duration = Duration::from_secs(15 * 60);
const NEAR_LIMIT: f64 = 0.9;

/// Each series' name and its value, if that is known.
type Point = Vec<(String, Option<f64>)>;

pub(super) struct Monitor {
    sampled_at: Instant,
    worked_at: Instant,
    /// Since the last sample.
    had_work: bool,
    last_totals: BTreeMap<ModelId, Totals>,
}

/// What the gateway has counted for a model so far.
struct Totals {
    counts: Counts,
    streams: u64,
    first_token_seconds: f64,
}

/// Tokens that were counted at the end of answers which took this long.
struct LateOutput {
    series: String,
    tokens: u64,
    seconds: u64,
}

impl Monitor {
    pub fn new() -> Self {
        Self {
            sampled_at: Instant::now(),
            worked_at: Instant::now(),
            had_work: false,
            last_totals: BTreeMap::new(),
        }
    }

    pub fn note_work(&mut self, any: bool) {
        self.had_work |= any;
    }

    pub fn idle_warning(&self) -> Option<String> {
        let remedy = "`llmjob stop` frees them, and --idle does so by itself";
        (self.worked_at.elapsed() >= LONG_IDLE).then(|| {
            format!(
                "the GPUs have had no request for {}: {remedy}",
                Span(LONG_IDLE)
            )
        })
    }

    pub fn is_due(&self) -> bool {
        self.sampled_at.elapsed() >= EVERY
    }

    /// Adds a point to the history, and the busy time to the status. Returns warnings.
    pub fn sample(
        &mut self,
        status: &mut Status,
        gateway: &Gateway,
        plan: &Plan,
        linked: &BTreeMap<JobId, Linked>,
        is_ready: bool,
    ) -> Vec<String> {
        let seconds = std::mem::replace(&mut self.sampled_at, Instant::now())
            .elapsed()
            .as_secs_f64();
        let (mut point, late) = self.traffic(gateway, seconds);
        point.extend(gpus(linked, plan));
        point.extend(hosts(status));
        let known = point
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        let mut history = lock(&gateway.history);
        history.add(jiff::Timestamp::now().as_second(), known);
        for LateOutput {
            series,
            tokens,
            seconds,
        } in late
        {
            history.spread(&series, tokens, seconds);
        }
        drop(history);

        let running = plan.planner.jobs().filter(|job| job.contact().is_some());
        let gpus: u32 = running.map(|job| job.gpus).sum();
        let has_worked = std::mem::take(&mut self.had_work);
        if has_worked {
            status.busy_gpu_hours += f64::from(gpus) * seconds / 3600.0;
        }
        if has_worked || gpus == 0 || !is_ready {
            self.worked_at = Instant::now();
        }
        usages(status)
            .flat_map(Usage::by_node)
            .flat_map(near_limits)
            .collect()
    }

    fn traffic(&mut self, gateway: &Gateway, seconds: f64) -> (Point, Vec<LateOutput>) {
        let mut point = Point::new();
        let mut all_late = Vec::new();
        let mut last_totals = std::mem::take(&mut self.last_totals);
        for model in gateway.models() {
            let (streams, first_token_seconds) = model.meter.delays();
            let (tokens_out, late) = model.meter.take_output();
            let now = Totals {
                counts: Counts {
                    tokens_out,
                    ..gateway.counts(&model)
                },
                streams,
                first_token_seconds,
            };
            if let Some(mut before) = last_totals.remove(&model.id) {
                for (seconds, tokens) in late {
                    // They belong to earlier points too, and so are left out of this one's own rate.
                    before.counts.tokens_out += tokens;
                    all_late.push(LateOutput {
                        series: format!("tokens_out/{}", model.name),
                        tokens,
                        seconds,
                    });
                }
                point.extend(
                    now.since(&before, seconds)
                        .map(|(name, value)| (format!("{name}/{}", model.name), value)),
                );
            }
            self.last_totals.insert(model.id, now);
        }
        (point, all_late)
    }
}

impl Totals {
    fn since(&self, before: &Self, seconds: f64) -> [(&'static str, Option<f64>); 7] {
        let rate = |count: fn(&Counts) -> u64| {
            Some(count(&self.counts).saturating_sub(count(&before.counts)) as f64 / seconds)
        };
        let streams = self.streams.saturating_sub(before.streams);
        let delays = self.first_token_seconds - before.first_token_seconds;
        [
            ("requests", rate(|counts| counts.requests)),
            ("errors", rate(|counts| counts.errors)),
            ("tokens_in", rate(|counts| counts.tokens_in)),
            ("tokens_out", rate(|counts| counts.tokens_out)),
            ("queued", Some(self.counts.queued as f64)),
            ("in_flight", Some(self.counts.in_flight as f64)),
            (
                "first_token",
                (streams > 0).then(|| delays / streams as f64),
            ),
        ]
    }
}

fn usages(status: &Status) -> impl Iterator<Item = &Usage> {
    status.jobs.iter().filter_map(|job| job.usage.as_ref())
}

fn as_figure(bytes: Option<u64>) -> Option<f64> {
    bytes.map(|bytes| bytes as f64)
}

fn gpus(linked: &BTreeMap<JobId, Linked>, plan: &Plan) -> Point {
    let has_several_chains = plan.planner.jobs().any(|job| job.chain > ChainId(0));
    let mut point = Point::new();
    for (job, linked) in linked {
        let (Some(&Job { chain, .. }), Some(usage)) = (plan.planner.job(*job), &linked.usage)
        else {
            continue;
        };
        for gpu in &usage.gpus {
            // A successor carries on its predecessor's lines, so their number stays bounded.
            let label = if has_several_chains {
                format!("GPU {chain}.{}", gpu.index)
            } else {
                format!("GPU {}", gpu.index)
            };
            let figures = [
                ("use", gpu.utilisation),
                ("memory", as_figure(gpu.memory_used)),
                ("power", gpu.power),
                ("temperature", gpu.temperature),
            ];
            point.extend(figures.map(|(name, value)| (format!("gpu_{name}/{label}"), value)));
        }
    }
    point
}

fn hosts(status: &Status) -> Point {
    let total =
        |figure: fn(&Usage) -> Option<f64>| usages(status).filter_map(figure).reduce(|a, b| a + b);
    let totals = [
        ("cpu", total(|usage| usage.cpu)),
        ("memory", total(|usage| as_figure(usage.memory))),
        ("disk", total(|usage| as_figure(usage.disk))),
        ("network_in", total(|usage| usage.network_in)),
        ("network_out", total(|usage| usage.network_out)),
    ];
    totals.map(|(name, value)| (name.to_owned(), value)).into()
}

fn near_limits(usage: &Usage) -> Vec<String> {
    let mut warnings = Vec::new();
    for (what, used, limit, flag) in [
        ("memory", usage.memory, usage.memory_limit, "--mem"),
        ("disk", usage.disk, usage.disk_limit, "--disk"),
    ] {
        if let (Some(used), Some(limit)) = (used, limit)
            && used as f64 > limit as f64 * NEAR_LIMIT
        {
            let used = Size(used).rounded();
            let limit = Size(limit).rounded();
            warnings.push(format!(
                "a job uses {used} of its {limit} of {what}, and may be killed: ask for more {flag}"
            ));
        }
    }
    warnings
}
