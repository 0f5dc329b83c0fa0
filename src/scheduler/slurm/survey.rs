//! All that a Slurm site says of itself, from one round of queries, and what follows from it for a job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::accounts::{
    ASSOCIATION_FORMAT, Accounts, QOS_FORMAT, Qos, is_named_for_scavenging, is_named_for_trials,
};
use super::billing;
use super::commands::{query, words};
use super::partitions::{self, Partition};
use crate::error::{Error, Result};
use crate::scheduler::sites::{KnownSite, Signs, Sites};
use crate::transport::{Command, Host};
use crate::types::Tariff;
use crate::types::options::TargetOptions;

/// The accounting database may be down while jobs still run.
const ACCOUNTS_TIMEOUT: Duration = Duration::from_secs(10);
/// Where an administrator can describe the site to everyone's llmjob.
const READ_SITE_FILE: &str = r#"cat "${LLMJOB_SITES:-/etc/llmjob/sites.toml}""#;

#[derive(Default)]
pub(super) struct Survey {
    pub partitions: Vec<Partition>,
    /// Whether the site has `PrivateData=nodes`.
    hides_nodes: bool,
    /// If this cluster has no GPUs, those of the site's others that do.
    gpu_clusters: Vec<String>,
    pub accounts: Accounts,
    /// The user's, as the system has them.
    pub groups: Vec<String>,
    config: BTreeMap<String, String>,
    /// Those of the user's login shell.
    pub variables: BTreeMap<String, String>,
    pub known: Option<KnownSite>,
    /// The profile's, over those of the known site.
    pub target: TargetOptions,
}

impl Survey {
    /// `cluster` is the option that names another cluster. Only `sinfo` must answer, if only to refuse.
    pub async fn take(
        host: &Host,
        cluster: Option<String>,
        target: &TargetOptions,
    ) -> Result<Self> {
        let on_cluster = |mut argv: Vec<String>| {
            argv.splice(1..1, cluster.clone());
            query(host, argv)
        };
        let of_accounting = async |subject: &str| {
            let script = format!("sacctmgr --noheader --parsable2 show {subject}");
            let answer =
                tokio::time::timeout(ACCOUNTS_TIMEOUT, query(host, words(["sh", "-c", &script])));
            answer.await.ok().and_then(Result::ok).unwrap_or_default()
        };
        // The environment may hold secrets.
        let unlogged = async |script| {
            let output = host.run_unlogged(Command::new(["sh", "-c", script])).await;
            output.map(|output| output.stdout).unwrap_or_default()
        };
        let associations = format!("associations user=\"$(id -un)\" {ASSOCIATION_FORMAT}");
        let qualities = format!("qos {QOS_FORMAT}");
        let (listing, described, config, associations, qualities, groups, variables, site_file) = tokio::join!(
            on_cluster(words([
                "sinfo",
                "--noheader",
                "--all",
                "--Node",
                partitions::FORMAT
            ])),
            on_cluster(words([
                "scontrol",
                "--all",
                "--oneliner",
                "show",
                "partition"
            ])),
            on_cluster(words(["scontrol", "show", "config"])),
            of_accounting(&associations),
            of_accounting(&qualities),
            unlogged("id -Gn"),
            unlogged("env"),
            unlogged(READ_SITE_FILE),
        );
        let described = described.unwrap_or_default();
        let hides_nodes = listing
            .as_ref()
            .is_err_and(|error| format!("{error:#}").contains("Access/permission denied"));
        let partitions = if hides_nodes {
            partitions::parse_without_nodes(&described)
        } else {
            partitions::parse(&listing?, &described)
        };
        let mut survey = Self {
            partitions,
            hides_nodes,
            groups: groups.split_whitespace().map(String::from).collect(),
            config: settings(&config.unwrap_or_default()),
            variables: settings(&variables),
            ..Self::default()
        };
        survey.accounts = Accounts::parse(&associations, &qualities, survey.setting("ClusterName"));
        survey.known = Sites::load(target, &site_file)?.recognise(target, &survey.signs())?;
        survey.target = survey
            .known
            .as_ref()
            .map_or(target.clone(), |known| known.under(target));

        // A site with one cluster, or with no database, refuses this.
        if cluster.is_none()
            && survey.is_known_to_declare_no_gpus()
            && survey.target.node_gpus.is_none()
        {
            let everywhere = tokio::time::timeout(
                ACCOUNTS_TIMEOUT,
                query(host, words(["sinfo", "--clusters=all", "--Format=Gres:0"])),
            );
            survey.gpu_clusters = partitions::clusters_with_gpus(
                &everywhere
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .unwrap_or_default(),
            );
        }
        Ok(survey)
    }

    /// Without this, a job would go to a cluster of CPUs as to a site that does not tell Slurm of its GPUs.
    pub fn check_gpus_are_not_elsewhere(&self) -> Result<()> {
        let Some(first) = self.gpu_clusters.first() else {
            return Ok(());
        };
        Err(Error::new(format!("the default cluster has no GPUs; they are in {}", self.gpu_clusters.join(", ")))
        .with_hint(format!("add --sbatch-arg=--clusters={first}, or put `sbatch-arg = [\"--clusters={first}\"]` in the profile")))
    }

    pub fn is_known_to_declare_no_gpus(&self) -> bool {
        !self.hides_nodes && !self.declares_gpus()
    }

    fn signs(&self) -> Signs {
        Signs {
            cluster: self.setting("ClusterName").map(String::from),
            partitions: self
                .partitions
                .iter()
                .map(|partition| partition.name.clone())
                .collect(),
            variables: self.variables.clone(),
        }
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.config.get(name).map(String::as_str)
    }

    /// For a name, or a list of them. A site may hide a partition, which then has no nodes.
    pub fn partition(&self, list: &str) -> Partition {
        let find = |name| {
            self.partitions
                .iter()
                .find(|partition| partition.name == name)
        };
        Partition::any_of(list, &list.split(',').filter_map(find).collect::<Vec<_>>())
    }

    pub fn default_partition(&self) -> Option<&Partition> {
        self.partitions
            .iter()
            .find(|partition| partition.is_default)
    }

    /// A site that declares no GPUs at all may still have them, on whole nodes.
    pub fn declares_gpus(&self) -> bool {
        self.partitions
            .iter()
            .any(|partition| partition.node_gpus(None).is_some())
    }

    pub fn qos_of(&self, partition: &Partition) -> Option<&Qos> {
        self.accounts.qos(partition.detail("QoS")?)
    }

    pub fn is_for_trials(&self, partition: &Partition) -> bool {
        let is_listed = |known: &KnownSite| known.trial_partitions.contains(&partition.name);
        is_named_for_trials(&partition.name)
            || self.qos_of(partition).is_some_and(Qos::is_for_trials)
            || self.known.as_ref().is_some_and(is_listed)
    }

    /// `sinfo` shows the cluster's mode for a partition that has none, so that alone says little.
    pub fn is_preemptible(&self, partition: &Partition, qos: Option<&Qos>) -> bool {
        let is_outranked = || {
            self.partitions
                .iter()
                .any(|other| other.outranks(partition))
        };
        match self.setting("PreemptType") {
            Some("preempt/partition_prio") => partition.has_preempt_mode && is_outranked(),
            Some("preempt/qos") => qos.is_some_and(|qos| self.accounts.is_preemptible(qos)),
            Some(_) => false,
            None => partition.has_preempt_mode,
        }
    }

    /// Whether it goes before the site's ordinary jobs, and takes nodes from running jobs to do so.
    pub fn preempts_others(&self, partition: &Partition) -> bool {
        let is_victim = |other: &Partition| other.has_preempt_mode && partition.outranks(other);
        let is_ordinary = |other: &&Partition| !is_named_for_scavenging(&other.name);
        let goes_first = match self.default_partition().filter(is_ordinary) {
            Some(default) => partition.outranks(default),
            None => self.partitions.iter().filter(is_ordinary).any(is_victim),
        };
        self.setting("PreemptType") == Some("preempt/partition_prio")
            && goes_first
            && self.partitions.iter().any(is_victim)
    }

    /// `None` also for a QOS of which nothing is known, since that may lift any limit.
    pub fn longest_time(
        &self,
        partition: &Partition,
        account: Option<&str>,
        qos: Option<&str>,
    ) -> Option<Duration> {
        let qos = match qos {
            Some(name) => Some(self.accounts.qos(name)?),
            None => self.accounts.default_qos(account),
        };
        let by_accounting = [self.qos_of(partition), qos]
            .into_iter()
            .find_map(|qos| qos?.longest_time)
            .or(self.accounts.longest_time(account));
        let by_partition = partition
            .longest_time
            .filter(|_| !qos.is_some_and(|qos| qos.lifts_partition_limit));
        by_accounting.into_iter().chain(by_partition).min()
    }

    /// The profile's multiplier, or else Slurm's billing weights for this type of GPU.
    pub fn tariff(&self, partition: &Partition, kind: Option<&str>) -> Option<Tariff> {
        if let Some(multiplier) = self.target.charge_in(partition.name.split(',').next()) {
            return Some(Tariff::flat(multiplier));
        }
        let stock = partition.stock();
        let sole_kind = stock.keys().next().filter(|_| stock.len() == 1);
        billing::tariff(
            partition.detail("TRESBillingWeights")?,
            self.setting("PriorityFlags").unwrap_or_default(),
            kind.or(sole_kind.and_then(Option::as_deref)),
        )
    }
}

/// Lines of `NAME = VALUE`.
fn settings(text: &str) -> BTreeMap<String, String> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .collect()
}
