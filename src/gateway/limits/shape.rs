//! The limits on a request's head, and on the shape of its JSON.

use http::{Request, StatusCode};

use crate::openai::ApiError;

/// Each field of a body takes memory of its own, far beyond the few bytes that can make one.
const MAX_FIELDS: usize = 256;
/// Engines parse JSON by recursion, and a deeper document can crash them.
const MAX_JSON_DEPTH: usize = 100;
const MAX_HEAD_BYTES: usize = 32 << 10;
/// For one connection in each direction. A head that overflows it is refused before it can be read.
pub(crate) const BUFFER: usize = 2 * MAX_HEAD_BYTES;

pub(crate) fn check_head<B>(request: &Request<B>) -> Result<(), ApiError> {
    let headers: usize = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    if headers
        + request
            .uri()
            .path_and_query()
            .map_or(0, |path| path.as_str().len())
        > MAX_HEAD_BYTES
    {
        let message = format!(
            "a request's URL and headers may hold {} KiB",
            MAX_HEAD_BYTES >> 10
        );
        return Err(ApiError::new(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            "too_large",
            message,
        ));
    }
    Ok(())
}

/// Passes a body that no engine would take for JSON.
pub(crate) fn check_shape(body: &[u8]) -> Result<(), ApiError> {
    let mut json = body.trim_ascii_start();
    if !matches!(json, [b'[' | b'{', ..]) {
        return Ok(());
    }
    let mut depth = 0usize;
    let mut fields = 0;
    while let Some((byte, rest)) = json.split_first() {
        json = rest;
        match byte {
            b'[' | b'{' if depth == MAX_JSON_DEPTH => {
                return Err(ApiError::invalid(format!(
                    "a request's JSON may be nested {MAX_JSON_DEPTH} levels deep"
                )));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b':' if depth == 1 && fields == MAX_FIELDS => {
                return Err(ApiError::invalid(format!(
                    "a request may have {MAX_FIELDS} fields"
                )));
            }
            b':' if depth == 1 => fields += 1,
            b'"' => json = after_string(json),
            _ => {}
        }
    }
    Ok(())
}

fn after_string(mut json: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', json) {
        if json[at] == b'"' {
            return &json[at + 1..];
        }
        json = json.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_brackets_outside_strings_count_as_depth() {
        let nested =
            |levels: usize, inside: &str| "[".repeat(levels) + inside + &"]".repeat(levels);
        assert!(check_shape(nested(100, r#""[\"[{\\", "[""#).as_bytes()).is_ok());
        assert!(check_shape(nested(100, r#""\\", {}"#).as_bytes()).is_err());
        assert!(check_shape(nested(1, &["[]"; 200].join(",")).as_bytes()).is_ok());
        assert!(check_shape(format!(" {}", nested(101, "")).as_bytes()).is_err());
        assert!(check_shape(format!("--boundary {}", nested(101, "")).as_bytes()).is_ok());
    }

    #[test]
    fn only_a_bodys_own_fields_are_counted() {
        let object = |fields: usize| format!("{{{}}}", vec![r#""a":":""#; fields].join(","));
        assert!(check_shape(object(MAX_FIELDS).as_bytes()).is_ok());
        assert!(check_shape(object(MAX_FIELDS + 1).as_bytes()).is_err());
        assert!(check_shape(format!(r#"{{"logit_bias":{}}}"#, object(10_000)).as_bytes()).is_ok());
    }
}
