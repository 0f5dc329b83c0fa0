//! The page at `/`. It is compiled in and asks for nothing from outside, so it can also be saved as a report.

use std::path::Path;

use serde_json::{Value, json};

use crate::os::files;
use crate::types::history::History;
use crate::types::status::Status;

const LOG_BYTES: u64 = 24 << 10;
/// Even if some text did become markup, it could reach no other site.
pub(super) const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

pub(crate) fn log_tail(log: &Path) -> String {
    crate::text::printable(
        &files::tail(log, LOG_BYTES)
            .ok()
            .flatten()
            .unwrap_or_default(),
    )
}

pub(crate) fn data(status: &Status, history: &History, log: &str) -> Value {
    json!({ "status": status, "history": { "times": history.times, "series": history.series }, "log": log })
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
