//! The calls that work on a target's store and engines.
//!
//! The agent's binary carries them out there, before any GPU is charged. They travel over its stdio, so they work over
//! anything that can run a command.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::engine::install::{Build, EngineProgram, Need, Search, UpstreamRelease};
use crate::engine::{Engine, Version};
use crate::gpu::Inventory;
use crate::rpc;
use crate::store::upkeep::{Listing, ModelUse, Removed, Reservation};
use crate::store::{BareWord, Blob, Digest, Progress, Provenance, Source, Stored};
use crate::types::{Isolation, Reference, StoreSettings, Vendor};

rpc::service! {
    enum StoreRequest reports Progress;

    /// Comes first.
    OpenStore { settings: StoreSettings, gpu_ids: Vec<String> } -> HostFacts;
    Locate(Reference) -> Option<Stored>;
    /// Fails if the word is a path there.
    CheckName(BareWord) -> ();
    HashWeights(Stored) -> Digest;
    StampOf(Stored) -> String;
    Resolve(Reference) -> Source;
    Pull(Source) -> Stored;
    /// Gives the model if each of its files is on the machine already.
    Adopt(Source) -> Option<Stored>;
    /// Gives what these safetensors have been converted to.
    FindConverted(Reference) -> Option<Stored>;
    Convert { reference: Reference, converter: EngineProgram, isolation: Isolation } -> Stored;
    /// Gives the path that a pushed model was copied from.
    OriginalOf(Reference) -> Option<PathBuf>;
    BeginPush { reference: Reference, pieces: Vec<Blob>, provenance: Provenance } -> ();
    /// Yields the byte ranges that are missing, which are then sent raw.
    Upload { piece: Blob, is_private: bool } -> (), yields Vec<Range<u64>>;
    FinishPush(Reference) -> Stored;
    FindEngine(Need) -> Search;
    /// Gives what keeps the program from meeting the need.
    Examine(EngineProgram, Need) -> Option<String>;
    /// Finds a program by its name or its path.
    FindProgram(String) -> Option<PathBuf>;
    VersionAt(Engine, PathBuf) -> Option<Version>;
    FetchArchives(UpstreamRelease) -> Vec<Blob>;
    Install(Build, Vec<Blob>) -> EngineProgram;
    /// Takes the address of a container image.
    PullImage(String) -> PathBuf;
    ListModels(Vec<ModelUse>) -> Vec<Listing>;
    RemoveModel(Reference, Vec<ModelUse>) -> Removed;
    /// Also removes the models that have been unused for this long.
    Prune(Option<Duration>, Vec<ModelUse>) -> Removed;
    Reserve(Reservation) -> ();
}

/// What the machine that holds a store is like.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HostFacts {
    pub hostname: String,
    pub store: PathBuf,
    pub user: Option<String>,
    /// Free bytes in the store, if it can be written to.
    pub free_space: Option<u64>,
    pub gpus: Inventory,
    /// The vendor whose toolkit is installed. On a login node, that hints at the cluster's GPUs.
    pub gpu_software: Option<Vendor>,
    pub rocm_version: Option<u32>,
    pub is_store_in_home: bool,
    /// Whether it submits to a cluster, and is not itself in a job.
    pub login_node: bool,
}
