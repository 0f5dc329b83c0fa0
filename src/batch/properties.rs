//! The columns that a schema gives a table.

use serde_json::Value;

use crate::table::{Column, Type};
use crate::translate::{items, put, text};

/// A schema without any of these would let every answer pass.
const KEYWORDS: [&str; 8] = [
    "type",
    "properties",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
];
/// Where OpenAI's and Anthropic's APIs put the schema of an answer or of a tool, from the outside in.
const WRAPPERS: [&str; 5] = [
    "json_schema",
    "function",
    "schema",
    "parameters",
    "input_schema",
];

/// It keeps its wrapper's description, which those APIs show to the model.
pub(super) fn unwrapped(mut schema: &Value) -> Value {
    let mut description = None;
    for wrapper in WRAPPERS {
        if let Some(inner) = schema.get(wrapper) {
            description = schema["description"].as_str().or(description);
            schema = inner;
        }
    }
    let mut schema = schema.clone();
    if let Some(outer) = description.filter(|text| !text.is_empty()) {
        let both = format!("{outer}\n{}", text(&schema["description"]));
        put(&mut schema, "description", both.trim_end());
    }
    schema
}

pub(super) fn constrains(schema: &Value) -> bool {
    KEYWORDS.iter().any(|keyword| schema.get(keyword).is_some())
}

pub(super) fn columns(schema: &Value) -> Vec<Column> {
    let whole = referred_to(schema, schema);
    let parts = items(&whole["allOf"])
        .iter()
        .map(|part| referred_to(part, schema));
    let mut properties = serde_json::Map::new();
    for part in std::iter::once(whole).chain(parts) {
        for (name, property) in part["properties"].as_object().into_iter().flatten() {
            properties.entry(name).or_insert_with(|| property.clone());
        }
    }
    let column = |(name, property): (&String, &Value)| {
        let mut names = type_names(property, schema, &mut Vec::new());
        names.retain(|name| *name != "null");
        names.sort_unstable();
        names.dedup();
        let holds = match names[..] {
            ["integer"] => Type::Integer,
            ["number"] | ["integer", "number"] => Type::Number,
            ["boolean"] => Type::Boolean,
            _ => Type::Text,
        };
        Column::new(name, holds)
    };
    properties.iter().map(column).collect()
}

fn referred_to<'a>(part: &'a Value, schema: &'a Value) -> &'a Value {
    let pointer = part["$ref"]
        .as_str()
        .and_then(|name| name.strip_prefix('#'));
    pointer
        .and_then(|pointer| schema.pointer(pointer))
        .unwrap_or(part)
}

/// Pydantic writes an optional field as a choice of two, and an enumeration as a reference.
fn type_names<'a>(
    property: &'a Value,
    schema: &'a Value,
    followed: &mut Vec<&'a str>,
) -> Vec<&'a str> {
    if let Some(reference) = property["$ref"].as_str() {
        // Its types have been counted already.
        if followed.contains(&reference) {
            return Vec::new();
        }
        followed.push(reference);
    }
    let property = referred_to(property, schema);
    match (
        &property["type"],
        property.get("anyOf").or(property.get("oneOf")),
    ) {
        (Value::String(name), _) => vec![name],
        (Value::Array(names), _) => names.iter().filter_map(Value::as_str).collect(),
        (_, Some(choices)) => items(choices)
            .iter()
            .flat_map(|choice| type_names(choice, schema, followed))
            .collect(),
        _ => vec!["any"],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_is_found_in_each_apis_wrapping() {
        let schema = json!({ "type": "object", "properties": { "schema": { "type": "string" } } });
        for wrapped in [
            schema.clone(),
            json!({ "type": "json_schema", "json_schema": { "name": "a", "schema": schema } }),
            json!({ "type": "function", "function": { "name": "f", "parameters": schema } }),
            json!({ "name": "f", "input_schema": schema }),
        ] {
            assert_eq!(unwrapped(&wrapped), schema);
        }
        let described = json!({ "function": { "description": "Rates it", "parameters": schema } });
        assert_eq!(unwrapped(&described)["description"], "Rates it");
        assert_eq!(columns(&json!({ "allOf": [schema, schema] })).len(), 1);
        assert!(constrains(&schema) && !constrains(&json!({ "score": "integer" })));
    }

    #[test]
    fn types_are_found_behind_choices_and_references() {
        let optional = |part: Value| json!({ "anyOf": [part, { "type": "null" }] });
        let schema = json!({
            "$ref": "#/$defs/Label",
            "$defs": {
                "Stars": { "type": "integer", "enum": [1, 2] },
                "Circle": optional(json!({ "$ref": "#/$defs/Circle" })),
                "Label": { "properties": {
                    "stars": optional(json!({ "$ref": "#/$defs/Stars" })),
                    "ok": optional(json!({ "type": "boolean" })),
                    "share": { "type": ["number", "integer", "null"] },
                    "mixed": { "anyOf": [{ "type": "integer" }, { "const": "none" }] },
                    "circle": { "$ref": "#/$defs/Circle" },
                } },
            },
        });
        let types: Vec<_> = columns(&schema).iter().map(|column| column.holds).collect();
        assert_eq!(
            types,
            [
                Type::Integer,
                Type::Boolean,
                Type::Number,
                Type::Text,
                Type::Text
            ]
        );
    }
}
