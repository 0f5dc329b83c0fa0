//! A job from `sbatch` for each allocation.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::time::Instant;

use super::candidates::Circumstances;
use super::commands::{self, for_agents, one_task_on_each, query, rank_line, split_id, words};
use super::form::FormPart;
use super::offer::{self, read_form};
use super::options::SlurmOptions;
use super::queue::{self, Row};
use super::request::{self, SbatchRequest, TestAnswer};
use super::survey::Survey;
use super::trials;
use crate::error::{Error, Kind, Result};
use crate::os::lock;
use crate::scheduler::job_dirs::{JobDirs, SCRIPT};
use crate::scheduler::{
    Cause, JobState, KnownSite, Needs, Observation, Offer, Scheduler, Submission, Submitted, Supply,
};
use crate::text::{quote, quote_all};
use crate::types::options::TargetOptions;
use crate::types::{ENDS_VARIABLE, JobRef, job_files};

/// Nodes come and go, so an offer takes a survey that is no older than this.
const SURVEY_LASTS: Duration = Duration::from_secs(60);

pub(super) struct Sbatch {
    folders: Arc<JobDirs>,
    options: SlurmOptions,
    site: TargetOptions,
    survey: tokio::sync::Mutex<Option<(Arc<Survey>, Instant)>>,
    /// For each job's name, the live jobs that the last query showed under it.
    last_seen: Mutex<HashMap<String, Vec<Row>>>,
}

impl Sbatch {
    pub fn new(folders: Arc<JobDirs>, options: SlurmOptions, site: TargetOptions) -> Self {
        Self {
            folders,
            options,
            site,
            survey: tokio::sync::Mutex::default(),
            last_seen: Mutex::default(),
        }
    }

    fn arguments(&self, submission: &Submission) -> Vec<String> {
        let name = &submission.name;
        let request = SbatchRequest {
            partition: submission.partition.as_deref(),
            resources: &submission.resources,
            walltime: submission.orders.walltime,
            time_min: submission.time_min,
        };
        let form = read_form(&submission.form).unwrap_or_default();
        let mut arguments = request::arguments(&self.options, &form, &request);
        let log = self.folders.path(name, job_files::LOG).replace('%', "%%");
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

    /// For a job that Slurm may start with less time than it asks for. Only `squeue` tells how much: where there is
    /// `SLURM_JOB_END_TIME`, it is set before the backfill scheduler extends the job from its least time.
    fn learning_the_end(&self, submission: &Submission) -> Option<String> {
        let is_sent = read_form(&submission.form).is_none_or(|form| form.sends(FormPart::TimeMin));
        let has_own = self.options.given(None, "--time-min").is_some();
        ((submission.time_min.is_some() && is_sent) || has_own).then(|| {
            let ask = "SLURM_TIME_FORMAT=%s squeue --noheader --states=all --jobs=\"$SLURM_JOB_ID\" --format=%e";
            format!("export {ENDS_VARIABLE}=\"${{{ENDS_VARIABLE}:-$({ask} || echo \"$SLURM_JOB_END_TIME\")}}\"\n")
        })
    }

    async fn survey(&self, oldest: Duration) -> Result<Arc<Survey>> {
        let mut latest = self.survey.lock().await;
        if let Some((survey, _)) = latest.as_ref().filter(|(_, at)| at.elapsed() < oldest) {
            return Ok(survey.clone());
        }
        let survey =
            Arc::new(Survey::take(&self.folders.host, self.cluster(None), &self.site).await?);
        *latest = Some((survey.clone(), Instant::now()));
        Ok(survey)
    }

    fn circumstances<'a>(&'a self, survey: &'a Survey, needs: &'a Needs) -> Circumstances<'a> {
        Circumstances {
            survey,
            options: &self.options,
            needs,
        }
    }

    /// Whether the job's partition would have nodes for it, were all of them in service.
    async fn could_ever_run(&self, submission: &Submission) -> Result<bool> {
        let form = read_form(&submission.form).unwrap_or_default();
        let resources = &submission.resources;
        let needs = Needs {
            gpus: Some(resources.gpus.clone()),
            nodes: Some(resources.nodes),
            cpus: resources.cpus.filter(|_| form.sends(FormPart::Cpus)),
            mem: resources.mem.filter(|_| form.sends(FormPart::Mem)),
            ..Needs::default()
        };
        let survey = self.survey(SURVEY_LASTS).await?;
        let partition = survey.partition(submission.partition.as_deref().unwrap_or_default());
        Ok(!partition.nodes.is_empty()
            && self
                .circumstances(&survey, &needs)
                .candidate(partition)
                .has_room)
    }

    /// The option that names a job's cluster, where a site has several.
    fn cluster(&self, job: Option<&JobRef>) -> Option<String> {
        let told = job.and_then(|job| split_id(job.id.as_deref()?).1);
        told.or_else(|| {
            self.options
                .given(Some("-M"), "--clusters")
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
            // If the site cannot be surveyed now, the job's own words still tell most of it, and the next query tries again.
            Some(row) => Some(
                row.allocation
                    .grant(&self.survey(Duration::MAX).await.unwrap_or_default()),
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

#[async_trait]
impl Scheduler for Sbatch {
    async fn known_site(&self) -> Result<Option<KnownSite>> {
        let survey = self.survey(Duration::MAX).await?;
        let needs = Needs::default();
        let at = self.circumstances(&survey, &needs);
        let account = at.account().or(survey.accounts.sole());
        let user = survey.variables.get("USER").map(String::as_str);
        Ok(survey
            .known
            .clone()
            .map(|known| known.for_user(user, account)))
    }

    async fn version(&self) -> Option<String> {
        let survey = self.survey(Duration::MAX).await.ok()?;
        Some(format!("Slurm {}", survey.setting("SLURM_VERSION")?))
    }

    async fn offer(&self, needs: &Needs) -> Result<Offer> {
        request::check_users_arguments(&self.options)?;
        // Slurm drops every backslash from `--output`, however it is escaped, and then fails the job without a log.
        if self.folders.root().contains('\\') {
            let problem = format!(
                "Slurm cannot write a job's log under {}, which has a backslash",
                self.folders.root()
            );
            return Err(Error::new(problem)
                .with_hint("set `job-dir` in the profile to a folder without one"));
        }
        let survey = self.survey(SURVEY_LASTS).await?;
        offer::offer(&self.folders, self.circumstances(&survey, needs)).await
    }

    async fn supply(&self, needs: &Needs) -> Result<Option<Vec<Supply>>> {
        let survey = self.survey(SURVEY_LASTS).await?;
        survey.check_gpus_are_not_elsewhere()?;
        Ok(Some(
            offer::supply(&self.folders, self.circumstances(&survey, needs)).await,
        ))
    }

    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        match trials::ask(&self.folders, &self.arguments(submission)).await? {
            TestAnswer::Accepted { start, .. } => Ok(start),
            TestAnswer::Unclear => Ok(None),
            TestAnswer::NoNode(words) if self.could_ever_run(submission).await? => {
                let list = submission.partition.as_deref().unwrap_or_default();
                Err(Error::new(format!("no node in {list} can take the job now"))
                    .because(words)
                    .with_hint("a job waits for nodes that are drained or down: `sinfo -R` says why they are")
                    .of_kind(Kind::OutOfService))
            }
            TestAnswer::NoNode(words) | TestAnswer::Refused(words) => Err(request::refusal(&words)),
        }
    }

    fn describe(&self, submission: &Submission) -> String {
        let line = |argument: &String| format!("#   {}\n", quote(argument).replace('\n', "\\n"));
        let arguments: String = self.arguments(submission).iter().map(line).collect();
        let mut preamble =
            format!("# llmjob submits this script with sbatch and these options:\n{arguments}");
        preamble.extend(self.learning_the_end(submission));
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
        let mut arguments = self.arguments(submission);
        arguments.push(script);
        commands::sbatch(&self.folders, "--parsable", arguments)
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
        let copies = lock(&self.last_seen)
            .get(&job.name)
            .cloned()
            .unwrap_or_default();
        let mut ids: BTreeSet<_> = copies.into_iter().map(|row| row.id).collect();
        if ids.is_empty() {
            ids.extend(job.id.as_deref().map(|id| split_id(id).0.into()));
        }
        let minutes = walltime.as_secs().div_ceil(60);
        for id in ids {
            let mut argv = words(["scontrol"]);
            argv.extend(self.cluster(Some(job)));
            argv.extend(words([
                "update",
                &format!("JobId={id}"),
                &format!("TimeLimit={minutes}"),
            ]));
            if query(&self.folders.host, argv.clone()).await.is_err() {
                // Slurm refuses a limit below a waiting job's `--time-min`, unless that is lowered with it.
                argv.push(format!("TimeMin={minutes}"));
                query(&self.folders.host, argv).await?;
            }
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
    use crate::scheduler::job_dirs::setup_script;
    use crate::testing::{hostile, printed_by, seeded};
    use crate::transport::Host;
    use crate::transport::install::Installed;
    use crate::types;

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
                form: serde_json::Value::Null,
                time_min: None,
                resources: types::Resources::default(),
                image: None,
                queue_timeout: None,
                orders: types::Orders::for_trial(types::Identity::default(), types::Listen::AnyPort, Duration::from_secs(60)),
            };
            let sbatch = Sbatch::new(JobDirs::new(host, Vec::new()).into(), options, TargetOptions::default());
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
