//! JSON schemas: checking a value against one, and rewriting one so that an engine's grammar can enforce it.

pub(super) mod grammar;
mod pattern;
pub(super) mod references;

use serde_json::{Map, Value};

const LOCATION: &str = "urn:schema";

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

pub(crate) struct Schema {
    compiled: boon::Schemas,
    root: boon::SchemaIndex,
}

impl Schema {
    /// It reads no file and no URL, so a schema that refers to one is an error.
    pub fn compile(schema: &Value) -> Result<Self, String> {
        check_enforceable(schema)?;
        let mut compiler = boon::Compiler::new();
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        let explain = |error| format!("{error:#}");
        compiler
            .add_resource(LOCATION, schema.clone())
            .map_err(explain)?;
        let mut compiled = boon::Schemas::new();
        let root = compiler.compile(LOCATION, &mut compiled).map_err(explain)?;
        Ok(Self { compiled, root })
    }

    pub fn check(&self, json: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(json).map_err(|_| "it is not JSON")?;
        self.compiled.validate(&value, self.root).map_err(|error| {
            let first = error.causes.first().unwrap_or(&error);
            first.to_string()
        })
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
}
