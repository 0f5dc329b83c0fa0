//! How well two lists of classes agree: accuracy, macro-F1 and Cohen's kappa, each with a 95% interval.
//!
//! The pairs of one row are not independent, so the intervals go by rows. Accuracy has Wilson's interval, which stays wide
//! for a few rows that are all right. The others have a bootstrap's percentiles, with a fixed seed.

use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Binomial, Distribution};
use serde::{Deserialize, Serialize};

const RESAMPLES: usize = 2000;
/// The normal distribution has 2.5% above this.
const Z: f64 = 1.959_964;

pub(super) type Class = u32;

/// A figure, and its 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// For the rows that there are.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
}

/// How often each pair of classes occurs in one row.
pub(super) type RowPairs = BTreeMap<(Class, Class), u32>;

/// Rows that have the same pairs are counted together, so a million of them take little room.
#[derive(Default)]
pub(super) struct Pairs(BTreeMap<RowPairs, u64>);

#[derive(Clone, Copy, Default)]
struct ClassCounts {
    first: f64,
    second: f64,
    both: f64,
}

/// The margins and the diagonal of a confusion matrix.
struct Confusion(Vec<ClassCounts>);

impl Confusion {
    fn total(&self) -> f64 {
        self.0.iter().map(|class| class.first).sum()
    }

    fn accuracy(&self) -> f64 {
        self.0.iter().map(|class| class.both).sum::<f64>() / self.total()
    }

    /// Over the classes that occur on either side.
    fn macro_f1(&self) -> f64 {
        let present = self
            .0
            .iter()
            .filter(|class| class.first + class.second > 0.0);
        let sum: f64 = present
            .clone()
            .map(|class| 2.0 * class.both / (class.first + class.second))
            .sum();
        sum / present.count() as f64
    }

    /// It is not a number if both sides have only one class, and the same.
    fn kappa(&self) -> f64 {
        let by_chance = self
            .0
            .iter()
            .map(|class| class.first * class.second)
            .sum::<f64>()
            / self.total().powi(2);
        (self.accuracy() - by_chance) / (1.0 - by_chance)
    }
}

pub(super) struct Agreement {
    pub accuracy: Estimate,
    pub macro_f1: Option<Estimate>,
    pub kappa: Option<Estimate>,
}

impl Pairs {
    pub fn add_row(&mut self, pairs: RowPairs) {
        *self.0.entry(pairs).or_default() += 1;
    }

    pub fn rows(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn count(&self) -> u64 {
        self.0
            .iter()
            .map(|(pairs, rows)| rows * u64::from(pairs.values().sum::<u32>()))
            .sum()
    }

    /// With each kind of row taken as often as `weights` says.
    fn confusion(&self, weights: impl Iterator<Item = u64>) -> Confusion {
        let mut classes = Vec::<ClassCounts>::new();
        for (pairs, weight) in self.0.keys().zip(weights) {
            for (&(first, second), count) in pairs {
                let count = weight as f64 * f64::from(*count);
                classes.resize(
                    classes.len().max(first.max(second) as usize + 1),
                    ClassCounts::default(),
                );
                classes[first as usize].first += count;
                classes[second as usize].second += count;
                if first == second {
                    classes[first as usize].both += count;
                }
            }
        }
        Confusion(classes)
    }

    /// Draws as many rows as there are, with replacement, one kind of row at a time.
    fn resample(&self, random: &mut Xoshiro256PlusPlus) -> Confusion {
        let (mut rows_left, mut draws_left) = (self.rows(), self.rows());
        self.confusion(self.0.values().map(|rows| {
            let share = *rows as f64 / rows_left as f64;
            let drawn =
                Binomial::new(draws_left, share).map_or(0, |binomial| binomial.sample(random));
            rows_left -= rows;
            draws_left -= drawn;
            drawn
        }))
    }

    /// There must be a row.
    pub fn agreement(&self) -> Agreement {
        let observed = self.confusion(self.0.values().copied());
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let resampled = (0..RESAMPLES).map(|_| self.resample(&mut random));
        let (f1s, kappas) = resampled
            .map(|confusion| (confusion.macro_f1(), confusion.kappa()))
            .unzip();
        Agreement {
            accuracy: wilson(observed.accuracy(), self.rows() as f64),
            macro_f1: percentiles(observed.macro_f1(), f1s),
            kappa: percentiles(observed.kappa(), kappas),
        }
    }
}

fn wilson(value: f64, rows: f64) -> Estimate {
    let centre = value + Z * Z / (2.0 * rows);
    let reach = Z * (value * (1.0 - value) / rows + Z * Z / (4.0 * rows * rows)).sqrt();
    let scale = 1.0 + Z * Z / rows;
    Estimate {
        value,
        low: ((centre - reach) / scale).clamp(0.0, value),
        high: ((centre + reach) / scale).clamp(value, 1.0),
    }
}

fn percentiles(value: f64, mut resampled: Vec<f64>) -> Option<Estimate> {
    resampled.retain(|figure| figure.is_finite());
    resampled.sort_by(f64::total_cmp);
    let tail = resampled.len() / 40;
    value.is_finite().then_some(Estimate {
        value,
        low: *resampled.get(tail)?,
        high: resampled[resampled.len() - 1 - tail],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(counts: &[((Class, Class), u64)]) -> Pairs {
        Pairs(
            counts
                .iter()
                .map(|(pair, rows)| (RowPairs::from([(*pair, 1)]), *rows))
                .collect(),
        )
    }

    #[test]
    fn a_few_rows_that_are_all_right_still_leave_doubt_and_one_class_has_no_kappa() {
        let agreement = pairs(&[((0, 0), 10)]).agreement();
        assert_eq!(
            format!("{:.4} {}", agreement.accuracy.low, agreement.accuracy.high),
            "0.7225 1"
        );
        assert_eq!(agreement.kappa, None);
    }

    #[test]
    fn repeating_each_rows_pair_does_not_narrow_the_interval() {
        let once = pairs(&[((0, 0), 20), ((0, 1), 5), ((1, 0), 10), ((1, 1), 15)]);
        let five_times = |(pairs, rows): (&RowPairs, &u64)| {
            (pairs.keys().map(|pair| (*pair, 5)).collect(), *rows)
        };
        let [once, repeated] = [&once, &Pairs(once.0.iter().map(five_times).collect())]
            .map(|pairs| pairs.agreement().kappa.unwrap());
        assert!((once.value - 0.4).abs() < 1e-12 && once.high - once.low > 0.4);
        assert!((once.low - repeated.low).abs() < 1e-12);
    }
}
