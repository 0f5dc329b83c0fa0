//! An endpoint's figures over time, in bounded memory: the older they are, the coarser.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;
/// The latest points, which stay as they were sampled.
const FINE: usize = 360;
/// The earlier ones, spread evenly over the rest of the endpoint's life.
const COARSE: usize = 600;
/// Points that gather beyond those before the next thinning.
const SLACK: usize = 60;

/// An endpoint's figures over time, as the dashboard charts them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    version: u32,
    /// Seconds since 1970.
    pub times: Vec<i64>,
    /// How many samples each point is the mean of.
    weights: Vec<u32>,
    /// Each has a value, or a gap, for every time.
    pub series: BTreeMap<String, Vec<Option<f32>>>,
}

impl History {
    pub(crate) fn add(&mut self, at: i64, values: impl IntoIterator<Item = (String, f64)>) {
        let position = self.times.len();
        self.version = VERSION;
        self.times.push(at);
        self.weights.push(1);
        for series in self.series.values_mut() {
            series.push(None);
        }
        for (name, value) in values {
            self.series
                .entry(name)
                .or_insert_with(|| vec![None; position + 1])[position] = Some(value as f32);
        }
        if self.times.len() >= FINE + COARSE + SLACK {
            self.thin();
        }
    }

    /// Adds to a series of rates an amount that accrued evenly over its last `seconds`.
    pub(crate) fn spread(&mut self, name: &str, amount: u64, seconds: u64) {
        let (Some(series), Some(&now)) = (self.series.get_mut(name), self.times.last()) else {
            return;
        };
        let first = self
            .times
            .partition_point(|at| now.abs_diff(*at) >= seconds);
        for rate in series.iter_mut().skip(first).flatten() {
            *rate += amount as f32 / seconds as f32;
        }
    }

    /// Merges the lightest neighbours among the older points.
    fn thin(&mut self) {
        while self.times.len() > FINE + COARSE {
            let older = &self.weights[..self.weights.len() - FINE];
            let at = (0..older.len() - 1)
                .min_by_key(|at| older[*at].saturating_add(older[at + 1]))
                .unwrap_or(0);
            let first = self.weights[at] as f32;
            let second = self.weights.remove(at + 1) as f32;
            self.weights[at] = (first + second) as u32;
            self.times.remove(at);
            for series in self.series.values_mut() {
                let later = series.remove(at + 1);
                series[at] = series[at]
                    .zip(later)
                    .map(|(a, b)| (a * first + b * second) / (first + second))
                    .or(series[at])
                    .or(later);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_seconds_stays_small_and_keeps_its_mean_and_its_latest_detail() {
        let mut history = History::default();
        let week = 7 * 24 * 3600;
        for second in 0..week {
            history.add(second, [("load".into(), (second % 2) as f64)]);
        }
        let load = &history.series["load"];
        let points = history.times.len();
        assert!(points < FINE + COARSE + SLACK && history.times.is_sorted());
        assert!(
            load[..COARSE / 2]
                .iter()
                .all(|value| (value.unwrap() - 0.5).abs() < 0.01)
        );
        assert_eq!(load[points - 2..], [Some(0.0), Some(1.0)]);
        assert!(
            history
                .times
                .windows(2)
                .all(|pair| pair[1] - pair[0] < 3600)
        );
        // 64 GPUs have four series each.
        assert!(serde_json::to_vec(&history).unwrap().len() * 300 < 20 << 20);
    }
}
