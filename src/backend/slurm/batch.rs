//! A batch job for each allocation.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::choice::Chooser;
use super::grant::Grants;
use super::partitions::Partition;
use super::queue::{self, Row};
use super::{partitions, query, request, run, srun_in, words};
use crate::backend::folder::{Folders, SCRIPT};
use crate::backend::{Backend, Cause, JobRef, Offer, Seen, Sighting, Submission, Submitted, Supply};
use crate::error::{Error, Kind, Result};
use crate::host::Host;
use crate::link::messages::{Isolation, Listen, file};
use crate::os::lock;
use crate::os::sockets::Stream;
use crate::spec::{self, Options};
use crate::text::quote;

pub(crate) struct Batch {
    folders: Folders,
    options: Options,
    grants: Grants,
    /// For each job's name, the live jobs that the last query showed under it.
    last_seen: Mutex<HashMap<String, Vec<Row>>>,
}

impl Batch {
    pub(in crate::backend) fn new(folders: Folders, options: Options) -> Self {
        Self { folders, options, grants: Grants::default(), last_seen: Mutex::default() }
    }

    fn arguments(&self, submission: &Submission) -> Vec<String> {
        let Submission { name, pool, resources, orders } = submission;
        let log = self.folders.path(name, file::LOG).replace('%', "%%");
        let mut arguments = request::arguments(&self.options, pool.as_deref(), resources, orders.walltime);
        // These come last, so that the user's own cannot change where the job and Slurm's notices about it are found.
        arguments.extend([format!("--job-name={name}"), format!("--output={log}"), format!("--error={log}")]);
        arguments.push("--open-mode=append".into());
        arguments
    }

    async fn chooser(&self) -> Result<Chooser<'_>> {
        let partitions = partitions::list(&self.folders.host, self.cluster(None)).await?;
        Ok(Chooser { host: &self.folders.host, options: &self.options, partitions })
    }

    /// The partition that is named; else the default, if it can serve; else the best. With the reason for that choice.
    async fn partition(&self, chooser: &Chooser<'_>) -> Result<(Option<Partition>, Option<String>)> {
        let by_site = query(&self.folders.host, words(["printenv", "SBATCH_PARTITION"])).await.ok();
        let named = request::given(&self.options, "-p", "--partition").or(self.options.partition.as_deref());
        let (all, named) = (&chooser.partitions, named.or(by_site.as_deref().map(str::trim)));
        let default = all.iter().find(|partition| partition.is_default);
        let why = match named {
            Some(list) if list != "auto" => {
                let find = |name| {
                    let unknown =
                        || spec::unknown("partition", name, all.iter().map(|partition| partition.name.as_str()));
                    all.iter().find(|partition| partition.name == name).ok_or_else(|| unknown().of_kind(Kind::Failed))
                };
                // A site may hide its partitions.
                let found = list.split(',').filter(|_| !all.is_empty()).map(find).collect::<Result<Vec<_>>>()?;
                return Ok((Some(Partition::any_of(list, &found)), None));
            }
            None if default.is_some_and(|default| chooser.can_serve(default)) => return Ok((default.cloned(), None)),
            None => "the default partition cannot serve this",
            Some(_) => "--partition is auto",
        };
        let best = chooser.best().await;
        Ok((
            best.or(default).cloned(),
            best.map(|best| format!("{why}, so {} is chosen: it starts soonest, and then costs least", best.name)),
        ))
    }

    fn script(&self, submission: &Submission) -> String {
        let line = |argument: &String| format!("#   {}\n", quote(argument).replace('\n', "\\n"));
        let arguments: String = self.arguments(submission).iter().map(line).collect();
        self.folders.script(
            &submission.name,
            &format!("# llmjob submits this script with sbatch and these options:\n{arguments}"),
        )
    }

    /// The option that names a job's cluster, where a site has several.
    fn cluster(&self, job: Option<&JobRef>) -> Option<String> {
        let told = job.and_then(|job| queue::split_id(job.id.as_deref()?).1);
        told.or_else(|| {
            request::given(&self.options, "-M", "--clusters").map(|cluster| format!("--clusters={cluster}"))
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
            live.entry(row.submitted_as().unwrap_or_default().to_owned()).or_default().push(row.clone());
        }
        *lock(&self.last_seen) = live;
        Ok(rows)
    }

    async fn sight(&self, job: &JobRef, rows: &[Row]) -> Result<Sighting> {
        // An id can be reused, or misread from a site's banner. So it only picks among copies, should there be any.
        let has_its_id = |row: &Row| job.id.as_deref().is_some_and(|id| queue::split_id(id).0 == row.id);
        let copies = rows.iter().filter(|row| row.submitted_as() == Some(&job.name));
        let row = copies.max_by_key(|row| (row.live().is_some(), has_its_id(row)));
        let id = row.and_then(|row| if has_its_id(row) { job.id.clone() } else { Some(row.id.clone()) });
        let grant = match row {
            Some(row) => Some(self.grants.of(&row.allocation, self.chooser()).await),
            None => None,
        };
        let was_requeued = row.is_some_and(|row| row.was_requeued);
        let live = row.and_then(Row::live);
        if let Some(seen) = live.clone().filter(|seen| !was_requeued || *seen == Seen::Ending) {
            return Ok(Sighting { id, seen, grant });
        }
        let (epitaph, log) = tokio::try_join!(self.folders.epitaph(job), self.folders.log(job))?;
        let by_agent = epitaph.as_ref().map(|epitaph| epitaph.ran);
        // Slurm counts only the latest run.
        let ran = row.filter(|_| !was_requeued).and_then(|row| row.elapsed).or(by_agent);
        let seen = match queue::cause(row.map(|row| row.state.as_str()), epitaph, log.as_deref().unwrap_or_default()) {
            _ if live.is_some() => Seen::Requeued { ran },
            Cause::Unknown if row.is_none() && log.is_none() => Seen::Absent,
            cause => Seen::Ended { cause, ran },
        };
        Ok(Sighting { id, seen, grant })
    }

    /// With the name as a filter, an id that has been reused cancels nothing.
    async fn scancel(&self, job: &JobRef, name: &str, id: Option<&str>) -> Result<()> {
        let mut argv = words(["scancel", &format!("--name={name}")]);
        argv.extend(self.cluster(Some(job)));
        argv.extend(id.map(String::from));
        query(&self.folders.host, argv).await.map(drop)
    }
}

#[async_trait]
impl Backend for Batch {
    async fn offer(&self) -> Result<Offer> {
        request::check_users_arguments(&self.options)?;
        let chooser = self.chooser().await?;
        let (partition, choice) = self.partition(&chooser).await?;
        let partition = partition.as_ref();
        let kind = self.options.gpus.as_ref().and_then(|gpus| gpus.kind.as_deref());
        let longest_time = partition.and_then(|partition| partition.longest_time);
        let exclusive = self.options.sbatch_arg.iter().any(|argument| argument == "--exclusive");
        let whole_node = exclusive || partition.is_some_and(|partition| partition.whole_node);
        Ok(Offer {
            pool: partition.map(|partition| partition.name.clone()),
            scheduled: true,
            usual_time: Some(partition.cloned().unwrap_or_default().usual_time()),
            // A QOS may lift the partition's limit, and then only Slurm can say.
            longest_time: longest_time.filter(|_| self.options.qos.is_none()),
            time_step: Duration::from_secs(60),
            queue_timeout: None,
            gpu_name: kind.map(Into::into).or_else(|| partition?.gpu_name(None)),
            node_gpus: self.options.node_gpus.or_else(|| partition?.node_gpus(kind)),
            node_cpus: partition.and_then(|partition| partition.node_cpus(kind)),
            whole_node,
            tariff: chooser.tariff(partition.map_or("", |partition| &partition.name)).await,
            choice,
            prepares: true,
            listen: Listen::AnyPort,
            isolation: if whole_node { Isolation::Preferred } else { Isolation::Required },
        })
    }

    async fn supply(&self) -> Result<Vec<Supply>> {
        Ok(self.chooser().await?.supply().await)
    }

    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        let argv = words(["sbatch", "--test-only"])
            .into_iter()
            .chain(self.arguments(submission))
            .chain(words(["--wrap=true"]));
        let answer = run(&self.folders.host, argv).await?;
        if request::found_no_node(&answer)
            && let Some(list) = &submission.pool
            && self.chooser().await?.could_ever_hold(list, &submission.resources)
        {
            return Err(Error::new(format!("no node in {list} can take the job now"))
                .because(answer.stderr.trim())
                .with_hint("a job waits for nodes that are drained or down: `sinfo -R` says why they are")
                .of_kind(Kind::OutOfService));
        }
        request::tried(&answer)
    }

    async fn describe(&self, submission: &Submission) -> Result<String> {
        Ok(self.script(submission))
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        if let Err(error) = self.folders.write(submission, self.script(submission)).await {
            return Submitted::before_asking(error);
        }
        let script = self.folders.path(&submission.name, SCRIPT);
        let argv = words(["sbatch", "--parsable"]).into_iter().chain(self.arguments(submission)).chain([script]);
        run(&self.folders.host, argv).await.map_or_else(Submitted::Unknown, |output| request::submitted(&output))
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Sighting>> {
        let rows = self.own_rows(jobs.iter().map(|job| self.cluster(Some(job))).collect()).await?;
        futures_util::future::try_join_all(jobs.iter().map(|job| self.sight(job, &rows))).await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        if job.id.is_none() {
            self.folders.withdraw(job).await?;
        }
        let seen = lock(&self.last_seen).get(&job.name).cloned().unwrap_or_default();
        if seen.is_empty() {
            return self.scancel(job, &job.name, job.id.as_deref().map(|id| queue::split_id(id).0)).await;
        }
        for row in seen {
            self.scancel(job, &row.name, Some(&row.id)).await?;
        }
        Ok(())
    }

    async fn limit(&self, job: &JobRef, walltime: Duration) -> Result<()> {
        let seen = lock(&self.last_seen).get(&job.name).cloned().unwrap_or_default();
        for row in seen {
            let mut argv = words(["scontrol"]);
            argv.extend(self.cluster(Some(job)));
            let minutes = walltime.as_secs().div_ceil(60);
            argv.extend(words(["update", &format!("JobId={}", row.id), &format!("TimeLimit={minutes}")]));
            query(&self.folders.host, argv).await?;
        }
        Ok(())
    }

    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        super::dial(&self.folders, job, job.id.as_deref().map(srun_in)).await
    }

    async fn sweep(&self, job: &JobRef) -> Result<String> {
        self.folders.sweep(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let rows = self.own_rows(BTreeSet::from([self.cluster(None)])).await?;
        let job_ref = |row: &Row| Some(JobRef { name: row.submitted_as()?.into(), id: Some(row.id.clone()) });
        Ok(rows.iter().filter(|row| row.live().is_some()).filter_map(job_ref).collect())
    }

    async fn errands(&self) -> Result<Stream> {
        self.folders.errands().await
    }

    fn host(&self) -> Option<&Host> {
        Some(&self.folders.host)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::setup_script;
    use crate::host::install::Installed;
    use crate::testing::{hostile, printed_by, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn users_text_changes_neither_the_script_nor_another_option([account, qos, pool, folder] in [(); 4].map(|()| hostile())) {
            // Some shells' `echo` reads backslashes.
            let base = format!("/{}", folder.replace('\\', ""));
            let host = Host::with(Installed { agent: "echo".into(), base: base.clone() });
            let options = Options { account: Some(account.clone()), qos: Some(qos.clone()), ..Options::default() };
            let offer = Offer { pool: Some(pool.clone()), ..Offer::plain(Listen::AnyPort, Isolation::Required) };
            let (submission, _) = crate::supervisor::trial::submission(&options, &offer, 1).unwrap();
            let batch = Batch::new(Folders::new(host, Vec::new()), options);
            let arguments = batch.arguments(&submission);
            prop_assert!(arguments.iter().all(|word| word.starts_with("--")));
            for word in [format!("--account={account}"), format!("--qos={qos}"), format!("--partition={pool}")] {
                prop_assert!(arguments.contains(&word));
            }
            for shell in ["sh", "bash"] {
                let expected = format!("--llmjob-role job {base}/jobs/{}\n", submission.name);
                prop_assert_eq!(printed_by(shell, &batch.script(&submission)), expected);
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
