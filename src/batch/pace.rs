//! How fast a batch goes, counting only the time in which its models are served.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// A rate can be relied on after this long, if every slot has had a request by then.
const STEADY_AFTER: Duration = Duration::from_secs(10);

/// The time that some requests will take, at the rate of those that have been answered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// How many they are.
    pub requests: u64,
    /// Without the queue and the models' loading.
    pub seconds: f64,
    /// The same, times the GPUs.
    pub gpu_hours: f64,
}

/// One result's part in the time of its batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TimeShare {
    seconds: f32,
    gpus: u32,
}

/// The time that some results have taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spent {
    results: u64,
    seconds: f64,
    gpu_seconds: f64,
}

impl Spent {
    pub fn add(&mut self, share: TimeShare) {
        self.results += 1;
        self.seconds += f64::from(share.seconds);
        self.gpu_seconds += f64::from(share.seconds) * f64::from(share.gpus);
    }

    pub fn forecast(&self, requests: u64) -> Option<Forecast> {
        let scale = requests as f64 / self.results as f64;
        (requests > 0 && self.results > 0).then(|| Forecast {
            requests,
            seconds: self.seconds * scale,
            gpu_hours: self.gpu_seconds * scale / 3600.0,
        })
    }
}

/// The clock of one run.
pub(super) struct Pace {
    pub spent: Spent,
    latest_result: Instant,
    gpus: u32,
    slots: usize,
}

impl Pace {
    pub fn start() -> Self {
        Self {
            spent: Spent::default(),
            latest_result: Instant::now(),
            gpus: 0,
            slots: 0,
        }
    }

    /// The time in which there are no slots is not counted.
    pub fn note_endpoint(&mut self, slots: usize, gpus: u32) {
        if slots == 0 {
            self.latest_result = Instant::now();
        }
        (self.slots, self.gpus) = (slots, gpus);
    }

    /// Gives a result the time since the one before it.
    pub fn note_result(&mut self) -> TimeShare {
        let before = std::mem::replace(&mut self.latest_result, Instant::now());
        let share = TimeShare {
            seconds: (self.latest_result - before).as_secs_f32(),
            gpus: self.gpus,
        };
        self.spent.add(share);
        share
    }

    pub fn is_steady(&self) -> bool {
        self.spent.seconds >= STEADY_AFTER.as_secs_f64() && self.spent.results >= self.slots as u64
    }
}
