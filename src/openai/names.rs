//! Which model a request means. Names match as Ollama matches them.

use http::StatusCode;

use super::ApiError;

/// Without the registry, the namespace and the tag that Ollama takes for granted, and in one case.
fn shortest_form(name: &str) -> String {
    let name = name.to_lowercase();
    let mut rest = name.rsplit("://").next().unwrap_or_default();
    for prefix in ["registry.ollama.ai/", "library/"] {
        rest = rest.strip_prefix(prefix).unwrap_or(rest);
    }
    rest.strip_suffix(":latest").unwrap_or(rest).into()
}

/// The model among those `served` that a request names. It may leave the name out where there is only one.
pub(crate) fn find_model<'a, M>(
    served: &'a [M],
    name_of: impl Fn(&M) -> &str,
    name: Option<&str>,
) -> Result<&'a M, ApiError> {
    let names = || served.iter().map(&name_of).collect::<Vec<_>>().join(", ");
    let name = match (name, served) {
        (Some(name), _) => name,
        (None, [only]) => return Ok(only),
        (None, _) => return Err(ApiError::invalid(format!("name a model: {}", names()))),
    };
    if let Some(model) = served.iter().find(|model| name_of(model) == name) {
        return Ok(model);
    }
    let short = shortest_form(name);
    let alike = |model: &&M| shortest_form(name_of(model)) == short;
    served.iter().find(alike).ok_or_else(|| {
        let message = format!(
            "the model `{name}` is not served here; this endpoint serves {}",
            names()
        );
        ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_ollamas_defaults_do_not_matter_but_a_tag_does() {
        let served = ["llama3", "Qwen3:8b", "phi:latest", "LLAMA3"];
        let found = |name| find_model(&served, |name| name, Some(name)).ok().copied();
        assert_eq!(found("Llama3:latest"), Some("llama3"));
        assert_eq!(found("LLAMA3"), Some("LLAMA3"));
        assert_eq!(found("library/qwen3:8B"), Some("Qwen3:8b"));
        assert_eq!(found("registry.ollama.ai/library/phi"), Some("phi:latest"));
        assert_eq!(found("qwen3"), None);
        assert_eq!(found("llama3:70b"), None);
        assert_eq!(found("someone/llama3"), None);
    }
}
