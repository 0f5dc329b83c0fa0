//! Getting an answer for each line of a file, from an endpoint of this process or of another.

use std::path::Path;

use super::client::Client;
use super::endpoint::Endpoint;
use super::spec::Spec;
use crate::batch::{Batch, BatchCounts, OpenBatch};
use crate::config::{DesiredState, Supervision};
use crate::control::{self, EndpointClient, Unattended};
use crate::engine::Engine;
use crate::error::Result;
use crate::os::machine::StayAwake;
use crate::types::status::Event;

/// In lines.
const LARGE_BATCH: u64 = 1000;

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
        let mut open = self.open_batch_with(batch, &contact.desired)?;
        open.check_served_weights(&contact.status)?;
        Ok(open)
    }

    /// Opens a batch for the models of an endpoint that has yet to be started, so that a mistake costs no GPU time.
    ///
    /// # Errors
    ///
    /// As for [`open_batch`](Self::open_batch), or if the spec is wrong.
    pub fn open_batch_for(&self, spec: &Spec, batch: &Batch) -> Result<OpenBatch> {
        self.open_batch_with(batch, &spec.resolve(self.home())?.desired)
    }

    /// Refuses to pay again for what an unattended batch has been sent to do.
    ///
    /// # Errors
    ///
    /// If a batch for this output has been sent, and not fetched.
    pub fn check_not_sent(&self, output: &Path) -> Result<()> {
        control::SentNote::for_output(self.home(), output).check_absent()
    }

    fn open_batch_with(&self, batch: &Batch, desired: &DesiredState) -> Result<OpenBatch> {
        let open = OpenBatch::open(batch, desired.models_for_batches(), &|event| {
            self.emit(event)
        })?;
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
        if self.run(&endpoint, progress).await? {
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
        let resolved = spec.resolve_unattended_batch(client.home(), &self.batch.output)?;
        let (assignment, login_node) =
            resolved.moved_to_login_node(Supervision::UnattendedBatch)?;
        let control = client
            .machines_for(spec)
            .control_at(login_node, assignment.name());
        control.send_or_fetch(self, assignment, progress).await
    }
}
