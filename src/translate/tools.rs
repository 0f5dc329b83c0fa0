//! Tools, and the choice among them.
//!
//! Where an engine or a model cannot be made to call a tool, the tools are described in the prompt, and the answer is
//! held to a JSON schema that only a call fits.

use serde_json::{Value, json};

use super::calls::CallInText;
use super::schema::references::Definitions;
use super::{Request, Rule, Schema, formats, items, put, text};

const FIELDS: &[&str] = &["tools", "tool_choice", "parallel_tool_calls"];

pub(crate) const FUNCTIONS: Rule = Rule::translate(
    &["functions", "function_call"],
    "Treated as `tools` and `tool_choice`",
    functions_as_tools,
);

/// For an engine that obeys `tool_choice: "required"`.
pub(crate) const fn requiring(apply: fn(&mut Request)) -> Rule {
    Rule::translate(
        FIELDS,
        "A named tool becomes the only one, and is required. A model that takes no tools gets a forced call as a JSON schema, and refuses others. `strict` is checked on the answer",
        apply,
    )
}

/// For one that does not.
pub(crate) const BY_SCHEMA: Rule = Rule::translate(
    FIELDS,
    "A forced call is asked for by a JSON schema. A model that takes no tools refuses others. `strict` is checked on the answer",
    |request| {
        choose(request, false, NOT_IN_TEMPLATE);
        formats::rewrite_offered_tools(request);
    },
);

const NOT_IN_TEMPLATE: &str = "this model's chat template has no tools, so it can only be made to call one, with `tool_choice`";

/// How the types start of the tools that OpenAI and Anthropic run on their own servers.
const HOSTED: [&str; 10] = [
    "advisor",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
    "web_fetch",
    "web_search",
];

fn is_hosted(tool: &Value) -> bool {
    HOSTED
        .iter()
        .any(|start| text(&tool["type"]).starts_with(start))
}

#[derive(Default)]
struct ToolChoice {
    is_forced: bool,
    /// The only tools that may be called.
    names: Option<Vec<Value>>,
    is_one_call: bool,
}

impl ToolChoice {
    fn read(choice: &Value) -> Self {
        let name = |tool: &Value| tool["function"]["name"].clone();
        match text(&choice["type"]) {
            "" => Self {
                is_forced: choice == "required" || choice == "any",
                ..Self::default()
            },
            "allowed_tools" => {
                let allowed = &choice["allowed_tools"];
                Self {
                    is_forced: allowed["mode"] == "required",
                    names: Some(items(&allowed["tools"]).iter().map(name).collect()),
                    is_one_call: false,
                }
            }
            _ => Self {
                is_forced: true,
                names: Some(vec![name(choice)]),
                is_one_call: true,
            },
        }
    }
}

fn remove_all(request: &mut Request) {
    for name in FIELDS {
        request.fields.remove(name);
    }
}

/// `why_not` is the reason to give if the model cannot choose for itself whether to call a tool.
pub(crate) fn choose(request: &mut Request, can_require: bool, why_not: &'static str) {
    let given = request.fields.value("tool_choice");
    // A model that sees the tools writes calls all the same, which then arrive as text.
    if given == "none" {
        return remove_all(request);
    }
    let is_mode = ["auto", "required", "any"]
        .iter()
        .any(|mode| given == *mode);
    if !is_mode && request.asks_for("tool_choice") && !given["type"].is_string() {
        request.refuse(
            "tool_choice",
            "it must be auto, required, none, or an object with a `type`",
        );
    }
    let choice = ToolChoice::read(&given);
    let mut tools: Vec<Value> = request.fields.get("tools").unwrap_or_default();
    let count = tools.len();
    // The model is free not to call a tool that is only offered, so it does not have to know of one that is hosted.
    let has_hosted = tools.iter().any(is_hosted);
    if tools
        .iter()
        .any(|tool| !tool["function"].is_object() && !is_hosted(tool))
    {
        request.refuse_part_of("tools", "only functions can be tools");
    }
    tools.retain(|tool| tool["function"].is_object());
    if let Some(names) = &choice.names {
        tools.retain(|tool| names.contains(&tool["function"]["name"]));
    }
    if tools.is_empty() {
        if choice.is_forced && has_hosted {
            request.refuse(
                "tool_choice",
                "a hosted tool, such as `web_search`, cannot be forced, since nothing here runs it",
            );
        } else if choice.is_forced {
            request.refuse("tool_choice", "it names none of the request's `tools`");
        }
        return remove_all(request);
    }
    if !request.abilities.takes_tools && !choice.is_forced {
        request.refuse("tools", why_not);
        return remove_all(request);
    }

    let functions: Vec<_> = tools.iter().map(|tool| &tool["function"]).collect();
    let repairs = &mut request.repairs.calls;
    repairs.is_required = choice.is_forced;
    repairs.is_one |=
        choice.is_one_call || request.fields.get("parallel_tool_calls") == Some(false);
    repairs.is_held_back = !request.promises.calls.is_empty();
    if choice.is_forced && !(can_require && request.abilities.takes_tools) {
        return force_by_schema(request, &functions);
    }
    if tools.len() < count {
        request.fields.set("tools", &tools);
    }
    if given.is_object() || given == "any" {
        let mode = if choice.is_forced { "required" } else { "auto" };
        request.fields.set("tool_choice", &mode);
    }
    if choice.is_one_call {
        request.fields.set("parallel_tool_calls", &false);
    }
}

fn parameters_of(function: &Value) -> Value {
    match &function["parameters"] {
        Value::Object(schema) if !schema.is_empty() => schema.clone().into(),
        _ => json!({ "type": "object", "properties": {} }),
    }
}

fn force_by_schema(request: &mut Request, functions: &[&Value]) {
    for function in functions {
        if let Some(schema) = Schema::of_doubtful_keywords(&parameters_of(function)) {
            request
                .promises
                .calls
                .entry(text(&function["name"]).into())
                .or_insert(schema);
        }
    }
    let (schema, instruction, form) = match functions {
        [only] => (
            Ok(parameters_of(only)),
            format!("Call this function, by answering with only its arguments in JSON:\n{only}"),
            CallInText::ArgumentsOf(text(&only["name"]).into()),
        ),
        several => (
            schema_of_any(several),
            format!(
                "Call one of these functions, by answering with only its \"name\" and \"arguments\" in JSON:\n{}",
                json!(several)
            ),
            CallInText::NameAndArguments,
        ),
    };
    let schema = match schema {
        Ok(schema) => schema,
        Err(reason) => {
            request.refuse("tools", reason);
            return remove_all(request);
        }
    };
    let mut messages: Vec<Value> = request.fields.get("messages").unwrap_or_default();
    if !request.abilities.takes_tools {
        messages.iter_mut().for_each(spell_out_calls);
    }
    match messages.last_mut() {
        Some(last) if last["role"] == "user" => append(last, &instruction),
        _ => messages.push(json!({ "role": "user", "content": instruction })),
    }
    remove_all(request);
    request.fields.set("messages", &messages);
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "call", "schema": schema } });
    request.fields.set("response_format", &format);
    request.repairs.calls.in_text = Some(form);
}

fn schema_of_any(functions: &[&Value]) -> Result<Value, String> {
    let mut definitions = Definitions::default();
    let mut calls = Vec::new();
    for function in functions {
        let arguments = definitions.embed(&parameters_of(function))?;
        calls.push(json!({
            "type": "object",
            "properties": { "name": { "enum": [function["name"]] }, "arguments": arguments },
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    Ok(definitions.complete(json!({ "anyOf": calls })))
}

/// A template that has no tools would leave earlier calls and their results out.
fn spell_out_calls(message: &mut Value) {
    if message["role"] == "tool" {
        *message = json!({ "role": "user", "content": message["content"] });
    }
    let calls = message
        .as_object_mut()
        .and_then(|all| all.remove("tool_calls"));
    for call in items(&calls.unwrap_or_default()) {
        let function = &call["function"];
        let (name, arguments) = (text(&function["name"]), text(&function["arguments"]));
        append(message, &format!("{name}({arguments})"));
    }
}

pub(super) fn append(message: &mut Value, more: &str) {
    match message.get_mut("content") {
        Some(Value::Array(parts)) => parts.push(json!({ "type": "text", "text": more })),
        Some(Value::String(text)) if !text.is_empty() => *text += &format!("\n\n{more}"),
        _ => put(message, "content", more),
    }
}

fn functions_as_tools(request: &mut Request) {
    let functions = request.fields.take("functions").unwrap_or_default();
    let choice = request.fields.take("function_call");
    if items(&functions).is_empty() {
        return;
    }
    let as_tool = |function: &Value| json!({ "type": "function", "function": function });
    let tools: Vec<_> = items(&functions).iter().map(as_tool).collect();
    request.fields.set("tools", &tools);
    match choice {
        Some(named @ Value::Object(_)) => request.fields.set("tool_choice", &as_tool(&named)),
        Some(mode) => request.fields.set("tool_choice", &mode),
        None => {}
    }
    let mut messages: Vec<Value> = request.fields.get("messages").unwrap_or_default();
    let mut id = String::new();
    for (position, message) in messages.iter_mut().enumerate() {
        if message["function_call"].is_object() {
            id = format!("call{position:05}");
            let mut call = as_tool(&message["function_call"]);
            put(&mut call, "id", id.as_str());
            *message =
                json!({ "role": "assistant", "content": message["content"], "tool_calls": [call] });
        } else if message["role"] == "function" {
            put(message, "role", "tool");
            put(message, "tool_call_id", id.as_str());
        }
    }
    request.fields.set("messages", &messages);
    request.repairs.calls.is_one = true;
    request.repairs.calls.is_function_call = true;
}
