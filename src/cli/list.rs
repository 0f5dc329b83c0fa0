//! `ls`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use llmjob::{Client, Result, State, Status};

use super::arguments::List;
use super::describe::{self, or_dash};
use super::{Printer, visit};

const HEADINGS: [&str; 7] = [
    "NAME",
    "STATE",
    "TARGET",
    "JOBS",
    "LEFT",
    "GPU-HOURS",
    "URL",
];

/// A date begins at midnight on this machine.
pub(super) fn start_of(text: &str) -> Result<Timestamp, String> {
    let here = || TimeZone::system().to_timestamp(text.parse::<DateTime>()?);
    text.parse()
        .or_else(|_| here())
        .map_err(|_| "write a date such as 2026-07-01, or a time such as 2026-07-01T09:00".into())
}

pub(super) async fn list(client: &Client, arguments: &List, printer: &Printer) -> Result<()> {
    let with_ended = arguments.all || arguments.since.is_some();
    let mut statuses = if arguments.place.on.is_some() {
        let site = client.reach(&arguments.place.resolve()).await?;
        visit(&site, site.endpoints(with_ended)).await?
    } else if with_ended {
        client.list_all().await
    } else {
        client.list().await
    };
    if let Some(start) = arguments.since {
        statuses = statuses
            .iter()
            .filter_map(|status| status.since(start))
            .collect();
    }
    if arguments.json {
        printer.json(&statuses);
    } else if statuses.is_empty() && with_ended {
        printer.note(
            "note",
            "no endpoint has run in that time; --on TARGET includes those of its login node",
        );
    } else if statuses.is_empty() {
        printer.note(
            "note",
            "there are no endpoints; --all includes those that have ended",
        );
    } else if with_ended {
        print_with_totals(&statuses, printer);
    } else {
        printer.table(HEADINGS, statuses.iter().map(row));
        for status in statuses.iter().filter(|one| one.state == State::Detached) {
            printer.note("note", format!("{}: {}", status.name, status.detail));
        }
    }
    Ok(())
}

fn row(status: &Status) -> [String; 7] {
    let live = status
        .jobs
        .iter()
        .filter(|job| job.state != llmjob::JobStage::Ended);
    let jobs: Vec<_> = live.filter_map(|job| job.id.as_deref()).collect();
    let url = match (&status.pid, &status.host) {
        (None, _) => "-".into(),
        (Some(_), Some(host)) if status.url.is_empty() => format!("on {host}"),
        (Some(_), _) => status.url.clone(),
    };
    [
        status.name.clone(),
        describe::state(status),
        status.target.clone(),
        if jobs.is_empty() {
            "-".into()
        } else {
            jobs.join(",")
        },
        or_dash(describe::time_left(status)),
        format!("{:.2}", status.gpu_hours),
        url,
    ]
}

fn with_charge<T>(row: [T; 7], charge: T) -> [T; 8] {
    let [name, state, target, jobs, left, gpu_hours, url] = row;
    [name, state, target, jobs, left, gpu_hours, charge, url]
}

fn amount(charge: Option<f64>) -> String {
    or_dash(charge.map(|charge| format!("{charge:.2}")))
}

/// Each site charges in a unit of its own, so the charges of several have no sum.
fn total_charge(statuses: &[&Status]) -> Option<f64> {
    let charged: Vec<_> = statuses
        .iter()
        .filter(|status| status.charge.is_some())
        .collect();
    let first = charged.first()?;
    if charged.iter().any(|status| status.target != first.target) {
        return None;
    }
    charged.iter().map(|status| status.charge).sum()
}

fn total_row(target: &str, statuses: &[&Status]) -> [String; 8] {
    let gpu_hours = statuses
        .iter()
        .fold(0.0, |sum, status| sum + status.gpu_hours);
    let cells = ["total", "", target, "", "", &format!("{gpu_hours:.2}"), ""];
    with_charge(cells.map(String::from), amount(total_charge(statuses)))
}

fn print_with_totals(statuses: &[Status], printer: &Printer) {
    let mut rows = Vec::new();
    let mut by_target: BTreeMap<&str, Vec<&Status>> = BTreeMap::new();
    for status in statuses {
        rows.push(with_charge(row(status), amount(status.charge)));
        by_target.entry(&status.target).or_default().push(status);
    }
    if by_target.len() > 1 {
        rows.extend(
            by_target
                .iter()
                .map(|(target, statuses)| total_row(target, statuses)),
        );
    }
    rows.push(total_row("", &statuses.iter().collect::<Vec<_>>()));
    printer.table(with_charge(HEADINGS, "CHARGE"), rows);
    let is_any_charged = statuses.iter().any(|status| status.charge.is_some());
    if is_any_charged
        && statuses
            .iter()
            .any(|status| status.charge.is_none() && status.gpu_hours > 0.0)
    {
        printer.note("note", "the total charge leaves out the endpoints whose rate is not known; a profile's `charge` gives one");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn charges_add_up_within_a_target_and_not_across_targets() {
        let status = |target: &str, charge: Option<f64>| -> Status {
            serde_json::from_value(serde_json::json!({ "target": target, "charge": charge }))
                .unwrap()
        };
        let first = status("slurm:a", Some(1.5));
        let second = status("slurm:a", Some(2.0));
        let free = status("local", None);
        let elsewhere = status("slurm:b", Some(4.0));
        assert_eq!(total_charge(&[&first, &free, &second]), Some(3.5));
        assert_eq!(total_charge(&[&first, &elsewhere]), None);
        assert_eq!(total_charge(&[&free]), None);
    }
}
