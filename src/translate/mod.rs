//! Making each field of a request take effect on an engine, or refusing it. No I/O happens here.
//!
//! An engine's [`RuleTable`] has [`Rule`]s for the fields of each API that it speaks. A request in an API that it does not
//! speak is first translated to a chat, and so is the answer on its way back. Whatever a rule cannot get from the engine,
//! it leaves as [`Repairs`] to be made on the answer. The [`AnswerFilter`] makes them, and checks the result.

mod answer;
mod calls;
mod chat;
pub(crate) mod content;
pub(crate) mod extensions;
mod filter;
pub(crate) mod formats;
pub(crate) mod known;
mod late_system;
mod messages;
mod ollama_api;
mod promises;
#[cfg(test)]
mod properties;
mod repair;
mod responses;
mod schema;
pub(crate) mod shared;
#[cfg(test)]
mod tests;
pub(crate) mod tools;

use serde_json::Value;

pub(crate) use self::answer::AnswerTranslator;
pub(crate) use self::filter::{AnswerFilter, INVALID_ANSWER};
use self::known::Field;
pub(crate) use self::messages::system_prompt;
use self::promises::Promises;
use self::repair::{Repairer, Repairs};
pub(crate) use self::schema::Schema;
use crate::openai::Fields;
use crate::types::{Abilities, Reasoning};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
    /// The older of Ollama's two routes, for one text.
    OllamaEmbeddings,
}

impl Api {
    pub const ALL: [Self; 9] = [
        Self::Chat,
        Self::Completions,
        Self::Embeddings,
        Self::Responses,
        Self::Messages,
        Self::OllamaChat,
        Self::OllamaGenerate,
        Self::OllamaEmbed,
        Self::OllamaEmbeddings,
    ];

    pub fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::OllamaChat => "/api/chat",
            Self::OllamaGenerate => "/api/generate",
            Self::OllamaEmbed => "/api/embed",
            Self::OllamaEmbeddings => "/api/embeddings",
        }
    }

    pub fn at(route: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.route() == route)
    }

    pub fn embeds(self) -> bool {
        matches!(
            self,
            Self::Embeddings | Self::OllamaEmbed | Self::OllamaEmbeddings
        )
    }

    /// The fields that survive when a request is translated. Those of the chat that it becomes have the engine's rules.
    pub fn rules_for_translating(self) -> &'static [Rule] {
        match self {
            Self::Chat | Self::Completions | Self::Embeddings => &[],
            Self::Responses => responses::RULES,
            Self::Messages => messages::RULES,
            _ => ollama_api::RULES,
        }
    }
}

/// What an engine does with each field. A [known](known::of) field that has no rule is refused.
pub(crate) struct RuleTable {
    pub chat: &'static [Rule],
    pub completions: &'static [Rule],
    pub embeddings: &'static [Rule],
    /// The [`extensions`] that it obeys in chats, completions and embeddings.
    pub extensions: &'static [Field],
    /// `None` for these two if it lacks the route, or cannot be trusted with it.
    pub responses: Option<&'static [Rule]>,
    pub messages: Option<&'static [Rule]>,
    /// Whether it is Ollama, which is given requests in its own API as they are.
    pub speaks_ollama: bool,
    /// Routes that another engine has.
    pub missing_routes: &'static [&'static str],
}

impl RuleTable {
    /// `None` if a request in this API has to be translated.
    pub fn rules(&self, api: Api) -> Option<&'static [Rule]> {
        match api {
            Api::Chat => Some(self.chat),
            Api::Completions => Some(self.completions),
            Api::Embeddings => Some(self.embeddings),
            Api::Responses => self.responses,
            Api::Messages => self.messages,
            _ => self.speaks_ollama.then_some(ollama_api::OWN_RULES),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub fields: &'static [&'static str],
    pub translation: Option<Translation>,
}

#[derive(Clone, Copy)]
pub(crate) struct Translation {
    /// For the docs.
    #[cfg_attr(not(test), expect(dead_code))]
    pub summary: &'static str,
    /// It runs once, if the request has any of the rule's fields. It may still refuse some values.
    apply: fn(&mut Request),
}

impl Rule {
    pub const fn pass(fields: &'static [&'static str]) -> Self {
        Self {
            fields,
            translation: None,
        }
    }

    pub const fn translate(
        fields: &'static [&'static str],
        summary: &'static str,
        apply: fn(&mut Request),
    ) -> Self {
        Self {
            fields,
            translation: Some(Translation { summary, apply }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub field: String,
    /// `None` where the engine has nothing like it.
    pub reason: Option<String>,
    /// The field of this API that does the same.
    pub equivalent: Option<&'static str>,
}

/// A request on its way to the form in which an engine obeys it.
pub(crate) struct Request {
    pub api: Api,
    pub fields: Fields,
    pub abilities: Abilities,
    pub repairs: Repairs,
    promises: Promises,
    /// What they name has been taken out of `fields`.
    pub refusals: Vec<Refusal>,
    /// Set if the client's API is not the one in which the engine is asked.
    pub translator: Option<AnswerTranslator>,
    /// A rule sets this if the engine's own route will not do for this request.
    pub must_change_api: bool,
}

impl Request {
    fn new(api: Api, fields: Fields, abilities: Abilities) -> Self {
        Self {
            api,
            fields,
            abilities,
            repairs: Repairs::default(),
            promises: Promises::default(),
            refusals: Vec::new(),
            translator: None,
            must_change_api: false,
        }
    }

    /// For an engine that has no table. Its answer is still held to what the API promises.
    pub fn untranslated(api: Api, fields: Fields) -> Self {
        let mut request = Self::new(api, fields, Abilities::default());
        request.note_promises();
        if api == Api::Embeddings {
            shared::check_embedding_input(&mut request);
        }
        request
    }

    pub fn translated(api: Api, fields: Fields, abilities: Abilities, table: &RuleTable) -> Self {
        let mut request = Self::new(api, fields, abilities);
        request.check_names_and_types();
        if matches!(api, Api::OllamaChat | Api::OllamaGenerate) {
            ollama_api::settle_options(&mut request);
        }
        match table.rules(api) {
            Some(rules) => request.follow(rules),
            None => request.must_change_api = true,
        }
        if request.must_change_api {
            request.follow(api.rules_for_translating());
            request.translator = match api {
                Api::Chat | Api::Completions | Api::Embeddings => None,
                Api::Responses => Some(responses::translate(&mut request)),
                Api::Messages => Some(messages::translate(&mut request)),
                _ => Some(ollama_api::translate(&mut request)),
            };
            request.follow(table.rules(request.api).unwrap_or_default());
        }
        request.refuse_foreign_fields(table);
        request
    }

    /// Takes what is to be done with the answer.
    pub fn take_filter(&mut self) -> AnswerFilter {
        let repairer = Repairer::of(std::mem::take(&mut self.repairs));
        let promises = std::mem::take(&mut self.promises);
        AnswerFilter::new(self.api, promises, repairer, self.translator.is_some())
    }

    fn check_names_and_types(&mut self) {
        for name in self.names() {
            if let Some(field) = known::named(self.api, &name) {
                if let Err(reason) = field.normalise(&mut self.fields) {
                    self.refuse(&name, reason);
                }
            } else if self.gives(&name)
                && let Some(meant) = known::misspelt_as(self.api, &name)
            {
                self.refuse(
                    &name,
                    format!("there is no such field, but there is `{meant}`"),
                );
            }
        }
    }

    fn follow(&mut self, rules: &[Rule]) {
        for field in known::of(self.api) {
            if field.is_asked_in(&self.fields) && !has_rule(rules, field.name) {
                self.refuse_outright(field.name, None);
            }
        }
        self.note_promises();
        for rule in rules {
            if let Some(translation) = rule.translation
                && rule.fields.iter().any(|name| self.gives(name))
            {
                (translation.apply)(self);
            }
        }
    }

    /// Refuses what belongs to another engine or another API, and would be ignored.
    fn refuse_foreign_fields(&mut self, table: &RuleTable) {
        let rules = table.rules(self.api).unwrap_or_default();
        let has_extensions = matches!(self.api, Api::Chat | Api::Completions | Api::Embeddings);
        // One list of rules serves all of Ollama's routes.
        let shares_rules = matches!(self.api, Api::OllamaChat | Api::OllamaGenerate);
        for name in self.names() {
            let is_named = |field: &Field| field.name == name;
            let is_obeyed = name == known::STREAM.name
                || known::of(self.api).any(is_named)
                || (has_rule(rules, &name) && !shares_rules)
                || (has_extensions && table.extensions.iter().any(is_named));
            if let Some(field) = known::named(self.api, &name).filter(|_| !is_obeyed)
                && field.is_asked_in(&self.fields)
                && !self.has_its_effect_anyway(field)
            {
                let is_in_this_api =
                    |name: &&str| self.translator.is_none() && has_rule(rules, name);
                self.refuse_outright(field.name, field.equivalent.filter(is_in_this_api));
            }
        }
    }

    fn has_its_effect_anyway(&self, field: &Field) -> bool {
        match field.name {
            "do_sample" => self.fields.get("temperature") == Some(0.0),
            // A chat's template has them already.
            "add_special_tokens" => self.fields.get(field.name) == Some(self.api != Api::Chat),
            _ => {
                field.equivalent == Some("reasoning_effort")
                    && self.abilities.reasoning == Reasoning::Never
            }
        }
    }

    fn names(&self) -> Vec<String> {
        self.fields.names().map(String::from).collect()
    }

    fn gives(&self, name: &str) -> bool {
        self.fields.raw(name).is_some_and(|raw| raw != b"null")
    }

    /// Whether a known field is there, and is neither empty nor at its default.
    pub fn asks_for(&self, name: &str) -> bool {
        known::of(self.api).any(|field| field.name == name && field.is_asked_in(&self.fields))
    }

    fn refuse_outright(&mut self, field: &str, equivalent: Option<&'static str>) {
        self.fields.remove(field);
        self.refusals.push(Refusal {
            field: field.into(),
            reason: None,
            equivalent,
        });
    }

    pub fn refuse(&mut self, field: &str, reason: impl Into<String>) {
        self.fields.remove(field);
        self.refuse_part_of(field, reason);
    }

    /// The caller leaves that part out.
    pub fn refuse_part_of(&mut self, field: &str, reason: impl Into<String>) {
        let refusal = Refusal {
            field: field.into(),
            reason: Some(reason.into()),
            equivalent: None,
        };
        if !self.refusals.contains(&refusal) {
            self.refusals.push(refusal);
        }
    }

    /// Sets a variable of the chat template, unless the client has.
    fn set_template_variable(&mut self, name: &str, value: Value) {
        let mut variables: serde_json::Map<_, _> =
            self.fields.get("chat_template_kwargs").unwrap_or_default();
        variables.entry(name).or_insert(value);
        self.fields.set("chat_template_kwargs", &variables);
    }
}

fn has_rule(rules: &[Rule], field: &str) -> bool {
    rules.iter().any(|rule| rule.fields.contains(&field))
}

/// A list's items, or none for any other value.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string's text, or none for any other value.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Sets a member of an object, and leaves any other value as it is.
pub(crate) fn put(object: &mut Value, name: &str, value: impl Into<Value>) {
    if let Some(members) = object.as_object_mut() {
        members.insert(name.into(), value.into());
    }
}

/// Random where it can be: ids need only differ from each other.
pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", crate::os::random_hex(12).unwrap_or_default())
}
