//! Protocol 1, which a job that the first release started still speaks. Its agent cannot change its replicas.
//!
//! It knows each replica by its position among the job's. The migration of its state made those the replicas' ids.

use std::time::Duration;

use serde::Deserialize;

use crate::types::{self, Ending, Gpu, ReplicaId, ReplicaState, Update};

pub(crate) const PROTOCOL: u32 = 1;

#[derive(Deserialize)]
pub(super) struct Report {
    node: String,
    gpus: Vec<Gpu>,
    can_isolate: bool,
    elapsed: Duration,
    time_left: Option<Duration>,
    engines: Vec<ReplicaState>,
    ending: Option<Ending>,
}

pub(super) fn upgrade(update: Update<Report>) -> Update {
    match update {
        Update::Usage(usage) => Update::Usage(usage),
        Update::Log(number, line) => Update::Log(number, line),
        Update::Report(Report {
            node,
            gpus,
            can_isolate,
            elapsed,
            time_left,
            engines,
            ending,
        }) => {
            let replicas = (0..).map(ReplicaId).zip(engines).collect();
            Update::Report(types::Report {
                node,
                gpus,
                can_isolate,
                elapsed,
                time_left,
                generation: 0,
                replicas,
                ending,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_the_first_release_names_replicas_by_position() {
        let line = r#"{"Report":{"node":"gpu01","gpus":[{"vendor":"nvidia","name":"Stub","memory":1}],"can_isolate":false,
            "elapsed":{"secs":1,"nanos":0},"time_left":null,"ending":null,"engines":[{"Loading":{"detail":"starting"}},
            {"Ready":{"engine":"command","version":null,"arguments":[],"path":null,"digest":null,"context":null,
            "parallel":4,"continues":true,"warnings":[]}}]}}"#;
        let Update::Report(report) = upgrade(serde_json::from_str(line).unwrap()) else {
            panic!()
        };
        assert!(matches!(
            report.replicas[&ReplicaId(0)],
            ReplicaState::Loading { .. }
        ));
        assert!(
            matches!(&report.replicas[&ReplicaId(1)], ReplicaState::Ready(serving) if serving.parallel == Some(4))
        );
    }
}
