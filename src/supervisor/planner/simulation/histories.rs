//! Random histories. Each has its seed, which a failure prints.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::{Dice, World};
use crate::supervisor::planner::Policy;

const FOREVER: u64 = 100_000;
const MAX_STEP: u64 = 25;

fn random_world(seed: u64) -> World {
    let mut dice = Dice(seed);
    let keep_for = dice.maybe(4, 100..2500).map(Duration::from_secs);
    let policy = Policy {
        renews: keep_for.is_some(),
        keep_for,
        idle: dice.maybe(2, 20..120).map(Duration::from_secs),
        queue_timeout: dice.maybe(2, 200..800).map(Duration::from_secs),
        budget: dice.maybe(2, 300..3300),
        walltime: Some(Duration::from_secs(100 + dice.below(400))),
        time_step: Duration::from_secs(60),
        poll_floor: Duration::ZERO,
        spares_queries: seed.is_multiple_of(2),
        ..Policy::default()
    };
    let mut world = World::new(
        policy,
        1 + dice.below(2) as u32,
        1 + dice.below(2) as u32,
        seed,
    );
    world.queue_wait = dice.below(90);
    world
}

fn for_each_world(count: u64, mut history: impl FnMut(&mut World)) {
    for seed in 0..count {
        let mut world = random_world(seed);
        if catch_unwind(AssertUnwindSafe(|| history(&mut world))).is_err() {
            panic!(
                "seed {seed} at {}: {:?}",
                world.now,
                (&world.jobs, &world.planner)
            );
        }
    }
}

#[test]
fn ten_thousand_random_histories_keep_the_promises() {
    let mut endings = BTreeSet::new();
    for_each_world(10_000, |world| {
        world.odds = 4 + world.dice.below(30);
        world.change_odds = [0, 15][world.dice.below(2) as usize];
        let outcome = world.run(FOREVER, MAX_STEP).expect("it never ends");
        endings.insert(outcome.reason.to_string());
    });
    let all = [
        "abandoned",
        "budget",
        "cancelled",
        "failed",
        "preempted",
        "stopped",
        "walltime",
    ];
    assert_eq!(Vec::from_iter(endings), all);
}

#[test]
fn pools_that_race_keep_the_promises_and_only_one_keeps_its_job() {
    let mut moves = 0;
    for_each_world(2_000, |world| {
        let queue_wait = world.queue_wait;
        *world = World::new(
            world.planner.policy.clone(),
            2,
            2,
            world.dice.below(u64::MAX),
        );
        world.race();
        world.queue_wait = queue_wait;
        world.odds = 4 + world.dice.below(30);
        while world.run(1, MAX_STEP).is_none() {
            assert!(world.now < FOREVER, "it never ends");
            let loading = world
                .planner
                .kept()
                .filter(|job| job.is_linked() && job.ready_at.is_none());
            assert!(
                loading.map(|job| job.pool).collect::<BTreeSet<_>>().len() <= 1,
                "both go on loading"
            );
        }
        let served: BTreeSet<_> = world
            .planner
            .jobs()
            .filter(|job| job.ready_at.is_some())
            .map(|job| job.pool)
            .collect();
        moves += usize::from(served.len() > 1);
    });
    assert!(moves > 50, "{moves}");
}

#[test]
fn on_a_healthy_cluster_changes_take_effect_and_the_last_budget_holds() {
    let mut settled = 0;
    for_each_world(1_000, |world| {
        world.change_odds = 20;
        let mut outcome = world.run(200, 3);
        world.change_odds = 0;
        let give_up_at = world.now + 4 * world.queue_wait + 300;
        while outcome.is_none() && world.planner.is_changing() {
            assert!(world.now < give_up_at, "a change never takes effect");
            outcome = world.run(1, 1);
        }
        if outcome.is_none() && !world.planner.is_stopping() {
            for job in world.jobs.iter().filter(|job| job.is_a_cost()) {
                assert!(
                    world.chains.contains_key(&job.chain),
                    "job {} is no longer wanted",
                    job.id
                );
            }
            settled += 1;
        }
        outcome
            .or_else(|| world.run(FOREVER, 3))
            .expect("it never ends");
        assert!(
            world.spent() <= world.planner.policy.budget.unwrap_or(u64::MAX),
            "the budget was passed"
        );
    });
    assert!(settled > 500, "{settled}");
}
