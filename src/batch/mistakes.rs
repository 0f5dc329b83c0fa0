//! Naming what is wrong with a line that is no JSON object, in the words of whoever wrote it.

use crate::error::Error;

pub(super) const FORMAT_HINT: &str = r#"each line is {"custom_id", "url", "body"} as in OpenAI's batch format, or has "prompt" or "messages""#;

pub(super) fn explain(record: &[u8], error: &serde_json::Error) -> Error {
    let (problem, hint) = in_encoding(record)
        .or_else(|| in_syntax(&String::from_utf8_lossy(record), error))
        .unzip();
    // Its position is counted from the start of the record.
    let words = error.to_string().replace(" at line 1 ", " at ");
    let error = problem.map_or_else(
        || Error::new("it is not valid JSON").because(words),
        Error::new,
    );
    error.with_hint(hint.unwrap_or(FORMAT_HINT))
}

/// A problem, and its hint.
type Mistake = (&'static str, &'static str);

fn in_encoding(record: &[u8]) -> Option<Mistake> {
    Some(match record {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            ("the file is UTF-16", "save it as UTF-8")
        }
        [0x1f, 0x8b, ..] => ("the file is compressed", "unpack it with gunzip first"),
        [b'P', b'K', 3, 4, ..] | [b'P', b'A', b'R', b'1', ..] => (
            "the file is a spreadsheet, an archive or Parquet",
            "save it as JSON lines, with a `prompt` in each",
        ),
        _ if str::from_utf8(record).is_err() => ("it is not UTF-8 text", "save the file as UTF-8"),
        _ => return None,
    })
}

fn in_syntax(record: &str, error: &serde_json::Error) -> Option<Mistake> {
    if record.starts_with('#') || record.starts_with("//") {
        return Some(("it is a comment, and JSON has none", "remove it"));
    }
    if record.starts_with("```") {
        return Some((
            "it is a Markdown code fence",
            "remove it, and the one that closes it",
        ));
    }

    if record.starts_with('[') {
        return Some((
            "it is a list, not an object",
            r#"write a conversation as {"messages": [...]}"#,
        ));
    }
    if !record.starts_with('{') {
        return Some((
            "it is plain text or a table's row, not a JSON object",
            r#"write each request as {"prompt": "..."}"#,
        ));
    }
    let bare = outside_strings(record);
    let has = |signs: &[&str]| signs.iter().any(|sign| bare.contains(sign));
    Some(if has(&["'"]) {
        (
            "it has single quotes, as Python prints a dict",
            "write it with json.dumps",
        )
    } else if has(&["\u{201c}", "\u{201d}"]) {
        (
            "it has curly quotes, as a word processor makes them",
            "use straight ones",
        )
    } else if has(&[":NaN", ",NaN", "[NaN", "Infinity"]) {
        (
            "it has NaN or Infinity, which JSON does not allow",
            "pandas writes a missing value so: fill it in, or write null",
        )
    } else if has(&[":True", ":False", ":None"]) {
        (
            "it has Python's True, False or None",
            "write true, false or null, as json.dumps does",
        )
    } else if has(&[",}", ",]"]) {
        (
            "it has a comma after its last field or item",
            "remove that comma",
        )
    } else if error.to_string().starts_with("control character") {
        (
            "a text in it holds a line break or a tab, or lacks its closing quote",
            r"inside a text, write \n or \t",
        )
    } else if error.is_eof() || bare.matches('{').count() > bare.matches('}').count() {
        (
            "it has no end",
            "add its closing brace, or check whether the file was cut short",
        )
    } else {
        return None;
    })
}

/// What is left of some JSON without its strings and its whitespace.
fn outside_strings(json: &str) -> String {
    let unescaped = json.replace(r"\\", "").replace("\\\"", "");
    unescaped
        .split('"')
        .step_by(2)
        .flat_map(str::split_whitespace)
        .collect()
}

pub(super) fn wrong(problem: &str) -> Error {
    Error::new(problem).with_hint(FORMAT_HINT)
}
