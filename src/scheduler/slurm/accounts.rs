//! The user's accounts and qualities of service, from `sacctmgr`. A site may have none, or may hide them.

use std::time::Duration;

use crate::types::units::{Size, Span};

pub(super) const ASSOCIATION_FORMAT: &str = "format=Cluster,Account,QOS,DefaultQOS,MaxWall";
pub(super) const QOS_FORMAT: &str =
    "format=Name,UsageFactor,Preempt,Flags,MaxWall,MaxJobsPU,MaxTRES";
/// What Slurm gives a job if nothing says otherwise.
const USUAL_QOS: &str = "normal";
/// Sites charge more for these, also where Slurm is not told of that.
const DEAR_WORDS: [&str; 6] = [
    "premium", "high", "urgent", "priority", "express", "realtime",
];

#[derive(Clone, Debug, Default)]
pub(super) struct Accounts {
    associations: Vec<Association>,
    qualities: Vec<Qos>,
}

#[derive(Clone, Debug)]
struct Association {
    account: String,
    qos: Vec<String>,
    default_qos: String,
    longest_time: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(super) struct Qos {
    pub name: String,
    usage_factor: f64,
    preempts: Vec<String>,
    pub lifts_partition_limit: bool,
    pub overrides_partitions_qos: bool,
    pub longest_time: Option<Duration>,
    allows_one_job: bool,
    /// For one job. `sbatch --test-only` accepts a job that asks for more, which then never starts.
    pub most_cpus: Option<u32>,
    pub most_gpus: Option<u32>,
    pub most_mem: Option<Size>,
}

fn list(text: &str) -> Vec<String> {
    text.split(',')
        .filter(|item| !item.is_empty())
        .map(String::from)
        .collect()
}

fn length(text: &str) -> Option<Duration> {
    Span::from_slurm(text).map(|span| span.0)
}

/// Whether a partition or a QOS is named as one for trying things out, where sites forbid real work.
pub(super) fn is_named_for_trials(name: &str) -> bool {
    const WORDS: [&str; 9] = [
        "dev",
        "devel",
        "development",
        "debug",
        "dbg",
        "test",
        "testing",
        "interactive",
        "viz",
    ];
    // These are also run together with another partition's name.
    const STARTS: [&str; 2] = ["devel", "debug"];
    words_of(name)
        .any(|word| WORDS.contains(&&*word) || STARTS.iter().any(|start| word.starts_with(start)))
}

/// Whether a partition is named as one whose jobs expect to give way to all others.
pub(super) fn is_named_for_scavenging(name: &str) -> bool {
    const STARTS: [&str; 13] = [
        "lowpri", "guest", "opportun", "idle", "nice", "preempt", "scaveng", "requeue", "backfill",
        "ckpt", "killable", "standby", "spot",
    ];
    words_of(name).any(|word| word == "low" || STARTS.iter().any(|start| word.starts_with(start)))
}

fn words_of(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_ascii_alphabetic()).map(|word| {
        word.to_ascii_lowercase()
            .trim_start_matches("gpu")
            .to_owned()
    })
}

/// From a list such as `cpu=4,gres/gpu=1`.
pub(super) fn amount_of<'a>(resource: &str, list: &'a str) -> Option<&'a str> {
    list.split(',')
        .find_map(|item| item.strip_prefix(resource)?.strip_prefix('='))
}

impl Qos {
    /// A second job could not overlap the first either.
    pub fn is_for_trials(&self) -> bool {
        self.allows_one_job || is_named_for_trials(&self.name)
    }
}

impl Accounts {
    /// Reads what `sacctmgr --parsable2` prints in the two formats, and keeps what holds on `cluster`.
    pub fn parse(associations: &str, qualities: &str, cluster: Option<&str>) -> Self {
        let association = |line: &str| {
            let [on, account, qos, default_qos, wall] = line.split('|').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            cluster
                .is_none_or(|cluster| cluster == on)
                .then(|| Association {
                    account: account.into(),
                    qos: list(qos),
                    default_qos: default_qos.into(),
                    longest_time: length(wall),
                })
        };
        let qos = |line: &str| {
            let [name, factor, preempts, flags, wall, jobs, limits] =
                line.split('|').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(Qos {
                name: name.into(),
                usage_factor: factor.parse().unwrap_or(1.0),
                preempts: list(preempts),
                lifts_partition_limit: flags.contains("PartitionTimeLimit"),
                overrides_partitions_qos: flags.contains("OverPartQOS"),
                longest_time: length(wall),
                allows_one_job: jobs == "1",
                most_cpus: amount_of("cpu", limits).and_then(|count| count.parse().ok()),
                most_mem: amount_of("mem", limits).and_then(|size| size.parse().ok()),
                most_gpus: amount_of("gres/gpu", limits).and_then(|count| count.parse().ok()),
            })
        };
        Self {
            associations: associations.lines().filter_map(association).collect(),
            qualities: qualities.lines().filter_map(qos).collect(),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self
            .associations
            .iter()
            .map(|one| one.account.as_str())
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub fn sole(&self) -> Option<&str> {
        match self.names()[..] {
            [name] => Some(name),
            _ => None,
        }
    }

    /// That of the account which is named, or else of the only one.
    fn association(&self, account: Option<&str>) -> Option<&Association> {
        let account = account.or(self.sole())?;
        self.associations.iter().find(|one| one.account == account)
    }

    pub fn longest_time(&self, account: Option<&str>) -> Option<Duration> {
        self.association(account)?.longest_time
    }

    pub fn qos(&self, name: &str) -> Option<&Qos> {
        self.qualities.iter().find(|qos| qos.name == name)
    }

    pub fn default_qos(&self, account: Option<&str>) -> Option<&Qos> {
        let association = self.association(account)?;
        match (association.default_qos.as_str(), &association.qos[..]) {
            ("", [only]) => self.qos(only),
            ("", _) => self.qos(USUAL_QOS),
            (name, _) => self.qos(name),
        }
    }

    pub fn is_preemptible(&self, qos: &Qos) -> bool {
        self.qualities
            .iter()
            .any(|other| other.preempts.contains(&qos.name))
    }

    /// The user's others that may be taken unasked, best first: none costs more than the default, or preempts more.
    pub fn other_qos(&self, account: Option<&str>) -> Vec<&Qos> {
        let default = self.default_qos(account);
        let is_harmless = |qos: &&Qos| {
            let preempts_anyway =
                |victim| default.is_some_and(|default| default.preempts.contains(victim));
            qos.usage_factor <= default.map_or(1.0, |default| default.usage_factor)
                && qos.preempts.iter().all(preempts_anyway)
                && !DEAR_WORDS.iter().any(|word| qos.name.contains(word))
                && !qos.is_for_trials()
                && default.is_none_or(|default| default.name != qos.name)
        };
        let names = self
            .association(account)
            .into_iter()
            .flat_map(|one| &one.qos);
        let mut others: Vec<_> = names
            .filter_map(|name| self.qos(name))
            .filter(is_harmless)
            .collect();
        // Where one is called shared, the others take whole nodes.
        others.sort_by_key(|qos| (self.is_preemptible(qos), !qos.name.contains("shared")));
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASSOCIATIONS: &str =
        "c|lab|debug,normal,premium,boost,bully,gpu_shared,low|debug|\nother|elsewhere|normal||";
    const QUALITIES: &str = "debug|1.0|||00:30:00||\nlow|0.5|||||\nnormal|1.0|||||\npremium|1.0|||||\nboost|2.0|||||\n\
                             bully|1.0|low||||\ngpu_shared|1.0||PartitionTimeLimit|2-00:00:00||cpu=8,gres/gpu=1";

    #[test]
    fn no_qos_is_offered_that_costs_more_or_preempts_others() {
        let accounts = Accounts::parse(ASSOCIATIONS, QUALITIES, Some("c"));
        assert_eq!(accounts.sole(), Some("lab"));
        let others: Vec<_> = accounts
            .other_qos(None)
            .iter()
            .map(|qos| qos.name.as_str())
            .collect();
        assert_eq!(others, ["gpu_shared", "normal", "low"]);
        assert!(
            Accounts::parse(ASSOCIATIONS, QUALITIES, None)
                .other_qos(None)
                .is_empty()
        );
    }

    #[test]
    fn a_name_for_trials_is_a_whole_word() {
        let for_trials = [
            "dev-g",
            "develbooster",
            "gpu_devel",
            "gputest",
            "gpuA100x4-interactive",
            "gh-dev",
            "DEBUG",
            "debug2",
        ];
        assert!(for_trials.into_iter().all(is_named_for_trials));
        assert!(
            !["devereux", "latest", "small-g", "gpu"]
                .into_iter()
                .any(is_named_for_trials)
        );
    }

    #[test]
    fn listings_withstand_damage() {
        crate::testing::withstands_damage(&[ASSOCIATIONS, QUALITIES], |text| {
            Accounts::parse(text, text, None)
                .other_qos(Some("lab"))
                .len()
        });
    }
}
