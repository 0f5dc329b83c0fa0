//! The real binary, against real clusters and engines. `scripts/test` installs and starts what these need.
//!
//! A test's path says what that is: `slurm` and `kubernetes` need root and their cluster, `real_` needs the engines
//! and models, `real_hub` the network, and `builds` what `scripts/test-builds` makes. The rest run anywhere.

mod batch;
mod builds;
mod gateway;
mod kubernetes;
mod lifecycle;
mod local;
mod monitoring;
mod real_engines;
mod real_hub;
mod recovery;
mod replicas;
mod slurm;
mod store;
mod support;
