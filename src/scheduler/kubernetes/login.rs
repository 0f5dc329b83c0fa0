//! Reading the user's kubeconfig, and making a client from it.

use std::io::IsTerminal;

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::error::{Context, Hint, Result};
use crate::os;

pub(super) const ACCESS_HINT: &str =
    "check your kubeconfig and --namespace: llmjob needs the `edit` role there";

pub(super) struct ClusterLogin {
    pub client: Client,
    pub namespace: String,
    /// As the kubeconfig calls it.
    pub cluster: Option<String>,
}

/// This runs any credential plugin anew.
pub(super) async fn log_in(context: Option<&str>) -> Result<ClusterLogin> {
    crate::link::tls::install_provider();
    let unusable = "cannot find a Kubernetes cluster";
    let config = match context {
        Some(context) => {
            let chosen = KubeConfigOptions {
                context: Some(context.into()),
                ..Default::default()
            };
            Config::from_kubeconfig(&chosen).await.context(unusable)
        }
        None => Config::infer().await.context(unusable),
    };
    let mut config =
        config.hint("set KUBECONFIG, or name a context from it with --on k8s:CONTEXT")?;
    // A quiet link or a long download is no fault.
    config.read_timeout = None;

    let file = Kubeconfig::read().unwrap_or_default();
    let context = context.or(file.current_context.as_deref());
    let context = file
        .contexts
        .iter()
        .find(|named| Some(named.name.as_str()) == context);
    let cluster = context.and_then(|named| Some(named.context.as_ref()?.cluster.clone()));
    let entry = file
        .clusters
        .iter()
        .find(|named| Some(&named.name) == cluster.as_ref());
    config.proxy_url = match entry.and_then(|named| named.cluster.as_ref()?.proxy_url.as_ref()) {
        Some(stated) => stated.parse().ok(),
        None => proxy_for(&config.cluster_url),
    };
    // Our stdin is then another program's pipe, which the plugin must not read. Its complaints go into the error.
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|_| !has_terminal()) {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }

    let namespace = config.default_namespace.clone();
    // `kube` waits for a credential plugin, which may take as long as a person takes to log in.
    let client = os::blocking(|| {
        Client::try_from(config)
            .context("cannot use the kubeconfig's credentials")
            .hint(ACCESS_HINT)
    });
    Ok(ClusterLogin {
        client: client.await?,
        namespace,
        cluster,
    })
}

pub(super) fn has_terminal() -> bool {
    std::io::stderr().is_terminal()
}

/// `kube` tests `NO_PROXY` on the proxy's address, where it is meant for the server's.
fn proxy_for(server: &Uri) -> Option<Uri> {
    let proxy = Matcher::from_env().intercept(server)?;
    // Only the variable itself still has the user and the password.
    let written = os::var("HTTPS_PROXY")
        .or(os::var("https_proxy"))
        .filter(|url| url.contains("://"));
    written
        .and_then(|url| url.parse().ok())
        .or(Some(proxy.uri().clone()))
}
