//! The planner against a simulated cluster, on a fake clock, through random histories of everything that goes wrong.

mod job;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use self::job::{LINGER, NEVER, Real};
use super::{Action, Input, Outcome, Planner, Policy, Traffic};
use crate::error::Error;
use crate::os::clock::Reading;
use crate::scheduler::{Cause, Submitted};

pub(super) const GPUS: u32 = 2;
/// What the site says when it refuses a job like one that has served.
const PASSING_REFUSAL: &str = "the partition is drained";

/// SplitMix64.
pub(super) struct Dice(pub u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}

pub(super) struct World {
    pub planner: Planner,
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
    /// One in this many of everything that can go wrong does. 0 for none.
    pub odds: u64,
    /// Seconds in which no job could take a request, after the first that could.
    pub unserved: Option<u64>,
    dice: Dice,
    saved: Planner,
    /// Replies that are on their way, and when each arrives.
    replies: Vec<(u64, Input)>,
    has_news: bool,
    cancelled_chains: Vec<usize>,
}

impl World {
    pub fn new(policy: Policy, chains: usize, standing: usize, seed: u64) -> Self {
        let planner = Planner::new(policy, vec![GPUS; chains], standing);
        Self {
            saved: planner.clone(),
            planner,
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
            odds: 0,
            unserved: None,
            dice: Dice(seed),
            replies: Vec::new(),
            has_news: false,
            cancelled_chains: Vec::new(),
        }
    }

    fn unlucky(&mut self, rarity: u64) -> bool {
        self.odds > 0 && self.dice.below(self.odds * rarity) == 0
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

    pub fn tell(&mut self, input: Input) {
        self.has_news = true;
        self.planner.absorb(input, self.clock());
    }

    /// A reply says how things stood when it was asked for, however late it comes.
    fn reply(&mut self, input: Input) {
        if self.unlucky(1) {
            let arrival = self.now + 1 + self.dice.below(60);
            self.replies.push((arrival, input));
        } else {
            self.tell(input);
        }
    }

    pub fn strike(&mut self, at: usize, cause: Cause) {
        let job = &mut self.jobs[at];
        // Once the agent has said that its time is up, or we have released it, a cancellation changes nothing.
        let is_heeded = self.planner.job(job.number).unwrap().is_kept() && self.now < job.closes();
        if cause == Cause::Cancelled && is_heeded {
            self.cancelled_chains.push(job.chain);
        }
        job.end = Some((self.now, cause));
    }

    pub fn requeue(&mut self, at: usize) {
        self.strike(at, Cause::Preempted);
        self.jobs[at].has_copy_in_queue = true;
    }

    /// Lets time pass on the cluster.
    fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        self.jobs.iter_mut().for_each(|job| job.run_until(self.now));
    }

    /// Runs until the endpoint ends, or for `seconds`.
    pub fn run(&mut self, seconds: u64, step: u64) -> Option<Outcome> {
        let until = self.now + seconds;
        while self.now < until {
            if let Some(outcome) = self.step(step) {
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
        self.misfortunes();
        self.links();
        for (_, reply) in Vec::from_iter(
            self.replies
                .extract_if(.., |(arrival, _)| *arrival <= self.now),
        ) {
            self.tell(reply);
        }
        let has_slots = !self.traffic().slots.is_empty();
        self.unserved = if has_slots || self.planner.is_stopping() {
            self.unserved.or(Some(0))
        } else {
            self.unserved.map(|sum| sum + seconds)
        };
        self.plan()
    }

    fn traffic(&self) -> Traffic {
        let serves = |job: &&Real| {
            job.end.is_none() && (job.start + self.load_time..job.closes()).contains(&self.now)
        };
        let slots: BTreeMap<_, _> = self
            .jobs
            .iter()
            .filter(serves)
            .map(|job| (job.number, 4))
            .collect();
        Traffic {
            demand: self.demand,
            waiting: self.waiting,
            slots,
            ..Traffic::default()
        }
    }

    /// The driver plans again as soon as it has news.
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
                Action::GiveUp => self.restart(),
                _ if self.unlucky(4) => {
                    // The supervisor dies just before the action, or just after it.
                    if self.dice.below(2) == 0 {
                        self.perform(action);
                    }
                    self.restart();
                    self.links();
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
            let planned = self.planner.job(job.number).unwrap();
            if planned.has_ended() {
                assert!(
                    planned.watched_until.is_some(),
                    "job {} lives, and was given up for dead",
                    job.number
                );
                job.is_withdrawn = true;
            }
        }
    }

    fn misfortunes(&mut self) {
        // Nobody could tell a cancellation from the answer to a query that was asked before it.
        let may_cancel = self.replies.is_empty();
        self.strike_at_random(may_cancel);
        if self.unlucky(8) {
            self.clock_error += self.dice.below(20_000) as i64 - 10_000;
        }
        if self.unlucky(1) {
            (self.demand, self.waiting) =
                [(false, 0), (true, 0), (true, 9)][self.dice.below(3) as usize];
        }
        if self.unlucky(8) {
            self.drained_until = self.now + self.dice.below(400);
        }
        if self.unlucky(8) {
            self.restart();
        }
        if self.unlucky(2) {
            let seconds = 5 + self.dice.below(2 * LINGER);
            self.sleep(seconds, |world| {
                (0..4).for_each(|_| world.strike_at_random(true))
            });
        }
        if self.unlucky(30) {
            self.tell(Input::Stop { force: false });
        }
    }

    fn strike_at_random(&mut self, may_cancel: bool) {
        for at in 0..self.jobs.len() {
            if self.jobs[at].end.is_some() || self.jobs[at].accepted > self.now || !self.unlucky(4)
            {
                continue;
            }
            match if self.jobs[at].start > self.now {
                0
            } else {
                self.dice.below(7)
            } {
                0 if may_cancel => self.strike(at, Cause::Cancelled),
                0 => {}
                1 => self.strike(at, Cause::Unknown),
                2 => self.strike(at, Cause::Lost(Error::new("the node failed"))),
                3 => self.requeue(at),
                _ => self.strike(at, Cause::Preempted),
            }
        }
    }

    /// The supervisor is away for a while, and comes back with what it had saved.
    pub fn restart(&mut self) {
        let away = self.dice.below(2 * LINGER);
        self.pass(away);
        self.jobs.iter_mut().for_each(|job| job.linked = false);
        self.replies.clear();
        self.planner = self.saved.clone();
        self.planner.resume(self.clock());
    }

    /// The supervisor sleeps while `meanwhile` happens. It wakes to links that still seem to be up, and to reports and
    /// replies from before, and plans on those before it hears anything newer.
    pub fn sleep(&mut self, seconds: u64, meanwhile: impl FnOnce(&mut Self)) {
        let linked = self
            .jobs
            .iter()
            .filter(|job| job.linked && job.is_running(self.now));
        let reports: Vec<_> = linked
            .map(|job| Input::Reported(job.number, job.report(self.now, self.load_time)))
            .collect();
        meanwhile(self);
        self.pass(seconds);
        self.tell(Input::Woke);
        let replies = std::mem::take(&mut self.replies)
            .into_iter()
            .map(|(_, reply)| reply);
        reports
            .into_iter()
            .chain(replies)
            .for_each(|stale| self.tell(stale));
        self.plan();
    }

    fn links(&mut self) {
        for at in 0..self.jobs.len() {
            let is_up = self.jobs[at].is_running(self.now) && !self.unlucky(1);
            let job = &mut self.jobs[at];
            let (number, was_up) = (job.number, std::mem::replace(&mut job.linked, is_up));
            if is_up {
                job.attended = self.now;
                let report = job.report(self.now, self.load_time);
                self.tell(Input::Reported(number, report));
            } else if was_up {
                self.tell(Input::LinkLost(number));
            }
        }
    }

    fn perform(&mut self, action: Action) {
        let now = self.now;
        match action {
            Action::Submit(number) => self.submit(number),
            Action::Observe(_) if self.unlucky(1) => self.reply(Input::Observed(Vec::new())),
            Action::Observe(numbers) => {
                let sight = |number| {
                    (
                        number,
                        self.real(number)
                            .map_or(job::absent(), |job| job.observation(now)),
                    )
                };
                let observations = numbers.into_iter().map(sight).collect();
                self.reply(Input::Observed(observations));
            }
            _ if self.unlucky(1) => {}
            Action::Cancel(number) => {
                let Some(job) = self.real(number) else { return };
                job.has_copy_in_queue = false;
                if job.accepted > now {
                    job.is_withdrawn = true;
                } else {
                    job.end.get_or_insert((now, Cause::Cancelled));
                }
            }
            Action::Limit { job, walltime } => {
                self.real(job).unwrap().time_limit = walltime.as_secs()
            }
            Action::Shorten { job, time_left } => {
                let job = self.real(job).unwrap();
                job.walltime = job.walltime.min(now - job.start + time_left.as_secs());
            }
            Action::Forecast(_) | Action::Finish(_) | Action::GiveUp => {}
        }
    }

    fn real(&mut self, number: u32) -> Option<&mut Real> {
        self.jobs.iter_mut().find(|job| job.number == number)
    }

    fn check_submission(&self, chain: usize) {
        assert!(
            !self.cancelled_chains.contains(&chain),
            "a cancelled job was replaced"
        );
        let in_chain = || {
            self.jobs
                .iter()
                .filter(|job| job.chain == chain && job.end.is_none() && !job.is_withdrawn)
        };
        assert!(
            in_chain().all(|job| job.accepted <= self.now),
            "a job that is still on its way was doubled"
        );
        let others: Vec<_> = in_chain()
            .filter(|job| self.planner.job(job.number).unwrap().is_kept())
            .collect();
        assert!(
            others.len() <= 1 && others.iter().all(|job| job.start <= self.now),
            "a job was doubled"
        );
        assert!(
            others.is_empty() || self.planner.policy.keep_for.is_some(),
            "a successor was not asked for"
        );
    }

    fn submit(&mut self, number: u32) {
        let job = self.planner.job(number).unwrap();
        let (chain, asked_gpus, walltime) = (job.chain, job.gpus, job.walltime.unwrap().as_secs());
        self.check_submission(chain);
        self.submissions += 1;
        if self.unlucky(1) {
            return self.reply(Input::Submitted(
                number,
                Submitted::Unsent(Error::new("no route")),
            ));
        }
        let mut lateness = self.next_lateness.take();
        if self.unlucky(1) {
            lateness = Some(self.dice.below(400));
        }
        let is_refused = self.now < self.drained_until || self.unlucky(1);
        if !is_refused {
            let accepted = self.now + lateness.unwrap_or(0);
            let delay = if self.unlucky(1) {
                self.dice.below(900)
            } else {
                0
            };
            let job = Real {
                number,
                chain,
                gpus: self.granted_gpus,
                walltime,
                time_limit: walltime.next_multiple_of(60).min(self.longest_time_limit),
                accepted,
                start: if self.unlucky(2) {
                    NEVER
                } else {
                    accepted + self.queue_wait + delay
                },
                clearing_time: if self.unlucky(1) {
                    self.dice.below(200)
                } else {
                    0
                },
                ..Real::default()
            };
            self.jobs.push(job);
        }
        let worst = |job: &Real| {
            if job.is_a_cost() && job.end.is_none() {
                job.time_limit
            } else {
                job.ran(self.now)
            }
        };
        let committed = self.jobs.iter().map(worst).sum::<u64>() * u64::from(asked_gpus);
        assert!(
            self.planner
                .policy
                .budget
                .is_none_or(|budget| committed <= budget),
            "the budget can be passed"
        );
        let outcome = match (lateness, is_refused) {
            (Some(_), _) => Submitted::Unknown(Error::new("timed out")),
            (_, true) if self.planner.has_served() => {
                Submitted::Refused(Error::new(PASSING_REFUSAL))
            }
            (_, true) => Submitted::Refused(Error::new("over a limit")),
            (_, false) => Submitted::Accepted {
                id: number.to_string(),
            },
        };
        self.reply(Input::Submitted(number, outcome));
    }
}

#[test]
fn ten_thousand_random_histories_keep_the_promises() {
    let mut endings = BTreeSet::new();
    for seed in 0..10_000 {
        let mut dice = Dice(seed);
        let mut maybe =
            |odds, least, span| (dice.below(odds) > 0).then(|| least + dice.below(span));
        let policy = Policy {
            keep_for: maybe(4, 100, 2400).map(Duration::from_secs),
            idle: maybe(2, 20, 100).map(Duration::from_secs),
            queue_timeout: maybe(2, 200, 600).map(Duration::from_secs),
            budget: maybe(2, 300, 3000),
            walltime: Some(Duration::from_secs(100 + dice.below(400))),
            time_step: Duration::from_secs(60),
            poll_floor: Duration::ZERO,
        };
        let mut world = World::new(
            policy,
            1 + dice.below(2) as usize,
            1 + dice.below(2) as usize,
            seed,
        );
        world.odds = 4 + dice.below(30);
        world.queue_wait = dice.below(90);
        let run = std::panic::AssertUnwindSafe(|| world.run(100_000, 25).expect("it never ends"));
        match std::panic::catch_unwind(run) {
            Ok(outcome) => endings.insert(outcome.reason.to_string()),
            Err(_) => panic!(
                "seed {seed} at {}: {:?}",
                world.now,
                (&world.jobs, &world.planner)
            ),
        };
    }
    assert_eq!(
        Vec::from_iter(endings),
        [
            "abandoned",
            "budget",
            "cancelled",
            "failed",
            "preempted",
            "stopped",
            "walltime"
        ]
    );
}
