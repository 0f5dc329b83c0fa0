//! Keeping an endpoint's models in the store while it has no job, and so no lease: while it is queued or idle.
//!
//! The reservation lies in the store itself, so it also holds against commands from other machines and other users.
//! A store that only a job can reach gets none.

use std::time::Duration;

use super::connections::Connections;
use super::record::{Plan, Record};
use crate::error::{Context, Result};
use crate::provision::{StoreClient, StoreRequest};
use crate::scheduler::Connection;
use crate::store::upkeep::{ModelUse, Reservation};
use crate::types::StoreSettings;

/// While the endpoint's end is not known.
const OPEN_ENDED: Duration = Duration::from_secs(7 * 24 * 3600);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Reserves these models, and no others, for the rest of the endpoint's life.
pub(super) async fn update(connections: &Connections, plan: &Plan, uses: &[ModelUse]) {
    let now = plan.planner.clock().now();
    let lasts = plan
        .planner
        .ends_by()
        .map_or(OPEN_ENDED, |end| end.duration_since(now).unsigned_abs());
    for (id, pool) in plan
        .layout
        .pools
        .iter()
        .filter(|(_, pool)| pool.features.store.is_direct())
    {
        let reservation = Reservation {
            holder: plan.layout.stem.clone(),
            uses: uses.into(),
            lasts,
        };
        let sending = async { send(connections.to(*id)?, &pool.store, reservation).await };
        // The endpoint serves just as well without, so a failure is only logged.
        if let Err(error) = tokio::time::timeout(TIMEOUT, sending)
            .await
            .context("it took too long")
            .flatten()
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot update the reservation of the models"
            );
        }
    }
}

pub(super) async fn cancel(connections: &Connections, record: &Record) {
    if let Some(plan) = record
        .plan
        .as_ref()
        .filter(|_| !record.desired.uses().is_empty())
    {
        update(connections, plan, &[]).await;
    }
}

async fn send(connection: &Connection, store: &str, reservation: Reservation) -> Result<()> {
    let settings = StoreSettings {
        root: Some(store.into()),
        ..StoreSettings::default()
    };
    let mut client =
        StoreClient::begin(connection.transport.open_store().await?, &settings, &[]).await?;
    client.ask(StoreRequest::Reserve(reservation), &drop).await
}
