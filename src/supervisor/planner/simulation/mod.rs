//! The planner against a simulated cluster, on a fake clock, through random histories of everything that goes wrong.

mod changes;
mod cluster;
mod faults;
mod histories;
mod job;
mod models;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use self::job::{NEVER, Real};
use super::{Action, ChainSpec, Input, Outcome, Placement, Placements, Planner, Policy, Traffic};
use crate::os::clock::Reading;
use crate::types::{ChainId, ModelId, PoolId};

pub(super) const GPUS: u32 = 2;
const MODEL: ModelId = ModelId(0);
const SLOTS: usize = 4;
/// What the site says when it refuses a job like one that has served.
const PASSING_REFUSAL: &str = "the partition is drained";

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    /// A number from this range, but `None` once in `odds`.
    fn maybe(&mut self, odds: u64, range: std::ops::Range<u64>) -> Option<u64> {
        (self.below(odds) > 0).then(|| range.start + self.below(range.end - range.start))
    }
}

/// Times are seconds.
pub(super) struct World {
    pub planner: Planner,
    /// What the user wants now.
    pub chains: BTreeMap<ChainId, ChainSpec>,
    pub placements: Placements,
    broken_models: BTreeSet<ModelId>,
    pub jobs: Vec<Real>,
    pub now: u64,
    pub demand: bool,
    pub waiting: usize,
    pub queue_wait: u64,
    pub load_time: u64,
    /// What a job gets, whatever it asks for.
    pub granted_gpus: u32,
    pub longest_time_limit: u64,
    /// Submissions are refused until then.
    pub drained_until: u64,
    /// If set, the next submission times out, and the controller takes the job this much later.
    pub next_lateness: Option<u64>,
    pub submissions: u32,
    /// How far the wall clock has been set.
    pub clock_error: i64,
    /// Seconds in which no job could take a request, after the first that could.
    pub unserved: Option<u64>,
    /// One in this many of everything that can go wrong does. 0 for none.
    odds: u64,
    /// The user changes something in one of this many steps. 0 for never.
    change_odds: u64,
    dice: Dice,
    saved: Planner,
    /// Replies that are on their way, and when each arrives.
    replies: Vec<(u64, Input)>,
    has_news: bool,
    cancellations: Vec<Cancellation>,
    chains_ever: u32,
    /// In GPU-seconds. A job that was submitted under it may outlast a lower one, if the supervisor dies.
    highest_budget: u64,
}

struct Cancellation {
    chain: ChainId,
    /// Whether an earlier job of the chain went on.
    was_successor: bool,
    /// Whether it served, so that no other pool may take its place either.
    had_served: bool,
}

fn chain_spec(is_on_demand: bool) -> ChainSpec {
    ChainSpec {
        gpus: GPUS,
        models: [MODEL].into(),
        is_on_demand,
        ..ChainSpec::default()
    }
}

impl World {
    /// The first `always_on` chains always have a job, and the rest only on demand.
    pub fn new(policy: Policy, chains_ever: u32, always_on: u32, seed: u64) -> Self {
        let chains: BTreeMap<_, _> = (0..chains_ever)
            .map(|id| (ChainId(id), chain_spec(id >= always_on)))
            .collect();
        let highest_budget = policy.budget.unwrap_or(u64::MAX);
        let planner = Planner::new(policy, chains.clone());
        Self {
            saved: planner.clone(),
            planner,
            chains,
            placements: [(MODEL, Placement::Established)].into(),
            broken_models: BTreeSet::new(),
            jobs: Vec::new(),
            now: 0,
            demand: true,
            waiting: 0,
            queue_wait: 20,
            load_time: 10,
            granted_gpus: GPUS,
            longest_time_limit: NEVER,
            drained_until: 0,
            next_lateness: None,
            submissions: 0,
            clock_error: 0,
            unserved: None,
            odds: 0,
            change_odds: 0,
            dice: Dice(seed),
            replies: Vec::new(),
            has_news: false,
            cancellations: Vec::new(),
            chains_ever,
            highest_budget,
        }
    }

    /// Gives each chain a pool of its own, in which it races the others.
    pub fn race(&mut self) {
        for (id, spec) in &mut self.chains {
            spec.pool = PoolId(id.0);
        }
        self.planner = Planner::new(self.planner.policy.clone(), self.chains.clone());
        self.saved = self.planner.clone();
    }

    fn clock(&self) -> Reading {
        let wall =
            Timestamp::from_second(1_800_000_000 + self.now as i64 + self.clock_error).unwrap();
        Reading {
            wall,
            uptime: Duration::from_secs(self.now),
            boot: 1,
        }
    }

    fn emit(&mut self, input: Input) {
        self.has_news = true;
        self.planner.absorb(input, self.clock());
    }

    /// In GPU-seconds.
    pub fn spent(&self) -> u64 {
        self.jobs
            .iter()
            .map(|job| job.ran(self.now) * u64::from(job.gpus))
            .sum()
    }

    /// Lets time pass on the cluster.
    fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        for job in &mut self.jobs {
            job.run_until(self.now);
        }
    }

    /// Runs until the endpoint ends, or for `seconds`.
    pub fn run(&mut self, seconds: u64, longest_step: u64) -> Option<Outcome> {
        let until = self.now + seconds;
        while self.now < until {
            if let Some(outcome) = self.step(longest_step) {
                assert!(!self.jobs.iter().any(Real::is_a_cost), "a job was leaked");
                assert_ne!(
                    outcome.detail, PASSING_REFUSAL,
                    "a passing fault ended the endpoint"
                );
                return Some(outcome);
            }
        }
        None
    }

    fn step(&mut self, longest: u64) -> Option<Outcome> {
        let seconds = 1 + self.dice.below(longest);
        self.pass(seconds);
        self.cause_faults();
        if self.change_odds > 0 && self.dice.below(self.change_odds) == 0 {
            self.change_at_random();
        }
        self.update_links();
        let now = self.now;
        let arrived: Vec<_> = self
            .replies
            .extract_if(.., |(arrival, _)| *arrival <= now)
            .collect();
        for (_, reply) in arrived {
            self.emit(reply);
        }
        if !self.traffic().slots.is_empty() || self.planner.is_stopping() {
            self.unserved.get_or_insert(0);
        } else if let Some(unserved) = &mut self.unserved {
            *unserved += seconds;
        }
        self.repair_models();
        self.plan()
    }

    fn traffic(&self) -> Traffic {
        let serves = |job: &&Real| {
            job.end.is_none() && (job.start + self.load_time..job.closes()).contains(&self.now)
        };
        let mut traffic = Traffic {
            demand: self.demand,
            ..Traffic::default()
        };
        traffic.slots.extend(
            self.jobs
                .iter()
                .filter(serves)
                .map(|job| ((job.id, MODEL), SLOTS)),
        );
        if self.waiting > 0 {
            traffic.waiting.insert(MODEL, self.waiting);
        }
        traffic
    }

    /// The executor plans again as soon as it has news.
    fn plan(&mut self) -> Option<Outcome> {
        self.has_news = true;
        while std::mem::take(&mut self.has_news) {
            if let Some(outcome) = self.act() {
                return Some(outcome);
            }
        }
        None
    }

    fn act(&mut self) -> Option<Outcome> {
        let actions = self.planner.plan(&self.traffic(), self.clock());
        if !actions.is_empty() {
            self.saved = self.planner.clone();
        }
        self.clean_up();
        for action in actions {
            match action {
                Action::Finish(outcome) => return Some(outcome),
                // The user runs `stop` again.
                Action::GiveUp(_) => self.crash(),
                _ if self.is_unlucky(4) => {
                    // The supervisor dies just before the action, or just after it.
                    if self.dice.below(2) == 0 {
                        self.perform(action);
                    }
                    self.crash();
                    self.update_links();
                    break;
                }
                action => self.perform(action),
            }
        }
        None
    }

    /// Closes the folders of the jobs that the planner takes for ended.
    fn clean_up(&mut self) {
        for job in self.jobs.iter_mut().filter(|job| job.is_a_cost()) {
            let planned = self.planner.job(job.id).unwrap();
            if planned.has_ended() {
                assert!(
                    planned.watched_until.is_some(),
                    "job {} lives, and was given up for dead",
                    job.id
                );
                job.is_withdrawn = true;
            }
        }
    }
}
