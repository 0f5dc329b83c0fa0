//! A prompt with `{column}` in it.

use crate::error::{Error, Result};
use crate::table::Cell;

pub(super) const BRACE_HINT: &str = "write {{ for a brace that is to stay";

#[derive(Debug, PartialEq)]
pub(super) struct Template {
    /// One more than there are columns: each column's cell goes between two of these.
    texts: Vec<String>,
    pub columns: Vec<String>,
}

impl Template {
    pub fn parse(mut rest: &str) -> Result<Self> {
        let mut texts = Vec::new();
        let mut columns = Vec::new();
        let mut text = String::new();
        while let Some(next) = rest.chars().next() {
            if rest.starts_with("{{") || rest.starts_with("}}") {
                text.push(next);
                rest = &rest[2..];
            } else if next == '{' {
                let Some((name, after)) = rest[1..].split_once('}') else {
                    return Err(Error::usage("the prompt has a { that is never closed")
                        .with_hint(BRACE_HINT));
                };
                texts.push(std::mem::take(&mut text));
                columns.push(name.into());
                rest = after;
            } else {
                text.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
        texts.push(text);
        Ok(Self { texts, columns })
    }

    /// For a text that often holds JSON: only braces around a column's name mean anything, and doubling those keeps them.
    pub fn naming(mut rest: &str, is_column: impl Fn(&str) -> bool) -> Self {
        let mut template = Self {
            texts: Vec::new(),
            columns: Vec::new(),
        };
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once('{') {
            text += before;
            let kept = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_once("}}"));
            if let Some((name, more)) = kept.filter(|(name, _)| is_column(name)) {
                text += &format!("{{{name}}}");
                rest = more;
            } else if let Some((name, more)) =
                after.split_once('}').filter(|(name, _)| is_column(name))
            {
                template.texts.push(std::mem::take(&mut text));
                template.columns.push(name.into());
                rest = more;
            } else {
                text.push('{');
                rest = after;
            }
        }
        template.texts.push(text + rest);
        template
    }

    /// The column's cell alone.
    pub fn of_column(name: &str) -> Self {
        Self {
            texts: vec![String::new(); 2],
            columns: vec![name.into()],
        }
    }

    /// Line breaks are made alike, so that a file gives the same prompts wherever it was saved.
    pub fn fill<'a>(&'a self, cells: impl IntoIterator<Item = &'a Cell>) -> String {
        let cells = cells.into_iter().map(Cell::text).chain([""]);
        let pieces = self
            .texts
            .iter()
            .zip(cells)
            .flat_map(|(text, cell)| [text.as_str(), cell]);
        String::from_iter(pieces)
            .replace("\r\n", "\n")
            .replace('\r', "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubled_braces_stay_and_a_cell_is_never_read_as_a_template() {
        let template = Template::parse("{{\"é\": {a}}} {b c}}").unwrap();
        assert_eq!(template.columns, ["a", "b c"]);
        let cells = [Cell::Text("{b c}\r\n".into()), Cell::Json("7".into())];
        assert_eq!(template.fill(&cells), "{\"é\": {b c}\n} 7}");
        assert!(Template::parse("a {b").is_err());
    }
}
