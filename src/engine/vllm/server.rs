//! A running vLLM: its command line and its readiness.

use async_trait::async_trait;

use crate::engine::proof::{self, Proof};
use crate::engine::{Client, Invocation, Launch, Load, Placement, Server};
use crate::error::{Error, Result};
use crate::os::files;
use crate::os::sockets::Address;

/// vLLM takes this part of each GPU by default, whatever else runs there.
const USUAL_SHARE: f64 = 0.9;

pub(super) struct VllmServer {
    pub launch: Launch,
    pub load: Load,
}

#[async_trait]
impl Server for VllmServer {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let Launch {
            name,
            program,
            folder,
            cache,
            gpus,
            share,
            threads,
            ..
        } = &self.launch;
        let Load {
            model,
            context,
            parallel,
        } = &self.load;
        // vLLM wants a repository's own layout, subfolders included.
        let repository = folder.join("model");
        for file in &model.files {
            let path = repository.join(&file.name);
            path.parent().map(files::private_folder).transpose()?;
            crate::store::link(&file.path, &path)?;
        }
        let Address::Tcp { host, port } = listen else {
            return Err(Error::new("vLLM needs a port"));
        };
        let mut server = Invocation::of(program);
        server
            .arg("serve")
            .arg(repository.display())
            .option("--host", host)
            .option("--port", port);
        server
            .option("--served-model-name", name)
            .option("--max-model-len", context)
            .option("--max-num-seqs", parallel);
        if *gpus > 0 {
            server.option("--tensor-parallel-size", gpus);
            server.option(
                "--gpu-memory-utilization",
                format!("{:.2}", share * USUAL_SHARE),
            );
        }
        server
            .env("HF_HUB_OFFLINE", 1)
            .env("VLLM_NO_USAGE_STATS", 1)
            .env("OMP_NUM_THREADS", threads);
        // Compiled kernels are large, and worth keeping between jobs.
        server.env("VLLM_CACHE_ROOT", cache.join("vllm").display());
        server.env("TRITON_CACHE_DIR", cache.join("triton").display());
        server.env("XDG_CACHE_HOME", cache.display());
        // Its workers talk to each other too, and must not do so on the cluster's network.
        server
            .env("VLLM_HOST_IP", host)
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env("NCCL_SOCKET_IFNAME", "lo");
        Ok(server)
    }

    fn note(&self, line: &str) -> bool {
        !line.ends_with("\" 200 OK")
    }

    async fn load(&self, client: &Client) -> Result<Proof> {
        client.wait_for("/health").await?;
        proof::of(client, &self.launch.name, self.load.model.shape.embeds).await
    }

    async fn version(&self, client: &Client) -> Option<String> {
        Some(
            client.get("/version").await.ok()?.json()["version"]
                .as_str()?
                .into(),
        )
    }

    /// A GPU build of vLLM does not start unless the model fits, and a CPU build says so in its version.
    async fn placement(&self, client: &Client) -> Result<Placement> {
        client.get("/health").await?.success()?;
        let is_cpu_build = self
            .version(client)
            .await
            .is_some_and(|version| version.contains("cpu"));
        Ok(if is_cpu_build {
            Placement::Cpu("this vLLM is built for the CPU".into())
        } else {
            Placement::Gpu
        })
    }
}
