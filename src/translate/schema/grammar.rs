//! Rewriting a schema for llama.cpp's grammars, which Ollama has too. Given one that it cannot compile, llama.cpp may
//! answer with no constraint at all.

use serde_json::Value;

use super::pattern::{self, MAX_REPETITIONS};
use super::references::{self, Definitions};
use super::{Keywords, has_keyword, visit};

/// An offered tool's patterns go in the prompt as they are rewritten.
const MAX_SHOWN_PATTERN: usize = 500;

const UPPER_BOUNDS: [&str; 2] = ["maxLength", "maxItems"];
const LOWER_BOUNDS: [&str; 2] = ["minLength", "minItems"];

/// For an answer that must fit. An upper bound that is too large is left out, so the answer is to be checked.
pub(in crate::translate) fn for_answer(schema: &Value) -> Result<Value, String> {
    let mut rewritten = with_plain_references(schema)?;
    visit(&mut rewritten, &mut |keywords| {
        if let Some(bound) = LOWER_BOUNDS
            .iter()
            .find(|name| is_too_large(keywords, name))
        {
            return Err(format!(
                "a `{bound}` above {MAX_REPETITIONS} cannot be enforced"
            ));
        }
        remove_large(keywords, &UPPER_BOUNDS);
        if let Some(Value::String(source)) = keywords.get_mut("pattern") {
            *source = pattern::for_grammar(source)?;
        }
        Ok(())
    })?;
    Ok(rewritten)
}

/// For a tool that is only offered. A pattern that cannot be enforced is told to the model instead, and a `$ref` that
/// leads nowhere allows any value.
pub(in crate::translate) fn for_offered_tool(schema: &Value) -> Result<Value, String> {
    let mut rewritten = with_plain_references(&references::without_dangling(schema)?)?;
    visit(&mut rewritten, &mut |keywords| {
        remove_large(keywords, &[UPPER_BOUNDS, LOWER_BOUNDS].concat());
        let Some(Value::String(source)) = keywords.get_mut("pattern") else {
            return Ok(());
        };
        if let Ok(pattern) = pattern::for_grammar(source)
            && pattern.len() <= MAX_SHOWN_PATTERN
        {
            *source = pattern;
            return Ok(());
        }
        let advice = format!("It must match {source}");
        keywords.shift_remove("pattern");
        let description = match keywords.get("description").and_then(Value::as_str) {
            Some(own) => format!("{own}\n{advice}"),
            None => advice,
        };
        keywords.insert("description".into(), description.into());
        Ok(())
    })?;
    Ok(rewritten)
}

/// llama.cpp cannot refer to the root, and confuses names that differ only in punctuation.
fn with_plain_references(schema: &Value) -> Result<Value, String> {
    if !has_keyword(schema, "$ref") {
        return Ok(schema.clone());
    }
    let mut definitions = Definitions::default();
    let root = definitions.embed(schema)?;
    Ok(definitions.complete(root))
}

fn is_too_large(keywords: &Keywords, bound: &str) -> bool {
    keywords.get(bound).and_then(Value::as_f64) > Some(MAX_REPETITIONS.into())
}

fn remove_large(keywords: &mut Keywords, bounds: &[&str]) {
    for bound in bounds {
        if is_too_large(keywords, bound) {
            keywords.shift_remove(*bound);
        }
    }
}
