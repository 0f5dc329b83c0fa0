//! Finding what the CSV parser would pass in silence: quotes that it would drop from a text or join rows with, and
//! empty lines.

use std::io::{self, BufRead};

#[derive(Clone, Copy, PartialEq)]
enum QuoteState {
    CellStart,
    Unquoted,
    Quoted,
    /// The quote closed the cell's text, unless another follows at once.
    AfterQuote,
    /// Only spaces have followed that.
    Closed,
}

/// The numbers of lines.
#[derive(Default)]
pub(super) struct Findings {
    /// Where the first cell starts whose quote is never closed, or is closed before the cell ends.
    pub stray_quote: Option<u64>,
    /// The first that is empty, or has only empty cells, and stands between rows that are not.
    pub first_gap: Option<u64>,
}

/// The first `skipped` bytes are not judged. `quote` is `None` if quotes are plain text.
pub(super) fn scan(
    text: impl BufRead,
    delimiter: u8,
    quote: Option<u8>,
    skipped: u64,
) -> io::Result<Findings> {
    let mut findings = Findings::default();
    let mut gaps = Gaps::default();
    let mut place = QuoteState::CellStart;
    let mut line = 1;
    let mut opened_on = 0;
    let mut previous = 0;
    for (offset, byte) in (0..).zip(text.bytes()) {
        let byte = byte?;
        let is_line_break = byte == b'\r' || (byte == b'\n' && previous != b'\r');
        previous = byte;
        line += u64::from(is_line_break);
        if offset < skipped {
            continue;
        }
        let is_quote = Some(byte) == quote;
        match byte {
            _ if is_line_break && place != QuoteState::Quoted => gaps.end_line(line - 1),
            _ if is_quote => gaps.has_quote = true,
            _ if byte == delimiter && place != QuoteState::Quoted => gaps.has_delimiter = true,
            _ => gaps.has_text |= !byte.is_ascii_whitespace(),
        }
        let ends_cell = [delimiter, b'\n', b'\r'].contains(&byte);
        place = match (place, byte) {
            (QuoteState::CellStart, _) if is_quote => {
                opened_on = line;
                QuoteState::Quoted
            }
            (QuoteState::Quoted, _) if is_quote => QuoteState::AfterQuote,
            (QuoteState::Quoted, _) | (QuoteState::AfterQuote, b'"') => QuoteState::Quoted,
            _ if ends_cell => QuoteState::CellStart,
            (QuoteState::AfterQuote | QuoteState::Closed, b' ') => QuoteState::Closed,
            (QuoteState::AfterQuote | QuoteState::Closed, _) => {
                findings.stray_quote = Some(opened_on);
                return Ok(findings);
            }
            (QuoteState::CellStart | QuoteState::Unquoted, _) => QuoteState::Unquoted,
        };
    }
    gaps.end_line(line);
    findings.first_gap = gaps.first;
    findings.stray_quote = (place == QuoteState::Quoted).then_some(opened_on);
    Ok(findings)
}

#[derive(Default)]
struct Gaps {
    /// These three are about the present line.
    has_text: bool,
    has_quote: bool,
    has_delimiter: bool,
    /// How many lines have had text. The first is the header.
    rows: u64,
    /// The first empty line beneath the header. It is a gap once a row follows.
    empty: Option<u64>,
    first: Option<u64>,
}

impl Gaps {
    fn end_line(&mut self, number: u64) {
        // A lone `""` is a missing value, and keeps its row.
        if self.has_text || (self.has_quote && !self.has_delimiter) {
            self.rows += 1;
            self.first = self.empty;
        } else if self.rows > 0 {
            self.empty.get_or_insert(number);
        }
        (self.has_text, self.has_quote, self.has_delimiter) = (false, false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stray(text: &[u8], delimiter: u8, skipped: u64) -> io::Result<Option<u64>> {
        Ok(scan(text, delimiter, Some(b'"'), skipped)?.stray_quote)
    }

    #[test]
    fn a_gap_is_an_empty_row_with_rows_on_both_sides() {
        for (text, line) in [
            ("\ntext\na\nb\n\n\n", None),
            ("text\na\n\nb\n", Some(3)),
            ("id,text\r\n1,a\r\n,\r\n2,b", Some(3)),
            ("text\n\"a\n\nb\"\n\"\"\nc\n", None),
        ] {
            assert_eq!(
                scan(text.as_bytes(), b',', Some(b'"'), 0)
                    .unwrap()
                    .first_gap,
                line,
                "{text}"
            );
        }
    }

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
