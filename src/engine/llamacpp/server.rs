//! A running `llama-server`: its command line, and what its log tells of where the model landed.

use std::sync::Mutex;

use async_trait::async_trait;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::{Request, Response, StatusCode};

use crate::engine::client::Reply;
use crate::engine::proof::{self, Proof};
use crate::engine::{Client, Invocation, Launch, Load, Placement, Server};
use crate::error::Result;
use crate::openai::ApiError;
use crate::os::lock;
use crate::os::sockets::Address;
use crate::store::FileKind;

/// The prompt cache would take up to 8 GiB, which is more than a job's spare memory.
const PROMPT_CACHE_MIB: u32 = 1024;

pub(super) struct LlamaServer {
    launch: Launch,
    load: Load,
    seen: Mutex<Seen>,
}

/// What the log of the present run has shown.
#[derive(Default)]
struct Seen {
    /// Layers offloaded, and in all.
    layers: Option<(u32, u32)>,
    gpu_buffer: bool,
    loaded: bool,
}

impl Seen {
    fn note(&mut self, line: &str) {
        let offloaded = || {
            let (done, all) = line
                .split_once("offloaded ")?
                .1
                .strip_suffix(" layers to GPU")?
                .split_once('/')?;
            Some((done.parse().ok()?, all.parse().ok()?))
        };
        self.layers = offloaded().or(self.layers);
        if let Some(buffer) = line
            .split_once(" model buffer size")
            .and_then(|(start, _)| start.rsplit(' ').next())
        {
            self.gpu_buffer |= !buffer.starts_with("CPU")
                && !buffer.ends_with("_Host")
                && !["BLAS", "AMX"].contains(&buffer);
        }
    }

    /// A GPU build counts layers as offloaded even when it has found no device, so a GPU's buffer must show too.
    fn placement(&self) -> Placement {
        match self.layers.filter(|_| self.gpu_buffer) {
            Some((done, all)) if done == all => Placement::Gpu,
            Some((done, all)) => {
                Placement::Cpu(format!("llama.cpp put {done} of {all} layers on the GPU"))
            }
            None => Placement::Cpu("llama.cpp found no GPU that it can use".into()),
        }
    }
}

impl LlamaServer {
    pub fn new(launch: Launch, load: Load) -> Self {
        Self {
            launch,
            load,
            seen: Mutex::default(),
        }
    }
}

#[async_trait]
impl Server for LlamaServer {
    fn takes_socket(&self) -> bool {
        true
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        *lock(&self.seen) = Seen::default();
        let Launch {
            name,
            program,
            threads,
            gpus,
            allow_cpu,
            ..
        } = &self.launch;
        let Load {
            model,
            context,
            parallel,
        } = &self.load;
        let mut server = Invocation::of(program);
        server
            .option("--model", model.path().display())
            .option("--alias", name);
        server
            .option("--host", listen)
            .option("--threads", threads)
            .option("--parallel", parallel);
        // The context is divided among the slots.
        server.option("--ctx-size", u64::from(*context) * u64::from(*parallel));
        // Only verbosity 4 tells where the layers went.
        server.option("-lv", 4).arg("--metrics");
        // With --allow-cpu it is left alone, and offloads as much as fits.
        if *gpus == 0 {
            server.option("--device", "none");
        } else if !allow_cpu {
            server.option("--n-gpu-layers", 999);
        }
        match model.file(FileKind::Projector) {
            Some(projector) => server.option("--mmproj", projector.path.display()),
            None if model.shape.embeds => server
                .arg("--embeddings")
                .option("-b", context)
                .option("-ub", context),
            None => server.arg("--embeddings").option("--pooling", "last"),
        };
        // These are variables because an older build ignores those that it does not know, and refuses such flags.
        server.env("LLAMA_ARG_CACHE_RAM", PROMPT_CACHE_MIB);
        server.env(
            "LLAMA_ARG_FIT",
            if *allow_cpu && *gpus > 0 { "on" } else { "off" },
        );
        server.env("LLAMA_ARG_JINJA", 1);
        // The makers' image and archives keep the libraries beside the program.
        if let Some(folder) = std::path::Path::new(program)
            .parent()
            .filter(|folder| folder.join("libllama.so").exists())
        {
            let inherited = crate::os::var("LD_LIBRARY_PATH")
                .map(|path| format!(":{path}"))
                .unwrap_or_default();
            server.env(
                "LD_LIBRARY_PATH",
                format!("{}{inherited}", folder.display()),
            );
        }
        Ok(server)
    }

    /// Once loaded it prints twenty lines for each request, of which only warnings and errors are kept.
    fn note(&self, line: &str) -> bool {
        let mut seen = lock(&self.seen);
        if seen.loaded {
            return !matches!(line.split(' ').nth(1), Some("I" | "D") | None)
                && !line.starts_with('\t')
                && !line.contains(" time = ");
        }
        seen.note(line);
        true
    }

    async fn load(&self, client: &Client) -> Result<Proof> {
        client.wait_for("/health").await?;
        let proof = proof::of(client, &self.launch.name, self.load.model.shape.embeds).await;
        lock(&self.seen).loaded = proof.is_ok();
        proof
    }

    async fn version(&self, client: &Client) -> Option<String> {
        Some(
            client.get("/props").await.ok()?.json()["build_info"]
                .as_str()?
                .into(),
        )
    }

    async fn placement(&self, client: &Client) -> Result<Placement> {
        client.get("/health").await?.success()?;
        Ok(lock(&self.seen).placement())
    }

    fn counts_steps(&self) -> bool {
        true
    }

    async fn steps(&self, client: &Client) -> Option<u64> {
        let metrics = client.get("/metrics").await.ok()?;
        let count = metrics.text().lines().find_map(|line| {
            line.strip_prefix("llamacpp:n_decode_total ")?
                .parse::<f64>()
                .ok()
        })?;
        Some(count as u64)
    }

    /// An input that is too long to embed is the client's mistake, which llama.cpp reports as its own.
    async fn forward(&self, client: &Client, request: Request<Bytes>) -> Result<Response<Body>> {
        let response = client.send(request).await?;
        if response.status() != StatusCode::INTERNAL_SERVER_ERROR {
            return Ok(response.map(Body::new));
        }
        let headers = response.headers().clone();
        let reply = Reply::of(response).await?;
        if reply.text().contains("too large to process") {
            return Ok(ApiError::too_long(self.load.context).into_response());
        }
        Ok((reply.status, headers, reply.body).into_response())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(lines: &[&str]) -> Placement {
        let mut seen = Seen::default();
        for line in lines.iter() {
            seen.note(&format!("0.00.726.935 I load_tensors: {line}"));
        }
        seen.placement()
    }

    #[test]
    fn only_every_layer_in_a_gpus_buffer_counts_as_on_the_gpu() {
        let cpu = "  CPU_Mapped model buffer size =   281.81 MiB";
        let gpu = "       CUDA0 model buffer size =  4403.49 MiB";
        assert_eq!(
            placement(&["offloaded 33/33 layers to GPU", cpu, gpu]),
            Placement::Gpu
        );
        let partly = Placement::Cpu("llama.cpp put 20 of 33 layers on the GPU".into());
        assert_eq!(
            placement(&["offloaded 20/33 layers to GPU", cpu, gpu]),
            partly
        );
        let none = Placement::Cpu("llama.cpp found no GPU that it can use".into());
        assert_eq!(
            placement(&[
                "offloaded 33/33 layers to GPU",
                cpu,
                "CUDA_Host model buffer size = 1 MiB",
                "AMX model buffer size = 1 MiB"
            ]),
            none
        );
        assert_eq!(placement(&[cpu]), none);
    }
}
