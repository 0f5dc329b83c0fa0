//! `batch`: on an endpoint of its own, which is released at the last line, or on one that is running.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::arguments::{self, Batch};
use super::serve::Attended;
use super::{Printer, run};
use crate::batch::output::{Counts, Job, Output};
use crate::batch::{self, Answer, Model, Server, input};
use crate::error::{Context, Error, Hint, Result};
use crate::gateway::{self, BACKGROUND_HEADER};
use crate::openai::Fields;
use crate::os::lock;
use crate::spec::Options;
use crate::spec::config::Home;
use crate::spec::units::Span;
use crate::supervisor::record::{Folder, Record};
use crate::supervisor::status::{Event, Status};
use crate::text::counted;

const RESUME_HINT: &str = "run the same command again, and it resumes; --for carries on across walltimes";
/// Where there is no terminal to redraw, as in a job's log.
const LINE_EVERY: Duration = Duration::from_secs(60);

pub(super) async fn batch(home: &Home, arguments: Batch, printer: &Printer) -> Result<()> {
    let Batch { input, output, mut models, endpoint, retry_failed, options } = arguments;
    let mut job = Job { input, results: output, errors: None, models: Vec::new(), retry_failed };
    let gauge = Gauge { printer, start: Mutex::default(), told_at: Instant::now().into() };
    if let Some(name) = endpoint {
        if *options != Options::default() {
            return Err(Error::usage("a running endpoint keeps its own options")
                .with_hint("leave them out, or leave out --endpoint"));
        }
        let running = Running::find(home, &name)?;
        job.models = Model::all_of(&running.first.spec);
        let mut output = resume(&job, printer)?;
        let ran = super::interruptible(batch::run(&job, &mut output, &running, |counts| gauge.show(counts))).await;
        return conclude(&job, &output, ran.map(|_| running.status().detail), printer);
    }

    if models.is_empty() {
        models = models_named_in(&job.input)?;
    }
    let is_named = options.name.is_some();
    let spec = arguments::spec(models, *options, printer).resolve(home)?;
    job.models = Model::all_of(&spec);
    let mut output = resume(&job, printer)?;
    if output.counts.done() == output.counts.total {
        return conclude(&job, &output, Ok(String::new()), printer);
    }
    let mut attended = Attended::launch(home, run::private(home, spec, is_named, Some(&job.results))?, printer).await?;
    let endpoint = attended.endpoint.clone();
    let ran = attended.until(batch::run(&job, &mut output, endpoint.gateway(), |counts| gauge.show(counts))).await;
    let ending = attended.finish().await;
    conclude(&job, &output, ran.transpose().and(ending).map(|()| endpoint.status().detail), printer)
}

/// Checks the whole input, and then whatever the output holds.
fn resume(job: &Job, printer: &Printer) -> Result<Output> {
    let total = input::validate(&job.input, |item| batch::model_of(&job.models, item).map(drop))?;
    let output = Output::resume(job, total)?;
    if output.unchecked() > 0 {
        printer.event(&Event::Warning(format!(
            "an earlier release wrote {} in {}, which cannot be checked against the input: if its lines have changed or \
             moved since, name another output file",
            counted(output.unchecked(), "result"),
            job.results.display()
        )));
    }
    if output.counts.done() > 0 {
        printer.note("resuming", format!("{} of {total} lines are done", output.counts.done()));
    }
    Ok(output)
}

/// Prints the counts, however the run went. `ending` is the endpoint's last word, which explains any lines left over.
fn conclude(job: &Job, output: &Output, ending: Result<String>, printer: &Printer) -> Result<()> {
    let Counts { total, completed, failed } = output.counts;
    let missing = total.saturating_sub(output.counts.done());
    let checked = output.finish();
    let label = if missing == 0 && checked.is_ok() { "done" } else { "so far" };
    printer.note(label, format!("{completed} answered and {failed} failed, in {}", job.results.display()));
    checked?;
    let ending = ending.map_err(|error| if error.hint().is_some() { error } else { error.with_hint(RESUME_HINT) })?;
    if missing > 0 {
        return Err(Error::new(format!("{missing} of {total} lines have no result"))
            .because(ending)
            .with_hint(RESUME_HINT));
    }
    if completed == 0 {
        return Err(Error::new("every line has failed").with_hint(format!(
            "each result's `error` in {} says why; --retry-failed asks them again",
            job.results.display()
        )));
    }
    if failed > 0 {
        printer.note("note", "each failed result's `error` says why; --retry-failed asks those lines again");
    }
    Ok(())
}

fn models_named_in(input: &Path) -> Result<Vec<String>> {
    let mut names = std::collections::BTreeSet::new();
    input::validate(input, |item| {
        names.insert(item.model().context("it names no model").hint("give a MODEL, or --endpoint NAME")?);
        Ok(())
    })?;
    Ok(names.into_iter().collect())
}

/// Progress, and an estimate from the pace since the first new result.
struct Gauge<'a> {
    printer: &'a Printer,
    start: Mutex<Option<(Instant, u64)>>,
    told_at: Mutex<Instant>,
}

impl Gauge<'_> {
    fn show(&self, counts: Counts) {
        let (now, done, mut start) = (Instant::now(), counts.done(), lock(&self.start));
        let (since, from) = start.get_or_insert((now, done));
        if done == *from {
            *since = now;
            return;
        }
        let rate = (done - *from) as f64 / (now - *since).as_secs_f64().max(0.001);
        let left = Span(Duration::from_secs((counts.total.saturating_sub(done) as f64 / rate) as u64));
        let line = format!("{done} of {}, {} failed, {rate:.1} a second, {left} left", counts.total, counts.failed);
        let mut told_at = lock(&self.told_at);
        if now - *told_at >= LINE_EVERY && !std::io::IsTerminal::is_terminal(&std::io::stderr()) {
            *told_at = now;
            self.printer.note("batch", &line);
        }
        self.printer.progress(done, counts.total, line);
    }
}

/// An endpoint that another process supervises.
struct Running {
    folder: Folder,
    first: Record,
    key: String,
    client: reqwest::Client,
    latest: Mutex<Status>,
}

impl Running {
    fn find(home: &Home, name: &str) -> Result<Self> {
        let (folder, first) = Folder::find(home, Some(name))?;
        first.check_supervised()?;
        let (key, latest) = (folder.secrets()?.api_key, first.status.clone().into());
        Ok(Self { client: super::local_client()?, folder, first, key, latest })
    }

    fn status(&self) -> Status {
        let status = self.folder.read().ok().flatten().map(|record| record.status).unwrap_or_default();
        lock(&self.latest).clone_from(&status);
        status
    }

    async fn post(&self, url: &str, body: Bytes) -> Result<Answer> {
        let model = Fields::parse(&body).ok().and_then(|fields| fields.get::<String>("model"));
        let request = self.client.post(format!("{}{url}", self.first.status.origin())).bearer_auth(&self.key);
        let request = request.header(BACKGROUND_HEADER, "1").header("content-type", "application/json").body(body);
        let response = request.send().await.context("no answer")?;
        let (status, headers) = (response.status(), response.headers().clone());
        let mut answer = Answer::new(status, &headers, response.bytes().await.context("no answer")?);
        let latest = lock(&self.latest);
        let names: Vec<_> = latest.models.iter().map(|model| model.name.clone()).collect();
        if let Some(model) = gateway::find_model(&names, model.as_deref()).ok().and_then(|at| latest.models.get(at)) {
            answer.origin.digest.clone_from(&model.digest);
            answer.origin.engine.clone_from(&model.engine);
            answer.origin.engine_version.clone_from(&model.engine_version);
            answer.origin.gpu = latest.jobs.iter().rev().find_map(|job| job.gpu.clone());
        }
        Ok(answer)
    }
}

/// Whether the gateway itself turned a request away for now, so that no engine has seen it.
fn was_turned_away(answer: &Answer) -> bool {
    let code = || serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap_or_default()["error"]["code"].take();
    matches!(answer.status.as_u16(), 429 | 503)
        && matches!(code().as_str(), Some("unavailable" | "queue_full" | "too_many_connections"))
}

impl Server for Running {
    async fn answer(&self, url: &str, body: Bytes) -> Option<Answer> {
        loop {
            match self.post(url, body.clone()).await {
                Ok(answer) if !was_turned_away(&answer) => return Some(answer),
                // Once its supervisor has gone, the port may be anyone's.
                _ if self.status().pid != self.first.status.pid => return None,
                _ => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    }

    fn digest(&self, model: &str) -> Option<String> {
        self.status().models.into_iter().find(|known| known.name == model)?.digest
    }

    fn slots(&self) -> usize {
        self.status()
            .models
            .iter()
            .map(|model| model.replicas * model.parallel.map_or(gateway::pool::ASSUMED_SLOTS, |slots| slots as usize))
            .sum()
    }
}
