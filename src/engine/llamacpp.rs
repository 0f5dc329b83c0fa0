//! llama.cpp's `llama-server`.

use std::sync::Mutex;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, StatusCode};

use super::client::Reply;
use super::proof::{self, Proof};
use super::{Client, Engine, Invocation, Launch, Load, Placement, strings, too_long, variables};
use crate::error::Result;
use crate::os::lock;
use crate::os::sockets::Address;
use crate::store::Role;

/// The prompt cache would take up to 8 GiB, which is more than a job's spare memory.
const PROMPT_CACHE_MIB: u32 = 1024;

pub(super) struct LlamaCpp {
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
            let (done, all) = line.split_once("offloaded ")?.1.strip_suffix(" layers to GPU")?.split_once('/')?;
            Some((done.parse().ok()?, all.parse().ok()?))
        };
        self.layers = offloaded().or(self.layers);
        if let Some(buffer) = line.split_once(" model buffer size").and_then(|(start, _)| start.rsplit(' ').next()) {
            self.gpu_buffer |=
                !buffer.starts_with("CPU") && !buffer.ends_with("_Host") && !["BLAS", "AMX"].contains(&buffer);
        }
    }

    /// A GPU build counts layers as offloaded even when it has found no device, so a GPU's buffer must show too.
    fn placement(&self) -> Placement {
        match self.layers.filter(|_| self.gpu_buffer) {
            Some((done, all)) if done == all => Placement::Gpu,
            Some((done, all)) => Placement::Cpu(format!("llama.cpp put {done} of {all} layers on the GPU")),
            None => Placement::Cpu("llama.cpp found no GPU that it can use".into()),
        }
    }
}

impl LlamaCpp {
    pub fn new(launch: Launch, load: Load) -> Self {
        Self { launch, load, seen: Mutex::default() }
    }
}

#[async_trait]
impl Engine for LlamaCpp {
    fn takes_socket(&self) -> bool {
        true
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        *lock(&self.seen) = Seen::default();
        let Launch { name, program, threads, gpus, allow_cpu, .. } = &self.launch;
        let Load { model, context, parallel } = &self.load;
        let mut argv: Vec<_> = strings([program, &"--model", &model.path().display(), &"--alias", name]).collect();
        argv.extend(strings([&"--host", listen, &"--threads", threads, &"--parallel", parallel]));
        // The context is divided among the slots. Only verbosity 4 tells where the layers went.
        argv.extend(strings([&"--ctx-size", &(u64::from(*context) * u64::from(*parallel)), &"-lv", &4, &"--metrics"]));
        match (gpus, allow_cpu) {
            (0, _) => argv.extend(strings([&"--device", &"none"])),
            (_, false) => argv.extend(strings([&"--n-gpu-layers", &999])),
            // Left alone, llama.cpp offloads as much as fits.
            (_, true) => {}
        }
        match model.file(Role::Projector) {
            Some(projector) => argv.extend(strings([&"--mmproj", &projector.path.display()])),
            None if model.shape.embeds => argv.extend(strings([&"--embeddings", &"-b", context, &"-ub", context])),
            None => argv.extend(strings([&"--embeddings", &"--pooling", &"last"])),
        }
        // These are variables because an older build ignores those that it does not know, and refuses such flags.
        let fit = if *allow_cpu && *gpus > 0 { "on" } else { "off" };
        let mut env =
            variables([("LLAMA_ARG_CACHE_RAM", &PROMPT_CACHE_MIB), ("LLAMA_ARG_FIT", &fit), ("LLAMA_ARG_JINJA", &1)]);
        // The makers' image and archives keep the libraries beside the program.
        if let Some(folder) =
            std::path::Path::new(program).parent().filter(|folder| folder.join("libllama.so").exists())
        {
            let inherited = crate::os::var("LD_LIBRARY_PATH").map(|path| format!(":{path}")).unwrap_or_default();
            env.push(("LD_LIBRARY_PATH".into(), format!("{}{inherited}", folder.display())));
        }
        Ok(Invocation { argv, env })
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
        Some(client.get("/props").await.ok()?.json()["build_info"].as_str()?.into())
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
        let count = metrics
            .text()
            .lines()
            .find_map(|line| line.strip_prefix("llamacpp:n_decode_total ")?.parse::<f64>().ok())?;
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
            return Ok(too_long::refusal(self.load.context));
        }
        Ok(axum::response::IntoResponse::into_response((reply.status, headers, reply.body)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(lines: &[&str]) -> Placement {
        let mut seen = Seen::default();
        lines.iter().for_each(|line| seen.note(&format!("0.00.726.935 I load_tensors: {line}")));
        seen.placement()
    }

    #[test]
    fn only_every_layer_in_a_gpus_buffer_counts_as_on_the_gpu() {
        let (cpu, gpu) =
            ("  CPU_Mapped model buffer size =   281.81 MiB", "       CUDA0 model buffer size =  4403.49 MiB");
        assert_eq!(placement(&["offloaded 33/33 layers to GPU", cpu, gpu]), Placement::Gpu);
        let partly = Placement::Cpu("llama.cpp put 20 of 33 layers on the GPU".into());
        assert_eq!(placement(&["offloaded 20/33 layers to GPU", cpu, gpu]), partly);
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
