//! Keeping an endpoint's models in the store while it has no job, and so no lease: while it is queued or idle.
//!
//! The reservation lies in the store itself, so it also holds against commands from other machines and other users.
//! A store that only a job can reach gets none.

use std::time::Duration;

use super::connections::Connections;
use super::layout::Layout;
use super::saved::Record;
use crate::error::{Context, Result};
use crate::provision::{StoreClient, calls};
use crate::scheduler::Connection;
use crate::store::upkeep::{ModelUse, Reservation};
use crate::types::StoreSettings;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Reserves these models, and no others.
pub(crate) async fn update(
    connections: &Connections,
    layout: &Layout,
    uses: &[ModelUse],
    lasts: Duration,
) {
    for (id, pool) in layout
        .pools
        .iter()
        .filter(|(_, pool)| pool.features.store.is_direct())
    {
        let reservation = Reservation {
            holder: layout.stem.clone(),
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

pub(crate) async fn cancel(connections: &Connections, record: &Record) {
    if let Some(plan) = record
        .plan
        .as_ref()
        .filter(|_| !record.desired.uses().is_empty())
    {
        update(connections, &plan.layout, &[], Duration::ZERO).await;
    }
}

async fn send(connection: &Connection, store: &str, reservation: Reservation) -> Result<()> {
    let settings = StoreSettings {
        root: Some(store.into()),
        ..StoreSettings::default()
    };
    let mut client =
        StoreClient::open(connection.transport.open_store().await?, &settings, &[]).await?;
    client.call(calls::Reserve(reservation), &drop).await
}
