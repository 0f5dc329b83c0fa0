//! Reading an endpoint's streamed answer, as any of its clients would.

use futures_util::TryStreamExt;
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio_util::io::StreamReader;

use crate::error::{Context, Error, Result};

pub(super) const BROKE_OFF: &str = "the answer broke off";

/// Those of a streamed answer.
pub(super) fn lines_of(response: reqwest::Response) -> Lines<impl AsyncBufRead + Unpin> {
    StreamReader::new(response.bytes_stream().map_err(std::io::Error::other)).lines()
}

/// `None` for a line that holds no event. An event that reports an error is one.
pub(super) fn event_in(line: &str) -> Result<Option<Value>> {
    let Some(json) = line
        .strip_prefix("data:")
        .filter(|data| data.trim() != "[DONE]")
    else {
        return Ok(None);
    };
    let event: Value = serde_json::from_str(json).context(BROKE_OFF)?;
    match event["error"]["message"].as_str() {
        Some(words) => Err(Error::new(BROKE_OFF).because(words)),
        None => Ok(Some(event)),
    }
}
