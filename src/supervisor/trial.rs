//! A job with no engine, which shows that a target works from submission to release.

use std::time::Duration;

use crate::backend::{Backend, Cause, JobRef, Offer, Resources, Seen, Submission, Submitted};
use crate::error::{Context, Error, Hint, Result};
use crate::link::messages::{Isolation, Orders, Report, Update, Work};
use crate::link::tls::{Identity, Keys};
use crate::link::{self, Link, PROTOCOL};
use crate::os::keeper::Terminations;
use crate::os::sockets;
use crate::spec::Options;
use crate::spec::units::{GIB, Gpus, Size};

const LENGTH: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(1);

/// The job, and the identity that can link to it.
pub(crate) fn submission(options: &Options, offer: &Offer, gpus: u32) -> Result<(Submission, Identity)> {
    let Keys { supervisor, agent } = Keys::generate()?;
    let work = Work { stall: LENGTH, isolation: Isolation::Off, ..Work::default() };
    let orders = Orders {
        protocol: PROTOCOL,
        endpoint: "doctor".into(),
        identity: agent,
        walltime: Some(LENGTH),
        linger: LENGTH,
        listen: offer.listen,
        store: Default::default(),
        store_is_scratch: false,
        work,
    };
    let resources = Resources {
        gpus: options.gpus.clone().unwrap_or(Gpus { kind: None, count: gpus }),
        cpus: Some(1),
        mem: Some(Size(GIB)),
        disk: None,
    };
    let name = format!("{}-1", super::blueprint::new_stem("doctor")?);
    Ok((Submission { name, pool: offer.pool.clone(), resources, orders }, supervisor))
}

/// Returns the agent's first report. The job is released whatever happens.
pub(crate) async fn run(
    backend: &dyn Backend,
    submission: &Submission,
    identity: &Identity,
    patience: Duration,
) -> Result<Report> {
    let mut signals = Terminations::listen()?;
    let id = match backend.submit(submission).await {
        Submitted::Accepted { id } => Some(id),
        Submitted::Refused(error) | Submitted::Unsent(error) => return Err(error),
        Submitted::Unknown(_) => None,
    };
    let job = [JobRef { name: submission.name.clone(), id }];
    let report = tokio::select! {
        report = tokio::time::timeout(patience, meet(backend, &job, identity)) => {
            report.context("the job did not start in time").hint("try when `llmjob gpus` shows some free").flatten()
        }
        _ = signals.next() => Err(Error::new("interrupted").with_hint("run it again when you can wait for a job")),
    };
    super::unattended::release(backend, &job, Duration::ZERO).await.and(report)
}

async fn meet(backend: &dyn Backend, job: &[JobRef; 1], identity: &Identity) -> Result<Report> {
    let mut pause = PAUSE / 4;
    loop {
        let greet = async {
            let Some(stream) = backend.dial(&job[0]).await? else { return Ok(None) };
            let link = Link::open(stream, identity).await?;
            let mut updates = link.watch(u64::MAX).await?;
            loop {
                if let Update::Report(report) = sockets::receive(&mut updates).await.context(link::LOST)? {
                    return Ok::<_, Error>(Some(report));
                }
            }
        };
        let trouble = match greet.await {
            Ok(Some(report)) => return Ok(report),
            outcome => outcome.err(),
        };
        match backend.observe(job).await.unwrap_or_default().pop().map(|sighting| sighting.seen) {
            Some(Seen::Stuck(error) | Seen::Ended { cause: Cause::Failed(error) | Cause::Lost(error), .. }) => {
                return Err(error);
            }
            Some(Seen::Ended { .. }) => {
                let error = trouble
                    .unwrap_or(Error::new("its address never appeared"))
                    .during("the job ended without being reached");
                return Err(error.with_hint(
                    "nodes must share a home with the login node, and allow TCP or `srun --overlap` from it",
                ));
            }
            _ => tokio::time::sleep(pause).await,
        }
        pause = (pause * 3 / 2).min(PAUSE * 10);
    }
}
