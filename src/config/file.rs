//! `config.toml`: the default target, and the profiles.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::home::Home;
use super::layer::{self, Layer};
use crate::error::{Context, Error, Kind, Result};
use crate::os::files;
use crate::scheduler::Target;
use crate::types;

const VERSION: u32 = 1;
/// In a profile: the names of its models, or else a table for each model that has options of its own.
const MODELS: &str = "models";

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub default: Option<String>,
    pub catalogues: Vec<String>,
    pub profiles: BTreeMap<String, Layer>,
    /// What lies beneath every profile.
    pub(super) for_every_target: Layer,
    /// Files that name hosts which the user has reached before.
    host_lists: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigFile {
    version: u64,
    default: Option<String>,
    catalogues: Vec<String>,
    profiles: BTreeMap<String, BTreeMap<Spanned<String>, serde_json::Value>>,
}

const TOP_KEYS: [&str; 4] = ["version", "default", "catalogues", "profiles"];

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.config.join("config.toml");
        let sites = home.config.join("sites.toml");
        let mut for_every_target = Layer::default();
        if sites.exists() {
            for_every_target.set("site-files", &sites.to_string_lossy().into())?;
        }
        if !path.exists() {
            return Ok(Self {
                for_every_target,
                ..Self::default()
            });
        }
        let of_ssh = ["~/.ssh/config", "~/.ssh/known_hosts"]
            .into_iter()
            .filter_map(|path| files::expand(path).ok());
        let host_lists = of_ssh.chain([home.state.join("targets.json")]).collect();
        Ok(Self {
            host_lists,
            for_every_target,
            ..Self::parse(&crate::text::read_file(&path)?, &path)?
        })
    }

    /// Any word that is no profile is taken for a host. So one that is a slip of the pen for a profile is refused,
    /// unless it is known to be a host.
    pub(super) fn check_not_a_typo(&self, word: &str) -> Result<()> {
        let is_written_out = word
            .parse::<Target>()
            .is_ok_and(|target| target.ssh_host() != Some(word));
        if is_written_out || self.profiles.contains_key(word) {
            return Ok(());
        }
        match self.profiles.keys().find(|name| is_slip(word, name)) {
            Some(name) if !self.knows_host(word) => Err(Error::usage(format!(
                "there is no profile `{word}`"
            ))
            .with_hint(format!(
                "did you mean `{name}`? For a host of that name, write slurm:{}",
                word.trim()
            ))),
            _ => Ok(()),
        }
    }

    fn knows_host(&self, host: &str) -> bool {
        let lists = self
            .host_lists
            .iter()
            .filter_map(|path| crate::text::read_file(path).ok());
        let of_profiles = self.profiles.values().flat_map(Layer::target).flatten();
        let is_separator = |c: char| c.is_whitespace() || ",:\"".contains(c);
        lists
            .chain(of_profiles)
            .any(|text| text.split(is_separator).any(|word| word == host))
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let at = |offset: usize, error: Error| error.during(place(path, text, offset));
        let document: ConfigFile = parse_toml(text, path)?;
        files::check_version(path, document.version, VERSION)?;
        let keys: BTreeMap<Spanned<String>, toml::Value> = parse_toml(text, path)?;
        if let Some(key) = keys
            .keys()
            .find(|key| !TOP_KEYS.contains(&key.get_ref().as_str()))
        {
            let mut error = types::unknown("key", key.get_ref(), TOP_KEYS.into_iter());
            if layer::keys().any(|option| option.name == key.get_ref().replace('_', "-")) {
                error = error.with_hint("options go in a profile, under [profiles.NAME]");
            }
            return Err(at(key.span().start, error));
        }
        let mut profiles = BTreeMap::new();
        for (name, table) in document.profiles {
            let mut profile = Layer::default();
            for (key, value) in table {
                let set = match key.get_ref().as_str() {
                    MODELS if value.is_object() => set_models(&mut profile, &value),
                    name => profile.set(name, &value),
                };
                set.map_err(|error| at(key.span().start, error))?;
            }
            profiles.insert(name, profile);
        }
        Ok(Self {
            default: document.default,
            catalogues: document.catalogues,
            profiles,
            ..Self::default()
        })
    }
}

fn set_models(profile: &mut Layer, tables: &serde_json::Value) -> Result<()> {
    let misshapen = || {
        Error::usage(format!(
            "`{MODELS}` must hold a table of options for each model"
        ))
        .with_hint("write [profiles.NAME.models.\"MODEL\"], with quotes around the model's name")
    };
    for (model, table) in tables.as_object().ok_or_else(misshapen)? {
        for (key, value) in table.as_object().ok_or_else(misshapen)? {
            // A name with a dot that is not in quotes makes a table within a table.
            if value.is_object() && layer::keys().all(|option| option.name != key) {
                return Err(misshapen());
            }
            profile
                .set_for_model(model, key, value)
                .context(format!("cannot use the options of {model}"))?;
        }
    }
    Ok(())
}

/// Whether `word` is `name` in other case, or with a letter or two wrong. Hosts often differ by a number.
fn is_slip(word: &str, name: &str) -> bool {
    let plain = |text: &str| text.trim().to_lowercase().replace(['-', '_'], "");
    let digits = |text: &str| text.replace(|c: char| !c.is_ascii_digit(), "");
    let word = plain(word);
    let name = plain(name);
    let allowed = match name.chars().count() {
        ..3 => 0,
        3..8 => 1,
        _ => 2,
    };
    digits(&word) == digits(&name) && strsim::osa_distance(&word, &name) <= allowed
}

pub(crate) fn parse_toml<T: serde::de::DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let place = place(path, text, error.span().map_or(0, |span| span.start));
        Error::new(place)
            .because(error.message())
            .with_hint("correct that line")
            .of_kind(Kind::Usage)
    })
}

fn place(path: &Path, text: &str, offset: usize) -> String {
    let line = 1 + text
        .bytes()
        .take(offset)
        .filter(|byte| *byte == b'\n')
        .count();
    format!("cannot read {}, line {line}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(text, "config.toml".as_ref())
    }

    #[test]
    fn a_profile_takes_options_as_people_write_them() {
        let text = "[profiles.hpc]\r\ntime = 90\r\ngpus = 2\r\ncpus = '3'\r\naccount = 42\r\nallow_cpu = true\r\nsetup = 'module load x'\r\n\
                    env = { A = 1 }\r\ngpu-ids = [0, 1]\r\n";
        let expected = serde_json::json!({
            "time": "1h30m", "gpus": "2", "cpus": 3, "account": "42", "allow-cpu": true, "setup": ["module load x"],
            "env": ["A=1"], "gpu-ids": ["0", "1"],
        });
        assert_eq!(
            serde_json::json!(parse(text).unwrap().profiles["hpc"].alone()),
            expected
        );
    }

    #[test]
    fn an_unknown_key_gives_its_line_and_the_nearest_known_one() {
        let error = parse("[profiles.hpc]\non = 'slurm'\npartiton = 'gpu'").unwrap_err();
        assert_eq!(
            format!("{error:#}"),
            "cannot read config.toml, line 3: unknown key `partiton`"
        );
        assert_eq!(error.hint(), Some("did you mean `partition`?"));
        assert_eq!(
            parse("defualt = 'x'").unwrap_err().hint(),
            Some("did you mean `default`?")
        );
        assert_eq!(
            parse("time = '1h'").unwrap_err().hint(),
            Some("options go in a profile, under [profiles.NAME]")
        );
    }

    #[test]
    fn a_wrong_value_gives_its_line() {
        let error = parse("[profiles.hpc]\ntime = '1:30'").unwrap_err();
        assert!(
            format!("{error:#}")
                .starts_with("cannot read config.toml, line 2: `time` has a wrong value: 1:30 is")
        );
    }

    #[test]
    fn a_slip_for_a_profile_is_not_taken_for_a_host() {
        let config =
            parse("[profiles.lab]\non = 'local'\n[profiles.big_cluster]\non = 'slurm:lap'")
                .unwrap();
        for (word, name) in [
            ("LAB", "lab"),
            ("lba", "lab"),
            ("labb", "lab"),
            ("lab ", "lab"),
            ("big-clustr", "big_cluster"),
        ] {
            assert!(
                config
                    .check_not_a_typo(word)
                    .unwrap_err()
                    .hint()
                    .unwrap()
                    .contains(&format!("`{name}`"))
            );
        }
        for word in [
            "lab",
            "lab2",
            "lap",
            "slurm:LAB",
            "lab.example.edu",
            "local",
        ] {
            assert_eq!(config.check_not_a_typo(word), Ok(()));
        }
    }

    #[test]
    fn a_newer_format_is_refused() {
        assert_eq!(
            parse("version = 2").unwrap_err().hint(),
            Some("upgrade llmjob")
        );
    }

    #[test]
    fn a_config_and_the_names_in_it_withstand_damage() {
        let profile = "version = 1\n[profiles.a]\ntime = 90\nenv = { A = 1 }\ngpu-ids = [0, 1]\ncharges = { x = 0.5 }\n\
                       model-option = 'a.b.env=K=V'\n[profiles.a.models.m]\ncontext = 9";
        crate::testing::withstands_damage(&[profile], parse);
        let catalogue = crate::config::Catalogue::default();
        let names = [
            "slurm:me@hpc",
            "k8s:context",
            "a=hf:o/r@main:Q4_K_M",
            "ollama:me/m:8b",
            "~/a=b/m.gguf",
        ];
        crate::testing::withstands_damage(&names, |text| {
            (
                text.parse::<Target>(),
                crate::config::Model::parse(text, &catalogue, &Default::default()),
            )
        });
    }
}
