//! The options that only Slurm has.

use crate::types::options::{Key, option_group};

pub(super) const JOBID: Key = Key::flag("jobid", "N").for_reaching();

option_group! {
    struct SlurmOptions under "Slurm" {
        /// The partition, or `auto` for the one that starts soonest [default: the site's, if it can serve]
        partition: Option<String> = Key::flag("partition", "PARTITION").short('p'),
        /// The account to charge
        account: Option<String> = Key::flag("account", "ACCOUNT").short('A'),
        /// The quality of service
        qos: Option<String> = Key::flag("qos", "QOS"),
        /// One more argument for sbatch
        sbatch_arg: Vec<String> = Key::flag("sbatch-arg", "ARG").argument().for_reaching(),
        /// Run in this allocation of yours, which is never cancelled
        jobid: Option<u64> = JOBID,
        /// How sbatch is asked for GPUs, with {} for the value
        gpu_flag: Option<String> = Key::site("gpu-flag"),
        /// How sbatch is asked for CPUs
        cpus_flag: Option<String> = Key::site("cpus-flag"),
        /// How sbatch is asked for memory
        mem_flag: Option<String> = Key::site("mem-flag"),
    }
}

impl SlurmOptions {
    /// The value that the user's own `sbatch` arguments give an option.
    pub fn given(&self, short: Option<&str>, long: &str) -> Option<&str> {
        let words: Vec<_> = self
            .sbatch_arg
            .iter()
            .flat_map(|argument| argument.split_whitespace())
            .collect();
        words.iter().enumerate().find_map(|(at, word)| {
            match word
                .strip_prefix(long)
                .or_else(|| word.strip_prefix(short?))?
            {
                "" => words.get(at + 1).copied(),
                value => Some(value.trim_start_matches('=')),
            }
        })
    }

    pub fn given_partition(&self) -> Option<&str> {
        self.given(Some("-p"), "--partition")
            .or(self.partition.as_deref())
    }

    pub fn given_account(&self) -> Option<&str> {
        self.given(Some("-A"), "--account")
            .or(self.account.as_deref())
    }

    pub fn given_qos(&self) -> Option<&str> {
        self.given(Some("-q"), "--qos").or(self.qos.as_deref())
    }
}
