//! `doctor` checks a target step by step, and `init` writes a profile from what the same checks find.

use std::env::consts::{ARCH, OS};

use llmjob::text::{counted, printable};
use llmjob::{Checkup, Client, Error, Result, Verdict};

use super::Printer;
use super::arguments::{Doctor, Init};

pub(super) async fn doctor(client: &Client, arguments: &Doctor, printer: &Printer) -> Result<()> {
    let place = arguments.place.resolve();
    let checkup = if arguments.job {
        client.check_with_job(&place).await?
    } else {
        client.check(&place).await?
    };
    if arguments.json {
        printer.json(&checkup.checks());
    } else {
        printer.data(format!(
            "llmjob {} on {OS} {ARCH}",
            env!("CARGO_PKG_VERSION")
        ));
        print(&checkup, printer);
    }
    if let Some(path) = &arguments.report {
        std::fs::write(path, client.report_on(&checkup)).map_err(|error| {
            Error::new(format!("cannot write {}", path.display()))
                .because(error)
                .with_hint("give --report a file in a folder that you can write to")
        })?;
        printer.note("wrote", path.display().to_string());
    }
    let failed = checkup
        .checks()
        .iter()
        .filter(|check| check.verdict == Verdict::Fail)
        .count();
    if failed > 0 {
        return Err(
            Error::new(format!("{} failed", counted(failed as u64, "check")))
                .with_hint("each has its fix beneath it"),
        );
    }
    Ok(())
}

pub(super) async fn init(client: &Client, arguments: &Init, printer: &Printer) -> Result<()> {
    let checkup = client.check(&arguments.place.resolve()).await?;
    print(&checkup, printer);
    let name = client.add_profile(&checkup, arguments.name.as_deref())?;
    printer.note(
        "wrote",
        format!(
            "the profile {name} in {}; use it with --on {name}",
            client.config_path().display()
        ),
    );
    Ok(())
}

fn print(checkup: &Checkup, printer: &Printer) {
    for check in checkup.checks() {
        let mark = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        printer.data(printable(&format!(
            "{mark:5} {:10} {}",
            check.check,
            check.detail.replace('\n', "; ")
        )));
        if let Some(fix) = &check.fix {
            printer.data(format!("{:16} fix: {fix}", ""));
        }
    }
}
