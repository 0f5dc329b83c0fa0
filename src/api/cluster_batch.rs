//! A batch whose output is `HOST:PATH`. It runs on that login node, and its data never reaches this machine.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::client::Client;
use super::spec::Spec;
use crate::batch::{Batch, BatchCounts, BatchSummary};
use crate::config::{Config, Supervision};
use crate::control::{BatchOrder, Control, InPlaceOutcome};
use crate::error::{Error, Result};
use crate::os::machine::StayAwake;
use crate::store::Digest;

/// A file on a login node, written as for scp.
struct RemotePath {
    host: String,
    /// From the root, or from `~`.
    path: String,
}

impl RemotePath {
    /// A file of this machine may have a colon in its name, as one that is called after a model does. So a relative path
    /// counts as remote only on one of the `known_hosts`.
    fn parse(word: &Path, known_hosts: &[String]) -> Option<Self> {
        let (host, path) = word.to_str()?.split_once(':')?;
        let is_rooted = path.starts_with(['/', '~']);
        let is_here = word.exists() || (is_rooted && word.parent().is_some_and(Path::is_dir));
        if host.is_empty()
            || host.contains('/')
            || is_here
            || !(is_rooted || known_hosts.iter().any(|known| known == host))
        {
            return None;
        }
        Some(Self {
            host: host.into(),
            path: if is_rooted {
                path.into()
            } else {
                format!("~/{path}")
            },
        })
    }
}

/// A batch that runs on the login node where its output is to stay.
pub struct ClusterBatch {
    client: Client,
    spec: Spec,
    batch: Batch,
    /// `None` for a file of this machine, which is sent there.
    input: Option<RemotePath>,
    more_inputs: Vec<String>,
    output: RemotePath,
}

/// How far [`ClusterBatch::run`] has taken its batch.
#[derive(Debug)]
#[non_exhaustive]
pub enum ClusterRun {
    /// It runs by itself. The same call later waits for it.
    Sent,
    /// It has ended, with an error if any request is left without a result.
    Ended(Box<BatchSummary>, Result<()>),
}

impl Client {
    /// `None` if both of the batch's files are on this machine. A `HOST` is the target's ssh host, or its profile.
    ///
    /// # Errors
    ///
    /// If the answers about a file on the cluster would come to this machine, or a host is not the target's.
    pub fn batch_on_cluster(&self, spec: &Spec, batch: &Batch) -> Result<Option<ClusterBatch>> {
        let word_before_colon = |path: &Path| Some(path.to_str()?.split_once(':')?.0.to_owned());
        let Some(host) = word_before_colon(&batch.output).or(word_before_colon(&batch.input))
        else {
            return Ok(None);
        };
        let mut spec = spec.clone();
        if !spec.has_target() && Config::load(self.home())?.profiles.contains_key(&host) {
            spec = spec.on(host);
        }
        let hosts = spec.host_names(self.home()).unwrap_or_default();
        let [input, output] =
            [&batch.input, &batch.output].map(|path| RemotePath::parse(path, &hosts));
        if let Some(RemotePath { host, .. }) = input
            .iter()
            .chain(&output)
            .find(|file| !hosts.contains(&file.host))
        {
            return Err(Error::usage(format!("{host} is not the login node of the batch's target")).with_hint(format!(
                "add --on slurm:{host}, or the name of its profile; start a path with ./ if the file is on this machine"
            )));
        }
        let on_same_host = |path: &PathBuf| {
            RemotePath::parse(path, &hosts).filter(|file| hosts.contains(&file.host))
        };
        let more_inputs = Vec::from_iter(
            batch
                .more_inputs
                .iter()
                .filter_map(on_same_host)
                .map(|file| file.path),
        );
        if more_inputs.len() != input.as_ref().map_or(0, |_| batch.more_inputs.len()) {
            return Err(Error::usage("the inputs are on different machines")
                .with_hint("name each as HOST:PATH, or their folder"));
        }
        if input.is_none() && output.is_some() {
            batch.check_is_one_file()?;
        }
        match (input, output) {
            (None, None) => Ok(None),
            (input, Some(output)) => Ok(Some(ClusterBatch {
                client: self.clone(),
                spec,
                batch: batch.clone(),
                input,
                more_inputs,
                output,
            })),
            (Some(input), None) => Err(Error::usage(format!(
                "the output would bring the rows from {} to this machine",
                input.host
            ))
            .with_hint(format!(
                "write it there too, as -o {}:PATH, and copy it afterwards if you may",
                input.host
            ))),
        }
    }
}

impl ClusterBatch {
    /// The name of its endpoint, by which it can be watched and stopped.
    ///
    /// # Errors
    ///
    /// If its spec is wrong.
    pub fn endpoint_name(&self) -> Result<String> {
        Ok(self
            .order(&BatchSummary::default())?
            .0
            .assignment
            .name()
            .into())
    }

    /// What it would have to do, and the spec that its endpoint would have. Nothing is written but an error's details.
    ///
    /// # Errors
    ///
    /// If the input is wrong, or the output holds results of another input or model.
    pub async fn preview(&self) -> Result<(BatchSummary, Spec)> {
        let (mut order, control) = self.order(&BatchSummary::default())?;
        let summary = control
            .check_in_place(&mut order, self.local_input(), true)
            .await?;
        let spec = self.spec.clone().fitted_to(&summary);
        Ok((summary, spec))
    }

    /// Starts it, and follows it to its end if it `waits`. One that has been started before is always followed. It goes on
    /// by itself if this call is dropped.
    ///
    /// # Errors
    ///
    /// As for [`preview`](Self::preview), or if it cannot be started.
    pub async fn run(&self, waits: bool, progress: impl Fn(BatchCounts)) -> Result<ClusterRun> {
        let _awake = StayAwake::start();
        let (order, control) = self.order(&BatchSummary::default())?;
        let fitted = |summary: &BatchSummary| Ok(self.order(summary)?.0);
        Ok(
            match control
                .run_in_place(order, self.local_input(), fitted, waits, progress)
                .await?
            {
                InPlaceOutcome::Sent => ClusterRun::Sent,
                InPlaceOutcome::Ended {
                    mut summary,
                    outcome,
                } => {
                    summary.results =
                        format!("{}:{}", self.output.host, summary.results.display()).into();
                    ClusterRun::Ended(summary, outcome)
                }
            },
        )
    }

    fn local_input(&self) -> Option<&Path> {
        self.input.is_none().then_some(&self.batch.input)
    }

    fn order(&self, summary: &BatchSummary) -> Result<(BatchOrder, Control)> {
        let output = PathBuf::from(format!("{}:{}", self.output.host, self.output.path));
        let spec = self.spec.clone().fitted_to(summary);
        let resolved = spec.resolve_unattended_batch(self.client.home(), &output)?;
        let models = Vec::from_iter(
            resolved
                .desired
                .models_for_batches()
                .into_iter()
                .map(|model| [model.name, model.source]),
        );
        let (assignment, login_node) = resolved.moved_to_login_node(Supervision::BatchInPlace)?;
        let control = self
            .client
            .machines_for(&spec)
            .control_at(login_node, assignment.name());

        if self.batch.paths_from.is_some() && self.input.is_some() {
            return Err(
                Error::usage("--paths-from cannot go with an input on the cluster")
                    .with_hint("write its paths in full, or from its own folder"),
            );
        }
        let Batch {
            limit,
            model,
            questions,
            retry_failed,
            ..
        } = self.batch.clone();
        let input = self
            .input
            .as_ref()
            .map(|input| input.path.clone())
            .unwrap_or_default();
        let contents = self.local_input().map(Digest::of_file).transpose()?;
        let fingerprint = Digest::of(
            json!([
                input,
                self.more_inputs,
                contents,
                models,
                questions,
                limit,
                model
            ])
            .to_string(),
        )
        .hex();
        let output = self.output.path.clone();
        let order = BatchOrder {
            assignment,
            fingerprint,
            input,
            more_inputs: self.more_inputs.clone(),
            output,
            limit,
            model,
            questions,
            is_retry: retry_failed,
            stays_in_place: true,
        };
        Ok((order, control))
    }
}

impl std::fmt::Debug for ClusterBatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClusterBatch")
            .field("batch", &self.batch)
            .finish_non_exhaustive()
    }
}
