//! A report for a maintainer or a site's support desk: a checkup, with what was asked and answered on the way.

use std::env::consts::{ARCH, OS};
use std::fmt::Write;

use super::client::Client;
use super::doctor::Checkup;
use crate::registry::endpoints;
use crate::text::{last_lines, printable};

const ENDPOINTS_SHOWN: usize = 3;
const LINES_SHOWN: usize = 300;

impl Client {
    /// The checkup as text, with the versions, each command that it ran and the site's answer, and the logs of the
    /// latest endpoints there. It holds no key, prompt or user name, and so none of an engine's own output.
    pub fn report_on(&self, checkup: &Checkup) -> String {
        let mut text = format!("llmjob {} on {OS} {ARCH}\n", env!("CARGO_PKG_VERSION"));
        let mut section =
            |title: &str, body: &str| write!(text, "\n== {title} ==\n{}\n", body.trim_end()).ok();
        let checks = checkup.checks().iter().map(|check| {
            let fix = check
                .fix
                .as_ref()
                .map(|fix| format!("\n    fix: {fix}"))
                .unwrap_or_default();
            format!(
                "{:?} {}: {}{fix}\n",
                check.verdict, check.check, check.detail
            )
        });
        section("checks", &checks.collect::<String>());
        section("what was run, and the answers", &checkup.log);

        let mut endpoints = endpoints::readable(self.home());
        endpoints.retain(|(_, record)| {
            checkup
                .target
                .as_ref()
                .is_none_or(|target| record.desired.is_on(target))
        });
        for (folder, record) in endpoints.iter().rev().take(ENDPOINTS_SHOWN) {
            let name = &record.desired.name;
            let read = |path| std::fs::read_to_string(path).unwrap_or_default();
            let of_supervisor = last_lines(&read(folder.supervisor_log().path), LINES_SHOWN);
            section(
                &format!("the supervisor of {name}, which is {}", record.status.state),
                &of_supervisor,
            );
            let of_jobs = read(folder.job_log().path);
            let own: Vec<_> = of_jobs
                .lines()
                .filter(|line| is_ours_or_slurms(line))
                .collect();
            section(
                &format!("the jobs of {name}"),
                &last_lines(&own.join("\n"), LINES_SHOWN),
            );
        }
        checkup.without_users(&printable(&text))
    }
}

/// A line on a restart or a command line may quote the engine, or the user's own arguments.
fn is_ours_or_slurms(line: &str) -> bool {
    ["llmjob", "==> job", "slurmstepd", "srun:"]
        .iter()
        .any(|start| line.starts_with(start))
        && !line.contains(": starting ")
        && !line.contains(": restarting: ")
}
