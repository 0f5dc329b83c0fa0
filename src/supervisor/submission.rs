//! What a scheduler and an agent are told, for one job of a chain.

use std::time::Duration;

use crate::config::DesiredState;
use crate::registry::layout::{Instance, JobTemplate, Layout};
use crate::scheduler::Submission;
use crate::types::{
    ChainId, Identity, Isolation, JobId, ModelId, Nodes, Orders, Origins, PROTOCOL, ReplicaId,
    ReplicaSet, ReplicaSpec, Resources, StoreSettings,
};

/// For each node's set-up lines, and a shared disk that shows files late.
const JOIN_TIMEOUT: Duration = Duration::from_secs(3 * 60);
/// One node may have an image that another has yet to pull.
const JOIN_TIMEOUT_WITH_IMAGES: Duration = Duration::from_secs(10 * 60);

/// What sets one job apart from the others of its chain.
pub(in crate::supervisor) struct JobRequest {
    pub id: JobId,
    pub chain: ChainId,
    pub resources: Resources,
    pub walltime: Option<Duration>,
    pub time_min: Option<Duration>,
    pub queue_timeout: Option<Duration>,
}

impl Layout {
    /// `None` if the chain is no longer part of the layout.
    pub(in crate::supervisor) fn submission(
        &self,
        desired: &DesiredState,
        identity: &Identity,
        job: JobRequest,
    ) -> Option<Submission> {
        let template = self.chains.get(&job.chain)?;
        let pool = self.pools.get(&template.pool)?;
        let site = desired.pools.get(&template.pool)?.options.common.clone();
        let usual_join_timeout = if pool.features.runs_images {
            JOIN_TIMEOUT_WITH_IMAGES
        } else {
            JOIN_TIMEOUT
        };
        let orders = Orders {
            protocol: PROTOCOL,
            endpoint: desired.name.clone(),
            identity: identity.clone(),
            walltime: job.walltime,
            linger: desired.lifetime().linger(),
            listen: pool.features.listen,
            store: StoreSettings {
                root: Some(pool.store.clone()),
                model_dirs: site.model_dirs,
                origins: Origins::from_environment(),
            },
            store_is_scratch: pool.features.store.is_scratch(),
            is_in_container: pool.features.runs_images,
            gpu_ids: pool.gpu_ids.clone(),
            gpu_memory: pool.gpu_memory,
            nodes: Nodes {
                count: job.resources.nodes,
                interface: site.interface,
                join_timeout: site.join_timeout.map_or(usual_join_timeout, |span| span.0),
            },
            replicas: self.replica_set(desired, template),
        };
        Some(Submission {
            name: self.job_name(job.id),
            partition: pool.partition.clone(),
            form: pool.form.clone(),
            resources: job.resources,
            time_min: job.time_min.filter(|least| Some(*least) < job.walltime),
            image: template
                .groups()
                .iter()
                .find_map(|group| self.groups.get(group)?.image.clone()),
            queue_timeout: job.queue_timeout,
            orders,
        })
    }

    /// The replicas that a job of this template should run.
    pub fn replica_set(&self, desired: &DesiredState, template: &JobTemplate) -> ReplicaSet {
        let mut specs = Vec::new();
        for instance in &template.instances {
            specs.extend(
                instance
                    .replicas
                    .iter()
                    .filter_map(|(model, id)| self.replica_spec(desired, instance, *model, *id)),
            );
        }
        let next_in = |instance| {
            self.replica_spec(
                desired,
                instance,
                desired.next_turn()?,
                ReplicaId::default(),
            )
        };
        ReplicaSet {
            generation: template.generation,
            next: template.instances.iter().find_map(next_in).map(Box::new),
            specs,
        }
    }

    fn replica_spec(
        &self,
        desired: &DesiredState,
        instance: &Instance,
        model: ModelId,
        id: ReplicaId,
    ) -> Option<ReplicaSpec> {
        let group = self.groups.get(&instance.group)?;
        let pool = self.pools.get(&group.pool)?;
        let member = group.members.get(&model)?;
        let model = desired.models.get(&model)?;
        let options = desired.options_in(group.pool, model).engine.clone();
        Some(ReplicaSpec {
            id,
            model: model.name.clone(),
            reference: match &model.reference {
                Some(reference) if member.keeps_safetensors => {
                    crate::store::as_safetensors(reference)
                }
                reference => reference.clone(),
            },
            engine: member.engine.map(|engine| engine.to_string()),
            engine_version: member.version.map(|version| version.to_string()),
            adapters: model.adapters.clone(),
            trusts_code: options.trust_remote_code,
            revision: member.revision.clone(),
            ignored_settings: options.ignore_setting.clone(),
            stall: options.stall(),
            context: options.context(),
            preferred_context: options.preferred_context(),
            program: options.command.or(member.program.clone()),
            image: options.image.filter(|_| !pool.features.runs_images),
            args: options.engine_arg,
            env: options.env.into_iter().map(|variable| variable.0).collect(),
            nodes: group.nodes,
            gpus: instance.gpus.clone(),
            share: member.share,
            threads: instance.cpus,
            planned_context: member.context,
            advised_context: model.advised_context,
            parallel: options.parallel,
            planned_parallel: member.parallel,
            allow_cpu: options.allow_cpu,
            embeddings: options.embeddings,
            isolation: if options.no_isolate || pool.isolation == Isolation::Off {
                Isolation::Off
            } else {
                Isolation::Required
            },
            is_optional: member.is_on_trial,
        })
    }
}
