//! Which engines can serve a model as it was trained, and why the others cannot.

use super::version::Version;
use super::{ENGINES, Engine, EngineOptions, Weights, convert, unsupported, vllm};
use crate::error::{Error, Result};
use crate::store::documents::{CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::store::{FileKind, Outline, Setting};
use crate::translate::items;
use crate::types::{Reasoning, Reference, Workload};

/// The endings of the names of the files that may hold a vocabulary.
const VOCABULARIES: [&str; 7] = [
    TOKENIZER,
    ".model",
    ".tiktoken",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "tokenization.py",
];

/// What the user has said that lifts a refusal.
#[derive(Clone, Copy)]
pub(crate) struct Waivers<'a> {
    /// The engine's arguments, which may give it a template or a tokenizer.
    pub arguments: &'a [String],
    pub ignored_settings: &'a [String],
    pub trusts_code: bool,
}

impl Engine {
    /// Whether it would get the model only after a conversion to GGUF.
    pub fn converts(self, model: &Outline) -> bool {
        self.weights() == Weights::Gguf && !model.is_gguf()
    }

    /// What keeps it from serving a model at all, as a sentence about the model.
    pub fn refusal(self, model: &Outline, version: Option<Version>) -> Option<String> {
        let takes_gguf = self.weights() == Weights::Gguf;
        if model.is_gguf() && !takes_gguf {
            return Some("it is GGUF, not safetensors".into());
        }
        if model
            .adapters
            .iter()
            .any(|kind| kind.is_gguf() != takes_gguf)
        {
            let form = if takes_gguf { "GGUF" } else { "safetensors" };
            return Some(format!("its adapter is not {form}"));
        }
        if self.converts(model)
            && let Some(obstacle) = convert::obstacle(model)
        {
            return Some(obstacle);
        }
        self.obstacle(model, version)
    }

    /// Those that may be chosen for a model, best first.
    pub fn able_to_load(model: &Outline) -> Vec<Self> {
        let mut able = ENGINES.to_vec();
        able.retain(|engine| {
            engine.weights() != Weights::ItsOwn
                && engine.refusal(model, None).is_none()
                && engine.drawback(model).is_none()
        });
        // No engine may rely on safetensors that a conversion will replace.
        if convert::is_awaited(model) {
            able.retain(|engine| engine.converts(model));
        }
        able.sort_by_key(|engine| engine.converts(model));
        able
    }

    /// The engine that the user has asked for, or else those that may be chosen. Refuses a model that none can serve.
    pub fn candidates(asked: Option<Self>, name: &str, model: &Outline) -> Result<Vec<Self>> {
        let able = Self::able_to_load(model);
        let reason = |engine: &Self| {
            let reason = engine
                .refusal(model, None)
                .or(engine.drawback(model).map(String::from))?;
            Some(format!("{}: {reason}", engine.title()))
        };
        let Some(asked) = asked else {
            if !able.is_empty() {
                return Ok(able);
            }
            let loading = ENGINES
                .iter()
                .filter(|engine| engine.weights() != Weights::ItsOwn);
            let reasons: Vec<_> = loading.filter_map(reason).collect();
            let error = Error::new(format!("no engine is known to serve {name}"))
                .because(reasons.join("\n"));
            return Err(error.with_hint(remedy(model)));
        };
        let Some(refusal) = asked.refusal(model, None) else {
            return Ok(vec![asked]);
        };
        let hint = able
            .first()
            .map_or_else(|| remedy(model), |engine| format!("use --engine {engine}"));
        Err(Error::new(format!("{} cannot load {name}", asked.title()))
            .because(refusal)
            .with_hint(hint))
    }
}

/// Those of the `engines` that let the model choose among tools, if the user requires that.
pub(crate) fn with_required_tools(
    mut engines: Vec<Engine>,
    name: &str,
    model: &Outline,
    options: &EngineOptions,
) -> Result<Vec<Engine>> {
    engines.retain(|engine| !options.require_tools || engine.takes_tools(model, options));
    if engines.is_empty() {
        Err(no_tools(name))
    } else {
        Ok(engines)
    }
}

/// Those of the `engines` that can do what a batch needs of the model.
pub(crate) fn fit_for_workload(
    mut engines: Vec<Engine>,
    name: &str,
    model: Option<&Outline>,
    workload: &Workload,
) -> Result<Vec<Engine>> {
    let template = model.and_then(|model| model.chat_template.as_deref());
    if workload.has_labels
        && template.is_some_and(|template| Reasoning::of_template(template).is_unavoidable())
    {
        return Err(Error::usage(format!(
            "{name} always reasons before it answers, so its first tokens are no label"
        ))
        .with_hint("ask it with a --schema that has an `enum`, or name another model"));
    }
    if workload.needs_sight && model.is_some_and(|model| !model.sees()) {
        return Err(Error::usage(format!("{name} does not see, and every row is a picture or a page"))
            .with_hint("name a model that sees, such as gemma3:4b; for PDFs that have a text layer, put {text} in the prompt"));
    }
    let (need, is_met): (_, fn(&Engine) -> bool) = if workload.labels_media {
        ("give the probabilities of labels for a picture", |engine| {
            engine.labels_media()
        })
    } else if workload.has_labels {
        ("give the probabilities of labels", |engine| {
            engine.gives_tokens()
        })
    } else if workload.counts_tokens {
        ("count a row's tokens for --too-long", |engine| {
            engine.gives_tokens() || *engine == Engine::COMMAND
        })
    } else {
        return Ok(engines);
    };
    let titles = Vec::from_iter(engines.iter().map(|engine| engine.title())).join(" or ");
    engines.retain(is_met);
    if engines.is_empty() {
        let able = Vec::from_iter(
            Engine::all()
                .filter(|engine| engine.gives_tokens() && is_met(engine))
                .map(|engine| engine.name()),
        );
        return Err(Error::usage(format!(
            "{titles} cannot {need}, and would have to serve {name}"
        ))
        .with_hint(format!("name a model for --engine {}", able.join(" or "))));
    }
    Ok(engines)
}

pub(crate) fn no_tools(name: &str) -> Error {
    Error::new(format!("{name} takes no tools"))
        .because("its chat template has none, or its engine cannot read its calls")
        .with_hint("name a model that was trained to call tools, such as qwen3-coder:30b; aider works without them")
}

fn remedy(model: &Outline) -> String {
    let loads_safetensors = Engine::FOR_THROUGHPUT;
    if model.adapters.contains(&FileKind::Safetensors) {
        return format!(
            "serve the model's safetensors with --engine {loads_safetensors}; or make the adapter GGUF, with llama.cpp's convert_lora_to_gguf.py"
        );
    }
    "name another build of the model; --command runs a server of your own".into()
}

/// Refuses what would load, and then give wrong answers or none.
pub(crate) fn check_servable(
    reference: &Reference,
    model: &Outline,
    waivers: Waivers<'_>,
) -> Result<()> {
    if model.shape.is_adapter {
        let error = Error::new(format!("{reference} is a LoRA adapter, and no whole model"));
        return Err(error.with_hint(format!(
            "name the model that it was trained on, and add --lora {reference}"
        )));
    }
    check_tokenizer(reference, model, waivers)?;
    check_code(reference, model, waivers)?;
    check_settings(reference, unsupported::in_model(model), waivers)?;

    let has_other_format =
        EngineOptions::gives_template(waivers.arguments) || vllm::has_format_for(model);
    if model.has_lost_its_template(reference) && !has_other_format {
        let flag = if model.is_gguf() {
            "--chat-template-file"
        } else {
            "--chat-template"
        };
        let error = Error::new(format!(
            "{reference} is named as a chat model, but has no chat template"
        ));
        return Err(error.with_hint(format!(
            "get it again from a source that has one (`llmjob models rm` drops a stored copy); or give one, with --engine-arg={flag}=FILE"
        )));
    }
    Ok(())
}

fn check_tokenizer(reference: &Reference, model: &Outline, waivers: Waivers<'_>) -> Result<()> {
    let is_vocabulary = |name: &String| VOCABULARIES.iter().any(|ending| name.ends_with(ending));
    let is_given = |argument: &String| {
        argument.contains("-tokenizer") && !argument.contains("-tokenizer-mode")
    };
    if model.is_gguf()
        || model.files.iter().any(|(_, name)| is_vocabulary(name))
        || waivers.arguments.iter().any(is_given)
    {
        return Ok(());
    }
    Err(Error::new(format!("{reference} has no tokenizer"))
        .with_hint("save the tokenizer in the model's folder, with its `save_pretrained`"))
}

fn check_code(reference: &Reference, model: &Outline, waivers: Waivers<'_>) -> Result<()> {
    let [of_model, of_tokenizer] =
        [CONFIG, TOKENIZER_CONFIG].map(|file| model.configs.get(file).get("auto_map"));
    if !waivers.trusts_code {
        // Transformers may have code of its own for the model. But only the model's code can read such a vocabulary.
        if of_tokenizer.is_some() && !model.configs.has(TOKENIZER) && !vllm::has_format_for(model) {
            let error = Error::new(format!(
                "the tokenizer of {reference} is Python code that comes with it"
            ));
            return Err(error.with_hint("if you trust that code, add --trust-remote-code"));
        }
        return Ok(());
    }

    let classes = of_model
        .iter()
        .chain(&of_tokenizer)
        .filter_map(|map| map.as_object())
        .flat_map(|map| map.values());
    for class in classes
        .flat_map(|class| items(class).iter().chain([class]))
        .filter_map(|class| class.as_str())
    {
        if let Some((repository, _)) = class.split_once("--") {
            let error = Error::new(format!(
                "{reference} takes code from another repository, {repository}, which cannot be pinned"
            ));
            return Err(error.with_hint("download the model, put that code in its folder, and name the files alone in `auto_map`"));
        }
    }
    if (of_model.is_some() || of_tokenizer.is_some())
        && !model.files.iter().any(|(_, name)| name.ends_with(".py"))
    {
        let error = Error::new(format!(
            "{reference} lacks the Python files that its `auto_map` names"
        ));
        return Err(error.with_hint("put them in its folder; `llmjob models rm` drops a stored copy, which is then fetched with them"));
    }
    Ok(())
}

fn check_settings(
    reference: &Reference,
    settings: Vec<Setting>,
    waivers: Waivers<'_>,
) -> Result<()> {
    let Some(Setting { file, key, remedy }) = settings
        .into_iter()
        .find(|setting| !waivers.ignored_settings.contains(&setting.key))
    else {
        return Ok(());
    };
    let error = Error::new(format!(
        "no engine would serve {reference} as it was trained"
    ));
    let error = error.because(format!(
        "its {file} has `{key}`, which they would leave out"
    ));
    let remedy = remedy
        .map(|remedy| format!("{remedy}; or "))
        .unwrap_or_default();
    Err(error.with_hint(format!(
        "{remedy}add --ignore-setting {key} to serve it without that"
    )))
}

/// Refuses what is no adapter, or certainly not one for this model.
pub(crate) fn check_adapter(
    reference: &Reference,
    adapter: &Outline,
    model: &Outline,
    waivers: Waivers<'_>,
) -> Result<()> {
    if !adapter.shape.is_adapter {
        let error = Error::new(format!("{reference} is a whole model, and no LoRA adapter"));
        return Err(error.with_hint("serve it by itself; --lora takes a GGUF adapter, or a folder or repository with adapter_config.json"));
    }
    let (own, models) = (&adapter.shape.architecture, &model.shape.architecture);
    if adapter.is_gguf() && model.is_gguf() && own != models {
        let error = Error::new(format!(
            "{reference} is an adapter for {own}, and the model is {models}"
        ));
        return Err(error.with_hint("name the model that it was trained on"));
    }

    let added_tokens = |outline: &Outline| {
        Vec::from_iter(
            items(&outline.configs.get(TOKENIZER)["added_tokens"])
                .iter()
                .map(|token| token["content"].clone()),
        )
    };
    if model.configs.has(TOKENIZER)
        && let Some(token) = added_tokens(adapter)
            .iter()
            .find(|token| !added_tokens(model).contains(token))
    {
        let error = Error::new(format!(
            "{reference} was trained with the token {token}, which the model does not have"
        ));
        return Err(error.with_hint("merge the adapter into its model, with PEFT's `merge_and_unload`, and serve the result"));
    }
    check_settings(reference, unsupported::in_adapter(adapter), waivers)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::{Shape, shape_for_tests, shape_of_config};

    fn outline(kinds: &[FileKind], shape: Shape) -> Outline {
        let files = kinds.iter().map(|kind| (*kind, String::new())).collect();
        Outline {
            files,
            shape,
            ..Outline::default()
        }
    }

    fn able(model: &Outline) -> Vec<&'static str> {
        Engine::able_to_load(model)
            .iter()
            .map(|engine| engine.name())
            .collect()
    }

    #[test]
    fn labels_choose_among_the_engines_that_can_give_them() {
        let chosen = |engines: Vec<Engine>, labels_media| {
            let workload = Workload {
                has_labels: true,
                labels_media,
                ..Workload::default()
            };
            let fit = fit_for_workload(engines, "m", None, &workload);
            fit.map(|engines| Vec::from_iter(engines.iter().map(|engine| engine.name())))
        };
        let for_gguf = Engine::able_to_load(&outline(
            &[FileKind::Weights],
            shape_for_tests("llama", [2, 64, 4, 4], &[]),
        ));
        assert_eq!(chosen(for_gguf.clone(), false).unwrap(), ["llamacpp"]);
        assert_eq!(chosen(Engine::all().collect(), true).unwrap(), ["vllm"]);
        assert!(format!("{:?}", chosen(for_gguf, true).unwrap_err()).contains("--engine vllm"));
    }

    #[test]
    fn safetensors_are_converted_only_for_an_engine_that_would_read_the_result() {
        let of = |kind, architecture: &str| {
            let config = json!({ "architectures": [architecture] });
            let shape = shape_of_config(&config.to_string(), 1);
            let tokenizer = json!({ "pre_tokenizer": { "type": "ByteLevel" } });
            able(&Outline {
                configs: [(CONFIG, config), (TOKENIZER, tokenizer)].into(),
                ..outline(&[kind], shape)
            })
        };
        assert_eq!(
            of(FileKind::Safetensors, "LlamaForCausalLM"),
            ["vllm", "llamacpp", "ollama"]
        );
        assert_eq!(
            of(FileKind::Unconverted, "LlamaForCausalLM"),
            ["llamacpp", "ollama"]
        );
        assert_eq!(of(FileKind::Unconverted, "MixtralForCausalLM"), ["vllm"]);
        assert_eq!(of(FileKind::Unconverted, "Qwen3ForCausalLM"), ["vllm"]);
    }

    #[test]
    fn an_old_ollama_is_refused_a_new_model_with_a_projector() {
        let loads = |engine: &str, version: &str, kinds: &[FileKind], architecture| {
            let model = outline(kinds, shape_for_tests(architecture, [1; 4], &[]));
            engine
                .parse::<Engine>()
                .unwrap()
                .refusal(&model, version.parse().ok())
                .is_none()
        };
        let with_projector = [FileKind::Weights, FileKind::Projector];
        for architecture in ["qwen35", "qwen35moe", "gemma4"] {
            assert!(!loads("ollama", "0.24.0", &with_projector, architecture));
            assert!(loads(
                "ollama",
                "0.24.0",
                &[FileKind::Weights],
                architecture
            ));
            assert!(loads("ollama", "0.32.15", &with_projector, architecture));
            assert!(loads("llamacpp", "9222", &with_projector, architecture));
        }
    }

    #[test]
    fn an_engine_that_would_drop_a_modelfiles_template_is_not_chosen() {
        let mut model = outline(&[FileKind::Weights], shape_for_tests("llama", [1; 4], &[]));
        assert_eq!(able(&model), ["llamacpp", "ollama"]);
        model.shape.has_custom_template = true;
        assert_eq!(able(&model), ["ollama"]);
    }
}
