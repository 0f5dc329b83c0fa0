//! How a store is to be opened, and where it downloads from.

use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::os::{self, files};

const HUB: &str = "https://huggingface.co";

/// What the user's machine tells the target's store.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StoreSettings {
    pub root: Option<String>,
    /// Read-only folders that may hold models already.
    pub model_dirs: Vec<String>,
    pub origins: Origins,
}

/// The addresses to download from, where they are not the usual ones.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Origins {
    /// A token belongs to its hub, so the two are only ever replaced together.
    hub: Option<HubLogin>,
    registry: Option<String>,
    releases: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct HubLogin {
    endpoint: Option<String>,
    token: Option<String>,
}

impl Origins {
    /// The environment in which another process finds the same.
    pub fn to_environment(&self) -> Vec<(String, String)> {
        let hub = self.hub.as_ref();
        let variables = [
            ("HF_ENDPOINT", hub.and_then(|hub| hub.endpoint.clone())),
            ("HF_TOKEN", hub.and_then(|hub| hub.token.clone())),
            ("LLMJOB_OLLAMA_REGISTRY", self.registry.clone()),
            ("LLMJOB_RELEASES", self.releases.clone()),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect()
    }

    pub fn from_environment() -> Self {
        let saved_token = || {
            let home = os::var("HF_HOME").unwrap_or("~/.cache/huggingface".into());
            std::fs::read_to_string(
                files::expand(&os::var("HF_TOKEN_PATH").unwrap_or(format!("{home}/token"))).ok()?,
            )
            .ok()
        };
        let token = os::var("HF_TOKEN")
            .or_else(saved_token)
            .map(|token| token.trim().to_owned());
        let endpoint = os::var("HF_ENDPOINT");
        Self {
            hub: (token.is_some() || endpoint.is_some()).then_some(HubLogin { endpoint, token }),
            registry: os::var("LLMJOB_OLLAMA_REGISTRY"),
            releases: os::var("LLMJOB_RELEASES"),
        }
    }

    pub fn has_token(&self) -> bool {
        self.hub.as_ref().is_some_and(|hub| hub.token.is_some())
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            hub: self.hub.or(other.hub),
            registry: self.registry.or(other.registry),
            releases: self.releases.or(other.releases),
        }
    }

    pub fn hub(&self) -> &str {
        let endpoint = self.hub.as_ref().and_then(|hub| hub.endpoint.as_deref());
        endpoint.unwrap_or(HUB).trim_end_matches('/')
    }

    pub fn has_hub_mirror(&self) -> bool {
        self.hub() != HUB
    }

    /// A mirror may pass on the hub's redirect to another of its own pages, and may be all that can be reached.
    pub fn through_mirror(&self, redirect: Url, from: &Url) -> Url {
        let Some(page) = redirect
            .as_str()
            .strip_prefix(HUB)
            .filter(|page| page.starts_with('/'))
        else {
            return redirect;
        };
        // A mirror that sends us to the same page of the hub does not have it.
        let mirrored = Url::parse(&format!("{}{page}", self.hub())).ok();
        mirrored
            .filter(|mirrored| mirrored != from)
            .unwrap_or(redirect)
    }

    pub fn registry(&self) -> &str {
        self.registry
            .as_deref()
            .unwrap_or("https://registry.ollama.ai")
            .trim_end_matches('/')
    }

    pub fn releases(&self) -> &str {
        self.releases
            .as_deref()
            .unwrap_or("https://github.com")
            .trim_end_matches('/')
    }

    /// A mirror is asked as a GitHub Enterprise server would be.
    pub fn releases_api(&self) -> String {
        match &self.releases {
            Some(_) => format!("{}/api/v3", self.releases()),
            None => "https://api.github.com".into(),
        }
    }

    pub fn token_for(&self, url: &Url) -> Option<&str> {
        let token = self.hub.as_ref()?.token.as_deref()?;
        (Url::parse(self.hub()).ok()?.origin() == url.origin()).then_some(token)
    }
}
