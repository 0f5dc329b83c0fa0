//! vLLM: safetensors from the store, offline, tensor parallel over the replica's GPUs.

use async_trait::async_trait;

use super::proof::{self, Proof};
use super::{Client, Engine, Invocation, Launch, Load, Placement, strings, variables};
use crate::error::{Context, Result};
use crate::os::files;
use crate::os::sockets::Address;

/// vLLM takes this part of each GPU by default, whatever else runs there.
const USUAL_SHARE: f64 = 0.9;

pub(super) struct Vllm(pub Launch, pub Load);

#[async_trait]
impl Engine for Vllm {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let Self(Launch { name, program, folder, cache, gpus, share, threads, .. }, Load { model, context, parallel }) =
            self;
        // vLLM wants a repository's own layout, subfolders included.
        let repository = folder.join("model");
        for file in &model.files {
            let path = repository.join(&file.name);
            path.parent().map(files::private_folder).transpose()?;
            crate::store::link(&file.path, &path)?;
        }
        let Address::Tcp { host, port } = listen else { return None.context("vLLM needs a port") };
        let mut argv: Vec<_> =
            strings([program, &"serve", &repository.display(), &"--host", host, &"--port", port]).collect();
        argv.extend(strings([&"--served-model-name", name, &"--max-model-len", context, &"--max-num-seqs", parallel]));
        if *gpus > 0 {
            argv.extend(strings([
                &"--tensor-parallel-size",
                gpus,
                &"--gpu-memory-utilization",
                &format!("{:.2}", share * USUAL_SHARE),
            ]));
        }
        let env = variables([
            ("HF_HUB_OFFLINE", &1),
            ("VLLM_NO_USAGE_STATS", &1),
            ("OMP_NUM_THREADS", threads),
            // Compiled kernels are large, and worth keeping between jobs.
            ("VLLM_CACHE_ROOT", &cache.join("vllm").display()),
            ("TRITON_CACHE_DIR", &cache.join("triton").display()),
            ("XDG_CACHE_HOME", &cache.display()),
            // Its workers talk to each other too, and must not do so on the cluster's network.
            ("VLLM_HOST_IP", host),
            ("GLOO_SOCKET_IFNAME", &"lo"),
            ("NCCL_SOCKET_IFNAME", &"lo"),
        ]);
        Ok(Invocation { argv, env })
    }

    fn note(&self, line: &str) -> bool {
        !line.ends_with("\" 200 OK")
    }

    async fn load(&self, client: &Client) -> Result<Proof> {
        client.wait_for("/health").await?;
        proof::of(client, &self.0.name, self.1.model.shape.embeds).await
    }

    async fn version(&self, client: &Client) -> Option<String> {
        Some(client.get("/version").await.ok()?.json()["version"].as_str()?.into())
    }

    /// A GPU build of vLLM does not start unless the model fits, and a CPU build says so in its version.
    async fn placement(&self, client: &Client) -> Result<Placement> {
        client.get("/health").await?.success()?;
        let is_cpu_build = self.version(client).await.is_some_and(|version| version.contains("cpu"));
        Ok(if is_cpu_build { Placement::Cpu("this vLLM is built for the CPU".into()) } else { Placement::Gpu })
    }
}
