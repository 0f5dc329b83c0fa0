//! `batch`: on an endpoint of its own, which is released at the last line, or on one that is running.

use std::cell::Cell;
use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use llmjob::units::Span;
use llmjob::{
    Batch, BatchCounts, Client, Error, OpenBatch, Result, Spec, Terminations, Unattended,
};

use super::attended::Attended;
use super::{Printer, arguments, interruptible, only_running};

/// Where there is no terminal to redraw, as in a job's log.
const LINE_EVERY: Duration = Duration::from_secs(60);

pub(super) async fn batch(
    client: &Client,
    arguments: arguments::BatchArgs,
    printer: &Printer,
) -> Result<()> {
    let arguments::BatchArgs {
        input,
        output,
        mut models,
        mut endpoint,
        model,
        unattended,
        retry_failed,
        limit,
        dry_run,
        table,
        flags,
    } = arguments;
    let mut batch = Batch::new(input, &output).retry_failed(retry_failed);
    if let Some(limit) = limit {
        batch = batch.limit(limit);
    }
    if let Some(name) = model {
        batch = batch.model(name);
    }
    batch = table.files().fold(batch, Batch::also_made_from);
    let mut noun = "lines";
    if let Some(questions) = table.questions()? {
        batch = batch.of_table(questions);
        noun = "rows";
    }
    if dry_run {
        printer.json(&batch.first_request()?);
        return Ok(());
    }
    if endpoint.is_none() && models.is_empty() {
        models = batch.models()?;
        if models.is_empty() && flags.is_empty() && !unattended {
            endpoint = only_running(client, printer).await?;
        }
    }
    if let Some(name) = endpoint {
        flags.refuse_any()?;
        let mut open = client.open_batch(&name, &batch)?;
        let gauge = Gauge::start(open.counts(), noun, printer);
        let ran =
            interruptible(open.run_on_named(client, &name, |counts| gauge.show(counts))).await;
        return conclude(&open, ran, &output, printer);
    }
    let spec = flags.spec(models).private_for(&output);
    if !unattended {
        client.check_not_sent(&output)?;
    }
    let mut open = client.open_batch_for(&spec, &batch)?;
    interruptible(open.check_weights(client, &spec)).await?;
    let gauge = Gauge::start(open.counts(), noun, printer);
    let mut ran = Ok(());
    let is_complete = open.counts().done() >= open.counts().total;
    if unattended && !is_complete {
        let done_before = open.counts().done();
        match interruptible(open.run_unattended(client, &spec, |counts| gauge.show(counts))).await {
            Ok(Unattended::Sent { endpoint }) => {
                let next = format!(
                    "run the same command again to wait for it and fetch {}",
                    output.display()
                );
                printer.note(
                    "sent",
                    format!("the batch runs by itself, as {endpoint}: {next}"),
                );
                return Ok(());
            }
            Err(error) if open.counts().done() == done_before => return Err(error),
            fetched => ran = fetched.map(drop),
        }
    } else if !is_complete {
        ran = run_on_own_endpoint(client, &spec, &mut open, &gauge).await?;
    }
    conclude(&open, ran, &output, printer)
}

/// The outer error is that of an endpoint which never started.
async fn run_on_own_endpoint(
    client: &Client,
    spec: &Spec,
    open: &mut OpenBatch,
    gauge: &Gauge<'_>,
) -> Result<Result<()>> {
    let signals = Terminations::listen()?;
    let endpoint = client.start(spec).await?;
    let mut attended = Attended::new(&endpoint, signals, gauge.printer);
    let ran = attended
        .during(open.run_on(&endpoint, |counts| gauge.show(counts)))
        .await;
    endpoint.stop();
    Ok(ran.and(attended.finish().await))
}

/// Prints the counts, however the run went.
fn conclude(open: &OpenBatch, ran: Result<()>, output: &Path, printer: &Printer) -> Result<()> {
    let counts = open.counts();
    let finished = open.finish();
    let (label, output) = if counts.done() >= counts.total && finished.is_ok() {
        ("done", output.display())
    } else {
        ("so far", open.results_path().display())
    };
    printer.note(
        label,
        format!(
            "{} answered and {} failed, in {output}",
            counts.completed, counts.failed
        ),
    );
    if counts.cut > 0 {
        let text = format!(
            "--max-tokens cut {} of the answers short: a higher one, with --retry-failed, asks those again",
            counts.cut
        );
        printer.note("note", text);
    }
    // What ended the run explains any trouble after it.
    ran.and(finished)?;
    let hint = format!(
        "each failed result's `error` in {} says why; --retry-failed asks them again",
        open.results_path().display()
    );
    if counts.completed == 0 {
        let cause = open.first_error().unwrap_or_default();
        return Err(Error::new("every line has failed")
            .because(cause)
            .with_hint(hint));
    }
    if counts.failed > 0 {
        printer.note("note", hint);
    }
    Ok(())
}

/// Progress, and an estimate from the pace since the first new result.
struct Gauge<'a> {
    printer: &'a Printer,
    noun: &'static str,
    done_before: u64,
    /// The last moment at which there was no new result yet.
    started: Cell<Instant>,
    told_at: Cell<Instant>,
}

impl<'a> Gauge<'a> {
    fn start(counts: BatchCounts, noun: &'static str, printer: &'a Printer) -> Self {
        if counts.done() > 0 {
            printer.note(
                "resuming",
                format!("{} of {} {noun} are done", counts.done(), counts.total),
            );
        }
        Self {
            printer,
            noun,
            done_before: counts.done(),
            started: Instant::now().into(),
            told_at: Instant::now().into(),
        }
    }

    fn show(&self, counts: BatchCounts) {
        let done = counts.done();
        if done == self.done_before {
            return self.started.set(Instant::now());
        }
        let seconds = self.started.get().elapsed().as_secs_f64().max(0.001);
        let rate = (done - self.done_before) as f64 / seconds;
        let left = Span(Duration::from_secs(
            (counts.total.saturating_sub(done) as f64 / rate) as u64,
        ));
        let line = format!(
            "{done} of {} {}, {} failed, {rate:.1} a second, {:.0} tokens/s, {left} left, {:.2} GPU-hours",
            counts.total,
            self.noun,
            counts.failed,
            counts.tokens as f64 / seconds,
            counts.gpu_seconds as f64 / 3600.0,
        );
        if self.told_at.get().elapsed() >= LINE_EVERY && !std::io::stderr().is_terminal() {
            self.told_at.set(Instant::now());
            self.printer.note("batch", &line);
        }
        self.printer.progress(done, counts.total, line);
    }
}
