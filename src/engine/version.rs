//! An engine's version, as far as it can be compared with another.

use std::fmt;
use std::path::Path;
use std::process::Stdio;
use std::str::FromStr;
use std::time::Duration;

use crate::os::files;
use crate::types::units::serde_as_text;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// No project has had this many major versions, so such a number counts builds.
const MIN_BUILD_NUMBER: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version([u32; 3]);

serde_as_text!(Version);

impl Version {
    pub(super) const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self([major, minor, patch])
    }

    pub(super) const fn of_build(number: u32) -> Self {
        Self([number, 0, 0])
    }

    pub(super) fn build_number(self) -> Option<u32> {
        Some(self.0[0]).filter(|number| *number >= MIN_BUILD_NUMBER)
    }

    /// `2.28`, as the C library's is written.
    pub(super) fn without_patch(self) -> String {
        format!("{}.{}", self.0[0], self.0[1])
    }

    /// From the name of an entry such as `PACKAGE-1.2.3.dist-info` or `PACKAGE-1.2.3-BUILD.json` in a folder.
    pub(super) fn of_package(package: &str, folder: &Path) -> Option<Self> {
        let version = |path: &std::path::PathBuf| {
            files::name(path)
                .strip_prefix(package)?
                .strip_prefix('-')?
                .parse()
                .ok()
        };
        files::entries(folder).iter().find_map(version)
    }
}

/// What a program prints for `--version`, on both of its outputs.
pub(super) async fn printed_by(program: &Path, env: &[(&str, &str)]) -> Option<String> {
    let mut command = tokio::process::Command::new(program);
    command
        .arg("--version")
        .envs(env.iter().copied())
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(ANSWER_TIMEOUT, command.output())
        .await
        .ok()?
        .ok()?;
    Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

impl FromStr for Version {
    type Err = String;

    /// Whatever follows the numbers is left out. A build from source may call itself 0.0.0, which tells nothing.
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .split(|c: char| !c.is_ascii_digit() && c != '.')
            .next()
            .unwrap_or_default();
        let mut parts = numbers.split('.').map(|part| part.parse().unwrap_or(0));
        let version = Self(std::array::from_fn(|_| parts.next().unwrap_or(0)));
        if version.0 == [0; 3] {
            return Err(format!("{text:?} is no version"));
        }
        Ok(version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.build_number(), self.0) {
            (Some(number), _) => write!(f, "{number}"),
            (None, [major, minor, patch]) => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_their_numbers_whatever_follows_them() {
        let read = |text: &str| text.parse::<Version>().ok();
        assert!(read("0.9.6") < read("0.24.0") && read("0.24.0") < read("0.30.0-rc1"));
        assert_eq!(read("0.32.0+cpu.dist-info"), Some(Version::new(0, 32, 0)));
        assert_eq!(read("9222-cpu_mkl.json").unwrap().to_string(), "9222");
        assert_eq!(["0.0.0", "", "python-0.3"].map(read), [None; 3]);
    }
}
