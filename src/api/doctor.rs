//! Checking a target step by step.

use std::time::Duration;

use serde::Serialize;

use super::client::Client;
use super::site::{Place, Site};
use crate::engine::Engine;
use crate::engine::install::{Hardware, Lead, Need, Purpose};
use crate::error::Result;
use crate::logging;
use crate::os;
use crate::provision::{self, Provisioner};
use crate::registry::TargetCache;
use crate::scheduler::{Offer, Target};
use crate::store::Progress;
use crate::supervisor::trial::Trial;
use crate::text::counted;
use crate::types::status::Event;
use crate::types::units::{GIB, Size, Span};
use crate::types::{Report, Vendor};

/// A small repository that is open to all.
const HUB_PROBE: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
const LITTLE_ROOM: u64 = 10 * GIB;
const JOB_TIMEOUT: Duration = Duration::from_secs(600);

/// How one check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It works.
    Ok,
    /// It works, with a drawback.
    Warn,
    /// It does not work.
    Fail,
}

/// One step of a [`Checkup`]. It is meant for bug reports: it holds no key or token, and names no user.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was checked, in a word.
    pub check: &'static str,
    /// How it went.
    pub verdict: Verdict,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

/// What was found of a target.
#[derive(Debug, Default)]
pub struct Checkup {
    checks: Vec<Check>,
    /// `None` if it did not answer.
    pub(super) target: Option<Target>,
    pub(super) offer: Option<Offer>,
    pub(super) machine: Option<provision::HostFacts>,
    /// Each command that was run, and its answer.
    pub(super) log: String,
}

impl Client {
    /// Checks a target without running a job.
    ///
    /// # Errors
    ///
    /// If the place is wrong in itself. Any other fault is a failed check.
    pub async fn check(&self, place: &Place) -> Result<Checkup> {
        self.examine(place, Depth::WithoutJob).await
    }

    /// As [`check`](Self::check), and also runs a job of a minute or less. TERM, INT and HUP release that job, and from
    /// then on no longer end this process.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn check_with_job(&self, place: &Place) -> Result<Checkup> {
        self.examine(place, Depth::WithJob).await
    }

    async fn examine(&self, place: &Place, depth: Depth) -> Result<Checkup> {
        let (checkup, log) = logging::captured(self.examine_unlogged(place, depth)).await;
        Ok(Checkup { log, ..checkup? })
    }

    async fn examine_unlogged(&self, place: &Place, depth: Depth) -> Result<Checkup> {
        let mut checkup = Checkup::default();
        let site = match self.reach(place).await {
            Err(error) if error.is_usage() => return Err(error),
            site => checkup.step("login", site, |site| format!("{} answers", site.target())),
        };
        if let Some(site) = site {
            checkup.examine(&site, depth).await;
            site.close().await;
        }
        checkup.hide_users();
        Ok(checkup)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    WithoutJob,
    WithJob,
}

impl Checkup {
    /// In the order in which they were made.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    fn pass(&mut self, check: &'static str, detail: impl Into<String>) {
        self.checks.push(Check {
            check,
            verdict: Verdict::Ok,
            detail: detail.into(),
            fix: None,
        });
    }

    fn warn(&mut self, check: &'static str, detail: impl Into<String>, fix: &str) {
        self.checks.push(Check {
            check,
            verdict: Verdict::Warn,
            detail: detail.into(),
            fix: Some(fix.into()),
        });
    }

    fn fail(&mut self, check: &'static str, detail: impl Into<String>, fix: Option<&str>) {
        self.checks.push(Check {
            check,
            verdict: Verdict::Fail,
            detail: detail.into(),
            fix: fix.map(Into::into),
        });
    }

    /// Records how a step went, and gives its result if there is one.
    fn step<T>(
        &mut self,
        check: &'static str,
        outcome: Result<T>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &outcome {
            Ok(value) => self.pass(check, describe(value)),
            Err(error) => self.fail(check, format!("{error:#}"), error.hint()),
        }
        outcome.ok()
    }

    async fn examine(&mut self, site: &Site, depth: Depth) {
        let connection = &site.connection;
        self.target = Some(site.pool.target.clone());
        if let Some(agent) = connection.transport.agent() {
            self.pass("agent", format!("{agent} runs there"));
        }
        if let Some(version) = connection.scheduler.version().await {
            self.pass("version", version);
        }
        if let Ok(Some(known)) = connection.scheduler.known_site().await {
            let facts = [format!("this looks like {}", known.name)]
                .into_iter()
                .chain(known.rules);
            self.pass("site", facts.collect::<Vec<_>>().join("; "));
        }
        let offer = async {
            let offer = connection.scheduler.offer(&site.needs()?).await?;
            TargetCache::update(site.client.home(), &site.pool.target, |cache| {
                cache.form = offer.form.clone()
            })?;
            Ok(offer)
        };
        self.offer = self.step("scheduler", offer.await, describe_offer);
        let report = |progress: Progress| site.client.emit(progress.into());
        if connection.features.store.is_scratch() {
            self.warn(
                "store",
                "there is no claim, so every job downloads its models",
                "put a `claim` in the profile",
            );
        } else if let Some(store) = self.step("store", site.open_store(&report).await, |store| {
            store.target.host.store.display().to_string()
        }) {
            self.examine_store(store, connection.features.is_scheduled)
                .await;
        }
        if let Some(offer) = self.offer.clone() {
            self.examine_request(site, &offer, depth).await;
        }
    }

    async fn examine_store(&mut self, mut store: Provisioner<'_>, is_scheduled: bool) {
        let machine = store.target.host.clone();
        match machine.free_space {
            Some(free) if free >= LITTLE_ROOM => {
                self.pass(
                    "space",
                    format!(
                        "{} is free, though a quota may allow less",
                        Size(free).rounded()
                    ),
                );
            }
            Some(free) => self.warn(
                "space",
                format!("only {} is free", Size(free).rounded()),
                "choose another `store`",
            ),
            None => self.fail(
                "space",
                "the store cannot be written to",
                Some("choose another `store`"),
            ),
        }
        match async { store.find(&HUB_PROBE.parse()?).await }.await {
            Ok(found) if found.comes_through_here() => self.warn(
                "hub",
                "the target is offline, so models travel through this machine",
                "set https_proxy there, if the site has a proxy",
            ),
            found => {
                self.step("hub", found, |_| "models can be had".into());
            }
        }
        let vendor = machine
            .gpus
            .vendor
            .or(is_scheduled.then(|| machine.gpu_software.unwrap_or(Vendor::Nvidia)));
        self.step(
            "engine",
            describe_engine(&mut store, vendor).await,
            String::clone,
        );
        if !is_scheduled && machine.login_node {
            self.fail(
                "machine",
                "it is a login node",
                Some("use --on slurm or slurm:HOST"),
            );
        } else if !is_scheduled {
            self.pass("machine", counted(machine.gpus.devices.len() as u64, "GPU"));
        }
        self.machine = Some(machine);
    }

    async fn examine_request(&mut self, site: &Site, offer: &Offer, depth: Depth) {
        let features = &site.connection.features;
        let has_gpus = features.is_scheduled
            || self
                .machine
                .as_ref()
                .is_none_or(|machine| !machine.gpus.devices.is_empty());
        let trial = match Trial::new(&site.connection, &site.pool.options, offer, has_gpus.into()) {
            Ok(trial) => trial,
            Err(error) => return self.fail("request", format!("{error:#}"), error.hint()),
        };
        if features.is_scheduled {
            let accepted = site.connection.scheduler.try_out(&trial.submission).await;
            if self
                .step("request", accepted, |_| {
                    "the account, the partition and the GPU flag are accepted".into()
                })
                .is_none()
            {
                return;
            }
        }
        if depth == Depth::WithJob {
            site.client.emit(Event::Note(
                "running a job of a minute or less; it may have to queue".into(),
            ));
            let ran = trial.run(JOB_TIMEOUT).await;
            if let Some(report) = self.step("job", ran, |report| {
                format!("it ran on {}, and its link works", report.node)
            }) {
                self.examine_report(&report, has_gpus, features.runs_images);
            }
        }
    }

    fn examine_report(&mut self, report: &Report, has_gpus: bool, is_in_container: bool) {
        match report.gpus.first() {
            Some(gpu) => self.pass("gpu", &gpu.name),
            None if has_gpus => {
                self.fail(
                    "gpu",
                    "the job found no GPU driver",
                    Some("check the partition, `gpu-flag` or `runtime-class`"),
                );
            }
            None => {}
        }
        if report.can_isolate || is_in_container {
            self.pass("isolation", "engines get a private network");
        } else {
            self.warn(
                "isolation",
                "the node allows no private network",
                "use llama.cpp or vLLM, which can listen on a socket",
            );
        }
    }

    pub(super) fn without_users(&self, text: &str) -> String {
        let far_user = self
            .machine
            .as_ref()
            .and_then(|machine| machine.user.clone());
        // A shorter name would match all over the place.
        let users = far_user
            .into_iter()
            .chain(os::var("USER"))
            .filter(|user| user.len() > 2);
        users.fold(text.into(), |text, user| text.replace(&user, "USER"))
    }

    fn hide_users(&mut self) {
        let hidden = |check: &Check| Check {
            detail: self.without_users(&check.detail),
            fix: check.fix.as_ref().map(|fix| self.without_users(fix)),
            ..*check
        };
        self.checks = self.checks.iter().map(hidden).collect();
    }
}

fn describe_offer(offer: &Offer) -> String {
    let limit = offer
        .longest_time
        .map(|limit| format!("up to {}", Span(limit)));
    let facts: Vec<_> = [offer.partition.clone(), offer.gpu_name.clone(), limit]
        .into_iter()
        .flatten()
        .chain(offer.notes.iter().cloned())
        .collect();
    if facts.is_empty() {
        "it sets no limits".into()
    } else {
        facts.join(", ")
    }
}

async fn describe_engine(store: &mut Provisioner<'_>, vendor: Option<Vendor>) -> Result<String> {
    let hardware = Hardware {
        vendor,
        compatibility: store.target.host.gpus.compatibility(),
    };
    let need = Need {
        engines: Engine::usual(),
        hardware,
        purpose: Purpose::Serve(None),
        may_install: store.may_install,
    };
    Ok(match store.leads(&need).await?.first() {
        Some(Lead::Present(program)) => program.path.display().to_string(),
        Some(Lead::Installable(build)) => format!(
            "none yet; {} will be installed from {}",
            build.label(),
            build.origin()
        ),
        None => "none".into(),
    })
}
