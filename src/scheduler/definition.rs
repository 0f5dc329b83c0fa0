//! What each scheduler's folder provides.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::job::{Observation, Submission, Submitted};
use super::offer::{Features, Needs, Offer, Supply};
use super::options::PoolOptions;
use super::sites::KnownSite;
use crate::error::Result;
use crate::transport::{Prompter, Transport};
use crate::types::JobRef;
use crate::types::options::{Group, Options};

/// What is known of a scheduler before any target is reached.
#[async_trait]
pub(crate) trait SchedulerDefinition: Sync {
    /// What `--on` takes to mean it as this machine has it.
    fn word(&self) -> &'static str;

    /// What comes before the colon where an address is given.
    fn prefix(&self) -> &'static str {
        self.word()
    }

    /// Whether an address is a host for ssh.
    fn is_reached_by_ssh(&self) -> bool {
        true
    }

    /// The options that are its own.
    fn options(&self) -> Option<Group> {
        None
    }

    /// The keys that mean nothing to it, beside other schedulers' own.
    fn ignored_keys(&self, options: &PoolOptions) -> Vec<&'static str>;

    /// Refuses an option of its own that cannot safely be ignored on `other`, a target of another scheduler.
    fn check_options_elsewhere(&self, _options: &PoolOptions, _other: &str) -> Result<()> {
        Ok(())
    }

    /// Whether it is meant when no target is named. It may fill in options from the environment.
    fn is_ambient(&self, _options: &mut Options) -> bool {
        false
    }

    /// The keys that a first profile should show.
    fn profile_keys(&self) -> &'static [ProfileKey];

    /// Does any part of a login that needs the user's terminal, which a background process does not have.
    async fn log_in_before_detaching(&self, _address: Option<&str>) -> Result<()> {
        Ok(())
    }

    async fn connect(
        &self,
        address: Option<&str>,
        options: &PoolOptions,
        prompter: Prompter,
    ) -> Result<Connection>;
}

/// A line of the profile that `llmjob init` writes.
pub(crate) struct ProfileKey {
    pub key: &'static str,
    /// In TOML.
    pub example: &'static str,
    pub comment: &'static str,
    /// Whether its value is the partition of an [`Offer`].
    pub is_partition: bool,
}

/// A target that has been reached.
#[derive(Clone)]
pub(crate) struct Connection {
    pub features: Features,
    pub scheduler: Arc<dyn Scheduler>,
    pub transport: Arc<dyn Transport>,
}

#[async_trait]
pub(crate) trait Scheduler: Send + Sync {
    async fn known_site(&self) -> Result<Option<KnownSite>> {
        Ok(None)
    }

    /// Its name and version, for a report.
    async fn version(&self) -> Option<String> {
        None
    }

    /// The terms on which it would run jobs with these needs.
    async fn offer(&self, needs: &Needs) -> Result<Offer>;

    /// The GPUs that the user could ask for. `None` if they are simply the machine's own.
    async fn supply(&self, needs: &Needs) -> Result<Option<Vec<Supply>>>;

    /// The script or manifest that would be submitted, without its secrets.
    fn describe(&self, submission: &Submission) -> String;

    /// Asks whether a job would be accepted, without submitting it. Returns the expected start, if that is told.
    async fn try_out(&self, _submission: &Submission) -> Result<Option<Timestamp>> {
        Ok(None)
    }

    async fn submit(&self, submission: &Submission) -> Submitted;

    /// One observation for each job, in order, from as few queries as can be.
    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>>;

    /// May be repeated, and may follow a submission that never happened or is still under way.
    async fn cancel(&self, job: &JobRef) -> Result<()>;

    /// Lowers a job's time limit. Only a scheduler whose observations have a grant is asked to.
    async fn limit(&self, _job: &JobRef, _walltime: Duration) -> Result<()> {
        Ok(())
    }

    /// Removes what a job that has ended leaves behind, and returns the end of its output.
    async fn clean_up(&self, job: &JobRef) -> Result<String>;

    /// This user's jobs of llmjob's that are queued or running, whoever submitted them.
    async fn list(&self) -> Result<Vec<JobRef>>;
}
