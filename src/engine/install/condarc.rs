//! What a site or a user has told conda of how to reach conda-forge.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rattler_conda_types::{Channel, ChannelConfig};
use reqwest::{Client, Proxy};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Context, Hint, Result};
use crate::os::{self, files};
use crate::store::web;

const CHANNEL: &str = "conda-forge";
/// As conda and mamba search them. A later one wins.
const FILES: [&str; 13] = [
    "/etc/conda/.condarc",
    "/etc/conda/condarc",
    "/var/lib/conda/.condarc",
    "$CONDA_ROOT/.condarc",
    "$MAMBA_ROOT_PREFIX/.condarc",
    "~/.config/conda/.condarc",
    "~/.config/conda/condarc",
    "~/.conda/.condarc",
    "~/.conda/condarc",
    "~/.condarc",
    "~/.mambarc",
    "$CONDA_PREFIX/.condarc",
    "$CONDARC",
];
const ALIAS_VARIABLES: [&str; 2] = ["CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"];

/// One file. A key may be there with no value.
#[derive(Default, Deserialize)]
struct Condarc {
    channel_alias: Option<String>,
    channels: Option<Vec<String>>,
    custom_channels: Option<BTreeMap<String, String>>,
    custom_multichannels: Option<BTreeMap<String, Vec<String>>>,
    mirrored_channels: Option<BTreeMap<String, Vec<String>>>,
    proxy_servers: Option<BTreeMap<String, String>>,
    /// A switch, or the path of the site's certificates.
    ssl_verify: Option<Value>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct CondaSettings {
    /// The channel's own address, where it is not the usual one.
    mirror: Option<String>,
    proxy: Option<String>,
    certificates: Option<String>,
}

fn under(base: &str) -> String {
    format!("{}/{CHANNEL}", base.trim_end_matches('/'))
}

impl Condarc {
    fn mirror(&self) -> Option<String> {
        let first_in = |lists: &Option<BTreeMap<String, Vec<String>>>| {
            lists.as_ref()?.get(CHANNEL)?.first().cloned()
        };
        let is_mirror =
            |url: &&String| url.contains("://") && url.trim_end_matches('/').ends_with(CHANNEL);
        let listed = || self.channels.as_ref()?.iter().find(is_mirror).cloned();
        let custom = || Some(under(self.custom_channels.as_ref()?.get(CHANNEL)?));
        first_in(&self.mirrored_channels)
            .or_else(|| first_in(&self.custom_multichannels))
            .or_else(custom)
            .or_else(listed)
            .or_else(|| self.channel_alias.as_deref().map(under))
    }
}

impl CondaSettings {
    pub fn load() -> Result<Self> {
        let beside_client = os::var("CONDA_EXE")
            .and_then(|client| Some(PathBuf::from(client).ancestors().nth(2)?.join(".condarc")));
        let mut settings = Self::default();
        for path in beside_client
            .into_iter()
            .chain(FILES.iter().filter_map(|path| files::expand(path).ok()))
        {
            if let Ok(bytes) = std::fs::read(&path) {
                let read = settings
                    .apply(&bytes)
                    .context(format!("cannot read {}", path.display()));
                read.hint("correct it: conda's settings there say how to reach conda-forge")?;
            }
        }
        if let Some(alias) = ALIAS_VARIABLES.into_iter().find_map(os::var) {
            settings.mirror = Some(under(&alias));
        }
        Ok(settings)
    }

    fn apply(&mut self, yaml: &[u8]) -> Result<(), serde_saphyr::Error> {
        let file: Condarc = serde_saphyr::from_reader::<_, Option<_>>(yaml)?.unwrap_or_default();
        let proxy = file
            .proxy_servers
            .as_ref()
            .and_then(|proxies| proxies.get("https").or(proxies.get("http")));
        let certificates = file
            .ssl_verify
            .as_ref()
            .and_then(Value::as_str)
            .filter(|value| value.contains('/'));
        self.mirror = file.mirror().or(self.mirror.take());
        self.proxy = proxy.cloned().or(self.proxy.take());
        self.certificates = certificates.map(String::from).or(self.certificates.take());
        Ok(())
    }

    pub fn channel(&self) -> Result<Channel> {
        let config = ChannelConfig::default_with_root_dir("/".into());
        let channel = Channel::from_str(self.mirror.as_deref().unwrap_or(CHANNEL), &config);
        channel
            .context("cannot understand the address of conda-forge's mirror")
            .hint("correct it in .condarc")
    }

    pub fn client(&self) -> Result<Client> {
        let mut builder = web::client_builder()?;
        if let Some(path) = &self.certificates {
            builder = builder.tls_certs_merge(
                web::certificates_at(path).hint("correct `ssl_verify` in .condarc")?,
            );
        }
        if let Some(proxy) = &self.proxy {
            let proxy = Proxy::all(proxy)
                .context("cannot use conda's proxy")
                .hint("correct `proxy_servers` in .condarc")?;
            builder = builder.proxy(proxy.no_proxy(reqwest::NoProxy::from_env()));
        }
        web::build(builder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> CondaSettings {
        let mut settings = CondaSettings::default();
        for file in files {
            settings.apply(file.as_bytes()).unwrap();
        }
        settings
    }

    #[test]
    fn each_way_to_name_a_mirror_is_obeyed() {
        for file in [
            "channel_alias: https://m.example/\r\nchannels: [conda-forge]\r\n",
            "\u{feff}custom_channels:\n  conda-forge: https://m.example\nchannel_alias: https://other.example",
            "channels:\n  - defaults\n  - https://m.example/conda-forge # the site's",
            "mirrored_channels: {conda-forge: ['https://m.example/conda-forge']}",
        ] {
            assert_eq!(
                read(&[file]).mirror.unwrap(),
                "https://m.example/conda-forge",
                "{file}"
            );
        }
    }

    #[test]
    fn a_later_file_changes_only_what_it_sets() {
        let site = "channel_alias: https://site.example\nssl_verify: /etc/site.pem\nproxy_servers: {https: 'http://p:1'}";
        let settings = read(&[
            site,
            "",
            "# nothing\n",
            "channels:\nssl_verify: true\nchannel_alias: https://own.example",
        ]);
        let expected = CondaSettings {
            mirror: Some("https://own.example/conda-forge".into()),
            proxy: Some("http://p:1".into()),
            certificates: Some("/etc/site.pem".into()),
        };
        assert_eq!(settings, expected);
    }
}
