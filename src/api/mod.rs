//! The public API. Whatever a command does, a program can do through this.
//!
//! It is a facade. Commands on an endpoint are calls of [`crate::control`].

mod batch;
mod bench;
mod changes;
mod chat;
mod client;
mod cluster_batch;
mod coding_agent;
mod doctor;
mod endpoint;
mod events;
mod flags;
mod forward;
mod keys;
mod logs;
mod models;
mod profile;
mod program;
mod report;
mod restart;
mod roles;
mod serve;
mod site;
mod spec;
mod status;
mod stop;

mod weights;

pub use self::bench::{Bench, BenchReport, BenchStep};
pub use self::changes::Changes;
pub use self::chat::{Chat, ChatPiece};
pub use self::client::Client;
pub use self::cluster_batch::{ClusterBatch, ClusterRun};
pub use self::coding_agent::CodingAgent;
pub use self::doctor::{Check, Checkup, Verdict};
pub use self::endpoint::Endpoint;
pub use self::flags::option_groups;
pub use self::logs::{LogEcho, LogReader};
pub use self::models::{ModelSource, StoredModel};
pub use self::program::Program;
pub use self::roles::init;
pub use self::site::{Place, Site};
pub use self::spec::Spec;
pub use self::status::{Inspection, Setting};

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::batch::Batch;
    use crate::config::{DesiredState, Home};
    use crate::control::Log;
    use crate::scheduler::Target;

    /// It only has to compile: programs spawn these on runtimes with several threads.
    #[expect(dead_code)]
    fn futures_are_send(spec: Spec, endpoint: Endpoint, client: &Client, batch: &Batch) {
        fn is_send(_: impl Send) {}
        is_send(spec.dry_run(drop));
        is_send(Endpoint::start(spec));
        is_send(Endpoint::attach(""));
        is_send((
            endpoint.ready(),
            endpoint.wait(),
            endpoint.set(Changes::new()),
        ));
        is_send(endpoint.shutdown());
        is_send((
            client.list(),
            client.inspect(""),
            client.logs("", Log::Jobs),
        ));
        is_send((client.set("", Changes::new()), client.wait("", None)));
        is_send(client.bench("", &Bench::new(), |_, _| {}));
        is_send((client.batch("", batch), client.stop("")));
    }

    #[test]
    fn an_end_beyond_all_reason_is_refused() {
        let home = Home {
            config: "/none".into(),
            state: "/none".into(),
        };
        let desired = DesiredState::empty("m".into(), Target::LOCAL);
        let error = Changes::new()
            .extend(Duration::MAX)
            .resolve(&home, &desired, true)
            .unwrap_err();
        assert_eq!(error.to_string(), "--for is too long");
    }
}
