//! `stop`. It depends on nothing but reaching the scheduler: any of our files may be damaged, and the disk full.

use super::Printer;
use super::arguments::{Reached, Stop};
use crate::backend;
use crate::error::{Context, Error, Result};
use crate::spec::config::{Config, Home};
use crate::spec::{self, Options, Target, slug};
use crate::supervisor::record::Folder;
use crate::supervisor::status::Event;
use crate::supervisor::stopping::Stopping;
use crate::supervisor::{blueprint, unattended};

pub(super) async fn stop(home: &Home, arguments: &Stop, printer: &Printer) -> Result<()> {
    let name = arguments.endpoint.name.as_deref();
    let place = match &arguments.place.on {
        Some(_) if name.is_none() && !arguments.all => {
            return Err(Error::usage("which endpoint?").with_hint("give its name, or --all"));
        }
        Some(on) => Some(locate(home, on, arguments, printer)?),
        None => None,
    };
    let folders =
        if arguments.all || place.is_some() { Folder::every(home) } else { vec![Folder::choose(home, name)?] };
    let named = folders.into_iter().filter(|folder| name.is_none_or(|name| folder.name() == name));
    let mut endpoints: Vec<_> = named.filter_map(Stopping::of).collect();
    if let Some((target, _)) = &place {
        endpoints.retain(|endpoint| endpoint.target().is_none_or(|own| own == target));
    }
    let mut found_any = !endpoints.is_empty();

    // All are asked first, so that they wind down together.
    endpoints.iter_mut().for_each(Stopping::ask_supervisor);
    let mut outcome = Ok(());
    let mut lost = Vec::new();
    for mut endpoint in endpoints {
        super::interruptible(endpoint.wait_for_supervisor()).await?;
        if endpoint.target().is_none() {
            lost.push(endpoint);
            continue;
        }
        let released = super::interruptible(endpoint.release(printer.prompter(), &|event| printer.event(&event))).await;
        outcome = outcome.and(report(&endpoint, released, printer));
    }

    let mut released = Vec::new();
    if let Some((target, options)) = &place {
        released = release_strays(home, target, options, name, printer).await?;
        found_any |= !released.is_empty();
    }
    for endpoint in lost {
        // Its jobs may be on another target, unless they were found here or the user has said that they would be.
        let closed = match &place {
            Some((target, _)) if name.is_some() || released.contains(&slug(&endpoint.name(), "")) => {
                endpoint.close_as_on(target, &|event| printer.event(&event));
                Ok(())
            }
            _ => Err(endpoint.target_is_lost()),
        };
        outcome = outcome.and(report(&endpoint, closed, printer));
    }
    if !found_any {
        printer.note("note", "nothing was running; `--on TARGET` also finds jobs that this machine has no record of");
    }
    outcome
}

fn report(endpoint: &Stopping, outcome: Result<()>, printer: &Printer) -> Result<()> {
    outcome.context(format!("cannot stop {}", endpoint.name()))?;
    printer.note("stopped", endpoint.name());
    Ok(())
}

/// A target that is written out needs no configuration.
fn locate(home: &Home, on: &str, arguments: &Stop, printer: &Printer) -> Result<(Target, Options)> {
    let config = match Config::load(home) {
        Ok(config) => config,
        Err(error) if on.parse::<Target>().is_ok_and(|target| target.to_string() == on) => {
            printer.event(&Event::Warning(format!("{error:#}")));
            Config::default()
        }
        Err(error) => return Err(error),
    };
    let flags = Options { on: Some(on.into()), namespace: arguments.place.namespace.clone(), ..Options::default() };
    spec::locate(&config, &flags)
}

/// Releases the jobs that no readable record accounts for, and returns the endpoints that their names tell of.
async fn release_strays(
    home: &Home,
    target: &Target,
    options: &Options,
    name: Option<&str>,
    printer: &Printer,
) -> Result<Vec<String>> {
    let options = options.for_reaching();
    let backend = backend::connect(target, &options, printer.prompter()).await?;
    let reached = Reached { target: target.clone(), options, backend };
    let release = async {
        let mut strays = unattended::strays(home, &*reached.backend).await?;
        strays.retain(|job| name.is_none_or(|name| blueprint::endpoint_of(&job.name) == Some(&slug(name, ""))));
        unattended::release(&*reached.backend, &strays, reached.options.poll()).await?;
        Ok(strays)
    };
    let mut endpoints = Vec::new();
    for job in reached.visit(release).await? {
        printer.note("stopped", format!("job {} ({})", job.id.unwrap_or_default(), job.name));
        endpoints.extend(blueprint::endpoint_of(&job.name).map(String::from));
    }
    Ok(endpoints)
}
