//! The public API. Whatever a command does, a program can do through this.

mod background;
mod batch;
mod bench;
mod changes;
mod client;
mod contact;
mod detach;
mod doctor;
mod elsewhere;
mod endpoint;
mod flags;
mod keys;
mod listing;

mod inspection;
mod logs;
mod models;
mod profile;
mod program;
mod remote;
mod report;
mod roles;
mod site;
mod spec;
mod stop;
mod variables;
mod weights;

pub use self::batch::{Batch, OpenBatch};
pub use self::bench::{Bench, BenchReport, BenchStep};
pub use self::changes::Changes;
pub use self::client::Client;
pub use self::detach::Until;
pub use self::doctor::{Check, Checkup, Verdict};
pub use self::elsewhere::{Forward, Unattended};
pub use self::endpoint::Endpoint;
pub use self::flags::option_groups;
pub use self::inspection::{Inspection, Setting};
pub use self::logs::{Log, LogEcho, LogReader};
pub use self::models::{ModelSource, StoredModel};
pub use self::program::Program;
pub use self::roles::init;
pub use self::site::{Place, Site};
pub use self::spec::Spec;
pub use self::stop::Stopped;
pub use self::variables::dead_end_variables;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::{DesiredState, Home};
    use crate::scheduler::Target;
    use crate::types::options::Options;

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
        let desired = DesiredState::new("m".into(), Target::LOCAL, Vec::new(), &Options::default());
        let error = Changes::new()
            .extend(Duration::MAX)
            .resolve(&home, &desired)
            .unwrap_err();
        assert_eq!(error.to_string(), "--for is too long");
    }
}
