//! Following demand: giving GPUs back when idle, and adding and dropping lanes with the queue.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::renewal::HANDOVER_DRAIN;
use super::{Job, Phase, Planner, STOP_DRAIN, Traffic, since};

/// A queue must last this long to be worth another job.
const CROWDED: Duration = Duration::from_secs(10);
/// A lane is dropped once the others could have carried the load, with room to spare, for this long. Where getting it
/// back would be slow, it takes longer. The gap between the two rules is what prevents flapping.
const ROOMY: Duration = Duration::from_secs(60);

/// Notes whether a condition holds, and returns for how long it has.
fn lasted(start: &mut Option<Timestamp>, holds: bool, now: Timestamp) -> Duration {
    *start = holds.then(|| start.unwrap_or(now));
    since(start.unwrap_or(now), now)
}

impl Planner {
    pub(super) fn follow_demand(&mut self, traffic: &Traffic, now: Timestamp) {
        if self.asleep && traffic.demand {
            info!(reason = "a request for inference has come", "waking up");
            self.asleep = false;
        }
        let is_idle = self.is_idle(traffic, now);
        self.add_lane_if_crowded(traffic, now);
        let spare_lane = self.spare_lane(traffic, now);
        if !self.is_safe_to_release(is_idle || spare_lane.is_some(), now) {
            return;
        }
        if is_idle {
            self.asleep = true;
            self.lanes.iter_mut().filter(|lane| lane.on_demand).for_each(|lane| lane.resting = true);
            self.release(|_| true, STOP_DRAIN, "there has been no request for --idle", now);
        } else if let Some(lane) = spare_lane {
            self.lanes[lane].resting = true;
            self.roomy_since = None;
            self.release(|job| job.lane == lane, HANDOVER_DRAIN, "the other jobs can carry the load", now);
        }
    }

    /// Releasing a job that someone has just cancelled would hide that, and it would later be asked for again.
    /// So the jobs are checked first, and the wish to release them must last until the answer has come.
    fn is_safe_to_release(&mut self, is_wished: bool, now: Timestamp) -> bool {
        let is_accounted_for =
            |job: &Job| matches!(job.phase, Phase::Queued { .. } | Phase::Unsent { .. }) || job.is_in_good_standing();
        let is_wished = is_wished && self.jobs.iter().filter(|job| job.is_kept()).all(is_accounted_for);
        let was_wished = std::mem::replace(&mut self.wishes_to_release, is_wished);
        if is_wished && !was_wished {
            self.check_jobs(now);
            return false;
        }
        is_wished && self.is_informed()
    }

    fn is_idle(&mut self, traffic: &Traffic, now: Timestamp) -> bool {
        // Time spent queued, loading or out of touch is not idleness.
        if traffic.demand || !self.jobs.iter().any(|job| job.is_kept() && job.is_serving()) {
            self.active_at = now;
        }
        self.policy.idle.is_some_and(|idle| since(self.active_at, now) >= idle)
    }

    /// Lanes come and go one at a time, and not at all once someone has cancelled a job or one has failed.
    fn is_settled(&self) -> bool {
        self.lanes.iter().enumerate().all(|(index, lane)| {
            lane.closed.is_none() && (lane.resting || self.kept_in(index).iter().any(|job| job.is_serving()))
        })
    }

    fn add_lane_if_crowded(&mut self, traffic: &Traffic, now: Timestamp) {
        let is_crowded = self.is_settled() && traffic.waiting > 0;
        if lasted(&mut self.crowded_since, is_crowded, now) >= CROWDED
            && self.is_informed()
            && let Some(lane) = self.lanes.iter().position(|lane| lane.resting)
            && self.terms_for(lane, now).is_ok()
        {
            info!(lane, waiting = traffic.waiting, reason = "the queue does not empty", "adding replicas");
            self.lanes[lane].resting = false;
        }
    }

    /// The last lane that was added, once the others have long had room for its load.
    fn spare_lane(&mut self, traffic: &Traffic, now: Timestamp) -> Option<usize> {
        let last = self.lanes.iter().rposition(|lane| lane.on_demand && !lane.resting);
        let is_of_others = |number: u32| self.job(number).is_some_and(|job| Some(job.lane) != last);
        let slots: usize = traffic.slots.iter().filter(|(job, _)| is_of_others(**job)).map(|(_, slots)| slots).sum();
        let load = traffic.waiting + traffic.in_flight.values().sum::<usize>();
        let comeback = self.longest_lately(Job::queue_wait) + self.longest_lately(Job::load_time);
        let is_roomy = self.is_settled() && load * 4 <= slots * 3;
        let roomy_for = lasted(&mut self.roomy_since, is_roomy, now);
        last.filter(|_| roomy_for >= ROOMY.max(comeback * 3))
    }
}
