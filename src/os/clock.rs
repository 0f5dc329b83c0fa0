//! This machine's two clocks: the one on the wall, which anyone may set, and the time since it booted.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Unlike [`std::time::Instant`], this counts the time that the machine spends suspended.
#[cfg(target_os = "linux")]
const UPTIME: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const UPTIME: ClockId = ClockId::Monotonic;

/// Where the system does not name its boot, uptimes are compared only within one process.
static BOOT: LazyLock<u64> = LazyLock::new(|| {
    let named = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let number = named.and_then(|id| u64::from_str_radix(id.trim().rsplit('-').next()?, 16).ok());
    number.unwrap_or_else(|| getrandom::u64().unwrap_or_default())
});

/// Both clocks, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub wall: Timestamp,
    pub uptime: Duration,
    /// Uptimes can be compared only within one boot of one machine.
    pub boot: u64,
}

impl Reading {
    pub fn now() -> Self {
        let uptime = clock_gettime(UPTIME).try_into().unwrap_or_default();
        Self {
            wall: Timestamp::now(),
            uptime,
            boot: *BOOT,
        }
    }

    /// How much time has passed since `earlier`, whatever was done to the wall clock if that can be known.
    pub fn since(&self, earlier: &Self) -> Duration {
        if self.boot == earlier.boot {
            return self.uptime.saturating_sub(earlier.uptime);
        }
        self.wall
            .duration_since(earlier.wall)
            .try_into()
            .unwrap_or_default()
    }
}
