//! A job from `sbatch` for each allocation.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::choice::Chooser;
use super::commands::{for_agents, one_task_on_each, query, rank_line, run, split_id, words};
use super::grant::{Grants, Terms};
use super::options::SlurmOptions;
use super::partitions::{self, Partition};
use super::queue::{self, Row};
use super::request;
use crate::error::{Error, Kind, Result};
use crate::os::lock;
use crate::scheduler::folder::{Folders, SCRIPT};
use crate::scheduler::{
    Cause, JobState, Needs, NodeLimit, Observation, Offer, Scheduler, Submission, Submitted, Supply,
};
use crate::text::{counted, quote, quote_all};
use crate::types::options::TargetOptions;
use crate::types::{self, Isolation, JobRef, job_files};

pub(super) struct Sbatch {
    folders: Arc<Folders>,
    options: SlurmOptions,
    site: TargetOptions,
    grants: Grants,
    /// For each job's name, the live jobs that the last query showed under it.
    last_seen: Mutex<HashMap<String, Vec<Row>>>,
}

impl Sbatch {
    pub fn new(folders: Arc<Folders>, options: SlurmOptions, site: TargetOptions) -> Self {
        Self {
            folders,
            options,
            site,
            grants: Grants::default(),
            last_seen: Mutex::default(),
        }
    }

    fn arguments(&self, submission: &Submission) -> Vec<String> {
        let Submission {
            name,
            partition,
            resources,
            orders,
            ..
        } = submission;
        let log = self.folders.path(name, job_files::LOG).replace('%', "%%");
        let mut arguments = request::arguments(
            &self.options,
            partition.as_deref(),
            resources,
            orders.walltime,
        );
        // These come last, so that the user's own cannot change where the job and Slurm's notices about it are found.
        arguments.extend([
            format!("--job-name={name}"),
            format!("--output={log}"),
            format!("--error={log}"),
        ]);
        arguments.push("--open-mode=append".into());
        arguments
    }

    /// Slurm runs a job's script on its first node. These lines run it again on every node, set-up and all.
    fn on_every_node(&self, submission: &Submission) -> String {
        const MARK: &str = "on-every-node";
        let mut srun = words(["srun"]);
        srun.extend(one_task_on_each(submission.resources.nodes));
        srun.extend(for_agents());
        srun.extend(self.folders.run_script(&submission.name));
        format!(
            "[ \"${{1-}}\" = {MARK} ] || exec {} {MARK}\n{}",
            quote_all(&srun),
            rank_line()
        )
    }

    async fn chooser(&self, needs: &Needs) -> Result<Chooser<'_>> {
        let partitions = partitions::list(&self.folders.host, self.cluster(None)).await?;
        Ok(Chooser {
            host: &self.folders.host,
            options: &self.options,
            site: &self.site,
            needs: needs.clone(),
            partitions,
        })
    }

    /// What a partition, or the dearest of a list of them, gives a job.
    async fn terms_in(&self, list: &str) -> Result<Terms> {
        let chooser = self.chooser(&Needs::default()).await?;
        let is_named = |partition: &&Partition| list.split(',').any(|name| name == partition.name);
        let named: Vec<_> = chooser.partitions.iter().filter(is_named).collect();
        let tariff = chooser.tariff(list).await;
        Ok(Terms {
            partition: Partition::any_of(list, &named),
            node_gpus: self.site.node_gpus,
            tariff,
        })
    }

    /// The partition that is named; else the default, if it can serve; else the best. With the reason for that choice.
    async fn partition(
        &self,
        chooser: &Chooser<'_>,
    ) -> Result<(Option<Partition>, Option<String>)> {
        let by_site = query(&self.folders.host, words(["printenv", "SBATCH_PARTITION"]))
            .await
            .ok();
        let named = request::given(&self.options, "-p", "--partition")
            .or(self.options.partition.as_deref());
        let named = chooser
            .needs
            .partition
            .as_deref()
            .or(named)
            .or(by_site.as_deref().map(str::trim));
        let all = &chooser.partitions;
        let default = all.iter().find(|partition| partition.is_default);
        let why = match named {
            Some(list) if list != "auto" => {
                let find = |name| {
                    let unknown = || {
                        types::unknown(
                            "partition",
                            name,
                            all.iter().map(|partition| partition.name.as_str()),
                        )
                    };
                    all.iter()
                        .find(|partition| partition.name == name)
                        .ok_or_else(|| unknown().of_kind(Kind::Failed))
                };
                // A site may hide its partitions.
                let found = list
                    .split(',')
                    .filter(|_| !all.is_empty())
                    .map(find)
                    .collect::<Result<Vec<_>>>()?;
                return Ok((Some(Partition::any_of(list, &found)), None));
            }
            None if default.is_some_and(|default| chooser.can_serve(default)) => {
                return Ok((default.cloned(), None));
            }
            None => "the default partition cannot serve this",
            Some(_) => "--partition is auto",
        };
        let best = chooser.best().await;
        Ok((
            best.or(default).cloned(),
            best.map(|best| {
                format!(
                    "{why}, so {} is chosen: it starts soonest, and then costs least",
                    best.name
                )
            }),
        ))
    }

    /// The option that names a job's cluster, where a site has several.
    fn cluster(&self, job: Option<&JobRef>) -> Option<String> {
        let told = job.and_then(|job| split_id(job.id.as_deref()?).1);
        told.or_else(|| {
            request::given(&self.options, "-M", "--clusters")
                .map(|cluster| format!("--clusters={cluster}"))
        })
    }

    /// The jobs that llmjob submitted to these clusters, from one query to each.
    async fn own_rows(&self, clusters: BTreeSet<Option<String>>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for cluster in clusters {
            rows.extend(queue::rows(&self.folders.host, cluster).await?);
        }
        rows.retain(|row| row.submitted_as().is_some());
        let mut live = HashMap::<_, Vec<_>>::new();
        for row in rows.iter().filter(|row| row.live().is_some()) {
            live.entry(row.submitted_as().unwrap_or_default().to_owned())
                .or_default()
                .push(row.clone());
        }
        *lock(&self.last_seen) = live;
        Ok(rows)
    }

    async fn observe_one(&self, job: &JobRef, rows: &[Row]) -> Result<Observation> {
        // An id can be reused, or misread from a site's banner. So it only picks among copies, should there be any.
        let has_its_id = |row: &Row| job.id.as_deref().is_some_and(|id| split_id(id).0 == row.id);
        let copies = rows
            .iter()
            .filter(|row| row.submitted_as() == Some(&job.name));
        let row = copies.max_by_key(|row| (row.live().is_some(), has_its_id(row)));
        let id = row.and_then(|row| {
            if has_its_id(row) {
                job.id.clone()
            } else {
                Some(row.id.clone())
            }
        });
        let grant = match row {
            Some(row) => Some(
                self.grants
                    .of(&row.allocation, self.terms_in(&row.allocation.partition))
                    .await,
            ),
            None => None,
        };
        let was_requeued = row.is_some_and(|row| row.was_requeued);
        let live = row.and_then(Row::live);
        if let Some(state) = live
            .clone()
            .filter(|state| !was_requeued || *state == JobState::Ending)
        {
            return Ok(Observation { id, state, grant });
        }
        let (exit_record, log) =
            tokio::try_join!(self.folders.exit_record(job), self.folders.log(job))?;
        let by_agent = exit_record.as_ref().map(|exit_record| exit_record.ran);
        // Slurm counts only the latest run.
        let ran = row
            .filter(|_| !was_requeued)
            .and_then(|row| row.elapsed)
            .or(by_agent);
        let state = match queue::cause(
            row.map(Row::final_state),
            exit_record,
            log.as_deref().unwrap_or_default(),
        ) {
            _ if live.is_some() => JobState::Requeued { ran },
            Cause::Unknown if row.is_none() && log.is_none() => JobState::Absent,
            cause => JobState::Ended { cause, ran },
        };
        Ok(Observation { id, state, grant })
    }

    /// With the name as a filter, an id that has been reused cancels nothing.
    async fn scancel(&self, job: &JobRef, name: &str, id: Option<&str>) -> Result<()> {
        let mut argv = words(["scancel", &format!("--name={name}")]);
        argv.extend(self.cluster(Some(job)));
        argv.extend(id.map(String::from));
        query(&self.folders.host, argv).await.map(drop)
    }
}

/// `None` where the site hides its nodes.
fn node_limit(partition: &Partition) -> Option<NodeLimit> {
    let count = partition.nodes.len() as u32;
    (count > 0).then(|| NodeLimit {
        count,
        reason: format!(
            "the partition {} has {}",
            partition.name,
            counted(count, "node")
        ),
        hint: "ask for fewer, or choose another --partition from `llmjob gpus`",
    })
}

#[async_trait]
impl Scheduler for Sbatch {
    async fn offer(&self, needs: &Needs) -> Result<Offer> {
        request::check_users_arguments(&self.options)?;
        let chooser = self.chooser(needs).await?;
        let (partition, choice) = self.partition(&chooser).await?;
        let partition = partition.as_ref();
        let kind = needs.gpu_kind();
        let longest_time = partition.and_then(|partition| partition.longest_time);
        let exclusive = self
            .options
            .sbatch_arg
            .iter()
            .any(|argument| argument == "--exclusive");
        let whole_node = exclusive || partition.is_some_and(|partition| partition.whole_node);
        Ok(Offer {
            partition: partition.map(|partition| partition.name.clone()),
            is_in_allocation: false,
            usual_time: Some(partition.cloned().unwrap_or_default().usual_time()),
            // A QOS may lift the partition's limit, and then only Slurm can say.
            longest_time: longest_time.filter(|_| self.options.qos.is_none()),
            time_step: Duration::from_secs(60),
            queue_timeout: None,
            gpu_name: kind.map(Into::into).or_else(|| partition?.gpu_name(None)),
            node_gpus: self.site.node_gpus.or_else(|| partition?.node_gpus(kind)),
            node_cpus: partition.and_then(|partition| partition.node_cpus(kind)),
            node_limit: partition.and_then(node_limit),
            whole_node,
            tariff: chooser
                .tariff(partition.map_or("", |partition| &partition.name))
                .await,
            choice,
            isolation: if whole_node {
                Isolation::Preferred
            } else {
                Isolation::Required
            },
        })
    }

    async fn supply(&self, needs: &Needs) -> Result<Option<Vec<Supply>>> {
        Ok(Some(self.chooser(needs).await?.supply().await))
    }

    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        let argv = words(["sbatch", "--test-only"])
            .into_iter()
            .chain(self.arguments(submission))
            .chain(words(["--wrap=true"]));
        let answer = run(&self.folders.host, argv).await?;
        if request::found_no_node(&answer)
            && let Some(list) = &submission.partition
            && self
                .chooser(&Needs::default())
                .await?
                .could_ever_hold(list, &submission.resources)
        {
            return Err(Error::new(format!("no node in {list} can take the job now"))
                .because(answer.stderr.trim())
                .with_hint("a job waits for nodes that are drained or down: `sinfo -R` says why they are")
                .of_kind(Kind::OutOfService));
        }
        request::tried(&answer)
    }

    fn describe(&self, submission: &Submission) -> String {
        let line = |argument: &String| format!("#   {}\n", quote(argument).replace('\n', "\\n"));
        let arguments: String = self.arguments(submission).iter().map(line).collect();
        let mut preamble =
            format!("# llmjob submits this script with sbatch and these options:\n{arguments}");
        if submission.resources.nodes > 1 {
            preamble += &self.on_every_node(submission);
        }
        self.folders.script(&submission.name, &preamble)
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        if let Err(error) = self
            .folders
            .write(submission, self.describe(submission))
            .await
        {
            return Submitted::before_asking(error);
        }
        let script = self.folders.path(&submission.name, SCRIPT);
        let argv = words(["sbatch", "--parsable"])
            .into_iter()
            .chain(self.arguments(submission))
            .chain([script]);
        run(&self.folders.host, argv)
            .await
            .map_or_else(Submitted::Unknown, |output| request::submitted(&output))
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>> {
        let rows = self
            .own_rows(jobs.iter().map(|job| self.cluster(Some(job))).collect())
            .await?;
        futures_util::future::try_join_all(jobs.iter().map(|job| self.observe_one(job, &rows)))
            .await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        if job.id.is_none() {
            self.folders.withdraw(job).await?;
        }
        let state = lock(&self.last_seen)
            .get(&job.name)
            .cloned()
            .unwrap_or_default();
        if state.is_empty() {
            return self
                .scancel(job, &job.name, job.id.as_deref().map(|id| split_id(id).0))
                .await;
        }
        for row in state {
            self.scancel(job, &row.name, Some(&row.id)).await?;
        }
        Ok(())
    }

    async fn limit(&self, job: &JobRef, walltime: Duration) -> Result<()> {
        let state = lock(&self.last_seen)
            .get(&job.name)
            .cloned()
            .unwrap_or_default();
        for row in state {
            let mut argv = words(["scontrol"]);
            argv.extend(self.cluster(Some(job)));
            let minutes = walltime.as_secs().div_ceil(60);
            argv.extend(words([
                "update",
                &format!("JobId={}", row.id),
                &format!("TimeLimit={minutes}"),
            ]));
            query(&self.folders.host, argv).await?;
        }
        Ok(())
    }

    async fn clean_up(&self, job: &JobRef) -> Result<String> {
        self.folders.clean_up(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let rows = self.own_rows(BTreeSet::from([self.cluster(None)])).await?;
        let job_ref = |row: &Row| {
            Some(JobRef {
                name: row.submitted_as()?.into(),
                id: Some(row.id.clone()),
            })
        };
        Ok(rows
            .iter()
            .filter(|row| row.live().is_some())
            .filter_map(job_ref)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::scheduler::folder::setup_script;
    use crate::testing::{hostile, printed_by, seeded};
    use crate::transport::Host;
    use crate::transport::install::Installed;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn users_text_changes_neither_the_script_nor_another_option([account, qos, pool, folder] in [(); 4].map(|()| hostile())) {
            // Some shells' `echo` reads backslashes.
            let base = format!("/{}", folder.replace('\\', ""));
            let host = Host::with(Installed { agent: "echo".into(), base: base.clone() });
            let options = SlurmOptions { account: Some(account.clone()), qos: Some(qos.clone()), ..SlurmOptions::default() };
            let submission = Submission {
                name: "llmjob-m-000000-1".into(),
                partition: Some(pool.clone()),
                resources: types::Resources::default(),
                image: None,
                queue_timeout: None,
                orders: types::Orders::for_trial(types::Identity::default(), types::Listen::AnyPort, Duration::from_secs(60)),
            };
            let sbatch = Sbatch::new(Folders::new(host, Vec::new()).into(), options, TargetOptions::default());
            let arguments = sbatch.arguments(&submission);
            prop_assert!(arguments.iter().all(|word| word.starts_with("--")));
            for word in [format!("--account={account}"), format!("--qos={qos}"), format!("--partition={pool}")] {
                prop_assert!(arguments.contains(&word));
            }
            for shell in ["sh", "bash"] {
                let expected = format!("--llmjob-role job {base}/jobs/{}\n", submission.name);
                prop_assert_eq!(printed_by(shell, &sbatch.describe(&submission)), expected);
            }
        }

        #[test]
        fn a_set_up_line_that_fails_is_shown_as_it_was_written(text in hostile()) {
            let line = format!("false {}", quote(&text));
            let printed = printed_by("sh", &(setup_script(std::slice::from_ref(&line)) + "echo went on"));
            prop_assert_eq!(printed, format!("llmjob: this set-up line failed: {line}\n"));
        }
    }
}
