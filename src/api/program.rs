//! Running a program of the user's against an endpoint.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;
use tokio::process::{Child, Command};

use super::contact::Credentials;
use super::endpoint::Endpoint;
use crate::error::{Context, Hint, Result};
use crate::os::{self, process};

/// For the program to act on TERM.
const GRACE: Duration = Duration::from_secs(10);

/// Where OpenSSL, Go and httpx, then `requests`, curl and Node look for the certificates that they trust.
const TRUST_VARIABLES: [&str; 4] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
];

/// A command that is known to exist, for [`Endpoint::run`].
#[derive(Clone, Debug)]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
}

impl Program {
    /// Takes the program's name and then its arguments.
    ///
    /// # Errors
    ///
    /// If there is no such program, which is worth knowing before any job is queued for it.
    pub fn find(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let mut words = words.into_iter().map(Into::into);
        let name: OsString = words
            .next()
            .context("there is no command")
            .hint("name one after `--`")?;
        let program = Self {
            name,
            arguments: words.collect(),
        };
        os::which(&program.name.to_string_lossy())
            .context(program.cannot_run())
            .hint("check its name, and that it is on PATH and executable")?;
        Ok(program)
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {}", self.name.display())
    }
}

impl Endpoint {
    /// The variables that point OpenAI's, Anthropic's and Ollama's clients at the endpoint, its key among them.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        variables(self.url(), &self.credentials())
    }

    /// Once the endpoint is ready, runs a program with its [`variables`](Self::variables).
    ///
    /// # Errors
    ///
    /// If the endpoint ends first. The program and its children are then ended too.
    pub async fn run(&self, program: &Program) -> Result<ExitStatus> {
        self.ready().await?;
        let mut command = Command::new(&program.name);
        let mut child = command
            .args(&program.arguments)
            .envs(self.variables())
            .spawn()
            .context(program.cannot_run())?;
        let ending = tokio::select! {
            biased;
            status = child.wait() => return status.context(program.cannot_run()),
            ending = self.wait() => ending,
        };
        end_with_descendants(child).await;
        ending?;
        Err(self.status().ended_before("the command did"))
    }
}

async fn end_with_descendants(mut child: Child) {
    let Some(pid) = child.id() else { return };
    let tree: Vec<_> = process::descendants(pid)
        .into_iter()
        .chain([pid])
        .map(process::Process::of)
        .collect();
    for process in &tree {
        process.terminate();
    }
    if tokio::time::timeout(GRACE, child.wait()).await.is_err() {
        process::signal(pid, Signal::KILL);
    }
}

pub(super) fn variables(url: &str, credentials: &Credentials) -> Vec<(&'static str, String)> {
    let key = &credentials.api_key;
    let no_proxy = hosts_without_proxy(url);
    let root = url.trim_end_matches("/v1");
    let mut variables = vec![
        ("OPENAI_BASE_URL", url.into()),
        ("OPENAI_API_KEY", key.into()),
        ("OPENAI_API_BASE", url.into()),
        ("OLLAMA_HOST", root.into()),
    ];
    if !uses_hosted_anthropic() {
        variables.push(("ANTHROPIC_BASE_URL", root.into()));
        variables.push(("ANTHROPIC_API_KEY", key.into()));
    }
    if let Some(trust) = &credentials.trust {
        variables.extend(TRUST_VARIABLES.map(|name| (name, trust.bundle().display().to_string())));
    }
    variables.push(("no_proxy", no_proxy.clone()));
    variables.push(("NO_PROXY", no_proxy));
    variables
}

/// Whoever has set either variable means Anthropic's own service, unless it was an earlier `llmjob env`.
fn uses_hosted_anthropic() -> bool {
    let base = os::var("ANTHROPIC_BASE_URL");
    let key = os::var("ANTHROPIC_API_KEY");
    let are_ours = base == os::var("OLLAMA_HOST") && key == os::var("OPENAI_API_KEY");
    (base.is_some() || key.is_some()) && !(are_ours && base.is_some() && key.is_some())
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
