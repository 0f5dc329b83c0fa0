//! A schema's `$ref`s: refusing those that lead nowhere or never end, and moving their targets.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::{IN_PLACE, visit};

/// How many schemas may apply to one value, counting each way of reaching them.
const MAX_ALTERNATIVES: usize = 10_000;
const MAX_CHAIN_LENGTH: usize = 64;

fn target<'a>(root: &'a Value, reference: &str) -> Result<&'a Value, String> {
    let pointer = reference.strip_prefix('#');
    let pointer =
        pointer.map(|pointer| percent_encoding::percent_decode_str(pointer).decode_utf8_lossy());
    pointer
        .and_then(|pointer| root.pointer(&pointer))
        .ok_or_else(|| {
            format!(
                "the `$ref` {reference:?} is no path within the schema, such as \"#/$defs/Name\""
            )
        })
}

/// A schema may refer to itself for a part of its value, as a tree's does, but not for the whole of it.
pub(super) fn check(root: &Value) -> Result<(), String> {
    let mut counter = AlternativeCounter {
        root,
        counts: HashMap::new(),
        chain: Vec::new(),
    };
    visit(&mut root.clone(), &mut |keywords| {
        if keywords.contains_key("$dynamicRef") || keywords.contains_key("$recursiveRef") {
            return Err("of the ways to refer to a schema, only `$ref` works".into());
        }
        match keywords.get("$ref").and_then(Value::as_str) {
            Some(reference) => counter.behind(reference).map(drop),
            None => Ok(()),
        }
    })
}

pub(super) fn without_dangling(root: &Value) -> Result<Value, String> {
    let mut copy = root.clone();
    visit(&mut copy, &mut |keywords| {
        keywords.retain(|keyword, value| {
            keyword != "$ref"
                || value
                    .as_str()
                    .is_some_and(|reference| target(root, reference).is_ok())
        });
        Ok(())
    })?;
    Ok(copy)
}

struct AlternativeCounter<'a> {
    root: &'a Value,
    counts: HashMap<String, usize>,
    /// The references that are being followed.
    chain: Vec<String>,
}

impl AlternativeCounter<'_> {
    fn behind(&mut self, reference: &str) -> Result<usize, String> {
        if let Some(count) = self.counts.get(reference) {
            return Ok(*count);
        }
        if self.chain.len() == MAX_CHAIN_LENGTH || self.chain.iter().any(|one| one == reference) {
            return Err(format!(
                "the `$ref` {reference:?} goes round in a circle, with no property or item in between"
            ));
        }
        self.chain.push(reference.into());
        let count = self.within(target(self.root, reference)?)?;
        self.chain.pop();
        if count > MAX_ALTERNATIVES {
            return Err(format!(
                "the `$ref` {reference:?} stands for over {MAX_ALTERNATIVES} alternatives"
            ));
        }
        self.counts.insert(reference.into(), count);
        Ok(count)
    }

    fn within(&mut self, schema: &Value) -> Result<usize, String> {
        if let Value::Array(schemas) = schema {
            return schemas.iter().map(|one| self.within(one)).sum();
        }
        let mut count = 1;
        if let Some(reference) = schema["$ref"].as_str() {
            count += self.behind(reference)?;
        }
        for inner in IN_PLACE.iter().filter_map(|keyword| schema.get(keyword)) {
            count += self.within(inner)?;
        }
        Ok(count)
    }
}

/// The `$defs` of a schema that is being put together from others.
#[derive(Default)]
pub(in crate::translate) struct Definitions(Map<String, Value>);

impl Definitions {
    /// Returns a copy of `root` that can stand anywhere in the new schema. What it refers to is kept under new names.
    pub fn embed(&mut self, root: &Value) -> Result<Value, String> {
        let first = self.0.len();
        let name = |position: usize| format!("d{}", first + position);
        let mut references: Vec<String> = Vec::new();
        let relocate = |schema: &Value, references: &mut Vec<String>| {
            let mut copy = schema.clone();
            visit(&mut copy, &mut |keywords| {
                keywords.retain(|keyword, _| {
                    !["$defs", "definitions", "$id"].contains(&keyword.as_str())
                });
                if let Some(Value::String(reference)) = keywords.get_mut("$ref") {
                    let known = references.iter().position(|known| known == reference);
                    let position = known.unwrap_or(references.len());
                    if known.is_none() {
                        references.push(reference.clone());
                    }
                    *reference = format!("#/$defs/{}", name(position));
                }
                Ok(())
            })?;
            Ok::<_, String>(copy)
        };

        let embedded = relocate(root, &mut references)?;
        let mut position = 0;
        while let Some(reference) = references.get(position) {
            let definition = relocate(target(root, reference)?, &mut references)?;
            self.0.insert(name(position), definition);
            position += 1;
        }
        Ok(embedded)
    }

    /// llama.cpp does not look at what stands beside a `$ref`, so the root is never one itself.
    pub fn complete(self, mut root: Value) -> Value {
        if root.get("$ref").is_some() {
            root = serde_json::json!({ "anyOf": [root] });
        }
        if !self.0.is_empty() {
            crate::translate::put(&mut root, "$defs", self.0);
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::translate::Schema;

    #[test]
    fn a_circle_and_an_explosion_are_refused_but_a_tree_is_not() {
        let twelve = |reference: &str| json!({ "anyOf": vec![json!({ "$ref": reference }); 12] });
        assert!(check(&twelve("#")).unwrap_err().contains("circle"));

        let level = |number: u32| {
            (
                number.to_string(),
                twelve(&format!("#/$defs/{}", number + 1)),
            )
        };
        let mut levels: Map<_, _> = (0..12).map(level).collect();
        levels.insert("12".into(), json!({}));
        assert!(
            check(&json!({ "$defs": levels }))
                .unwrap_err()
                .contains("alternatives")
        );

        assert_eq!(check(&json!({ "items": twelve("#") })), Ok(()));
    }

    #[test]
    fn an_embedded_schema_still_means_itself_by_the_root() {
        let tree = json!({ "type": "array", "items": { "anyOf": [{ "$ref": "#" }, { "$ref": "#/$defs/a%20b" }] }, "$defs": { "a b": { "const": 1 } } });
        let mut definitions = Definitions::default();
        let root = json!({ "type": "object", "properties": { "tree": definitions.embed(&tree).unwrap() } });
        let schema = Schema::compile(&definitions.complete(root)).unwrap();
        assert!(schema.check(r#"{"tree": [1, [[1]]]}"#).is_ok());
        assert!(schema.check(r#"{"tree": [{}]}"#).is_err());
    }
}
