//! The page at `/`. It is compiled in and asks for nothing from outside, so it can also be saved as a report.

mod audience;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use serde_json::{Value, json};

pub(crate) use self::audience::{Audience, LastStatus};
use crate::error::Error;
use crate::text::printable;
use crate::types::history::History;
use crate::types::status::{ModelStatus, Status};

const LOG_BYTES: u64 = 24 << 10;
/// Even if some text did become markup, it could reach no other site.
pub(super) const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

/// The last whole lines of a log.
#[derive(Default)]
pub(crate) struct LogTail {
    pub text: String,
    /// Where in the file each line starts. By these the page tells the new lines from those that it has.
    pub offsets: Vec<u64>,
}

impl LogTail {
    pub fn of(log: &Path) -> Self {
        Self::read(log).unwrap_or_default()
    }

    fn read(log: &Path) -> io::Result<Self> {
        let mut file = File::open(log)?;
        let start = file.metadata()?.len().saturating_sub(LOG_BYTES);
        file.seek(SeekFrom::Start(start))?;
        let mut bytes = Vec::new();
        file.take(LOG_BYTES).read_to_end(&mut bytes)?;
        let mut tail = Self::default();
        let mut offset = start;
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let may_lack_its_start = start > 0 && offset == start;
            if line.ends_with(b"\n") && !may_lack_its_start {
                tail.text +=
                    &printable(String::from_utf8_lossy(line).trim_end()).replace('\n', " ");
                tail.text.push('\n');
                tail.offsets.push(offset);
            }
            offset += line.len() as u64;
        }
        Ok(tail)
    }
}

/// What the holder of a personal key sees: what is served, until when, and the usage that `status` has of them.
pub(super) fn data_for_key(status: Status, person: &str) -> Value {
    let model = |model: ModelStatus| ModelStatus {
        name: model.name,
        adapters: model.adapters,
        task: model.task,
        engine: model.engine,
        engine_version: model.engine_version,
        context: model.context,
        replicas: model.replicas,
        ..ModelStatus::default()
    };
    let started_at = status.started_at();
    let seen = Status {
        name: status.name,
        end_reason: status.end_reason,
        state: status.state,
        url: status.url,
        ends_at: status.ends_at,
        time_zone: status.time_zone,
        models: status.models.into_iter().map(model).collect(),
        turn: status.turn,
        keys: status.keys,
        ..Status::default()
    };
    let mut data = data(&seen, None, &History::default(), "");
    data["started_at"] = json!(started_at);
    data["person"] = person.into();
    data
}

pub(crate) fn data(status: &Status, error: Option<&Error>, history: &History, log: &str) -> Value {
    json!({
        "status": status,
        "started_at": status.started_at(),
        "totals": status.totals(),
        "error": error.map(|error| json!({ "text": printable(&format!("{error:#}")), "hint": error.hint() })),
        "history": { "times": history.times, "series": history.series },
        "log": log,
        "now": jiff::Timestamp::now(),
    })
}

/// The live page, or with `saved` data a standalone report.
pub(crate) fn page(saved: &Value) -> String {
    include_str!("page.html")
        .replace("/*STYLE*/", include_str!("style.css"))
        .replace(
            "/*SCRIPT*/",
            concat!(include_str!("charts.js"), include_str!("app.js")),
        )
        // No text in the data may close the element that holds it.
        .replace("/*DATA*/", &saved.to_string().replace('<', "\\u003c"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_of_a_long_log_has_only_whole_lines() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let lines: String = (0..5000)
            .map(|number| format!("line é {number}\n"))
            .collect();
        std::fs::write(&log, lines.clone() + "half a li").unwrap();
        let tail = LogTail::of(log.path());
        assert!(tail.text.starts_with("line ") && tail.text.ends_with(" 4999\n"));
        assert_eq!(tail.text, lines[tail.offsets[0] as usize..]);
        assert_eq!(tail.offsets.len(), tail.text.lines().count());
    }
}
