//! Text on its way from a person's file, or to a shell or a terminal.

use std::path::Path;

use crate::error::{Context, Error, Hint, Result};

/// Reads a file that a person wrote: UTF-8, or whatever its byte order mark says.
///
/// # Errors
///
/// If it cannot be read, or is no such text.
pub fn read_file(path: &Path) -> Result<String> {
    let file = std::fs::File::open(path).context(format!("cannot read {}", path.display()));
    read(path.display(), file.hint("check its path")?)
}

/// As [`read_file`], from any source.
///
/// # Errors
///
/// If it cannot be read, or is no such text.
pub fn read(name: impl std::fmt::Display, mut source: impl std::io::Read) -> Result<String> {
    let unreadable = format!("cannot read {name}");
    let mut bytes = Vec::new();
    source
        .read_to_end(&mut bytes)
        .context(&unreadable)
        .hint("check that it is a file")?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => Err(Error::usage(unreadable)
            .because("it is not UTF-8 text")
            .with_hint("save it as UTF-8")),
    }
}

/// Quotes a word for any POSIX shell.
pub fn quote(word: &str) -> String {
    let plain = |c: char| {
        c.is_ascii_alphanumeric() || "_-./:,@%+".contains(c) || (c == '=' && word.starts_with('-'))
    };
    if !word.is_empty() && word.chars().all(plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Words as one line for a shell.
pub fn quote_all<S: AsRef<str>>(words: &[S]) -> String {
    words
        .iter()
        .map(|word| quote(word.as_ref()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Quotes a path, leaving a leading `~` or `$NAME` for the shell to expand.
pub(crate) fn quote_path(path: &str) -> String {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let name = if first == "~" {
        Some("HOME")
    } else {
        first
            .strip_prefix('$')
            .map(|name| name.trim_matches(['{', '}']))
    };
    match name.filter(|name| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    }) {
        Some(name) => format!("\"${name}\"/{}", quote(rest)),
        None => quote(path),
    }
}

/// Removes escape sequences and control characters, so that another program's words cannot drive the terminal.
pub fn printable(text: &str) -> String {
    console::strip_ansi_codes(text)
        .chars()
        .filter(|c| !c.is_control() || matches!(c, '\n' | '\t'))
        .collect()
}

/// The last `count` lines that are not blank.
pub fn last_lines(text: &str, count: usize) -> String {
    let mut lines: Vec<_> = text
        .lines()
        .rev()
        .filter(|line| !line.trim().is_empty())
        .take(count)
        .collect();
    lines.reverse();
    lines.join("\n")
}

/// What stays the same in a message while its figures move.
pub fn wording(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_digit(), "")
}

/// `1 GPU`, `2 GPUs`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// A moment in local time, with the date unless it is today.
pub fn clock(at: jiff::Timestamp) -> String {
    let at = at.to_zoned_datetime(jiff::tz::TimeZone::system());
    at.strftime(if at.date() == jiff::ZonedDateTime::now().date() {
        "%H:%M"
    } else {
        "%b %-d %H:%M"
    })
    .to_string()
}

/// The zone of [`clock`]: its name, or else its offset.
pub(crate) fn time_zone() -> String {
    let now = jiff::ZonedDateTime::now();
    match now.time_zone().iana_name() {
        Some(name) => name.into(),
        None => now.strftime("%:z").to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{hostile, printed_by};

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn real_shells_read_quoted_words_back_unchanged(words in prop::collection::vec("[ -~\n\té]{0,12}", 1..6)) {
            for shell in ["sh", "bash"] {
                let script = format!("printf '%s\\0' {}", quote_all(&words));
                let read = printed_by(shell, &script);
                prop_assert_eq!(read.split_terminator('\0').collect::<Vec<_>>(), words.clone());
            }
        }

        #[test]
        fn a_real_shell_expands_a_paths_home_and_nothing_else(rest in hostile()) {
            let read = |path: String| printed_by("sh", &format!("printf %s {}", quote_path(&path)));
            prop_assert_eq!(read(format!("~/{rest}")), format!("/home/{rest}"));
            prop_assert_eq!(read(format!("$({rest})/x")), format!("$({rest})/x"));
        }
    }

    #[test]
    fn only_a_leading_variable_is_left_to_the_shell() {
        assert_eq!(quote_path("~/my bin"), "\"$HOME\"/'my bin'");
        assert_eq!(quote_path("${WORK}/$x"), "\"$WORK\"/'$x'");
        assert_eq!(quote_path("$(id)/x"), "'$(id)/x'");
    }

    #[test]
    fn escapes_do_not_reach_the_terminal() {
        assert_eq!(printable("a\x1b[31mb\x07\r\nc\u{9b}"), "ab\nc");
    }
}
