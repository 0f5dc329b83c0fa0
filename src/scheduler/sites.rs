//! Known sites: what cannot be discovered about one, from the built-in file and those that a lab or its administrator adds.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Kind, Result};
use crate::os::files;
use crate::types::options::TargetOptions;
use crate::types::units::{Pair, Size, Span};
use crate::types::{self, Vendor};

const VERSION: u32 = 1;
const BUILT_IN: &str = include_str!("../../sites/sites.toml");

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Sites {
    #[serde(rename = "version")]
    _version: u64,
    /// Later entries win.
    #[serde(rename = "site")]
    entries: Vec<KnownSite>,
}

/// It holds only facts about the site. What a user must consent to stands in their own profile.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) struct KnownSite {
    pub name: String,
    pub source: String,
    /// Whether llmjob has been run there with this entry.
    #[serde(default)]
    pub was_run: bool,
    /// Any one of them tells the site.
    signs: Vec<Signs>,
    /// It may hold `{account}` and `{user}`.
    pub store: Option<String>,
    #[serde(default)]
    pub rules: Vec<String>,
    /// On its login nodes.
    #[serde(default)]
    pub forbids_lasting_processes: bool,
    #[serde(default)]
    pub(super) trial_partitions: Vec<String>,
    /// The form of request to try first, in its scheduler's terms.
    pub(super) request: Option<Value>,
    gpu_vendor: Option<Vendor>,
    gpu_memory: Option<Size>,
    gpu_driver: Option<u32>,
    node_gpus: Option<u32>,
    charge: Option<f64>,
    #[serde(default)]
    charges: BTreeMap<String, f64>,
    poll: Option<Span>,
}

/// What a target shows of itself. In an entry each that is given must hold, and a name may end in `*`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Signs {
    pub cluster: Option<String>,
    pub partitions: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

fn is_match(pattern: &str, name: Option<&String>) -> bool {
    name.is_some_and(|name| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    })
}

impl Signs {
    fn hold_for(&self, seen: &Self) -> bool {
        let has_partition = |pattern: &String| {
            seen.partitions
                .iter()
                .any(|name| is_match(pattern, Some(name)))
        };
        self.cluster
            .iter()
            .all(|pattern| is_match(pattern, seen.cluster.as_ref()))
            && self.partitions.iter().all(has_partition)
            && self
                .variables
                .iter()
                .all(|(name, pattern)| is_match(pattern, seen.variables.get(name)))
    }
}

impl Sites {
    /// The built-in entries, then those of the target's own file, then those of the profile's files.
    pub fn load(target: &TargetOptions, targets_own: &str) -> Result<Self> {
        let mut sites = Self::parse(BUILT_IN, "the built-in sites")?;
        if target.site.as_deref() == Some("none") {
            return Ok(Self::default());
        }
        let own = Self::parse(targets_own, "the site's own sites.toml");
        let own = own.map_err(|error| {
            error.rehinted(
                "tell its administrator; `site = \"none\"` in your profile does without it",
            )
        });
        sites.entries.extend(own?.entries);
        for path in &target.site_files {
            let text = crate::text::read_file(&files::expand(path)?)?;
            sites.entries.extend(Self::parse(&text, path)?.entries);
        }
        Ok(sites)
    }

    fn parse(text: &str, name: &str) -> Result<Self> {
        let unreadable = |error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|byte| *byte == b'\n').count();
            Error::new(format!("cannot read {name}, line {line}"))
                .because(error.message())
                .with_hint("correct that line")
                .of_kind(Kind::Usage)
        };
        let table: toml::Table = toml::from_str(text).map_err(unreadable)?;
        let version = table.get("version").and_then(toml::Value::as_integer);
        files::check_version(name.as_ref(), version.unwrap_or(0).unsigned_abs(), VERSION)?;
        toml::from_str(text).map_err(unreadable)
    }

    /// The one that the profile names, or else the last whose signs are seen.
    pub fn recognise(self, target: &TargetOptions, seen: &Signs) -> Result<Option<KnownSite>> {
        let mut entries = self.entries.iter();
        let Some(name) = target.site.as_deref().filter(|name| *name != "none") else {
            return Ok(entries
                .rfind(|site| site.signs.iter().any(|signs| signs.hold_for(seen)))
                .cloned());
        };
        match entries.rfind(|site| site.name.eq_ignore_ascii_case(name)) {
            Some(site) => Ok(Some(site.clone())),
            None => Err(types::unknown(
                "site",
                name,
                self.entries.iter().map(|site| site.name.as_str()),
            )),
        }
    }
}

impl KnownSite {
    /// The profile's options, with the site's facts where it has none of its own.
    pub fn under(&self, own: &TargetOptions) -> TargetOptions {
        let pair = |(key, charge): (&String, &f64)| Pair {
            key: key.clone(),
            value: charge.to_string(),
        };
        let listed = self
            .charges
            .iter()
            .map(pair)
            .filter(|_| own.charge.is_none());
        TargetOptions {
            gpu_vendor: own.gpu_vendor.or(self.gpu_vendor),
            gpu_memory: own.gpu_memory.or(self.gpu_memory),
            gpu_driver: own.gpu_driver.or(self.gpu_driver),
            node_gpus: own.node_gpus.or(self.node_gpus),
            charge: own.charge.or(self.charge),
            charges: listed.chain(own.charges.iter().cloned()).collect(),
            poll: own.poll.or(self.poll),
            ..own.clone()
        }
    }

    /// With its store filled in, or with none if that takes what is not known.
    pub(super) fn for_user(mut self, user: Option<&str>, account: Option<&str>) -> Self {
        for (mark, value) in [("{user}", user), ("{account}", account)] {
            self.store = match (self.store, value) {
                (Some(store), Some(value)) => Some(store.replace(mark, value)),
                (store, _) => store.filter(|store| !store.contains(mark)),
            };
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recognised(own_file: &str, partitions: &[&str]) -> Option<KnownSite> {
        let seen = Signs {
            partitions: partitions.iter().map(ToString::to_string).collect(),
            ..Signs::default()
        };
        let target = TargetOptions::default();
        Sites::load(&target, own_file)
            .unwrap()
            .recognise(&target, &seen)
            .unwrap()
    }

    #[test]
    fn a_site_is_told_by_all_of_its_signs_and_its_own_file_wins() {
        let lumi = recognised("", &["small", "small-g", "standard-g"]).unwrap();
        assert_eq!(
            lumi.clone().for_user(Some("u"), Some("p1")).store.unwrap(),
            "/scratch/p1/u/llmjob"
        );
        assert_eq!(lumi.for_user(Some("u"), None).store, None);
        assert!(recognised("", &["small-g", "gpu"]).is_none());
        let own = "[[site]]\nname = 'Ours'\nsource = 'us'\nsigns = [{}]";
        assert_eq!(
            recognised(own, &["small-g", "standard-g"]).unwrap().name,
            "Ours"
        );
    }

    #[test]
    fn an_entry_cannot_give_the_users_consent() {
        let entry = "[[site]]\nname = 'x'\nsource = 'y'\nsigns = []\ntrust-network = true";
        let error = Sites::parse(entry, "lab.toml").err().unwrap();
        assert!(
            format!("{error:#}")
                .starts_with("cannot read lab.toml, line 5: unknown field `trust-network`")
        );
    }

    #[test]
    fn a_file_withstands_damage() {
        let entry = &BUILT_IN[..BUILT_IN.find("name = \"LUMI\"").unwrap()];
        crate::testing::withstands_damage(&[entry], |text| Sites::parse(text, "x").is_ok());
    }
}
