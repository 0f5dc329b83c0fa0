//! Getting an answer for each line of a file, from an endpoint of this process or of another.

use std::path::Path;

use super::client::Client;
use super::endpoint::Endpoint;
use super::spec::Spec;
use crate::batch::{AnswerSource, Batch, BatchCounts, BatchModel, BatchSummary, OpenBatch};
use crate::config::{DesiredState, Supervision};
use crate::control::{self, Contact, EndpointClient, Unattended};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::os::machine::StayAwake;
use crate::types::status::Event;

/// In lines.
const LARGE_BATCH: u64 = 1000;

/// `--image` names a container, and is easily taken for the flag that names a column of pictures.
fn check_image(desired: &DesiredState, batch: &Batch) -> Result<()> {
    match desired
        .options
        .shared
        .engine
        .image
        .as_ref()
        .filter(|name| batch.has_column(name))
    {
        Some(name) => Err(Error::usage(format!(
            "--image names a container image, and {name} is a column"
        ))
        .with_hint(format!("give --attach {name}"))),
        None => Ok(()),
    }
}

/// Those of a running endpoint's models that may answer a batch. A table is not asked of those made for another task.
fn models_of(batch: &Batch, contact: &Contact) -> Vec<BatchModel> {
    let all = contact.desired.models_for_batches();
    let Some(questions) = batch.questions.as_ref().filter(|_| batch.model.is_none()) else {
        return all;
    };
    let wanted = questions.task();
    let suits = |model: &&BatchModel| {
        let status = contact
            .status
            .models
            .iter()
            .find(|status| status.name == model.base);
        status
            .and_then(|status| status.task)
            .is_none_or(|task| task == wanted)
    };
    let suitable = Vec::from_iter(all.iter().filter(suits).cloned());
    if suitable.is_empty() { all } else { suitable }
}

impl Client {
    /// Runs a batch on an endpoint, which is left running. [`open_batch`](Self::open_batch) gives more control.
    ///
    /// # Errors
    ///
    /// If any line is left without a result. A line whose result is an error has one.
    pub async fn batch(&self, name: &str, batch: &Batch) -> Result<BatchCounts> {
        let mut open = self.open_batch(name, batch)?;
        let ran = open.run_on_named(self, name, |_| {}).await;
        open.finish()?;
        ran.map(|()| open.counts())
    }

    /// Opens a batch for the models of a running endpoint.
    ///
    /// # Errors
    ///
    /// If a line is wrong, or the output holds results of another input or model.
    pub fn open_batch(&self, name: &str, batch: &Batch) -> Result<OpenBatch> {
        self.check_not_sent(&batch.output)?;
        let contact = self.control(name)?.contact()?;
        let mut open = self.open_batch_with(batch, &contact.desired, models_of(batch, &contact))?;
        open.check_served_weights(&contact.status)?;
        Ok(open)
    }

    /// Opens a batch for the models of an endpoint that has yet to be started, so that a mistake costs no GPU time.
    ///
    /// # Errors
    ///
    /// As for [`open_batch`](Self::open_batch), or if the spec is wrong.
    pub fn open_batch_for(&self, spec: &Spec, batch: &Batch) -> Result<OpenBatch> {
        let desired = spec.resolve(self.home())?.desired;
        check_image(&desired, batch)?;
        self.open_batch_with(batch, &desired, desired.models_for_batches())
    }

    /// What a batch would have to do on a running endpoint. Nothing is written.
    ///
    /// # Errors
    ///
    /// As for [`open_batch`](Self::open_batch).
    pub fn preview_batch(&self, name: &str, batch: &Batch) -> Result<BatchSummary> {
        let contact = self.control(name)?.contact()?;
        let summary = batch.preview(models_of(batch, &contact), &|event| self.emit(event))?;
        let asked = contact
            .status
            .models
            .iter()
            .filter(|model| summary.needs.models.contains(&model.name));
        for model in asked {
            let warning = model.context.and_then(|context| {
                summary
                    .needs
                    .workload
                    .too_long_warning(&model.name, context)
            });
            warning
                .into_iter()
                .for_each(|warning| self.emit(Event::Warning(warning)));
        }
        Ok(summary)
    }

    /// The same for an endpoint that has yet to be started; or, with no spec, for the input alone.
    ///
    /// # Errors
    ///
    /// As for [`open_batch_for`](Self::open_batch_for).
    pub fn preview_batch_for(&self, spec: Option<&Spec>, batch: &Batch) -> Result<BatchSummary> {
        let desired = spec
            .map(|spec| spec.resolve(self.home()))
            .transpose()?
            .map(|resolved| resolved.desired);
        desired
            .iter()
            .try_for_each(|desired| check_image(desired, batch))?;
        batch.preview(
            desired
                .iter()
                .flat_map(DesiredState::models_for_batches)
                .collect(),
            &|event| self.emit(event),
        )
    }

    /// Refuses to pay again for what an unattended batch has been sent to do.
    ///
    /// # Errors
    ///
    /// If a batch for this output has been sent, and not fetched.
    pub fn check_not_sent(&self, output: &Path) -> Result<()> {
        control::SentNote::for_output(self.home(), output).check_absent()
    }

    fn open_batch_with(
        &self,
        batch: &Batch,
        desired: &DesiredState,
        models: Vec<BatchModel>,
    ) -> Result<OpenBatch> {
        let open = OpenBatch::open(batch, models, &|event| self.emit(event))?;
        if open.missing() >= LARGE_BATCH && desired.could_gain_throughput() {
            let engine = Engine::FOR_THROUGHPUT;
            self.emit(Event::Note(format!(
                "on a GPU, {} works on hundreds of requests at once, and may finish a batch this large much sooner: see --engine {engine}",
                engine.title()
            )));
        }
        Ok(open)
    }
}

impl OpenBatch {
    /// Gets the missing results from an endpoint of this process. `progress` is called twice a second.
    ///
    /// # Errors
    ///
    /// If the output cannot be written, or the endpoint ends first.
    pub async fn run_on(
        &mut self,
        endpoint: &Endpoint,
        progress: impl Fn(BatchCounts),
    ) -> Result<()> {
        let _awake = StayAwake::start();
        endpoint.handle.run_batch(self, progress).await
    }

    /// As [`run_on`](Self::run_on), from an endpoint that any process supervises, if it has a port on this machine.
    ///
    /// # Errors
    ///
    /// If the output cannot be written, or the endpoint ends first.
    pub async fn run_on_named(
        &mut self,
        client: &Client,
        name: &str,
        progress: impl Fn(BatchCounts),
    ) -> Result<()> {
        let _awake = StayAwake::start();
        let endpoint = EndpointClient::new(client.control(name)?)?;
        let models = self.models_with_work()?;
        if self.run(&endpoint, &models, progress).await? {
            return Ok(());
        }
        Err(self.unfinished(&endpoint.status().detail))
    }

    /// Gets the missing results from an endpoint of its own, whose supervisor runs on the target's login node.
    ///
    /// # Errors
    ///
    /// If it cannot be sent or fetched, or has ended before its last line. Whatever results it had are then fetched.
    pub async fn run_unattended(
        &mut self,
        client: &Client,
        spec: &Spec,
        progress: impl Fn(BatchCounts),
    ) -> Result<Unattended> {
        self.batch.check_is_one_file()?;
        let resolved = spec
            .clone()
            .fitted_to(&self.summary())
            .resolve_unattended_batch(client.home(), &self.batch.output)?;
        let (assignment, login_node) =
            resolved.moved_to_login_node(Supervision::UnattendedBatch)?;
        let control = client
            .machines_for(spec)
            .control_at(login_node, assignment.name());
        control.send_or_fetch(self, assignment, progress).await
    }
}
