//! Finding the quotes that the CSV parser would pass in silence, and so drop from a text or join rows with.

use std::io::{self, BufRead};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    CellStart,
    Unquoted,
    Quoted,
    /// The quote closed the cell's text, unless another follows at once.
    AfterQuote,
    /// Only spaces have followed that.
    Closed,
}

/// The line on which the first cell starts whose quote is never closed, or is closed before the cell ends.
/// The first `skipped` bytes are not judged.
pub(super) fn first_stray(
    text: impl BufRead,
    delimiter: u8,
    skipped: u64,
) -> io::Result<Option<u64>> {
    let mut place = Place::CellStart;
    let mut line = 1;
    let mut opened_on = 0;
    for (offset, byte) in (0..).zip(text.bytes()) {
        let byte = byte?;
        line += u64::from(byte == b'\n');
        if offset < skipped {
            continue;
        }
        let ends_cell = [delimiter, b'\n', b'\r'].contains(&byte);
        place = match (place, byte) {
            (Place::CellStart, b'"') => {
                opened_on = line;
                Place::Quoted
            }
            (Place::Quoted, b'"') => Place::AfterQuote,
            (Place::Quoted, _) | (Place::AfterQuote, b'"') => Place::Quoted,
            _ if ends_cell => Place::CellStart,
            (Place::AfterQuote | Place::Closed, b' ') => Place::Closed,
            (Place::AfterQuote | Place::Closed, _) => return Ok(Some(opened_on)),
            (Place::CellStart | Place::Unquoted, _) => Place::Unquoted,
        };
    }
    Ok((place == Place::Quoted).then_some(opened_on))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quote_that_would_change_the_text_is_stray() {
        for (text, line) in [
            ("a,\"b \"\"c\"\"\nd\"\r\n5\" nail,\"\" ,\"x\"", None),
            ("id,text\n1,\"never closed\n2,b\n", Some(2)),
            ("id,text\n1,a\n2,\"Great\" film\n", Some(3)),
            ("1,\"say \\\"hi\\\" now\"\n", Some(1)),
            ("1,\"Good\" \"Bad\"\n", Some(1)),
            ("1,\"one\n2,\"two\"\n", Some(1)),
        ] {
            assert_eq!(
                first_stray(text.as_bytes(), b',', 0).unwrap(),
                line,
                "{text}"
            );
        }
        assert_eq!(
            first_stray(&b"\"A\" title\nid"[..], b',', 10).unwrap(),
            None
        );
    }
}
