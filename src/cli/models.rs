//! `models`: the store on a target.

use std::path::PathBuf;

use super::Printer;
use super::arguments::{Models, ModelsVerb, Reached};
use crate::errand::Errand;
use crate::errand::provision::Provisioner;
use crate::error::{Context, Error, Hint, Result};
use crate::spec::config::{Config, Home};
use crate::spec::units::Size;
use crate::spec::{Model, Options};
use crate::store::upkeep::{Claim, Listing, Presence, Removed};
use crate::store::{Catalogue, Progress, Reference, Stored};
use crate::supervisor::prepare;
use crate::supervisor::record::{Folder, Record};
use crate::text::{clock, counted};

struct Visit<'a> {
    home: &'a Home,
    reached: &'a Reached,
    catalogue: &'a Catalogue,
    site: Provisioner<'a>,
    json: bool,
    printer: &'a Printer,
}

pub(super) async fn models(home: &Home, arguments: Models, printer: &Printer) -> Result<()> {
    let Models { verb, place, store, claim, image, no_install, json } = arguments;
    let catalogue = Catalogue::load(home, &Config::load(home)?)?;
    let named = match &verb {
        ModelsVerb::Ls { catalogue: true } => {
            list_catalogue(&catalogue, json, printer);
            return Ok(());
        }
        ModelsVerb::Pull { models } | ModelsVerb::Push { models } | ModelsVerb::Rm { models } => models.as_slice(),
        ModelsVerb::Path { model } => model.as_slice(),
        ModelsVerb::Ls { .. } | ModelsVerb::Prune { .. } => &[],
    };
    let parse = |text: &String| Model::parse(text, &catalogue, &Options::default()).map(|model| model.reference);
    let references: Vec<_> = named.iter().map(parse).filter_map(Result::transpose).collect::<Result<_>>()?;
    let reached = place.reach(home, Options { store, claim, image, no_install, ..Options::default() }, printer).await?;
    let report = |progress: Progress| printer.event(&progress.into());
    let work = async {
        let site = prepare::provisioner(home, &reached.target, &reached.options, &*reached.backend, &report).await?;
        Visit { home, reached: &reached, catalogue: &catalogue, site, json, printer }.perform(&verb, &references).await
    };
    reached.visit(work).await
}

fn list_catalogue(catalogue: &Catalogue, json: bool, printer: &Printer) {
    let entries: Vec<_> = catalogue
        .entries
        .iter()
        .filter(|entry| catalogue.find(&entry.name).is_some_and(|found| std::ptr::eq(found, *entry)))
        .collect();
    if json {
        return printer.json(&entries);
    }
    let fact = |fact: &Option<String>| fact.clone().unwrap_or("-".into());
    let rows = entries.iter().map(|entry| {
        [entry.name.clone(), fact(&entry.kind), fact(&entry.size), fact(&entry.licence), entry.source.to_string()]
    });
    printer.table(["NAME", "KIND", "SIZE", "LICENCE", "SOURCE"], rows);
}

impl Visit<'_> {
    async fn perform(mut self, verb: &ModelsVerb, references: &[Reference]) -> Result<()> {
        let mut paths = Vec::new();
        match verb {
            ModelsVerb::Ls { .. } => return self.list().await,
            ModelsVerb::Prune { unused } => {
                let removed = self.site.ask(Errand::Prune(unused.map(|span| span.0), self.claims())).await?;
                self.report_removal(&removed);
                return Ok(());
            }
            ModelsVerb::Rm { .. } => {
                let mut all = Removed::default();
                for reference in references {
                    let removed: Removed = self.site.ask(Errand::Remove(reference.clone(), self.claims())).await?;
                    all = Removed { bytes: all.bytes + removed.bytes, models: [all.models, removed.models].concat() };
                }
                self.report_removal(&all);
                return Ok(());
            }
            ModelsVerb::Path { model: None } => paths.push(self.site.target.site.store.clone()),
            ModelsVerb::Path { .. } | ModelsVerb::Pull { .. } | ModelsVerb::Push { .. } => {
                for reference in references {
                    paths.push(self.path_of(verb, reference).await?);
                }
            }
        }
        if self.json {
            self.printer.json(&paths);
        } else {
            paths.iter().for_each(|path| self.printer.data(path.display()));
        }
        Ok(())
    }

    async fn path_of(&mut self, verb: &ModelsVerb, reference: &Reference) -> Result<PathBuf> {
        let found = match verb {
            ModelsVerb::Pull { .. } => self.site.find(reference).await?,
            ModelsVerb::Push { .. } => {
                let local = Error::usage("push copies to another machine")
                    .with_hint("add --on TARGET; a file here is served where it is");
                self.site.find_here(reference, local).await?
            }
            _ => {
                let stored: Option<Stored> = self.site.ask(Errand::Locate(reference.clone())).await?;
                return stored
                    .map(|stored| stored.path())
                    .context(format!("{reference} is not on {}", self.reached.target))
                    .hint("get it with `llmjob models pull`");
            }
        };
        prepare::remember_store(self.home, &self.reached.target, &self.site)?;
        Ok(self.site.obtain(reference, found).await?.path())
    }

    /// The models of this machine's endpoints that may use the store. One target can go by several names.
    fn claims(&self) -> Vec<Claim> {
        let shares_store = |record: &Record| {
            let has_path = record.plan.as_ref().is_some_and(|plan| plan.blueprint.store == self.site.target.site.store);
            record.spec.target == self.reached.target
                || (has_path && record.spec.options.claim == self.reached.options.claim)
        };
        let records = Folder::all(self.home).into_iter().map(|(_, record)| record);
        records
            .filter(|record| !record.has_ended() && shares_store(record))
            .flat_map(|record| Claim::all_of(&record.spec))
            .collect()
    }

    fn report_removal(&self, removed: &Removed) {
        if self.json {
            return self.printer.json(removed);
        }
        self.printer.note(
            "removed",
            format!("{}, freeing {}", counted(removed.models.len() as u64, "model"), Size(removed.bytes).rounded()),
        );
    }

    async fn list(&mut self) -> Result<()> {
        let listings: Vec<Listing> = self.site.ask(Errand::List(self.claims())).await?;
        let name = |listing: &Listing| {
            let entry = self.catalogue.entries.iter().rfind(|entry| entry.source == listing.reference);
            entry.map_or(listing.reference.to_string(), |entry| entry.name.clone())
        };
        if self.json {
            let named = |listing: &Listing| {
                let mut entry = serde_json::json!(listing);
                entry["name"] = name(listing).into();
                entry
            };
            self.printer.json(&listings.iter().map(named).collect::<Vec<_>>());
        } else if listings.is_empty() {
            self.printer.note(
                "note",
                format!(
                    "{} holds no models; `llmjob models ls --catalogue` lists some to pull",
                    self.site.target.site.store.display()
                ),
            );
        } else {
            let row = |listing: &Listing| {
                let mark = match listing.state {
                    Presence::Stored => "",
                    Presence::Incomplete => " (incomplete)",
                    Presence::External => " (external)",
                };
                let used_by = if listing.used_by.is_empty() { "-".into() } else { listing.used_by.join(",") };
                [
                    name(listing) + mark,
                    Size(listing.size).rounded(),
                    listing.last_used.map_or("-".into(), clock),
                    used_by,
                    listing.path.display().to_string(),
                ]
            };
            self.printer.table(["MODEL", "SIZE", "LAST USED", "USED BY", "PATH"], listings.iter().map(row));
        }
        Ok(())
    }
}
