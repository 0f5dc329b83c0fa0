//! How a job's last moments are divided between requests and stopping.

use std::time::Duration;

/// Kept back from the walltime for stopping the engines.
pub(crate) const STOPPING_TIME: Duration = Duration::from_secs(3);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// How long before its end a job stops taking requests, so that those in flight can finish.
pub(crate) fn closing_time(walltime: Duration) -> Duration {
    (walltime / 5).min(DRAIN_TIMEOUT) + STOPPING_TIME
}

/// The walltime of a job that is to take requests for `length`.
pub(crate) fn walltime_to_serve(length: Duration) -> Duration {
    let busy = length + STOPPING_TIME;
    busy + (busy / 4).min(DRAIN_TIMEOUT)
}

/// How long requests get to finish on a replica that has been removed, whose streams may have nowhere to be recovered.
pub(crate) const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
