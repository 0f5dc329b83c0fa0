//! What an endpoint has spent since some date.

use jiff::Timestamp;

use super::status::{JobStatus, Status};

impl JobStatus {
    fn seconds_held(&self, since: Timestamp, now: Timestamp) -> f64 {
        let Some(start) = self.started_at else {
            return 0.0;
        };
        let end = self.ends_at.unwrap_or(now).min(now);
        end.duration_since(start.max(since)).as_secs_f64().max(0.0)
    }
}

impl Status {
    /// The same, with only the GPU-hours, node-hours and charge from this time on. A job that ran then counts in
    /// part. `None` if the endpoint had ended by then.
    pub fn since(&self, start: Timestamp) -> Option<Self> {
        let last_change = self.history.last().map(|change| change.at);
        if self.end_reason.is_some() && last_change.is_some_and(|at| at < start) {
            return None;
        }
        let now = last_change
            .filter(|_| self.end_reason.is_some())
            .unwrap_or_else(Timestamp::now);
        let share = |weight: fn(&JobStatus) -> f64| {
            let held_since = |since| {
                self.jobs.iter().fold(0.0, |sum, job| {
                    sum + weight(job) * job.seconds_held(since, now)
                })
            };
            let whole = held_since(Timestamp::MIN);
            if whole > 0.0 {
                held_since(start) / whole
            } else {
                1.0
            }
        };
        let of_gpus = share(|job| job.gpus.into());
        Some(Self {
            gpu_hours: self.gpu_hours * of_gpus,
            busy_gpu_hours: self.busy_gpu_hours * of_gpus,
            node_hours: self.node_hours * share(|job| job.nodes.len().max(1) as f64),
            charge: self
                .charge
                .map(|charge| charge * share(|job| job.hourly_charge.unwrap_or(1.0))),
            ..self.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::status::{Change, EndReason, State};

    fn hour(count: i64) -> Timestamp {
        Timestamp::from_second(count * 3600).unwrap()
    }

    #[test]
    fn a_job_that_ran_at_the_date_counts_in_part() {
        let job = |from, to, gpus, rate| JobStatus {
            started_at: Some(hour(from)),
            ends_at: Some(hour(to)),
            gpus,
            hourly_charge: Some(rate),
            ..JobStatus::default()
        };
        let status = Status {
            end_reason: Some(EndReason::Walltime),
            history: vec![Change {
                at: hour(30),
                state: State::Ended,
                detail: String::new(),
            }],
            jobs: vec![
                job(0, 10, 1, 2.0),
                job(20, 30, 4, 3.0),
                JobStatus::default(),
            ],
            gpu_hours: 50.0,
            node_hours: 20.0,
            charge: Some(50.0),
            ..Status::default()
        };
        let spent = |at| {
            status
                .since(hour(at))
                .map(|part| [part.gpu_hours, part.node_hours, part.charge.unwrap()].map(f64::round))
        };
        assert_eq!(spent(-1), Some([50.0, 20.0, 50.0]));
        assert_eq!(spent(5), Some([45.0, 15.0, 40.0]));
        assert_eq!(spent(25), Some([20.0, 5.0, 15.0]));
        assert_eq!(spent(31), None);
    }
}
