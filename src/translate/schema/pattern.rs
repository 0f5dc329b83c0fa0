//! A schema's `pattern`, in the small part of regular expressions that llama.cpp turns into a correct grammar.
//!
//! That grammar must be anchored at both ends, and has no `\d`, no lazy repetition and few escapes. It is matched
//! against the JSON text, where a quote is two characters. Ollama has the same code.

use std::fmt::Write;

use regex_syntax::hir::{
    Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Look, Repetition,
};

/// llama.cpp cannot parse a grammar with a larger count.
pub(super) const MAX_REPETITIONS: u32 = 1999;
/// The characters that JSON writes with a backslash and a letter. Other control characters are never generated.
const ESCAPED: [(char, char); 5] = [
    ('"', '"'),
    ('\\', '\\'),
    ('\n', 'n'),
    ('\r', 'r'),
    ('\t', 't'),
];

/// A longer one would take the engine seconds to compile.
const MAX_GRAMMAR_PATTERN: usize = 64 << 10;

/// Respells ECMAScript's syntax, in which digits and word characters are ASCII, and more punctuation is plain text.
pub(super) fn with_plain_syntax(source: &str) -> String {
    let mut plain = String::new();
    let mut is_in_class = false;
    let mut follows_shorthand = false;
    let mut rest = source;
    while let Some(character) = rest.chars().next() {
        let token_length = match character {
            '\\' if rest.starts_with("\\p{")
                || rest.starts_with("\\P{")
                || rest.starts_with("\\u{") =>
            {
                rest.find('}').map_or(rest.len(), |end| end + 1)
            }
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            '{' if !is_in_class => count_length(rest).unwrap_or(1),
            _ => character.len_utf8(),
        };
        let (token, after) = rest.split_at(token_length);
        rest = after;
        let is_by_shorthand = follows_shorthand || is_shorthand(rest.get(..2).unwrap_or_default());
        plain += match (token, is_in_class) {
            ("\\d", true) => "0-9",
            ("\\w", true) => "0-9A-Za-z_",
            ("\\d", false) => "[0-9]",
            ("\\w", false) => "[0-9A-Za-z_]",
            ("\\D", _) => "[^0-9]",
            ("\\W", _) => "[^0-9A-Za-z_]",
            ("-", true) if is_by_shorthand => "\\-",
            ("[", true) => "\\[",
            ("&", true) => "\\x26",
            ("~", true) => "\\x7E",
            ("{", false) => "\\{",
            ("}", false) => "\\}",
            _ => token,
        };
        follows_shorthand = is_shorthand(token);
        is_in_class = token == "[" || (is_in_class && token != "]");
    }
    plain
}

fn is_shorthand(token: &str) -> bool {
    ["\\d", "\\w", "\\s", "\\D", "\\W", "\\S"].contains(&token)
}

/// Of the `{2}` or `{2,5}` with which a text starts.
fn count_length(text: &str) -> Option<usize> {
    let inside = text.get(1..)?;
    let length = inside.find(|c: char| !c.is_ascii_digit() && c != ',')?;
    let is_count =
        inside.starts_with(|c: char| c.is_ascii_digit()) && inside[length..].starts_with('}');
    is_count.then_some(length + 2)
}

pub(super) fn parse(source: &str) -> Result<Hir, String> {
    regex_syntax::parse(&with_plain_syntax(source)).map_err(|error| {
        let error = error.to_string();
        let reason = error.rsplit("error: ").next().unwrap_or_default();
        unusable(source, reason)
    })
}

fn unusable(source: &str, reason: &str) -> String {
    format!("the `pattern` {source:?} cannot be enforced: {reason}")
}

/// A pattern for the JSON text of the strings that `source` matches.
pub(super) fn for_grammar(source: &str) -> Result<String, String> {
    let whole = anchored(&anchored(&parse(source)?, Look::Start), Look::End);
    let mut pattern = String::from("^");
    write(&whole, &mut pattern).map_err(|reason| unusable(source, reason))?;
    Ok(pattern + "$")
}

/// Removes the anchor at one end. Where there is none, any text may stand there.
fn anchored(pattern: &Hir, anchor: Look) -> Hir {
    match pattern.kind() {
        HirKind::Look(look) if *look == anchor => Hir::empty(),
        HirKind::Capture(group) => anchored(&group.sub, anchor),
        HirKind::Alternation(choices) => {
            Hir::alternation(choices.iter().map(|one| anchored(one, anchor)).collect())
        }
        HirKind::Concat(parts) => {
            let mut parts = parts.clone();
            let outermost = if anchor == Look::Start {
                parts.first_mut()
            } else {
                parts.last_mut()
            };
            if let Some(part) = outermost {
                *part = anchored(part, anchor);
            }
            Hir::concat(parts)
        }
        _ => {
            let any_text = Hir::repetition(Repetition {
                min: 0,
                max: None,
                greedy: true,
                sub: Hir::dot(Dot::AnyChar).into(),
            });
            if anchor == Look::Start {
                Hir::concat(vec![any_text, pattern.clone()])
            } else {
                Hir::concat(vec![pattern.clone(), any_text])
            }
        }
    }
}

fn write(pattern: &Hir, out: &mut String) -> Result<(), &'static str> {
    if out.len() > MAX_GRAMMAR_PATTERN {
        return Err("it is too large");
    }
    match pattern.kind() {
        HirKind::Empty => {}
        HirKind::Look(_) => {
            return Err("it has a word boundary, or an anchor that is not at an end");
        }
        HirKind::Literal(literal) => {
            for character in String::from_utf8_lossy(&literal.0).chars() {
                if character.is_ascii_alphanumeric() {
                    out.push(character);
                } else {
                    write_class(&class_of(character, character), out)?;
                }
            }
        }
        HirKind::Class(Class::Unicode(class)) => write_class(class, out)?,
        HirKind::Class(Class::Bytes(_)) => return Err("part of it matches no text"),
        HirKind::Capture(group) => write(&group.sub, out)?,
        HirKind::Concat(parts) => parts.iter().try_for_each(|part| write(part, out))?,
        HirKind::Alternation(choices) => {
            for (position, choice) in choices.iter().enumerate() {
                out.push(if position == 0 { '(' } else { '|' });
                write(choice, out)?;
            }
            out.push(')');
        }
        HirKind::Repetition(repetition) => write_repetition(repetition, out)?,
    }
    Ok(())
}

fn write_repetition(repetition: &Repetition, out: &mut String) -> Result<(), &'static str> {
    let Repetition { min, max, sub, .. } = repetition;
    if max.unwrap_or(*min) > MAX_REPETITIONS {
        return Err("it counts to 2000 or more");
    }
    if matches!(sub.kind(), HirKind::Class(_)) {
        write(sub, out)?;
    } else {
        out.push('(');
        write(sub, out)?;
        out.push(')');
    }
    *out += &match (min, max) {
        (0, None) => "*".into(),
        (1, None) => "+".into(),
        (0, Some(1)) => "?".into(),
        (min, None) => format!("{{{min},}}"),
        (min, Some(max)) => format!("{{{min},{max}}}"),
    };
    Ok(())
}

fn class_of(first: char, last: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(first, last)])
}

fn write_class(class: &ClassUnicode, out: &mut String) -> Result<(), &'static str> {
    let mut plain = class.clone();
    plain.difference(&class_of('\0', '\x1f'));
    let mut choices = Vec::new();
    for (character, letter) in ESCAPED {
        if class
            .iter()
            .any(|range| (range.start()..=range.end()).contains(&character))
        {
            plain.difference(&class_of(character, character));
            choices.push(bracketed(&class_of('\\', '\\')) + &bracketed(&class_of(letter, letter)));
        }
    }
    let has_escapes = !choices.is_empty();
    if !plain.ranges().is_empty() {
        choices.insert(0, bracketed(&plain));
    }
    match &choices[..] {
        [] => return Err("it needs a control character"),
        [only] if !has_escapes => *out += only,
        _ => *out += &format!("({})", choices.join("|")),
    }
    Ok(())
}

fn bracketed(class: &ClassUnicode) -> String {
    let spell = |character: char, out: &mut String| match u32::from(character) {
        _ if character.is_ascii_alphanumeric() => write!(out, "{character}"),
        code @ ..=0xff => write!(out, "\\x{code:02X}"),
        code @ ..=0xffff => write!(out, "\\u{code:04X}"),
        code => write!(out, "\\U{code:08X}"),
    };
    let mut text = String::from("[");
    for range in class.iter() {
        spell(range.start(), &mut text).ok();
        if range.end() != range.start() {
            text.push('-');
            spell(range.end(), &mut text).ok();
        }
    }
    text + "]"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::translate::Schema;

    #[test]
    fn escapes_and_lazy_counts_are_spelt_out() {
        assert_eq!(for_grammar(r"^\d{5}$").unwrap(), "^[0-9]{5,5}$");
        assert_eq!(for_grammar(r"^ab\.?c+?$").unwrap(), r"^ab([\x2E])?(c)+$");
        for refused in [r"^\bx$", r"^(?!a)b$", r"^a{2000}$", r"^(a)\1$"] {
            assert!(for_grammar(refused).unwrap_err().contains("`pattern`"));
        }
    }

    const PATTERNS: [&str; 9] = [
        r"^\d{2}$",
        r"\d-",
        r"^a|b$",
        r"^a$|^ab$|^$",
        r#"^[^a"]+$"#,
        r"^[\w\-.]*\s?\\$",
        r"^(?:a.){1,2}?\/?$",
        r"^\D\W\S",
        r#"^(é|"|\n)+$"#,
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 600, ..crate::testing::seeded() })]

        /// The reference is the validator's own reading of the original.
        #[test]
        fn the_rewritten_pattern_matches_the_json_of_the_same_strings(
            source in prop::sample::select(&PATTERNS[..]),
            text in "[ab1é٣\" \\\\\n./-]{0,3}",
        ) {
            let json = json!(text).to_string();
            let is_valid = Schema::compile(&json!({ "pattern": source })).unwrap().check(&json).is_ok();
            let rewritten = regex::Regex::new(&for_grammar(source).unwrap()).unwrap();
            prop_assert_eq!(rewritten.is_match(&json[1..json.len() - 1]), is_valid);
        }
    }
}
