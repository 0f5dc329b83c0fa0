//! `models`: the store on a target.

use std::path::PathBuf;

use llmjob::text::{clock, counted};
use llmjob::units::Size;
use llmjob::{CatalogueEntry, Client, ModelSource, Presence, Removed, Result, Site, StoredModel};

use super::arguments::{Models, ModelsVerb};
use super::describe::or_dash;
use super::{Printer, visit};

struct ModelsReport<'a> {
    printer: &'a Printer,
    is_json: bool,
}

pub(super) async fn models(client: &Client, arguments: &Models, printer: &Printer) -> Result<()> {
    let report = ModelsReport {
        printer,
        is_json: arguments.json,
    };
    let named = match &arguments.verb {
        ModelsVerb::Ls { catalogue: true } => {
            report.catalogue(&client.catalogue()?);
            return Ok(());
        }
        ModelsVerb::Pull { models } | ModelsVerb::Push { models } | ModelsVerb::Rm { models } => {
            models.as_slice()
        }
        ModelsVerb::Path { model } => model.as_slice(),
        ModelsVerb::Ls { .. } | ModelsVerb::Prune { .. } => &[],
    };
    let sources = named
        .iter()
        .map(|model| client.model_source(model))
        .collect::<Result<Vec<_>>>()?;
    let site = client.reach(&arguments.place()).await?;
    visit(&site, perform(&site, &arguments.verb, &sources, &report)).await
}

async fn perform(
    site: &Site,
    verb: &ModelsVerb,
    sources: &[ModelSource],
    report: &ModelsReport<'_>,
) -> Result<()> {
    match verb {
        ModelsVerb::Ls { .. } => {
            let models = site.models().await?;
            if models.is_empty() && !report.is_json {
                let store = site.store_path().await?;
                let note = format!(
                    "{} holds no models; `llmjob models ls --catalogue` lists some to pull",
                    store.display()
                );
                report.printer.note("note", note);
            } else {
                report.models(&models);
            }
        }
        ModelsVerb::Pull { .. } => report.paths(&site.pull(sources).await?),
        ModelsVerb::Push { .. } => report.paths(&site.push(sources).await?),
        ModelsVerb::Rm { .. } => report.removal(&site.remove(sources).await?),
        ModelsVerb::Prune { unused } => {
            report.removal(&site.prune(unused.map(|span| span.0)).await?);
        }
        ModelsVerb::Path { .. } => match sources.first() {
            Some(model) => report.paths(&[site.model_path(model).await?]),
            None => report.paths(&[site.store_path().await?]),
        },
    }
    Ok(())
}

impl ModelsReport<'_> {
    fn catalogue(&self, entries: &[CatalogueEntry]) {
        if self.is_json {
            return self.printer.json(&entries);
        }
        let row = |entry: &CatalogueEntry| {
            [
                entry.name.clone(),
                or_dash(entry.kind.as_ref()),
                or_dash(entry.size.as_ref()),
                or_dash(entry.licence.as_ref()),
                entry.source(),
            ]
        };
        self.printer.table(
            ["NAME", "KIND", "SIZE", "LICENCE", "SOURCE"],
            entries.iter().map(row),
        );
    }

    fn models(&self, models: &[StoredModel]) {
        if self.is_json {
            return self.printer.json(&models);
        }
        let row = |model: &StoredModel| {
            let mark = match model.state {
                Presence::Incomplete => " (incomplete)",
                Presence::External => " (external)",
                _ => "",
            };
            [
                format!("{}{mark}", model.name),
                Size(model.size).rounded(),
                or_dash(model.last_used.map(clock)),
                if model.used_by.is_empty() {
                    "-".into()
                } else {
                    model.used_by.join(",")
                },
                model.path.display().to_string(),
            ]
        };
        self.printer.table(
            ["MODEL", "SIZE", "LAST USED", "USED BY", "PATH"],
            models.iter().map(row),
        );
    }

    fn paths(&self, paths: &[PathBuf]) {
        if self.is_json {
            return self.printer.json(&paths);
        }
        for path in paths {
            self.printer.data(path.display());
        }
    }

    fn removal(&self, removed: &Removed) {
        if self.is_json {
            return self.printer.json(removed);
        }
        let models = counted(removed.models.len() as u64, "model");
        self.printer.note(
            "removed",
            format!("{models}, freeing {}", Size(removed.bytes).rounded()),
        );
    }
}
