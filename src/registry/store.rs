//! Opening a target's store: where the user says, else where it was last time, else where the site has room.

use super::target_cache::TargetCache;
use crate::config::{Home, PoolSpec};
use crate::error::Result;
use crate::provision::{Provisioner, StoreClient};
use crate::scheduler::{Connection, StoreAccess, Target};
use crate::store::Reporter;
use crate::types::{Origins, StoreSettings};

pub(crate) async fn open<'a>(
    home: &Home,
    pool: &PoolSpec,
    connection: &Connection,
    report: Reporter<'a>,
) -> Result<Provisioner<'a>> {
    let site = pool.options.common.clone();
    let usual_root = match &connection.features.store {
        StoreAccess::Direct { .. } => match TargetCache::load(home, &pool.target)?.store {
            // The store can be worked on while the scheduler is down.
            None => connection
                .scheduler
                .known_site()
                .await
                .unwrap_or_default()
                .and_then(|site| site.store),
            last_used => last_used,
        },
        StoreAccess::InJob { path, .. } => Some(path.clone()),
    };
    let settings = StoreSettings {
        root: site.store.or(usual_root),
        model_dirs: site.model_dirs,
        origins: Origins::from_environment(),
    };
    let target = StoreClient::open(
        connection.transport.open_store().await?,
        &settings,
        &site.gpu_ids,
    )
    .await?;
    let mut local_settings = None;
    if connection.features.store
        != (StoreAccess::Direct {
            is_on_this_machine: true,
        })
    {
        let root = TargetCache::load(home, &Target::LOCAL)?.store;
        local_settings = Some(StoreSettings {
            root,
            model_dirs: Vec::new(),
            origins: settings.origins,
        });
    }
    Ok(Provisioner {
        target,
        local_settings,
        may_install: !site.no_install,
        report,
    })
}

/// Makes this the store that the target has when none is named.
pub(crate) fn remember(home: &Home, target: &Target, provisioner: &Provisioner) -> Result<()> {
    let store = provisioner.target.host.store.to_string_lossy().into();
    TargetCache::update(home, target, |cache| cache.store = Some(store))
}
