//! What the user asked for: models and options, from flags, profiles or a program.

pub(crate) mod config;
mod options;
pub(crate) mod target;
pub(crate) mod units;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::config::{Config, Home};
pub(crate) use self::options::{EngineKind, Options, Vendor};
pub(crate) use self::target::Target;
use self::units::{Gpus, Port, Span};
use crate::error::{Error, Result};
use crate::host::Prompter;
use crate::store::{Catalogue, Reference, SAFETENSORS};

/// What to serve, and where. Anything left unsaid comes from the profile, as on the command line.
///
/// ```
/// use std::time::Duration;
///
/// let spec = llmjob::Spec::new("llama3")
///     .on("slurm:hpc")
///     .time(Duration::from_secs(4 * 3600))
///     .option("partition", "gpu");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Spec {
    pub(crate) models: Vec<String>,
    pub(crate) options: Options,
    pub(crate) prompter: Prompter,
    /// The first mistake made while building, which surfaces when the spec is used.
    mistake: Option<Error>,
}

impl Spec {
    /// Serves `model`, written as on the command line: `[ALIAS=]REF`.
    pub fn new(model: impl Into<String>) -> Self {
        Self::from_parts(vec![model.into()], Options::default())
    }

    pub(crate) fn from_parts(models: Vec<String>, options: Options) -> Self {
        Self { models, options, prompter: Prompter::default(), mistake: None }
    }

    /// Serves one more model from the same URL.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.models.push(model.into());
        self
    }

    /// The target or profile, as `--on` takes it.
    pub fn on(self, target: impl Into<String>) -> Self {
        self.option("on", target.into())
    }

    /// What to call the endpoint.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.option("name", name.into())
    }

    /// The port to listen on. 0 takes any free one.
    pub fn port(mut self, port: u16) -> Self {
        self.options.port = Some(if port == 0 { Port::Auto } else { Port::Fixed(port) });
        self
    }

    /// GPUs for each replica. 0 serves from the CPU.
    pub fn gpus(mut self, count: u32) -> Self {
        self.options.gpus = Some(Gpus { kind: None, count });
        self
    }

    /// The walltime of one job.
    pub fn time(self, walltime: Duration) -> Self {
        self.option("time", Span(walltime).to_string())
    }

    /// Keeps the endpoint this long once it is ready, across as many jobs as it takes.
    pub fn keep_for(self, length: Duration) -> Self {
        self.option("for", Span(length).to_string())
    }

    /// Sets any option by its key in a profile, such as `option("allow-cpu", true)`.
    pub fn option(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        let outcome = self.options.set(key, value.into());
        self.mistake = self.mistake.or(outcome.err());
        self
    }

    /// Answers ssh's questions, such as a password or second factor. The function may block; `None` refuses.
    /// Without one, a login that asks anything fails. A question comes after whatever the site printed before it.
    pub fn on_prompt(mut self, answer: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        self.prompter.answer = Some(Arc::new(answer));
        self
    }

    /// Applies the configuration, and checks all that can be checked without the target.
    pub(crate) fn resolve(&self, home: &Home) -> Result<Resolved> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        let config = Config::load(home)?;
        let (target, mut options) = locate(&config, &self.options)?;
        options.check()?;
        let catalogue = Catalogue::load(home, &config)?;
        let models =
            self.models.iter().map(|text| Model::parse(text, &catalogue, &options)).collect::<Result<Vec<_>>>()?;
        if let Some(twice) = models.iter().find(|a| models.iter().filter(|b| a.name == b.name).count() > 1) {
            let problem = format!("two models are called {}", twice.name);
            return Err(Error::usage(problem).with_hint("give one another name, as ALIAS=MODEL"));
        }
        let name = match options.name.take() {
            Some(name) => checked_name(name)?,
            None => slug(models.first().map_or("", |model| &model.name), ".-_"),
        };
        Ok(Resolved { name, target, models, options })
    }
}

/// Finds the target that `flags` mean, and lays them over its profile.
pub(crate) fn locate(config: &Config, flags: &Options) -> Result<(Target, Options)> {
    let word = flags.on.as_ref().or(config.default.as_ref());
    let profile = word.and_then(|word| config.profiles.get(word));
    let mut options = profile.cloned().unwrap_or_default().overlaid(flags)?;
    options.on = None;
    let target = match profile.and_then(|profile| profile.on.as_ref()).or(word) {
        Some(word) => {
            config.check_is_no_slip(word)?;
            word.parse()?
        }
        None if options.jobid.is_some() => Target::Slurm(None),
        None => {
            let (target, allocation) = Target::ambient();
            options.jobid = allocation;
            target
        }
    };
    if options.jobid.is_some() && !matches!(target, Target::Slurm(_)) {
        return Err(Error::usage(format!("--jobid means nothing on {target}")).with_hint("add --on slurm:HOST"));
    }
    if !options.gpu_ids.is_empty() && !matches!(target, Target::Machine(_)) {
        return Err(
            Error::usage(format!("on {target} the scheduler picks the GPUs")).with_hint("use --gpus, not --gpu-ids")
        );
    }
    Ok((target, options))
}

/// A spec with its profile applied. Two are equal if they ask for the same endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resolved {
    pub name: String,
    pub target: Target,
    pub models: Vec<Model>,
    pub options: Options,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Model {
    /// What clients ask for.
    pub name: String,
    /// Where the weights come from. A `command` engine brings its own.
    pub reference: Option<Reference>,
    /// The catalogue's advice, used where the user gives none.
    pub context: Option<u32>,
}

impl Model {
    pub fn parse(text: &str, catalogue: &Catalogue, options: &Options) -> Result<Self> {
        // A path may hold `=` too, but never before its first `/`.
        let split = text.split_once('=').filter(|(alias, _)| !Reference::is_rooted(alias));
        let (alias, written) = split.map_or((None, text), |(alias, written)| (Some(alias), written));
        if written.is_empty() || alias == Some("") || text.contains(char::is_control) {
            return Err(Error::usage(format!("{text:?} is not a model")).with_hint("write MODEL or ALIAS=MODEL"));
        }
        if options.engine() == Some(EngineKind::Command) {
            return Ok(Self { name: alias.unwrap_or(written).into(), reference: None, context: None });
        }
        let entry = catalogue.find(written);
        let mut reference = entry.map_or_else(|| written.parse(), |entry| Ok(entry.source.clone()))?;
        match &mut reference {
            _ if options.engine() != Some(EngineKind::Vllm) => {}
            Reference::Hub { quant, .. } if quant.as_deref().is_none_or(|quant| quant == SAFETENSORS) => {
                *quant = Some(SAFETENSORS.into())
            }
            Reference::Path(path) if !path.ends_with(".gguf") => {}
            _ => {
                let problem = format!("vLLM loads safetensors, and {reference} is GGUF");
                return Err(Error::usage(problem).with_hint("name the model's original repository, as hf:OWNER/REPO"));
            }
        }
        let name = match (alias, &reference) {
            (Some(alias), _) => alias,
            (None, Reference::Path(_)) if entry.is_none() => stem(written),
            (None, _) => written,
        };
        Ok(Self { name: name.into(), reference: Some(reference), context: entry.and_then(|entry| entry.context) })
    }
}

pub(crate) fn stem(path: &str) -> &str {
    std::path::Path::new(path).file_stem().and_then(|stem| stem.to_str()).unwrap_or(path)
}

const LONGEST_NAME: usize = 40;

pub(crate) fn checked_name(name: String) -> Result<String> {
    let suggestion = slug(&name, ".-_");
    if suggestion != name.to_ascii_lowercase() {
        return Err(Error::usage(format!("{name:?} cannot be an endpoint's name"))
            .with_hint(format!("use up to {LONGEST_NAME} letters, digits, `.`, `-` and `_`, such as {suggestion}")));
    }
    Ok(name)
}

/// Text reduced to a short name of lower-case letters, digits and the characters in `keep`.
pub(crate) fn slug(text: &str, keep: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || keep.contains(c) { c.to_ascii_lowercase() } else { '-' };
    let slug: String = text.chars().map(plain).take(LONGEST_NAME).collect();
    match slug.trim_matches(|c: char| !c.is_ascii_alphanumeric()) {
        "" => "model".into(),
        slug => slug.into(),
    }
}

/// The error for a word that is not among the `known` ones.
pub(crate) fn unknown<'a>(what: &str, word: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known: Vec<_> = known.collect();
    let likeness = |other: &&str| strsim::jaro_winkler(word, other);
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    Error::usage(format!("unknown {what} `{word}`")).with_hint(match nearest {
        Some(nearest) if likeness(&nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("choose from {}", known.join(", ")),
        None => format!("there is no {what} yet"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(config: &str, spec: Spec) -> Result<Resolved> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.toml"), config).unwrap();
        spec.resolve(&Home { config: folder.path().into(), state: folder.path().into() })
    }

    #[test]
    fn flags_beat_the_default_profile_and_extend_its_lists() {
        let config = "\u{feff}default = 'hpc'\n[profiles.hpc]\non = 'slurm:login'\ntime = '2h'\nqos = 'low'\nsbatch-arg = ['-Ca']";
        let spec = Spec::new("m.gguf").time(Duration::from_secs(60)).option("sbatch-arg", "-Cb");
        let resolved = resolve(config, spec).unwrap();
        assert_eq!(resolved.target.to_string(), "slurm:login");
        assert_eq!(resolved.options.time.unwrap().to_string(), "1m");
        assert_eq!(resolved.options.qos.unwrap(), "low");
        assert_eq!(resolved.options.sbatch_arg, ["-Ca", "-Cb"]);
    }

    #[test]
    fn clients_ask_for_the_alias_else_the_name_as_typed_else_the_stem() {
        let spec = Spec::new("llama3:8b").model("x=/m/a.gguf").model("/m/k=v/b.gguf").model("hf:o/r:Q4_0").on("local");
        let resolved = resolve("", spec).unwrap();
        let names: Vec<_> = resolved.models.iter().map(|model| model.name.as_str()).collect();
        assert_eq!(names, ["llama3:8b", "x", "b", "hf:o/r:Q4_0"]);
        assert_eq!(resolved.name, "llama3-8b");
    }

    #[test]
    fn mistakes_are_usage_errors_with_a_hint() {
        let base = || Spec::new("m.gguf").on("local");
        let specs = [base().name("../x"), base().model("a/m.gguf"), base().option("gpu", 1), base().option("jobid", 1)];
        for spec in specs.into_iter().chain([base().option("parallel", 0), base().option("command", "serve")]) {
            let error = resolve("", spec).unwrap_err();
            assert!(error.is_usage() && error.hint().is_some(), "{error:#}");
        }
    }
}
