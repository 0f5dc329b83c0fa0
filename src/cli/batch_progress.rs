//! What `batch` prints: before a run, during it, and at its end.

use std::cell::Cell;
use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use llmjob::text::counted;
use llmjob::units::Span;
use llmjob::{BatchCounts, BatchSummary, Error, Result};

use super::Printer;

/// Where there is no terminal to redraw, as in a job's log.
const LINE_EVERY: Duration = Duration::from_secs(60);

pub(super) fn show_preview(summary: &BatchSummary, printer: &Printer) {
    let BatchSummary {
        counts,
        prompt_tokens,
        longest_tokens,
        longest,
        ..
    } = summary;
    let done = if counts.done() > 0 {
        format!(", of which {} are done", counts.done())
    } else {
        String::new()
    };
    printer.note(
        "work",
        format!(
            "{}{done}, with about {prompt_tokens} tokens of prompts",
            counted(counts.total, "request")
        ),
    );
    printer.note(
        "longest",
        format!("{longest}, with about {longest_tokens} tokens"),
    );
    show_forecast(summary, printer);
    if let Some(advice) = &summary.advice {
        printer.note("note", advice);
    }
}

fn show_forecast(summary: &BatchSummary, printer: &Printer) {
    let Some(forecast) = summary.forecast else {
        return;
    };
    let time = Span(Duration::from_secs(forecast.seconds.ceil() as u64));
    printer.note(
        "forecast",
        format!(
            "at the rate so far, the other {} {} take {time} and {:.2} GPU-hours; less, if the trial left slots empty",
            forecast.requests, summary.unit, forecast.gpu_hours
        ),
    );
}

/// Prints the counts, however the run went. `output` is `None` if that could not be written.
pub(super) fn conclude(
    summary: &BatchSummary,
    ran: Result<()>,
    output: Option<&Path>,
    printer: &Printer,
) -> Result<()> {
    let (counts, results) = (summary.counts, summary.results.display());
    let (label, place) = match output.filter(|_| summary.is_complete()) {
        Some(output) => ("done", output.display()),
        None => ("so far", summary.results.display()),
    };
    printer.note(
        label,
        format!(
            "{} answered and {} failed, in {place}",
            counts.completed, counts.failed
        ),
    );
    if counts.tokens_saved > 0 {
        printer.note(
            "saved",
            format!(
                "{} tokens, which were cached or belonged to an equal request",
                counts.tokens_saved
            ),
        );
    }
    for score in &summary.scores {
        printer.note("score", score);
    }
    show_forecast(summary, printer);
    if counts.cut > 0 {
        let text = format!(
            "--max-tokens cut {} of the answers short: a higher one, with --retry-failed, asks those again",
            counts.cut
        );
        printer.note("note", text);
    }
    ran?;
    let hint = format!(
        "each failed result's `error` in {results} says why; --retry-failed asks them again"
    );
    if counts.completed == 0 {
        return Err(Error::new("every line has failed")
            .because(summary.first_error.as_deref().unwrap_or_default())
            .with_hint(hint));
    }
    if counts.failed > 0 {
        printer.note("note", hint);
    }
    Ok(())
}

/// Progress, and the pace since the first new result.
pub(super) struct Gauge<'a> {
    printer: &'a Printer,
    unit: String,
    /// Unknown until the first counts come, for a batch that is checked elsewhere.
    done_before: Cell<Option<u64>>,
    /// The last moment at which there was no new result yet.
    started: Cell<Instant>,
    told_at: Cell<Instant>,
}

impl<'a> Gauge<'a> {
    pub fn without_summary(printer: &'a Printer) -> Self {
        Self {
            printer,
            unit: "requests".into(),
            done_before: None.into(),
            started: Instant::now().into(),
            told_at: Instant::now().into(),
        }
    }

    pub fn start(BatchSummary { counts, unit, .. }: &BatchSummary, printer: &'a Printer) -> Self {
        if counts.done() > 0 {
            printer.note(
                "resuming",
                format!("{} of {} {unit} are done", counts.done(), counts.total),
            );
        }
        Self {
            unit: unit.clone(),
            done_before: Some(counts.done()).into(),
            ..Self::without_summary(printer)
        }
    }

    pub fn show(&self, counts: BatchCounts) {
        let done = counts.done();
        let done_before = self.done_before.get().unwrap_or(done);
        self.done_before.set(Some(done_before));
        if done <= done_before {
            return self.started.set(Instant::now());
        }
        let seconds = self.started.get().elapsed().as_secs_f64().max(0.001);
        let line = format!(
            "{done} of {} {}, {} failed, {:.1} a second, {:.0} tokens/s, {} left, {:.2} GPU-hours",
            counts.total,
            self.unit,
            counts.failed,
            (done - done_before) as f64 / seconds,
            counts.tokens as f64 / seconds,
            Span(Duration::from_secs(counts.seconds_left.unwrap_or(0))),
            counts.gpu_seconds as f64 / 3600.0,
        );
        if self.told_at.get().elapsed() >= LINE_EVERY && !std::io::stderr().is_terminal() {
            self.told_at.set(Instant::now());
            self.printer.note("batch", &line);
        }
        self.printer.progress(done, counts.total, line);
    }
}
