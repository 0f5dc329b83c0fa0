//! Keeping an endpoint's models in the store while it has no job, and so no lease: while it is queued or idle.
//!
//! The reservation lies in the store itself, so it also holds against commands from other machines and other users.
//! Kubernetes has none, since to reach a claim takes a pod.

use std::time::Duration;

use super::record::Record;
use crate::backend::Backend;
use crate::errand::{Errand, Errands};
use crate::error::Result;
use crate::store::Settings;
use crate::store::upkeep::{Claim, Reservation};

/// While the endpoint's end is not known.
const OPEN_ENDED: Duration = Duration::from_secs(7 * 24 * 3600);
const TIMEOUT: Duration = Duration::from_secs(10);

/// What to tell a store.
pub(super) struct Request {
    store: String,
    reservation: Reservation,
}

impl Request {
    /// For the rest of the endpoint's life. `None` if it needs nothing from a store.
    pub fn of(record: &Record) -> Option<Self> {
        let plan = record.plan.as_ref()?;
        let claims = Claim::all_of(&record.spec);
        let left = plan.planner.ends_by().map(|end| end.duration_since(plan.planner.clock().now()).unsigned_abs());
        let reservation =
            Reservation { holder: plan.blueprint.stem.clone(), claims, lasts: Some(left.unwrap_or(OPEN_ENDED)) };
        (!reservation.claims.is_empty()).then(|| Self { store: plan.blueprint.store.clone(), reservation })
    }

    /// The endpoint serves just as well without, so a failure is only logged.
    pub async fn send(self, backend: &dyn Backend) {
        if backend.host().is_none() {
            return;
        }
        let send = async {
            let settings = Settings { root: Some(self.store), ..Settings::default() };
            let mut errands = Errands::begin(backend.errands().await?, &settings, &[]).await?;
            errands.ask(Errand::Reserve(self.reservation), &drop).await
        };
        let outcome: Option<Result<()>> = tokio::time::timeout(TIMEOUT, send).await.ok();
        if outcome != Some(Ok(())) {
            let error = outcome.and_then(Result::err).map_or("it took too long".into(), |error| format!("{error:#}"));
            tracing::warn!(error, "cannot update the reservation of the models");
        }
    }
}

pub(super) async fn cancel(backend: &dyn Backend, record: &Record) {
    if let Some(mut request) = Request::of(record) {
        request.reservation.lasts = None;
        request.send(backend).await;
    }
}
