//! The environment variables that point clients at an endpoint.

use super::trust::Trust;
use crate::os;
use crate::types::status::Status;

pub(crate) type Variables = Vec<(&'static str, String)>;

/// Where OpenSSL, Go and httpx, then `requests`, curl and Node look for the certificates that they trust.
const TRUST_VARIABLES: [&str; 4] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
];

/// With one of these on, Claude Code ignores `ANTHROPIC_BASE_URL` and calls that cloud.
const CLOUD_SWITCHES: [&str; 7] = [
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
];
/// Only root could listen on this port.
const DEAD_URL: &str = "http://127.0.0.1:1/v1";

/// The variables for clients whose endpoint cannot be had. Their requests then fail, where they would otherwise go to
/// a hosted service.
pub fn dead_end_variables() -> Vec<(&'static str, String)> {
    for_url(DEAD_URL, "no-endpoint", None, "none")
}

/// `trust` is set if it serves HTTPS.
pub(crate) fn for_endpoint(status: &Status, key: &str, trust: Option<&Trust>) -> Variables {
    let model = status.usual_model().unwrap_or_default();
    for_url(&status.url, key, trust, model)
}

fn for_url(url: &str, key: &str, trust: Option<&Trust>, model: &str) -> Variables {
    let no_proxy = hosts_without_proxy(url);
    let root = url.trim_end_matches("/v1");
    let mut variables = vec![
        ("OPENAI_BASE_URL", url.into()),
        ("OPENAI_API_KEY", key.into()),
        ("OPENAI_API_BASE", url.into()),
        ("OLLAMA_HOST", root.into()),
        ("ANTHROPIC_BASE_URL", root.into()),
        ("ANTHROPIC_API_KEY", key.into()),
        ("LLMJOB_MODEL", model.into()),
    ];
    // The SDK would send the hosted service's token along with our key.
    if os::var("ANTHROPIC_AUTH_TOKEN").is_some() {
        variables.push(("ANTHROPIC_AUTH_TOKEN", key.into()));
    }
    let switches = CLOUD_SWITCHES
        .into_iter()
        .filter(|name| os::var(name).is_some());
    variables.extend(switches.map(|name| (name, "0".into())));

    if let Some(trust) = trust {
        variables.extend(TRUST_VARIABLES.map(|name| (name, trust.bundle().display().to_string())));
    }
    variables.push(("no_proxy", no_proxy.clone()));
    variables.push(("NO_PROXY", no_proxy));
    variables
}

/// The Python SDK would send even loopback requests through a proxy.
fn hosts_without_proxy(url: &str) -> String {
    let existing = os::var("no_proxy")
        .or_else(|| os::var("NO_PROXY"))
        .unwrap_or_default();
    let own = url
        .parse::<http::Uri>()
        .ok()
        .and_then(|url| Some(url.host()?.to_owned()))
        .unwrap_or_default();
    let mut hosts: Vec<_> = existing
        .split(',')
        .filter(|host| !host.is_empty())
        .collect();
    for host in ["localhost", "127.0.0.1", own.trim_matches(['[', ']'])] {
        if !hosts.contains(&host) && hosts != ["*"] {
            hosts.push(host);
        }
    }
    hosts.join(",")
}
