//! The real binary, against real clusters and engines. `scripts/test` installs and starts what these need.
//!
//! A test's path says what that is: `slurm` and `kubernetes` need root and their cluster, `real_` needs the engines
//! and models, and `real_hub` the network. The rest run anywhere. Those marked `ignore` are slow, or need what
//! `scripts/test-builds` makes, and run with `scripts/test --full`.

mod answers;
mod batch;
mod bench;
mod builds;
mod changes;
mod daily;
mod dashboard;
mod first_contact;
mod gateway;
mod inputs;
mod installs;
mod keys;
mod kubernetes;
mod kubernetes_sites;
mod launch;
mod layers;
mod leaks;
mod lifecycle;
mod local;
mod logs;
mod machines;
mod memory;
mod models;
mod monitoring;
mod nodes;
mod python;
mod real_agents;
mod real_cache;
mod real_clients;
mod real_conformance;
mod real_defaults;
mod real_engines;
mod real_fields;
mod real_hub;
mod real_models;
mod real_offload;
mod real_studies;
mod real_vllm;
mod recovery;
mod released;
mod replicas;
mod slurm;
mod stop;
mod store;
mod studies;
mod support;
mod table_faults;
mod tables;
mod tls;
mod turns;
mod vllm;
