//! Writing a first profile, from what a checkup has found.

use std::path::PathBuf;

use super::client::Client;
use super::doctor::Checkup;
use crate::config::{self, Config};
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::scheduler::Target;
use crate::types::slug;

impl Client {
    /// The file that holds the profiles.
    pub fn config_path(&self) -> PathBuf {
        self.home().config.join("config.toml")
    }

    /// Adds a commented profile to the configuration, and returns its name. The first becomes the default.
    ///
    /// # Errors
    ///
    /// If the target did not answer, or the name is taken.
    pub fn add_profile(&self, checkup: &Checkup, name: Option<&str>) -> Result<String> {
        let target = checkup
            .target
            .as_ref()
            .context("cannot write a profile for a target that does not answer");
        let target = target.hint("its fix is above")?;
        let name = slug(name.unwrap_or(usual_name(target)), "-_");
        let path = self.config_path();
        if Config::load(self.home())?.profiles.contains_key(&name) {
            let error = Error::new(format!("{} has a profile {name} already", path.display()));
            return Err(error.with_hint("edit it, or give another --name"));
        }
        let earlier = if path.exists() {
            crate::text::read_file(&path)?
        } else {
            format!("version = 1\ndefault = \"{name}\"\n")
        };
        let text = format!(
            "{}\n\n[profiles.{name}]\n{}",
            earlier.trim_end(),
            profile(target, checkup)
        );
        config::parse_toml::<toml::Table>(&text, &path).hint("add the profile by hand")?;
        files::private_folder(&self.home().config)?;
        // The file may be a link into the user's dotfiles.
        files::replace(
            &path.canonicalize().unwrap_or(path),
            text.as_bytes(),
            files::PRIVATE,
        )?;
        Ok(name)
    }
}

fn usual_name(target: &Target) -> &str {
    match (target.ssh_host(), &target.address) {
        (Some(host), _) => host.rsplit('@').next().unwrap_or(host),
        (None, Some(address)) => address,
        (None, None) if target.scheduler.is_reached_by_ssh() => "here",
        (None, None) => "cluster",
    }
}

fn profile(target: &Target, checkup: &Checkup) -> String {
    let set = |key: &str, value: String, comment: &str| {
        format!("# {comment}\n{key} = {}\n", toml::Value::from(value))
    };
    let suggest =
        |key: &str, example: &str, comment: &str| format!("# {comment}\n# {key} = {example}\n");
    let partition = checkup
        .offer
        .as_ref()
        .and_then(|offer| offer.partition.as_ref());
    let mut text = set(
        "on",
        target.to_string(),
        "Any option of `llmjob serve` can stand here too.",
    );
    for line in target.scheduler.profile_keys() {
        text += &match partition.filter(|_| line.is_partition) {
            Some(partition) => set(line.key, partition.clone(), line.comment),
            None => suggest(line.key, line.example, line.comment),
        };
    }
    if let Some(machine) = &checkup.machine {
        text += &set(
            "store",
            machine.store.display().to_string(),
            "Where models are kept.",
        );
    }
    text + &suggest(
        "idle",
        "\"20m\"",
        "Give the GPUs back after this long without requests.",
    )
}
