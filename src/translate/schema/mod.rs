//! JSON schemas: checking a value against one, and rewriting one so that an engine's grammar can enforce it.

pub(super) mod grammar;
mod pattern;
pub(super) mod references;

use jsonschema::{Draft, Validator};
use serde_json::{Map, Value};

/// Few schemas say which they follow, and Pydantic 1 and OpenAPI write the older ones.
const DRAFTS: [Draft; 3] = [Draft::Draft202012, Draft::Draft7, Draft::Draft4];

/// These say nothing of a value, so one that is written wrongly does no harm.
const ANNOTATIONS: [&str; 7] = [
    "$schema",
    "$id",
    "$comment",
    "title",
    "description",
    "examples",
    "default",
];

/// Keywords that an engine's grammar may fail to enforce, though it usually does.
const DOUBTFUL: [&str; 3] = ["pattern", "maxLength", "maxItems"];

/// Explaining a misfit tries every alternative at each level, so it is done only for this many levels.
const MAX_EXPLAINED_DEPTH: usize = 4;

/// Keywords whose value is a schema, or a list of schemas, for the same value as their parent.
const IN_PLACE: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else"];
/// Keywords whose value is a schema, or a list of schemas, for parts of their parent's value.
const FOR_PARTS: [&str; 8] = [
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
];
/// Keywords whose value maps names to schemas.
const BY_NAME: [&str; 5] = [
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
];

pub(crate) struct Schema(Validator);

impl Schema {
    /// It reads no file and no URL, so a schema that refers to one is an error.
    pub fn compile(schema: &Value) -> Result<Self, String> {
        references::check(schema)?;
        let mut plain = schema.clone();
        visit(&mut plain, &mut |keywords| {
            keywords.retain(|keyword, value| {
                let is_of_draft_3 = keyword == "required" && value.is_boolean();
                !is_of_draft_3 && !ANNOTATIONS.contains(&keyword.as_str())
            });
            if let Some(Value::String(source)) = keywords.get_mut("pattern") {
                pattern::parse(source)?;
                *source = pattern::with_plain_syntax(source);
            }
            Ok(())
        })?;
        let build = |draft| {
            jsonschema::options()
                .with_draft(draft)
                .should_validate_formats(true)
                .build(&plain)
        };
        let [newest, older @ ..] = DRAFTS;
        let built = build(newest).or_else(|error| {
            older
                .into_iter()
                .find_map(|draft| build(draft).ok())
                .ok_or(error)
        });
        built.map(Self).map_err(|error| explain(&error))
    }

    /// For a schema that nobody has promised to keep to. `None` if an engine can be trusted with all of it.
    pub(super) fn of_doubtful_keywords(schema: &Value) -> Option<Self> {
        const STRUCTURE: [&str; 8] = [
            "properties",
            "items",
            "prefixItems",
            "allOf",
            "anyOf",
            "$ref",
            "$defs",
            "definitions",
        ];
        if !DOUBTFUL.iter().any(|keyword| has_keyword(schema, keyword)) {
            return None;
        }
        let mut relaxed = schema.clone();
        let relax = &mut |keywords: &mut Keywords| {
            keywords.retain(|keyword, _| {
                STRUCTURE.contains(&keyword.as_str()) || DOUBTFUL.contains(&keyword.as_str())
            });
            Ok(())
        };
        visit(&mut relaxed, relax)
            .and_then(|()| Self::compile(&relaxed))
            .ok()
    }

    pub fn check(&self, json: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(json).map_err(|_| "it is not JSON")?;
        if self.0.is_valid(&value) {
            return Ok(());
        }
        if depth(&value) > MAX_EXPLAINED_DEPTH {
            return Err("part of it does not fit".into());
        }
        self.0.validate(&value).map_err(|error| explain(&error))
    }
}

fn explain(error: &jsonschema::ValidationError<'_>) -> String {
    format!("at '{}': {:.300}", error.instance_path(), error.to_string())
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Refuses what no engine can hold an answer to.
pub(super) fn check_enforceable(schema: &Value) -> Result<(), String> {
    references::check(schema)?;
    visit(
        &mut schema.clone(),
        &mut |keywords| match keywords.get("pattern").and_then(Value::as_str) {
            Some(source) => pattern::parse(source).map(drop),
            None => Ok(()),
        },
    )
}

/// Whether the schema, or any schema inside it, has this keyword.
pub(super) fn has_keyword(schema: &Value, keyword: &str) -> bool {
    let mut is_found = false;
    let visited = visit(&mut schema.clone(), &mut |keywords| {
        is_found |= keywords.contains_key(keyword);
        Ok(())
    });
    visited.is_ok() && is_found
}

type Keywords = Map<String, Value>;

/// Calls `change` for a schema and then for each schema inside it. Data, such as that of `enum`, is left alone.
fn visit(
    schema: &mut Value,
    change: &mut impl FnMut(&mut Keywords) -> Result<(), String>,
) -> Result<(), String> {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(|one| visit(one, change)),
        _ => return Ok(()),
    };
    change(keywords)?;
    for (keyword, value) in keywords {
        let keyword = keyword.as_str();
        if IN_PLACE.contains(&keyword) || FOR_PARTS.contains(&keyword) {
            visit(value, change)?;
        } else if let (true, Value::Object(named)) = (BY_NAME.contains(&keyword), value) {
            named.values_mut().try_for_each(|one| visit(one, change))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(schema: &Value) -> String {
        Schema::compile(schema).err().unwrap()
    }

    #[test]
    fn a_schema_reads_no_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "false").unwrap();
        let schema = json!({ "$ref": format!("file://{}", file.path().display()) });
        assert!(refusal(&schema).contains("`$ref`"));
    }

    #[test]
    fn a_lookahead_is_refused_by_its_keyword_unless_it_is_only_data() {
        let lookahead = json!({ "pattern": "^(?!admin)[a-z]+$" });
        assert!(refusal(&json!({ "properties": { "user": lookahead } })).contains("`pattern`"));
        assert!(Schema::compile(&json!({ "const": lookahead })).is_ok());
    }

    #[test]
    fn a_format_is_checked() {
        let schema = Schema::compile(&json!({ "format": "date" })).unwrap();
        assert!(schema.check("\"2024-02-29\"").is_ok());
        assert!(schema.check("\"2023-02-29\"").is_err());
    }

    #[test]
    fn older_drafts_and_careless_annotations_are_read() {
        for (schema, good, bad) in [
            (
                json!({ "items": [{ "type": "string" }, { "type": "integer" }] }),
                r#"["a", 1]"#,
                r#"["a", "b"]"#,
            ),
            (json!({ "minimum": 0, "exclusiveMinimum": true }), "1", "0"),
            (
                json!({ "type": "string", "required": true, "description": null, "examples": "x" }),
                r#""a""#,
                "1",
            ),
            (
                json!({ "pattern": r"^[\w-\.]+@x$" }),
                r#""a-b.c@x""#,
                r#""a b@x""#,
            ),
            (json!({ "pattern": r"^[^[\]]+$" }), r#""a""#, r#""a[""#),
            (
                json!({ "pattern": r"^{{a{2}}}$" }),
                r#""{{aa}}""#,
                r#""{{a}}""#,
            ),
        ] {
            let compiled = Schema::compile(&schema).unwrap();
            assert!(
                compiled.check(good).is_ok() && compiled.check(bad).is_err(),
                "{schema}"
            );
        }
    }

    #[test]
    fn a_deep_tree_of_alternatives_is_checked_without_trying_every_path() {
        let operation = |name| json!({ "type": "object", "properties": { "of": { "$ref": "#" }, "op": { "const": name } } });
        let choices = ["+", "-", "*", "/", "^", "%"].map(operation);
        let schema = Schema::compile(
            &json!({ "anyOf": ([&choices[..], &[json!({ "type": "number" })]].concat()) }),
        )
        .unwrap();
        let tree = |leaf: Value| {
            (0..30)
                .fold(leaf, |inner, _| json!({ "of": inner, "op": "%" }))
                .to_string()
        };
        assert!(schema.check(&tree(json!(1))).is_ok());
        assert!(schema.check(&tree(json!("one"))).is_err());
    }

    #[test]
    fn without_a_promise_only_what_an_engine_may_miss_is_checked() {
        let schema = json!({ "properties": { "a": { "minimum": 50.5 }, "b": { "maxLength": 2 } } });
        let doubtful = Schema::of_doubtful_keywords(&schema).unwrap();
        assert!(
            doubtful.check(r#"{"a": 1, "b": "x"}"#).is_ok()
                && doubtful.check(r#"{"b": "xyz"}"#).is_err()
        );
    }
}
