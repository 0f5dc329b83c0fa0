//! A batch's input as a sequence of requests, whatever its source.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::attachment::AttachmentFinder;
use super::input_table::InputTable;
use super::item::{Item, ItemKey};
use super::lines::RequestLines;
use super::mistakes::FORMAT_HINT;
use crate::error::{Error, Kind, Result};
use crate::table::{Cell, Rows};

/// Where a batch's requests come from.
#[derive(Clone)]
pub(crate) enum BatchInput {
    Lines {
        paths: Vec<PathBuf>,
        /// For the lines that name none.
        model: Option<String>,
        /// Set if a line may name a file of this machine.
        attachments: Option<Arc<AttachmentFinder>>,
    },
    Table(Arc<InputTable>),
}

impl BatchInput {
    /// For a file that anyone may have sent.
    pub fn lines(path: impl Into<PathBuf>) -> Self {
        Self::Lines {
            paths: vec![path.into()],
            model: None,
            attachments: None,
        }
    }

    pub fn check_readable(&self) -> Result<()> {
        Items::open(self).map(drop)
    }

    pub(super) fn attachments(&self) -> Option<&AttachmentFinder> {
        match self {
            Self::Lines { attachments, .. } => attachments.as_deref(),
            Self::Table(input_table) => Some(&input_table.attachments),
        }
    }

    pub fn input_table(&self) -> Option<&InputTable> {
        match self {
            Self::Lines { .. } => None,
            Self::Table(input_table) => Some(input_table),
        }
    }
}

pub(super) enum Items {
    Lines(RequestLines),
    Rows {
        input_table: Arc<InputTable>,
        rows: Rows,
        /// How many items it has given.
        count: u64,
        /// Of the latest item's row.
        cells: Vec<Cell>,
    },
}

impl Items {
    pub fn open(input: &BatchInput) -> Result<Self> {
        Ok(match input {
            BatchInput::Lines {
                paths,
                model,
                attachments,
            } => Self::Lines(RequestLines::open(
                paths,
                model.clone(),
                attachments.clone(),
            )?),
            BatchInput::Table(input_table) => Self::Rows {
                rows: input_table.rows()?,
                input_table: input_table.clone(),
                count: 0,
                cells: Vec::new(),
            },
        })
    }

    /// Where the latest item is, such as `row 7`.
    pub fn place(&self) -> String {
        match self {
            Self::Lines(lines) => format!("line {}", lines.line()),
            Self::Rows {
                input_table, count, ..
            } => format!("row {}", count.div_ceil(input_table.items_in_row())),
        }
    }

    /// Says which item an error is about.
    fn at_latest(&self, error: Error) -> Error {
        match self {
            Self::Lines(lines) => lines.at_line(error),
            Self::Rows { input_table, .. } => {
                let path = input_table.table.path.display();
                error
                    .of_kind(Kind::Usage)
                    .during(format!("cannot use {} of {path}", self.place()))
            }
        }
    }
}

impl Iterator for Items {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Result<Item>> {
        match self {
            Self::Lines(lines) => lines
                .read()
                .map_err(|error| lines.at_line(error))
                .transpose(),
            Self::Rows {
                input_table,
                rows,
                count,
                cells,
            } => {
                let (row, position) = (
                    *count / input_table.items_in_row(),
                    *count % input_table.items_in_row(),
                );
                if position == 0 {
                    *cells = match rows.next()? {
                        Ok(cells) => cells,
                        Err(error) => return Some(Err(error)),
                    };
                }
                *count += 1;
                Some(Ok(input_table.item(row + 1, position as usize, cells)))
            }
        }
    }
}

/// Reads a whole input, and returns how many items it has. `check` may refuse any of them.
pub(super) fn validate(
    input: &BatchInput,
    mut check: impl FnMut(&Item, &Items) -> Result<()>,
) -> Result<u64> {
    let mut items = Items::open(input)?;
    let mut ids = BTreeSet::new();
    let mut count = 0;
    while let Some(item) = items.next().transpose()? {
        // Rows are numbered, and so cannot share an id.
        if input.input_table().is_none() && !ids.insert(ItemKey::of(&item.custom_id)) {
            let problem = format!("an earlier line has the custom_id {:?} too", item.custom_id);
            return Err(items.at_latest(
                Error::new(problem)
                    .with_hint("results are matched by custom_id, so each must be unique"),
            ));
        }
        check(&item, &items).map_err(|error| items.at_latest(error))?;
        count += 1;
    }
    match input {
        _ if count > 0 => Ok(count),
        BatchInput::Lines { paths, .. } => Err(Error::usage(format!(
            "{} has no requests",
            paths[0].display()
        ))
        .with_hint(FORMAT_HINT)),
        BatchInput::Table(input_table) => {
            let problem = format!("{} has no rows", input_table.table.path.display());
            Err(Error::usage(problem).with_hint("a table has a header, and rows beneath it"))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::batch::item::{CHAT, EMBEDDINGS};
    use crate::batch::lines::item;
    use crate::openai::Fields;

    fn read(text: &str) -> Result<Vec<(String, String, Value)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut items = Vec::new();
        validate(&BatchInput::lines(file.path()), |item, _| {
            items.push((
                item.custom_id.clone(),
                item.url.clone(),
                serde_json::from_slice(&item.body.to_bytes()).unwrap(),
            ));
            Ok(())
        })?;
        Ok(items)
    }

    #[test]
    fn a_bom_crlf_blank_lines_and_a_missing_last_newline_change_nothing() {
        let lines = [
            r#"{"custom_id":"a","url":"/v1/completions","body":{"prompt":"x"}}"#,
            r#"{"custom_id":7,"prompt":"y","seed":1.0}"#,
        ];
        let plain = read(&format!("{}\n{}\n", lines[0], lines[1])).unwrap();
        assert_eq!(
            plain[1],
            (
                "7".into(),
                CHAT.into(),
                json!({ "messages": [{ "role": "user", "content": "y" }], "seed": 1 })
            )
        );
        assert_eq!(
            read(&format!("\u{feff}{}\r\n\r\n  \r\n{}", lines[0], lines[1])).unwrap(),
            plain
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        let bad = [
            "{\"prompt\":",
            "[1]",
            "{}",
            r#"{"custom_id":"a","prompt":"again"}"#,
            r#"{"prompt":"x","stream":true}"#,
        ];
        for line in bad.into_iter().chain([
            r#"{"prompt":"x","max_tokens":"9"}"#,
            r#"{"url":"http://other/v1/x","body":{"a":1}}"#,
        ]) {
            let error = read(&format!(
                "{{\"custom_id\":\"a\",\"prompt\":\"x\"}}\n\n{line}\n"
            ))
            .unwrap_err();
            assert!(
                error.to_string().starts_with("cannot use line 3 of") && error.is_usage(),
                "{line}: {error:#}"
            );
        }
    }

    #[test]
    fn what_is_unambiguous_is_accepted() {
        let line = |method: &str, url: &str| {
            format!(r#"{{"method":"{method}",{url}"body":{{"messages":[{{}}]}}}}"#)
        };
        let usual = line("POST", r#""url":"/v1/chat/completions","#);
        let twice = read(&format!("{usual}\n{usual}")).unwrap();
        let urls = [
            r#""url":"v1/chat/completions","#,
            r#""url":"/chat/completions/","#,
            "",
        ];
        for other in urls.map(|url| line("post", url)) {
            assert_eq!(
                read(&format!("[\n  {usual},\n  {other}\n]")).unwrap(),
                twice
            );
        }
    }

    #[test]
    fn the_cause_of_each_usual_mistake_is_named() {
        let cases = [
            (r#"{"prompt": "NaN", "seed": NaN}"#, "NaN"),
            (
                r#"{"prompt": "it's", "echo": False}"#,
                "Python's True, False or None",
            ),
            ("{'prompt': 'a'}", "single quotes"),
            ("{\u{201c}prompt\u{201d}: 1}", "curly quotes"),
            (r#"{"prompt": "a", }"#, "a comma after"),
            ("{\"prompt\": \"a\nb\"}", "line break"),
            ("{\"prompt\": \"a\"\n{\"prompt\": \"b\"}", "no end"),
            (r#"[{"prompt": "a"},"#, "never closed"),
            ("id,prompt\n1,a", "a table's row"),
            ("# prompts", "comment"),
            (r#"{"text": "a", "id": 1}"#, "only id, text"),
            (r#"{"prompt": null}"#, "prompt is empty"),
            (r#"{"url": "/v1/x", "body": "{}"}"#, "in quotes"),
            (
                r#"{"method": "GET", "url": "/v1/x", "body": {"a": 1}}"#,
                "\"GET\"",
            ),
        ];
        for (text, cause) in cases {
            let error = read(text).unwrap_err();
            assert!(
                format!("{error:#}").contains(cause) && error.hint().is_some(),
                "{text}: {error:#}"
            );
        }
    }

    #[test]
    fn other_providers_lines_are_understood() {
        let read = |line: Value| {
            let item = item(Fields::parse(&line.to_string().into()).unwrap(), 1)?;
            let body: Value = serde_json::from_slice(&item.body.to_bytes()).unwrap();
            Ok::<_, Error>((item.custom_id, item.url, body))
        };
        let chat = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 5 });
        let mut for_bedrock = chat.clone();
        for_bedrock["anthropic_version"] = json!("bedrock-2023-05-31");
        let contents = json!([{ "parts": [{ "text": "Hi" }] }]);
        let azure = "https://a.example/openai/deployments/d/chat/completions?api-version=1";
        for (line, url) in [
            (
                json!({ "custom_id": "a", "url": azure, "body": chat }),
                CHAT,
            ),
            (json!({ "custom_id": "a", "body": chat }), CHAT),
            (json!({ "custom_id": "a", "params": chat }), "/v1/messages"),
            (
                json!({ "recordId": "a", "modelInput": for_bedrock }),
                "/v1/messages",
            ),
            (
                json!({ "key": "a", "request": { "contents": contents, "generation_config": { "maxOutputTokens": 5 } } }),
                CHAT,
            ),
            (
                json!({ "key": "a", "request": { "contents": { "parts": { "text": "Hi" } }, "generationConfig": { "max_output_tokens": 5 } } }),
                CHAT,
            ),
            (
                json!({ "key": "a", "request": { "contents": contents }, "generation_config": { "maxOutputTokens": 5 } }),
                CHAT,
            ),
        ] {
            assert_eq!(read(line).unwrap(), ("a".into(), url.into(), chat.clone()));
        }
        assert_eq!(
            read(json!({ "body": { "input": "Hi" } })).unwrap().1,
            EMBEDDINGS
        );
        assert!(read(json!({ "body": { "input": "Hi", "instructions": "x" } })).is_err());
        assert!(read(json!({ "request": { "contents": contents, "tools": [] } })).is_err());
        assert!(
            read(json!({ "request": { "contents": { "role": "system", "parts": "Hi" } } }))
                .is_err()
        );
        assert!(read(json!({ "body": { "prompt": "Hi" }, "temperature": 0 })).is_err());
        assert!(read(json!({ "params": { "messages": [] }, "max_tokens": 5 })).is_err());
    }

    #[test]
    fn a_fingerprint_follows_what_is_asked_and_not_how_it_is_written() {
        let of = |line: &'static str| {
            item(Fields::parse(&line.into()).unwrap(), 1)
                .unwrap()
                .fingerprint()
        };
        let france = of(r#"{"prompt":"France","seed":1}"#);
        // Outputs hold this, so it must be the same in every release.
        assert_eq!(format!("{france:016x}"), "438088dc5340a916");
        assert_eq!(
            of(
                r#"{"seed": 1.0, "model": "m", "messages": [ {"content": "Fr\u0061nce", "role": "user"} ]}"#
            ),
            france
        );
        assert_ne!(of(r#"{"prompt":"Japan","seed":1}"#), france);
        assert_ne!(of(r#"{"prompt":"France","seed":2}"#), france);
    }

    #[test]
    fn lines_withstand_damage() {
        let lines = [
            r#"{"custom_id":7,"url":"/v1/x","body":{"n":2.0}}"#,
            "{\"prompt\":\"a\",\"seed\":1}\r\n{\"input\":[1]}",
        ];
        crate::testing::withstands_damage(&lines, |text| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            validate(&BatchInput::lines(file.path()), |_, _| Ok(()))
        });
    }
}
