//! An endpoint's layout together with its planner: all that it takes to describe and submit its jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::planner::{Job, Planner};
use crate::config::DesiredState;
use crate::os::clock::Reading;
use crate::registry::layout::Layout;
use crate::registry::{JobAddress, saved};
use crate::scheduler::Submission;
use crate::supervisor::submission::JobRequest;
use crate::types::{Identity, JobId, JobRef};

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub layout: Layout,
    pub planner: Planner,
    /// For each job, how many lines of its log have been copied here.
    pub logged: BTreeMap<JobId, u64>,
}

impl Plan {
    fn from_saved(saved: saved::Plan) -> Self {
        Self {
            layout: saved.layout,
            planner: saved.planner.into(),
            logged: saved.logged,
        }
    }

    /// Carries on from where another process left it.
    pub fn resume(saved: saved::Plan) -> Self {
        let mut plan = Self::from_saved(saved);
        plan.planner.resume(Reading::now());
        plan
    }

    pub fn to_saved(&self) -> saved::Plan {
        saved::Plan {
            layout: self.layout.clone(),
            planner: (&self.planner).into(),
            logged: self.logged.clone(),
        }
    }

    pub fn address_of(&self, job: &Job) -> JobAddress {
        JobAddress {
            id: job.id,
            pool: job.pool,
            job: JobRef {
                name: self.layout.job_name(job.id),
                id: job.scheduler_id.clone(),
            },
        }
    }

    pub fn time_min(&self, desired: &DesiredState) -> Option<Duration> {
        let load_time = self
            .planner
            .load_time()
            .unwrap_or(self.layout.likely_load_time());
        desired
            .lifetime()
            .time_min(self.planner.policy().renews, load_time)
    }

    /// `None` if the job's chain is no longer wanted.
    pub fn submission(
        &self,
        desired: &DesiredState,
        identity: &Identity,
        job: &Job,
    ) -> Option<Submission> {
        let request = JobRequest {
            id: job.id,
            chain: job.chain,
            resources: job.resources.clone(),
            walltime: job.walltime,
            time_min: self.time_min(desired),
            queue_timeout: self.planner.policy().queue_timeout,
        };
        self.layout.submission(desired, identity, request)
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use serde_json::Value;

    use super::*;
    use crate::os::files;

    fn fixture(path: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures")
            .join(path)
    }

    /// As a supervisor would save it again.
    fn rewritten(path: &Path) -> Value {
        let mut record = saved::read(path).unwrap().unwrap();
        record.plan = record.plan.map(|plan| Plan::from_saved(plan).to_saved());
        serde_json::to_value(record).unwrap()
    }

    #[test]
    fn version_2_is_written_as_it_was_read() {
        let path = fixture("state-v2.json");
        assert_eq!(Some(rewritten(&path)), files::read_json(&path).unwrap());
    }

    #[test]
    fn version_1_keeps_its_port_its_job_and_its_agents_protocol() {
        let path = fixture("released/home/endpoints/live/state.json");
        let before: Value = files::read_json(&path).unwrap().unwrap();
        let after = rewritten(&path);
        assert_eq!(
            (&after["version"], &after["port"]),
            (&2.into(), &before["port"])
        );
        let job = &after["plan"]["planner"]["jobs"][0];
        assert_eq!(job["scheduler_id"], before["status"]["jobs"][0]["id"]);
        assert_eq!(job["protocol"], 1);

        let migrated = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&migrated, after.to_string()).unwrap();
        assert_eq!(rewritten(migrated.path()), after);
    }
}
