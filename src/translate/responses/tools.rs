//! The Responses API's kinds of tool, as a chat's plain functions, and their calls in their own form again.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::translate::{Request, items, put, text};

/// The one parameter of the function that stands for a custom tool.
pub(super) const CUSTOM_INPUT: &str = "input";

/// A tool as the client knows it.
pub(super) struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    /// Whether it takes plain text, and no JSON.
    pub is_custom: bool,
}

/// The client's tools, by the names of the functions that the model is given.
pub(super) type ClientTools = BTreeMap<String, ClientTool>;

/// For a tool, a call or a choice. It does not depend on the other tools, so earlier turns keep their text.
pub(super) fn function_name(namespace: &Value, named: &Value) -> String {
    let name = text(&named["name"]);
    match text(namespace).trim_end_matches('_') {
        "" => name.into(),
        namespace => format!("{namespace}__{}", name.trim_start_matches('_')),
    }
}

pub(super) fn translate(request: &mut Request) -> ClientTools {
    let mut known = ClientTools::new();
    let mut functions = Vec::new();
    let offered = request.fields.take("tools");
    for (namespace, tool) in flattened(offered.as_ref().unwrap_or(&Value::Null)) {
        // Any other kind of tool stays as it is, and the chat's rules deal with it.
        let Some(function) = as_function(namespace, tool) else {
            functions.push(tool.clone());
            continue;
        };
        let name = text(&function["function"]["name"]);
        let as_known = ClientTool {
            namespace: namespace["name"].as_str().map(String::from),
            name: text(&tool["name"]).into(),
            is_custom: tool["type"] == "custom",
        };
        if known.insert(name.into(), as_known).is_some() {
            request.refuse_part_of("tools", format!("two of them are called {name}"));
        }
        functions.push(function);
    }
    if offered.is_some() {
        request.fields.set("tools", &functions);
    }
    translate_choice(request);
    known
}

/// Each tool with its namespace, which is null for one that is in none.
fn flattened(tools: &Value) -> Vec<(&Value, &Value)> {
    let mut all = Vec::new();
    for tool in items(tools) {
        if tool["type"] == "namespace" {
            all.extend(items(&tool["tools"]).iter().map(|member| (tool, member)));
        } else {
            all.push((&Value::Null, tool));
        }
    }
    all
}

fn as_function(namespace: &Value, tool: &Value) -> Option<Value> {
    let mut function = match text(&tool["type"]) {
        "function" => {
            let mut members = tool.as_object()?.clone();
            members.retain(|name, value| name != "type" && !value.is_null());
            members.into()
        }
        "custom" => custom_as_function(tool),
        _ => return None,
    };
    put(
        &mut function,
        "name",
        function_name(&namespace["name"], tool),
    );
    if let Some(purpose) = namespace["description"].as_str() {
        let description = format!("{purpose}\n{}", text(&function["description"]));
        put(&mut function, "description", description.trim());
    }
    Some(json!({ "type": "function", "function": function }))
}

fn custom_as_function(tool: &Value) -> Value {
    let format = &tool["format"];
    let about_input = match format["definition"].as_str() {
        Some(grammar) => format!(
            "The tool's whole input. It must follow this {} grammar:\n{grammar}",
            text(&format["syntax"])
        ),
        None => "The tool's whole input, as plain text".into(),
    };
    let mut function = json!({
        "name": tool["name"],
        "description": text(&tool["description"]),
        "parameters": {
            "type": "object",
            "properties": { CUSTOM_INPUT: { "type": "string", "description": about_input } },
            "required": [CUSTOM_INPUT],
        },
    });
    if format["syntax"] == "regex" {
        let pattern = format!("^(?:{})$", text(&format["definition"]));
        function["parameters"]["properties"][CUSTOM_INPUT]["pattern"] = json!(pattern);
        function["strict"] = json!(true);
    }
    function
}

fn translate_choice(request: &mut Request) {
    let chosen = |(namespace, tool): (&Value, &Value)| {
        if tool["type"] != "function" && tool["type"] != "custom" {
            return tool.clone();
        }
        let namespace = tool.get("namespace").unwrap_or(&namespace["name"]);
        json!({ "type": "function", "function": { "name": function_name(namespace, tool) } })
    };
    let fields = &mut request.fields;
    let choice = fields.value("tool_choice");
    if choice["type"] == "allowed_tools" {
        let tools = Vec::from_iter(flattened(&choice["tools"]).into_iter().map(chosen));
        let allowed = json!({ "mode": choice["mode"], "tools": tools });
        fields.set(
            "tool_choice",
            &json!({ "type": "allowed_tools", "allowed_tools": allowed }),
        );
    } else if choice.is_object() {
        fields.set("tool_choice", &chosen((&Value::Null, &choice)));
    }
}
