//! Keeping the store's reservation of the endpoint's models up to date, in the background.

use std::time::Duration;

use jiff::Timestamp;
use tokio::task::JoinHandle;

use crate::registry::{Connections, reservation};
use crate::store::upkeep::ModelUse;
use crate::supervisor::plan::Plan;
use crate::types::status::State;

/// How long a reservation lasts while the endpoint's end is not known.
const OPEN_ENDED: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub(super) struct Reserver {
    last_sent: Option<Reserved>,
    sending: Option<JoinHandle<()>>,
}

/// A reservation is sent again when any of this changes.
#[derive(PartialEq)]
struct Reserved {
    uses: Vec<ModelUse>,
    ends_by: Option<Timestamp>,
    is_idle: bool,
}

impl Reserver {
    pub fn update(&mut self, connections: &Connections, plan: &Plan, uses: Vec<ModelUse>) {
        let planner = &plan.planner;
        let wanted = Reserved {
            uses: uses.clone(),
            ends_by: planner.ends_by(),
            is_idle: planner.state() == State::Idle,
        };
        let has_nothing_to_say = uses.is_empty()
            && self
                .last_sent
                .as_ref()
                .is_none_or(|sent| sent.uses.is_empty());
        if has_nothing_to_say || planner.is_stopping() || self.last_sent.as_ref() == Some(&wanted) {
            return;
        }

        let now = planner.clock().now();
        let lasts = wanted
            .ends_by
            .map_or(OPEN_ENDED, |end| end.duration_since(now).unsigned_abs());
        self.last_sent = Some(wanted);
        let earlier = self.sending.take();
        let (connections, layout) = (connections.clone(), plan.layout.clone());
        self.sending = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                earlier.await.ok();
            }
            reservation::update(&connections, &layout, &uses, lasts).await;
        }));
    }

    pub async fn flush(&mut self) {
        if let Some(sending) = self.sending.take() {
            sending.await.ok();
        }
    }
}
