//! `batch`: on an endpoint of its own, which is released at the last line; on one that is running; or on the login node.

use std::path::Path;

use llmjob::{
    Batch, Client, ClusterBatch, ClusterRun, Error, OpenBatch, Result, Spec, Terminations,
    Unattended,
};

use super::attended::Attended;
use super::batch_progress::{Gauge, conclude, show_preview};
use super::pipes::Pipes;
use super::{Printer, arguments, interruptible, only_running};

pub(super) async fn batch(
    client: &Client,
    mut arguments: arguments::BatchArgs,
    printer: &Printer,
) -> Result<()> {
    let pipes = Pipes::replace(&mut arguments)?;
    let ran = batch_of_files(client, arguments, printer).await;
    if let Some(kept) = pipes.finish()? {
        printer.note(
            "kept",
            format!(
                "the results so far: -o {} resumes from them",
                kept.display()
            ),
        );
    }
    ran
}

async fn batch_of_files(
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
        paths_from,
        limit,
        dry_run,
        table,
        flags,
    } = arguments;
    let mut batch = Batch::new(input, &output).retry_failed(retry_failed);
    let more_inputs = models
        .iter()
        .take_while(|word| Batch::is_input_name(word))
        .count();
    batch = models.drain(..more_inputs).fold(batch, Batch::and_input);
    if let (Some(_), Some(model)) = (&endpoint, models.first()) {
        return Err(
            Error::usage(format!("--endpoint cannot go with the model {model}"))
                .with_hint("choose among an endpoint's models with --model"),
        );
    }
    if let Some(folder) = paths_from {
        batch = batch.paths_from(folder);
    }
    if let Some(limit) = limit {
        batch = batch.limit(limit);
    }
    if let Some(name) = model {
        batch = batch.model(name);
    }
    if let Some((questions, files)) = table.questions()? {
        batch = files
            .into_iter()
            .fold(batch.of_table(questions), Batch::also_made_from);
    }
    if endpoint.is_some() {
        flags.refuse_any()?;
    }
    let mut has_models = !models.is_empty();
    let has_flags = !flags.is_empty();
    let mut spec = flags.spec(models).private_for(&output);
    let command = BatchCommand {
        client,
        batch: &batch,
        output: &output,
        printer,
    };

    if let Some(on_cluster) = client.batch_on_cluster(&spec, &batch)? {
        if endpoint.is_some() {
            return Err(
                Error::usage("a batch on HOST:PATH starts an endpoint of its own there")
                    .with_hint("name its MODEL, in place of --endpoint"),
            );
        }
        return if dry_run {
            command.preview_on_cluster(&on_cluster).await
        } else {
            command.run_on_cluster(&on_cluster, unattended).await
        };
    }
    if endpoint.is_none() && !has_models {
        let named = batch.models()?;
        has_models = !named.is_empty();
        spec = named.into_iter().fold(spec, Spec::model);
        if !has_models && !has_flags && !unattended && !dry_run {
            endpoint = only_running(client, printer).await?;
        }
    }
    match endpoint {
        Some(name) if dry_run => command.preview(&client.preview_batch(&name, &batch)?),
        Some(name) => command.run_on_named(&name).await,
        None if dry_run && !has_models && !has_flags => {
            command.preview(&client.preview_batch_for(None, &batch)?)
        }
        None if dry_run => command.preview_with_target(spec).await,
        None => command.run_for(spec, unattended).await,
    }
}

struct BatchCommand<'a> {
    client: &'a Client,
    batch: &'a Batch,
    output: &'a Path,
    printer: &'a Printer,
}

impl BatchCommand<'_> {
    fn preview(&self, summary: &llmjob::BatchSummary) -> Result<()> {
        self.printer.json(&self.batch.first_request()?);
        show_preview(summary, self.printer);
        Ok(())
    }

    async fn preview_with_target(&self, spec: Spec) -> Result<()> {
        let summary = self.client.preview_batch_for(Some(&spec), self.batch)?;
        self.preview(&summary)?;
        interruptible(self.client.dry_run(&spec.fitted_to(&summary)))
            .await
            .map(drop)
    }

    /// The first request is not shown, since it holds a row.
    async fn preview_on_cluster(&self, batch: &ClusterBatch) -> Result<()> {
        let (summary, spec) = interruptible(batch.preview()).await?;
        show_preview(&summary, self.printer);
        interruptible(self.client.dry_run(&spec)).await.map(drop)
    }

    async fn run_on_named(&self, name: &str) -> Result<()> {
        let mut open = self.client.open_batch(name, self.batch)?;
        let gauge = Gauge::start(&open.summary(), self.printer);
        let ran =
            interruptible(open.run_on_named(self.client, name, |counts| gauge.show(counts))).await;
        self.finish(&open, ran)
    }

    async fn run_for(&self, spec: Spec, is_unattended: bool) -> Result<()> {
        if !is_unattended {
            self.client.check_not_sent(self.output)?;
        }
        let mut open = self.client.open_batch_for(&spec, self.batch)?;
        interruptible(open.check_weights(self.client, &spec)).await?;
        let before = open.summary();
        let gauge = Gauge::start(&before, self.printer);
        let ran = if before.is_complete() {
            Ok(())
        } else if is_unattended {
            match interruptible(
                open.run_unattended(self.client, &spec, |counts| gauge.show(counts)),
            )
            .await
            {
                Ok(Unattended::Sent { endpoint }) => {
                    self.note_sent(
                        &endpoint,
                        &format!("wait for it and fetch {}", self.output.display()),
                    );
                    return Ok(());
                }
                Err(error) if open.counts().done() == before.counts.done() => return Err(error),
                fetched => fetched.map(drop),
            }
        } else {
            self.run_on_own_endpoint(&spec.fitted_to(&before), &mut open, &gauge)
                .await?
        };
        self.finish(&open, ran)
    }

    /// The outer error is that of an endpoint which never started.
    async fn run_on_own_endpoint(
        &self,
        spec: &Spec,
        open: &mut OpenBatch,
        gauge: &Gauge<'_>,
    ) -> Result<Result<()>> {
        let signals = Terminations::listen()?;
        let endpoint = self.client.start(spec).await?;
        let mut attended = Attended::new(&endpoint, signals, self.printer);
        let ran = attended
            .during(open.run_on(&endpoint, |counts| gauge.show(counts)))
            .await;
        endpoint.stop();
        Ok(ran.and(attended.finish().await))
    }

    /// Unless it is unattended, an interruption ends it, as it would one that runs here.
    async fn run_on_cluster(&self, batch: &ClusterBatch, is_unattended: bool) -> Result<()> {
        let name = batch.endpoint_name()?;
        let gauge = Gauge::without_summary(self.printer);
        let mut signals = Terminations::listen()?;
        let ran = tokio::select! {
            ran = batch.run(!is_unattended, |counts| gauge.show(counts)) => ran?,
            _ = signals.next() => {
                // It may not have been started yet.
                if !is_unattended && self.client.list().await.iter().any(|status| status.name == name) {
                    self.client.stop(&name).await?;
                }
                return Err(Error::new("interrupted").with_hint("run the same command again, and it resumes"));
            }
        };
        match ran {
            ClusterRun::Ended(summary, outcome) => {
                conclude(&summary, outcome, Some(self.output), self.printer)
            }
            _ => {
                self.note_sent(&name, "wait for it");
                Ok(())
            }
        }
    }

    fn note_sent(&self, endpoint: &str, next: &str) {
        self.printer.note(
            "sent",
            format!(
                "the batch runs by itself, as {endpoint}: run the same command again to {next}"
            ),
        );
    }

    fn finish(&self, open: &OpenBatch, ran: Result<()>) -> Result<()> {
        let finished = open.finish();
        let output = finished.is_ok().then_some(self.output);
        // What ended the run explains any trouble after it.
        conclude(&open.summary(), ran.and(finished), output, self.printer)
    }
}
