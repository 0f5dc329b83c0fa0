//! Text that was cut inside an emoji. JavaScript and Python write the remaining half as `\ud83d`, which engines reject.

use bytes::Bytes;

const ESCAPE_LENGTH: usize = r"\ud83d".len();

/// The UTF-16 code unit that `json` starts with, if it starts with such an escape.
fn code_unit(json: &[u8]) -> Option<u16> {
    let digits = json.strip_prefix(br"\u")?.get(..4)?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// With the replacement character for each half of a pair that stands alone. `None` if there is none.
pub(crate) fn without_lone_surrogates(json: &[u8]) -> Option<Bytes> {
    let mut repaired: Option<Vec<u8>> = None;
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        let next = || code_unit(&json[at + ESCAPE_LENGTH..]);
        at += match code_unit(&json[at..]) {
            Some(0xd800..=0xdbff) if matches!(next(), Some(0xdc00..=0xdfff)) => 2 * ESCAPE_LENGTH,
            Some(0xd800..=0xdfff) => {
                let copy = repaired.get_or_insert_with(|| json.to_vec());
                copy[at..at + ESCAPE_LENGTH].copy_from_slice(br"\ufffd");
                ESCAPE_LENGTH
            }
            _ => 2,
        };
    }
    repaired.map(Bytes::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_half_that_stands_alone_is_replaced() {
        let repaired = |json: &str| {
            let bytes = without_lone_surrogates(json.as_bytes())?;
            Some(serde_json::from_slice::<String>(&bytes).unwrap())
        };
        assert_eq!(repaired(r#""Hi \ud83d""#).unwrap(), "Hi \u{fffd}");
        assert_eq!(
            repaired(r#""\uDE00\ud83d\ud83d\ude00""#).unwrap(),
            "\u{fffd}\u{fffd}😀"
        );
        assert_eq!(repaired(r#""\ud83d\ude00 \u00e9 \\ud83d""#), None);
        crate::testing::withstands_damage(&[r#""\ud83d\ude00\ud83d\\""#], |text| {
            without_lone_surrogates(text.as_bytes())
        });
    }
}
