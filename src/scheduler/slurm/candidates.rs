//! The partitions that a job could go to, best first, as far as can be told without asking. No I/O happens here.

use std::time::Duration;

use super::accounts::Qos;
use super::form::{FormPart, SbatchForm};
use super::hardware::{self, GpuChoice};
use super::options::SlurmOptions;
use super::partitions::Partition;
use super::request::SbatchRequest;
use super::survey::Survey;
use crate::error::{Error, Kind, Result};
use crate::scheduler::{CPUS_PER_GPU, Needs};
use crate::types::units::{GIB, Gpus, MIB, Size};
use crate::types::{self, Resources, Tariff};

const DEFAULT_TIME: Duration = Duration::from_secs(3600);
/// For a job whose models are not known.
const DEFAULT_MEMORY: Size = Size(8 * GIB);
/// Slurm's trial of a job looks at each partition of a list, which a busy controller feels.
const MAX_LIST_LENGTH: usize = 4;

/// What a choice is made from.
#[derive(Clone, Copy)]
pub(super) struct Circumstances<'a> {
    pub survey: &'a Survey,
    pub options: &'a SlurmOptions,
    pub needs: &'a Needs,
}

#[derive(Clone, Debug)]
pub(super) struct PartitionCandidate {
    pub partition: Partition,
    pub gpus: GpuChoice,
    /// As near as can be said before the models are sized for these GPUs.
    pub resources: Resources,
    pub tariff: Option<Tariff>,
    /// For ranking: an hour's charge, where Slurm's own rule for no weights is to count the CPUs.
    pub rate: f64,
    pub is_preemptible: bool,
    /// Whether the partition has such nodes, in service or not.
    pub has_room: bool,
}

impl PartitionCandidate {
    pub fn is_in_service(&self) -> bool {
        let has_gpus =
            |node: &&super::partitions::Node| !node.gpus.is_empty() || self.gpus.on_node.is_none();
        let working = self
            .partition
            .nodes
            .iter()
            .filter(has_gpus)
            .filter(|node| node.is_in_service());
        let is_up = self
            .partition
            .detail("State")
            .is_none_or(|state| state == "UP");
        is_up
            && (self.partition.nodes.is_empty() || working.count() >= self.resources.nodes as usize)
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.rate, self.is_preemptible, self.partition.whole_node)
            == (other.rate, other.is_preemptible, other.partition.whole_node)
            && self.gpus == other.gpus
    }
}

impl Circumstances<'_> {
    pub fn account(&self) -> Option<&str> {
        let by_site = self
            .survey
            .variables
            .get("SBATCH_ACCOUNT")
            .map(String::as_str);
        self.options.given_account().or(by_site)
    }

    pub fn asked_qos(&self) -> Option<&str> {
        let by_site = self.survey.variables.get("SBATCH_QOS").map(String::as_str);
        self.options.given_qos().or(by_site)
    }

    /// The partition that the endpoint is in, or that the user or the site's profile has named. It may be `auto`.
    pub fn named_partition(&self) -> Option<&str> {
        let by_site = self
            .survey
            .variables
            .get("SBATCH_PARTITION")
            .map(String::as_str);
        self.needs
            .partition
            .as_deref()
            .or(self.options.given_partition())
            .or(by_site)
    }

    pub fn longest_time(&self, partition: &Partition, form: &SbatchForm) -> Option<Duration> {
        let qos = self.asked_qos().or(form.qos.as_deref());
        self.survey.longest_time(partition, self.account(), qos)
    }

    pub fn usual_time(&self, partition: &Partition, form: &SbatchForm) -> Duration {
        let limit = self
            .longest_time(partition, form)
            .or(partition.longest_time);
        limit.unwrap_or(DEFAULT_TIME).min(DEFAULT_TIME)
    }

    pub fn allows_walltime(&self, partition: &Partition, form: &SbatchForm) -> bool {
        let both = self.needs.walltime.zip(self.longest_time(partition, form));
        both.is_none_or(|(asked, limit)| asked <= limit)
    }

    /// What a job like the endpoint's would ask for.
    pub fn request<'a>(
        &self,
        candidate: &'a PartitionCandidate,
        form: &SbatchForm,
    ) -> SbatchRequest<'a> {
        let walltime = self
            .needs
            .walltime
            .unwrap_or(self.usual_time(&candidate.partition, form));
        SbatchRequest {
            partition: Some(candidate.partition.name.as_str()).filter(|name| !name.is_empty()),
            resources: &candidate.resources,
            walltime: Some(walltime),
            time_min: self.needs.time_min.filter(|least| *least < walltime),
        }
    }

    fn job_qos(&self) -> Option<&Qos> {
        match self.asked_qos() {
            Some(name) => self.survey.accounts.qos(name),
            None => self.survey.accounts.default_qos(self.account()),
        }
    }

    /// The one whose limits hold there before the job's own.
    fn partition_qos(&self, partition: &Partition) -> Option<&Qos> {
        let is_overridden = self
            .job_qos()
            .is_some_and(|qos| qos.overrides_partitions_qos);
        self.survey.qos_of(partition).filter(|_| !is_overridden)
    }

    /// Those that one job may have on a node.
    pub fn node_cpus(&self, partition: &Partition, kind: Option<&str>) -> Option<u32> {
        let qualities = [self.partition_qos(partition), self.job_qos()];
        let limit = qualities.into_iter().find_map(|qos| qos?.most_cpus);
        let limit = limit.filter(|_| !partition.whole_node);
        partition.node_cpus(kind).into_iter().chain(limit).min()
    }

    /// The memory that one job may have on a node.
    pub fn node_mem(&self, partition: &Partition) -> Option<Size> {
        let in_mebibytes =
            |setting: Option<&str>| Some(Size(setting?.parse::<u64>().ok()?.checked_mul(MIB)?));
        let by_partition = in_mebibytes(partition.detail("MaxMemPerNode"))
            .or(in_mebibytes(self.survey.setting("MaxMemPerNode")));
        let by_qos = [self.partition_qos(partition), self.job_qos()]
            .into_iter()
            .find_map(|qos| qos?.most_mem);
        [by_partition, by_qos].into_iter().flatten().min()
    }

    pub fn candidate(&self, partition: Partition) -> PartitionCandidate {
        let Self { survey, needs, .. } = self;
        let asked = needs.gpus.clone().unwrap_or(Gpus {
            kind: None,
            count: 1,
        });
        let stated_memory = survey.target.gpu_memory.map(|size| size.0);
        let declared =
            hardware::choose(&partition, needs, stated_memory).filter(|_| asked.count > 0);
        let has_gpus = match &declared {
            Some(gpus) => Some(gpus.count) <= gpus.on_node,
            None => asked.count == 0 || !survey.declares_gpus(),
        };
        let gpus = declared.unwrap_or(GpuChoice {
            count: asked.count,
            fits: true,
            ..GpuChoice::default()
        });

        let most_gpus = self.partition_qos(&partition).and_then(|qos| qos.most_gpus);
        let has_gpus = has_gpus && most_gpus.is_none_or(|most| gpus.count <= most);

        let node_cpus = partition.node_cpus(needs.gpu_kind());
        let usual_cpus = CPUS_PER_GPU
            .saturating_mul(gpus.count.max(1))
            .min(node_cpus.unwrap_or(u32::MAX));
        let usual_mem = needs.usual_mem.unwrap_or(DEFAULT_MEMORY);
        let usual_mem = self
            .node_mem(&partition)
            .map_or(usual_mem, |limit| limit.min(usual_mem));
        let mut resources = Resources {
            nodes: needs.nodes.unwrap_or(1),
            gpus: Gpus {
                count: gpus.count,
                ..asked
            },
            cpus: needs.cpus.or(Some(usual_cpus)),
            mem: needs.mem.or(Some(usual_mem)),
            ..Resources::default()
        };
        // A limit on CPUs does not make a partition the cheaper one.
        let mut charged = resources.clone();
        let most_cpus = self.node_cpus(&partition, needs.gpu_kind());
        resources.cpus = needs
            .cpus
            .or(Some(usual_cpus.min(most_cpus.unwrap_or(u32::MAX))));
        if partition.whole_node {
            charged.cpus = node_cpus;
            charged.gpus.count = gpus.on_node.unwrap_or(gpus.count);
        }
        let is_kind_certain = gpus.has_others || needs.gpu_kind().is_some();
        let tariff = survey.tariff(&partition, gpus.kind.as_deref().filter(|_| is_kind_certain));
        let by_cpus = Tariff {
            per_cpu: 1.0,
            ..Tariff::default()
        };

        PartitionCandidate {
            has_room: partition.nodes.is_empty()
                || (has_gpus && self.has_nodes_for(&partition, &resources)),
            is_preemptible: survey.is_preemptible(&partition, self.job_qos()),
            rate: tariff.unwrap_or(by_cpus).rate(&charged),
            partition,
            gpus,
            resources,
            tariff,
        }
    }

    /// Only what the user has asked for must be there: a site that takes no flag for a resource need not have told
    /// Slurm how much it has.
    fn has_nodes_for(&self, partition: &Partition, resources: &Resources) -> bool {
        let cpus = self
            .needs
            .cpus
            .filter(|_| self.options.cpus_flag.as_deref() != Some(""));
        let mem = self
            .needs
            .mem
            .filter(|_| self.options.mem_flag.as_deref() != Some(""));
        let large_enough = partition
            .nodes
            .iter()
            .filter(|node| node.has_room_for(cpus, mem));
        large_enough.count() >= resources.nodes as usize
    }

    /// Whether some QOS that may be used allows the walltime there.
    fn can_last(&self, candidate: &PartitionCandidate) -> bool {
        let others = self.survey.accounts.other_qos(self.account());
        let names = others
            .iter()
            .map(|qos| Some(qos.name.clone()))
            .chain([None]);
        names.into_iter().any(|qos| {
            self.allows_walltime(
                &candidate.partition,
                &SbatchForm {
                    qos,
                    ..SbatchForm::default()
                },
            )
        })
    }

    pub fn can_serve(&self, candidate: &PartitionCandidate) -> bool {
        candidate.has_room && self.can_last(candidate)
    }

    fn is_open_to_user(&self, partition: &Partition) -> bool {
        let accounts = self
            .account()
            .map_or_else(|| self.survey.accounts.names(), |account| vec![account]);
        let groups: Vec<_> = self.survey.groups.iter().map(String::as_str).collect();
        // An account is also let in by its parent's name, which is not known here. So this only lowers a rank.
        partition.admits("Accounts", &accounts) && partition.admits("Groups", &groups)
    }

    /// Why a partition is not taken unless it is named.
    pub fn objection(&self, partition: &Partition) -> Option<&'static str> {
        let is_usual =
            partition.is_default && !self.needs.renews && self.named_partition().is_none();
        if self.survey.is_for_trials(partition) && !is_usual {
            Some("it is meant for short trials, and sites forbid other work there")
        } else if self.survey.preempts_others(partition) {
            Some("its jobs preempt other people's")
        } else {
            None
        }
    }

    /// Never empty. If no partition can serve, it holds the one whose refusal says most.
    pub fn candidates(&self) -> Result<Vec<PartitionCandidate>> {
        if let Some(list) = self.named_partition().filter(|name| *name != "auto") {
            self.check_exists(list)?;
            return Ok(vec![self.candidate(self.survey.partition(list))]);
        }
        let all = self
            .survey
            .partitions
            .iter()
            .map(|partition| self.candidate(partition.clone()));
        let (mut free, barred): (Vec<_>, Vec<_>) =
            all.partition(|one| self.objection(&one.partition).is_none());
        self.rank(&mut free);
        let able: Vec<_> = free
            .iter()
            .filter(|one| self.can_serve(one))
            .cloned()
            .collect();
        if !able.is_empty() {
            return Ok(self.listed_together(able));
        }
        if let Some(PartitionCandidate { partition, .. }) =
            barred.iter().find(|one| self.can_serve(one))
        {
            let name = &partition.name;
            return Err(
                Error::new(format!("only the partition {name} can take this job"))
                    .because(self.objection(partition).unwrap_or_default())
                    .with_hint(format!(
                        "if the site allows this use of it, say so with --partition {name}"
                    )),
            );
        }
        let longest = free
            .iter()
            .filter(|one| one.has_room)
            .max_by_key(|one| one.partition.longest_time);
        let nearest = longest.or(free.first()).or(barred.first()).cloned();
        Ok(vec![
            nearest.unwrap_or_else(|| self.candidate(Partition::default())),
        ])
    }

    fn check_exists(&self, list: &str) -> Result<()> {
        let known = self
            .survey
            .partitions
            .iter()
            .map(|partition| partition.name.as_str());
        // A site may hide its partitions, and may have routed the endpoint's jobs to one of those.
        let is_checked = !self.survey.partitions.is_empty() && self.needs.partition.is_none();
        match list
            .split(',')
            .find(|name| is_checked && !known.clone().any(|one| one == *name))
        {
            Some(name) => Err(types::unknown("partition", name, known).of_kind(Kind::Failed)),
            None => Ok(()),
        }
    }

    fn rank(&self, candidates: &mut [PartitionCandidate]) {
        let key = |one: &PartitionCandidate| {
            let is_usual = one.partition.is_default && self.named_partition().is_none();
            let drawbacks = [
                !one.gpus.fits,
                !self.is_open_to_user(&one.partition),
                !is_usual,
                !one.is_in_service(),
                one.is_preemptible,
                one.gpus.is_slice,
            ];
            (drawbacks, one.rate)
        };
        candidates.sort_by(|a, b| {
            key(a)
                .partial_cmp(&key(b))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
    }

    /// Each list is followed by its later partitions, of which a site may accept just one. Its first is tried alone anyway.
    pub fn also_singly(&self, candidates: &[PartitionCandidate]) -> Vec<PartitionCandidate> {
        let mut all = Vec::new();
        for candidate in candidates {
            all.push(candidate.clone());
            if self.may_omit(FormPart::PartitionList) {
                let later = candidate.partition.name.split(',').skip(1);
                all.extend(later.map(|name| self.candidate(self.survey.partition(name))));
            }
        }
        all
    }

    /// Partitions that give the same GPUs on the same terms become one list, in which a job starts sooner.
    fn listed_together(&self, mut ranked: Vec<PartitionCandidate>) -> Vec<PartitionCandidate> {
        let mut lists = Vec::new();
        while !ranked.is_empty() {
            let mut first = ranked.remove(0);
            let lasts =
                |one: &PartitionCandidate| self.usual_time(&one.partition, &SbatchForm::default());
            let may_join = |other: &mut PartitionCandidate| {
                other.is_like(&first)
                    && self.is_open_to_user(&other.partition)
                    && (self.needs.walltime.is_some() || lasts(other) >= lasts(&first))
            };
            let mut names = vec![first.partition.name.clone()];
            names.extend(
                ranked
                    .extract_if(.., may_join)
                    .take(MAX_LIST_LENGTH - 1)
                    .map(|one| one.partition.name),
            );
            first.partition = self.survey.partition(&names.join(","));
            lists.push(first);
        }
        lists
    }
}
