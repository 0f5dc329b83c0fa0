//! Rendering a model's chat template as Transformers does.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::tokenizer::SPECIAL_ROLES;
use crate::translate::text;

const NAME: &str = "chat template";

/// What follows a chat's last message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum ChatEnd {
    /// The start of the assistant's turn.
    NewTurn,
    /// Nothing, so that the model carries that message on.
    Open,
}

pub(in crate::engine) struct ChatTemplate(Environment<'static>);

/// `{% generation %}` marks what a model is trained on, and prints its contents unchanged.
fn without_generation_marks(source: &str) -> String {
    let mut source = source.to_owned();
    for end in ["%}", "-%}"] {
        source = source.replace(&format!(" endgeneration {end}"), &format!(" endif {end}"));
        source = source.replace(&format!(" generation {end}"), &format!(" if true {end}"));
    }
    source
}

/// Whether a template prints a system message that follows other messages, and prints it after them.
pub(in crate::engine) fn keeps_late_system(source: &str) -> bool {
    let messages = [
        ("system", "[one]"),
        ("user", "[two]"),
        ("assistant", "[three]"),
        ("user", "[four]"),
        ("system", "[five]"),
    ]
    .map(|(role, content)| json!({ "role": role, "content": content }));
    let special_tokens = SPECIAL_ROLES.into_iter().map(|role| (role, String::new()));
    let prompt = ChatTemplate::new(source, special_tokens.collect())
        .and_then(|template| template.render(&messages, ChatEnd::NewTurn));
    prompt.is_ok_and(|prompt| prompt.find("[five]") > prompt.find("[four]"))
}

impl ChatTemplate {
    /// `special_tokens` has the text of `bos_token` and its like.
    pub fn new(
        source: &str,
        special_tokens: BTreeMap<&'static str, String>,
    ) -> Result<Self, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<(), _> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            let printed = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
            printed.map_err(|error| {
                minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())
            })
        });
        for (role, token) in special_tokens {
            environment.add_global(role, token);
        }
        environment.add_template_owned(NAME, without_generation_marks(source))?;
        Ok(Self(environment))
    }

    pub fn render(&self, messages: &[Value], end: ChatEnd) -> Result<String, minijinja::Error> {
        let variables = json!({
            "messages": messages,
            "add_generation_prompt": end == ChatEnd::NewTurn,
            "tools": null,
            "documents": null,
        });
        let mut prompt = self.0.get_template(NAME)?.render(Serde(&variables))?;

        if let (ChatEnd::Open, Some(last)) = (end, messages.last()) {
            // A template may trim the message.
            let content = text(&last["content"]);
            let mut spellings = [content, content.trim()].into_iter();
            let cut = spellings.find_map(|spelling| Some(prompt.rfind(spelling)? + spelling.len()));
            let problem = "the template does not print the last message as it is";
            prompt.truncate(
                cut.ok_or_else(|| minijinja::Error::new(ErrorKind::InvalidOperation, problem))?,
            );
        }
        Ok(prompt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_system_message_is_kept_only_if_it_is_printed_in_its_place() {
        let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
        let of_role = |test: &str| {
            each(&format!(
                "{{% if m.role {test} 'system' %}}{{{{ m.content }}}}{{% endif %}}"
            ))
        };
        assert!(keeps_late_system(&each("{{ bos_token + m.content }}")));
        let refusing = each(
            "{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}{{ m.content }}",
        );
        for template in [
            refusing,
            of_role("!="),
            of_role("==") + &of_role("!="),
            "{{ .Prompt }}".into(),
        ] {
            assert!(!keeps_late_system(&template), "{template}");
        }
    }
}
