//! Finding the partition for a job, and the form in which the site accepts it.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::candidates::{Circumstances, PartitionCandidate};
use super::commands::{query, words};
use super::form::{FormPart, SbatchForm};
use super::partitions::{Partition, fields_of};
use super::request::{self, SbatchRequest, TestAnswer};
use super::trials::Trials;
use crate::error::{Error, Result};
use crate::scheduler::job_dirs::JobDirs;

/// How many partitions are asked whether they would start sooner than the best.
const MAX_RIVALS: usize = 4;
const MAX_MESSAGES: usize = 3;
const MAX_RESERVATIONS: usize = 3;
/// Between a job's end and a reservation. It also leaves the user time to type.
const RESERVATION_MARGIN: Duration = Duration::from_secs(5 * 60);

pub(super) struct FormSearch<'a> {
    folders: &'a JobDirs,
    at: Circumstances<'a>,
    trials: Trials<'a>,
}

#[derive(Clone)]
pub(super) struct ChosenForm {
    pub candidate: PartitionCandidate,
    pub form: SbatchForm,
    /// How long the job would wait, if that was told.
    pub wait: Option<Duration>,
    /// The partition that the site puts it in, if that is none of those that it names.
    pub moved_to: Option<String>,
}

pub(super) struct SearchFindings {
    pub choice: ChosenForm,
    /// Whether the site refused a plainer request on the way.
    pub was_refused: bool,
    /// The partition that ranked first, if the job would start later there.
    pub slower_partition: Option<String>,
    /// A walltime with which the job would start at once, if it otherwise waits for a reservation to pass.
    pub quicker_time: Option<Duration>,
}

impl ChosenForm {
    pub fn untried(candidate: PartitionCandidate, form: &SbatchForm) -> Self {
        Self {
            form: form.aimed_at(&candidate),
            candidate,
            wait: None,
            moved_to: None,
        }
    }

    fn minutes(&self) -> u64 {
        self.wait.map_or(u64::MAX, |wait| wait.as_secs() / 60)
    }
}

/// Whether a job that names partitions has landed in none of them, as a site's plugin can make it.
fn is_moved(candidate: &PartitionCandidate, form: &SbatchForm, landed_in: &str) -> bool {
    let asked = &candidate.partition.name;
    let is_asked = |name| asked.split(',').any(|one| one == name);
    form.sends(FormPart::Partition) && !asked.is_empty() && !landed_in.split(',').any(is_asked)
}

impl<'a> FormSearch<'a> {
    pub fn new(folders: &'a JobDirs, at: Circumstances<'a>) -> Self {
        Self {
            folders,
            at,
            trials: Trials::new(folders),
        }
    }

    /// `earlier` is the form that the site is known or said to accept.
    pub async fn run(mut self, earlier: Option<SbatchForm>) -> Result<SearchFindings> {
        let mut candidates = self.at.candidates()?;
        let best = candidates[0].clone();
        let earlier = earlier.map(|form| self.at.adapted(form, &best));
        if !self.at.can_serve(&best) {
            // No form can help. The trial of the job itself gives the site's own words.
            return Ok(SearchFindings {
                choice: ChosenForm::untried(best, &earlier.unwrap_or_default()),
                was_refused: false,
                slower_partition: None,
                quicker_time: None,
            });
        }
        let is_default = best.partition.is_default && self.at.named_partition().is_none();
        let is_dearer = |other: &mut PartitionCandidate| {
            other.rate > best.rate && self.at.named_partition().is_none()
        };
        let dearer: Vec<_> = candidates.extract_if(.., is_dearer).collect();

        let mut choice = match self.try_usual_forms(&best, earlier).await? {
            Some(choice) => choice,
            None => {
                let found = self
                    .try_other_forms(&self.at.also_singly(&candidates))
                    .await?;
                found.ok_or_else(|| self.refusal(dearer.first()))?
            }
        };
        let first = choice.candidate.partition.name.clone();
        if !is_default && choice.form.sends(FormPart::Partition) {
            choice = self.soonest(choice, &candidates).await?;
        }
        let quicker_time = self.quicker_time(&choice).await?;
        self.trials.pause().await;
        Ok(SearchFindings {
            slower_partition: Some(first).filter(|name| *name != choice.candidate.partition.name),
            choice,
            was_refused: !self.trials.refusals.is_empty(),
            quicker_time,
        })
    }

    async fn try_usual_forms(
        &mut self,
        best: &PartitionCandidate,
        earlier: Option<SbatchForm>,
    ) -> Result<Option<ChosenForm>> {
        let usual = self.at.usual_form(best);
        // A site that picks the partition itself knows best. One that merely takes its default has shown nothing.
        let unrouted = usual.without(FormPart::Partition);
        let first = earlier.or(self.at.may_omit(FormPart::Partition).then_some(unrouted));
        let accepted = match &first {
            Some(form) => self.attempt(best, form).await?,
            None => None,
        };
        if let Some(choice) = accepted {
            let is_routed = !choice.candidate.partition.is_default;
            if choice.form.sends(FormPart::Partition)
                || is_routed
                || !best.partition.name.contains(',')
            {
                return Ok(Some(choice));
            }
            let listed = self
                .attempt(best, &choice.form.with(FormPart::Partition))
                .await?;
            return Ok(listed.or(Some(choice)));
        }
        let named = first.map(|form| form.with(FormPart::Partition));
        for form in named.into_iter().chain([usual.clone()]) {
            if let Some(choice) = self.attempt(best, &form).await? {
                return Ok(Some(choice));
            }
        }
        Ok(None)
    }

    async fn try_other_forms(
        &mut self,
        candidates: &[PartitionCandidate],
    ) -> Result<Option<ChosenForm>> {
        for (position, form) in self.at.other_forms(candidates) {
            let candidate = &candidates[position];
            if let Some(choice) = self.attempt(candidate, &form).await? {
                return self.plainest(candidate, choice).await.map(Some);
            }
        }
        Ok(None)
    }

    /// Takes back whatever the site did not mind after all.
    async fn plainest(
        &mut self,
        candidate: &PartitionCandidate,
        mut choice: ChosenForm,
    ) -> Result<ChosenForm> {
        let mut optional = choice.form.omits.clone();
        optional.remove(&FormPart::Partition);
        let whole = optional
            .iter()
            .fold(choice.form.clone(), |form, part| form.with(*part));
        if let Some(plain) = self.attempt(candidate, &whole.without_additions()).await? {
            return Ok(plain);
        }
        for part in optional {
            let fuller = self.attempt(candidate, &choice.form.with(part)).await?;
            choice = fuller.unwrap_or(choice);
        }
        let plainer = self
            .attempt(candidate, &choice.form.without_additions())
            .await?;
        Ok(plainer.unwrap_or(choice))
    }

    /// Of the partitions that cost no more, the one where the job starts first.
    async fn soonest(
        &mut self,
        mut choice: ChosenForm,
        candidates: &[PartitionCandidate],
    ) -> Result<ChosenForm> {
        let own = choice.candidate.clone();
        let is_auto = self.at.named_partition().is_some();
        let is_rival = |other: &&PartitionCandidate| {
            other.gpus.fits
                && (is_auto || other.rate <= own.rate)
                && (!other.is_preemptible || own.is_preemptible || self.at.needs.renews)
        };
        let rivals: Vec<_> = candidates
            .iter()
            .filter(is_rival)
            .skip(1)
            .take(MAX_RIVALS)
            .collect();
        for rival in rivals {
            if choice.minutes() == 0 {
                break;
            }
            let other = self.attempt(rival, &choice.form).await?;
            choice = other
                .filter(|other| other.minutes() < choice.minutes())
                .unwrap_or(choice);
        }
        Ok(choice)
    }

    async fn ask(
        &mut self,
        form: &SbatchForm,
        request: &SbatchRequest<'_>,
    ) -> Result<Option<TestAnswer>> {
        self.trials
            .ask(request::arguments(self.at.options, form, request))
            .await
    }

    /// `None` if the site refuses it, or would put it where it must not go.
    async fn attempt(
        &mut self,
        candidate: &PartitionCandidate,
        form: &SbatchForm,
    ) -> Result<Option<ChosenForm>> {
        let mut choice = ChosenForm::untried(candidate.clone(), form);
        let answer = self
            .ask(&choice.form, &self.at.request(candidate, form))
            .await?;
        let landed_in = match answer {
            Some(TestAnswer::Accepted { start, partition }) => {
                choice.wait = start.map(|start| {
                    start
                        .duration_since(Timestamp::now())
                        .try_into()
                        .unwrap_or_default()
                });
                partition
            }
            Some(TestAnswer::NoNode(_)) if !candidate.is_in_service() => None,
            Some(TestAnswer::Unclear) => None,
            Some(TestAnswer::NoNode(_) | TestAnswer::Refused(_)) | None => return Ok(None),
        };
        choice.moved_to = landed_in
            .clone()
            .filter(|landed_in| is_moved(candidate, form, landed_in));
        if let Some(other) = &choice.moved_to
            && self.is_barred(&self.at.survey.partition(other))
        {
            let moved = format!("it would move the job to {other}, where jobs may not be renewed");
            self.trials.note_refusal(&moved);
            return Ok(None);
        }
        let name = match landed_in {
            _ if form.sends(FormPart::Partition) && form.sends(FormPart::PartitionList) => {
                return Ok(Some(choice));
            }
            _ if form.sends(FormPart::Partition) => {
                request::first_of(&candidate.partition.name).to_owned()
            }
            Some(name) => name,
            None => return Ok(None),
        };
        choice.candidate = self.at.candidate(self.at.survey.partition(&name));
        let partition = &choice.candidate.partition;
        let is_barred = self.is_barred(partition);
        let is_unfit =
            !choice.candidate.has_room || (candidate.gpus.fits && !choice.candidate.gpus.fits);
        let is_too_short = partition.is_default && !self.at.allows_walltime(partition, form);
        Ok(
            (form.sends(FormPart::Partition) || !(is_barred || is_unfit || is_too_short))
                .then_some(choice),
        )
    }

    fn is_barred(&self, partition: &Partition) -> bool {
        self.at.needs.renews && self.at.survey.is_for_trials(partition)
    }

    async fn quicker_time(&mut self, choice: &ChosenForm) -> Result<Option<Duration>> {
        let mut request = self.at.request(&choice.candidate, &choice.form);
        if choice.wait.is_none_or(|wait| wait < RESERVATION_MARGIN) {
            return Ok(None);
        }
        let reservations = query(
            &self.folders.host,
            words(["scontrol", "--oneliner", "show", "reservation"]),
        )
        .await;
        let time_until = |line| {
            let start =
                Timestamp::from_second(fields_of(line).get("StartTime")?.parse().ok()?).ok()?;
            Duration::try_from(start.duration_since(Timestamp::now()))
                .ok()?
                .checked_sub(RESERVATION_MARGIN)
        };
        let gaps: BTreeSet<_> = reservations
            .unwrap_or_default()
            .lines()
            .filter_map(time_until)
            .map(|gap| Duration::from_secs(gap.as_secs() / 300 * 300))
            .collect();
        // With a least time that fits, Slurm shortens the job by itself.
        let least = request
            .time_min
            .take()
            .filter(|_| choice.form.sends(FormPart::TimeMin));
        let asked = least.or(request.walltime);
        let helps = |gap: &Duration| !gap.is_zero() && Some(*gap) < asked;
        // A reservation that comes sooner may hold other nodes.
        for gap in gaps.into_iter().rev().filter(helps).take(MAX_RESERVATIONS) {
            request.walltime = Some(gap);
            if let Some(TestAnswer::Accepted {
                start: Some(start), ..
            }) = self.ask(&choice.form, &request).await?
                && start.duration_since(Timestamp::now()).as_mins() < 1
            {
                return Ok(Some(gap));
            }
        }
        Ok(None)
    }

    fn refusal(&self, dearer: Option<&PartitionCandidate>) -> Error {
        let of_partition = dearer.map_or(String::new(), |dearer| {
            format!(
                "name --partition {}, which costs more; or ",
                dearer.partition.name
            )
        });
        let messages = &self.trials.refusals;
        let accounts = self.at.survey.accounts.names();
        let of_account = match (self.at.account(), &accounts[..]) {
            (Some(_), _) | (_, [_]) => String::new(),
            (None, []) => "give an --account that you may charge; or ".into(),
            (None, several) => format!("give an --account, one of {}; or ", several.join(", ")),
        };
        let of_arguments = match &self.at.options.sbatch_arg[..] {
            [] => String::new(),
            own => format!(
                "check your --sbatch-arg, which every form had ({}); or ",
                own.join(" ")
            ),
        };
        Error::new(format!(
            "Slurm did not accept the job, in any of {} forms",
            self.trials.count()
        ))
        .because(messages[..messages.len().min(MAX_MESSAGES)].join("\n"))
        .with_hint(format!(
            "{of_arguments}{of_account}{of_partition}{}",
            request::FORM_TO_FILL_IN
        ))
    }
}
