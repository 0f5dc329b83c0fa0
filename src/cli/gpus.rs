//! `gpus`: what can I get, how soon, and at what charge.

use jiff::Timestamp;
use llmjob::text::clock;
use llmjob::{Client, Result, Supply};

use super::arguments::GpusArgs;
use super::describe::or_dash;
use super::{Printer, visit};

pub(super) async fn gpus(client: &Client, arguments: &GpusArgs, printer: &Printer) -> Result<()> {
    let site = client.reach(&arguments.place.resolve()).await?;
    let supplies = visit(&site, site.gpus()).await?;
    if arguments.json {
        printer.json(&supplies);
    } else if supplies.is_empty() {
        printer.note(
            "note",
            format!(
                "{} shows no GPUs and sets no quota that you may read",
                site.target()
            ),
        );
    } else {
        printer.table(
            [
                "WHERE",
                "GPU",
                "FREE",
                "TOTAL",
                "TIME LIMIT",
                "CHARGE",
                "START",
                "",
            ],
            supplies.iter().map(row),
        );
    }
    Ok(())
}

fn row(supply: &Supply) -> [String; 8] {
    [
        format!("{}{}", supply.pool, if supply.default { "*" } else { "" }),
        or_dash(supply.gpu.as_ref()),
        or_dash(supply.free),
        supply.total.to_string(),
        or_dash(supply.time_limit),
        or_dash(supply.charge),
        or_dash(supply.expected_start.map(start)),
        supply.note.clone().unwrap_or_default(),
    ]
}

fn start(at: Timestamp) -> String {
    if at.duration_since(Timestamp::now()).as_secs() < 60 {
        "now".into()
    } else {
        clock(at)
    }
}
