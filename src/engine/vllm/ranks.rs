//! vLLM across nodes: how a model is divided, what each rank is told, and whose fault an error is.

use crate::engine::{Blame, Invocation, Rank, Split, Version};
use crate::os;
use crate::store::Shape;

/// The first with `--nnodes`. Earlier ones need Ray.
pub(super) const FIRST_VERSION: Version = Version::new(0, 11, 1);
const NCCL_INTERFACE: &str = "NCCL_SOCKET_IFNAME";
/// How the variables start by which a site's modules tune the collective libraries and their fabric.
const FABRIC_SETTINGS: [&str; 4] = ["NCCL_", "RCCL_", "FI_", "UCX_"];
/// As PyTorch, Gloo and NCCL put the loss of another rank.
const ABOUT_OTHERS: [&str; 8] = [
    "closed by peer",
    "reset by peer",
    "broken pipe",
    "remote process exited",
    "timed out",
    "timeout",
    "distnetworkerror",
    "diststoreerror",
];

/// Each layer is split over as many of a node's GPUs as its heads allow. The rest become stages of a pipeline, which
/// is slower, but needs less of the network.
pub(super) fn split(shape: &Shape, nodes: u32, gpus: u32) -> Split {
    let gpus = gpus.max(1);
    let divides_heads = |size: &u32| {
        let size = u64::from(*size);
        shape.heads.is_multiple_of(size)
            && (shape.kv_heads.is_multiple_of(size) || size.is_multiple_of(shape.kv_heads))
    };
    let tensor = (1..=gpus)
        .filter(|size| gpus.is_multiple_of(*size))
        .rfind(divides_heads)
        .unwrap_or(1);
    Split {
        tensor,
        pipeline: nodes.saturating_mul(gpus / tensor),
    }
}

pub(super) fn join(server: &mut Invocation, nodes: u32, rank: &Rank) {
    server
        .option("--distributed-executor-backend", "mp")
        .option("--nnodes", nodes)
        .option("--node-rank", rank.number)
        .option("--master-addr", rank.rendezvous.ip())
        .option("--master-port", rank.rendezvous.port());
    // These are passed by name, since a container would keep them out.
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if FABRIC_SETTINGS.iter().any(|start| name.starts_with(start)) {
            server.env(&name, value.to_string_lossy());
        }
    }
    let interface = &rank.interface;
    server
        .env("VLLM_HOST_IP", interface.address)
        .env("GLOO_SOCKET_IFNAME", &interface.name);
    if rank.is_interface_named || os::var(NCCL_INTERFACE).is_none() {
        server.env(NCCL_INTERFACE, &interface.name);
    }
}

/// The API server's errors are about requests, or repeat those of the workers.
pub(super) fn blame(line: &str) -> Option<Blame> {
    let has_any = |words: &[&str]| words.iter().any(|word| line.contains(word));
    if !has_any(&["Error: ", "Exception: ", "died unexpectedly"])
        || has_any(&["(APIServer ", "WARNING ", "INFO "])
    {
        return None;
    }
    let line = line.to_ascii_lowercase();
    if ABOUT_OTHERS.iter().any(|words| line.contains(words)) {
        return Some(Blame::AnotherRank);
    }
    Some(Blame::Own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_split_only_within_a_node_and_by_a_divisor_of_the_heads() {
        let sizes = |heads, kv_heads, nodes, gpus| {
            let mut shape = Shape::default();
            shape.heads = heads;
            shape.kv_heads = kv_heads;
            let Split { tensor, pipeline } = split(&shape, nodes, gpus);
            (tensor, pipeline)
        };
        assert_eq!(sizes(64, 8, 2, 4), (4, 2));
        assert_eq!(sizes(64, 8, 2, 6), (2, 6));
        assert_eq!(sizes(9, 3, 2, 2), (1, 4));
        assert_eq!(sizes(9, 3, 2, 0), (1, 2));
    }

    #[test]
    fn the_loss_of_another_rank_is_told_from_a_fault_of_its_own() {
        let lines = [
            "(Worker_PP1 pid=7) ERROR torch.OutOfMemoryError: CUDA out of memory.",
            "ERROR Worker proc VllmWorker-0 died unexpectedly (exit code: -9), shutting down executor.",
            "(Worker_PP0 pid=9) ERROR RuntimeError: [pair.cc:547] Connection closed by peer [10.0.0.2]:4242",
            "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients.",
            "(APIServer pid=3) ERROR ValueError: the prompt is too long",
            "WARNING Failed to import a plugin: ModuleNotFoundError: no such module",
        ];
        let (own, other) = (Some(Blame::Own), Some(Blame::AnotherRank));
        assert_eq!(lines.map(blame), [own, own, other, other, None, None]);
    }
}
