//! Where an endpoint's jobs run: a scheduler, and the address at which it is reached.

use std::fmt;
use std::str::FromStr;

use super::definition::{Connection, SchedulerDefinition};
use super::{DEFAULT_SCHEDULER, NO_SCHEDULER, PoolOptions, SCHEDULERS};
use crate::error::{Error, Result};
use crate::transport::Prompter;
use crate::types::options::Options;
use crate::types::units::serde_as_text;

#[derive(Clone)]
pub(crate) struct Target {
    pub scheduler: &'static dyn SchedulerDefinition,
    /// `None` for the one that this machine has.
    pub address: Option<String>,
}

serde_as_text!(Target);

impl Target {
    pub const LOCAL: Self = Self {
        scheduler: NO_SCHEDULER,
        address: None,
    };

    /// The target when nobody has named one.
    pub fn ambient(options: &mut Options) -> Self {
        let scheduler = SCHEDULERS
            .iter()
            .copied()
            .find(|scheduler| scheduler.is_ambient(options));
        Self {
            scheduler: scheduler.unwrap_or(NO_SCHEDULER),
            address: None,
        }
    }

    /// The same machine, as a cluster's login node.
    pub fn as_login_node(&self) -> Self {
        Self {
            scheduler: DEFAULT_SCHEDULER,
            address: self.address.clone(),
        }
    }

    /// The same target, as its own login node names it.
    pub fn as_named_there(&self) -> Self {
        Self {
            scheduler: self.scheduler,
            address: None,
        }
    }

    pub fn ssh_host(&self) -> Option<&str> {
        self.address
            .as_deref()
            .filter(|_| self.scheduler.is_reached_by_ssh())
    }

    pub async fn connect(&self, options: &PoolOptions, prompter: Prompter) -> Result<Connection> {
        self.scheduler
            .connect(self.address.as_deref(), options, prompter)
            .await
    }

    pub async fn log_in_before_detaching(&self) -> Result<()> {
        self.scheduler
            .log_in_before_detaching(self.address.as_deref())
            .await
    }

    fn others(&self) -> impl Iterator<Item = &'static dyn SchedulerDefinition> {
        SCHEDULERS
            .iter()
            .copied()
            .filter(|other| other.word() != self.scheduler.word())
    }

    pub fn check_options(&self, options: &PoolOptions) -> Result<()> {
        self.others()
            .try_for_each(|other| other.check_options_elsewhere(options, &self.to_string()))
    }

    /// Whether an option means nothing here.
    pub fn ignores(&self, key: &str, options: &PoolOptions) -> bool {
        let is_anothers = self
            .others()
            .filter_map(SchedulerDefinition::options)
            .any(|group| group.find(key).is_some());
        is_anothers || self.scheduler.ignored_keys(options).contains(&key)
    }
}

/// Whether ssh is sure to take this for a host, and not for an option.
fn is_host(name: &str) -> bool {
    !name.starts_with('-')
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "._-@%+[]".contains(c))
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = SCHEDULERS.iter().copied();
        if let Some(scheduler) = all
            .clone()
            .find(|scheduler| text.eq_ignore_ascii_case(scheduler.word()))
        {
            return Ok(Self {
                scheduler,
                address: None,
            });
        }
        let (prefix, address) = text
            .split_once(':')
            .unwrap_or((DEFAULT_SCHEDULER.prefix(), text));
        match all.find(|scheduler| scheduler.prefix() == prefix) {
            Some(scheduler)
                if !address.is_empty() && (is_host(address) || !scheduler.is_reached_by_ssh()) =>
            {
                Ok(Self {
                    scheduler,
                    address: Some(address.into()),
                })
            }
            _ => {
                let forms = SCHEDULERS.iter().map(|scheduler| {
                    let address = if scheduler.is_reached_by_ssh() {
                        "HOST"
                    } else {
                        "CONTEXT"
                    };
                    format!("{}, {}:{address}", scheduler.word(), scheduler.prefix())
                });
                let hint = format!(
                    "write {} or a profile's name",
                    forms.collect::<Vec<_>>().join(", ")
                );
                Err(Error::usage(format!("{text:?} is not a target")).with_hint(hint))
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            None => f.write_str(self.scheduler.word()),
            Some(address) => write!(f, "{}:{address}", self.scheduler.prefix()),
        }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        self.scheduler.word() == other.scheduler.word() && self.address == other.address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_other_word_is_a_slurm_host() {
        assert_eq!(
            "me@hpc".parse::<Target>().unwrap().to_string(),
            "slurm:me@hpc"
        );
        for text in [
            "local",
            "ssh:box",
            "slurm",
            "slurm:hpc",
            "k8s",
            "k8s:arn:aws:eks/x",
        ] {
            assert_eq!(text.parse::<Target>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_host_cannot_become_an_ssh_option() {
        for text in [
            "ssh:-oProxyCommand=x",
            "-v",
            "slurm:a b",
            "ssh:",
            "pbs:hpc",
            "a;b",
        ] {
            assert!(text.parse::<Target>().unwrap_err().is_usage(), "{text}");
        }
    }
}
