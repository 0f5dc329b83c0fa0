//! Particular histories, on the simulation's cluster.

use std::time::Duration;

use super::simulation::{GPUS, World};
use super::{Placement, Policy};
use crate::config::End;
use crate::error::Error;
use crate::scheduler::Cause;
use crate::types::status::{EndReason, State};

const HOUR: u64 = 3600;

fn policy(walltime: u64, keep_for: Option<u64>) -> Policy {
    Policy {
        walltime: Some(Duration::from_secs(walltime)),
        renews: keep_for.is_some(),
        keep_for: keep_for.map(Duration::from_secs),
        time_step: Duration::from_secs(60),
        ..Policy::default()
    }
}

fn world(policy: Policy) -> World {
    World::new(policy, 1, 1, 0)
}

fn reason(world: &mut World) -> EndReason {
    world.run(1000 * HOUR, 1).unwrap().reason
}

#[test]
fn a_week_is_served_without_a_gap_and_each_overlap_is_one_loading_time() {
    let mut world = world(policy(24 * HOUR, Some(7 * 24 * HOUR)));
    world.queue_wait = 2 * HOUR;
    world.load_time = 120;
    assert_eq!(
        world.run(1000 * HOUR, 40).unwrap().reason,
        EndReason::Walltime
    );
    assert_eq!((world.unserved, world.jobs.len()), (Some(0), 8));
    for pair in world.jobs.windows(2) {
        assert!(
            (120..=200).contains(&(pair[0].end.as_ref().unwrap().0 - pair[1].start)),
            "{pair:?}"
        );
    }
    assert!(
        world.jobs[7].walltime < 4 * HOUR,
        "the last job asks only for what remains"
    );
}

#[test]
fn a_forecast_that_proved_wrong_hurries_only_one_renewal() {
    let mut world = world(policy(300, Some(HOUR)));
    world.run(30, 1);
    world.planner.forecast = Duration::from_secs(HOUR);
    world.run(200, 1);
    assert_eq!(world.jobs.len(), 2);
}

#[test]
fn a_budget_that_ends_it_before_its_time_is_foreseen() {
    let mut world = world(Policy {
        budget: Some(u64::from(GPUS) * 900),
        ..policy(600, Some(3 * HOUR))
    });
    world.run(100, 1);
    let foreseen = world.planner.budget_spent_at().unwrap();
    assert_eq!(world.planner.expected_end(), world.planner.ends_by());
    world.run(600, 1);
    let expected = world.planner.expected_end().unwrap();
    assert_eq!(reason(&mut world), EndReason::Budget);
    for end in [foreseen, expected] {
        let error = world.planner.clock().now().duration_since(end).abs();
        assert!(error.as_secs() <= 120, "{error:?}");
    }
}

#[test]
fn without_for_a_lost_job_is_not_replaced() {
    let mut world = world(policy(HOUR, None));
    world.run(100, 1);
    world.strike(0, Cause::Preempted);
    assert_eq!(
        (reason(&mut world), world.jobs.len()),
        (EndReason::Preempted, 1)
    );
}

#[test]
fn cancelling_the_serving_job_takes_its_queued_successor_along() {
    let mut world = world(policy(600, Some(HOUR)));
    while world.jobs.len() < 2 {
        world.run(1, 1);
    }
    world.strike(0, Cause::Cancelled);
    assert_eq!(
        (reason(&mut world), world.jobs.len()),
        (EndReason::Cancelled, 2)
    );
    assert!(world.now < world.jobs[1].start);
}

#[test]
fn cancelling_only_the_successor_stops_renewal() {
    let mut world = world(policy(600, Some(HOUR)));
    while world.jobs.len() < 2 {
        world.run(1, 1);
    }
    world.strike(1, Cause::Cancelled);
    assert_eq!(
        (reason(&mut world), world.jobs.len()),
        (EndReason::Walltime, 2)
    );
    assert_eq!(world.jobs[0].end.as_ref().unwrap().1, Cause::Walltime);
}

#[test]
fn other_chains_run_out_their_time_after_one_is_cancelled() {
    let mut world = World::new(policy(600, None), 2, 2, 0);
    world.run(100, 1);
    world.strike(0, Cause::Cancelled);
    assert_eq!(reason(&mut world), EndReason::Walltime);
    assert_eq!(world.jobs[1].end.as_ref().unwrap().1, Cause::Walltime);
}

#[test]
fn jobs_that_all_fail_at_the_start_stop_after_three() {
    let mut world = world(policy(600, Some(HOUR)));
    let outcome = loop {
        if let Some(at) = world
            .jobs
            .iter()
            .position(|job| job.end.is_none() && job.start <= world.now)
        {
            world.strike(at, Cause::Lost(Error::new("no such module")));
        }
        if let Some(outcome) = world.run(1, 1) {
            break outcome;
        }
    };
    assert_eq!(
        (outcome.detail.as_str(), world.jobs.len()),
        ("no such module", 3)
    );
}

#[test]
fn an_idle_endpoint_wakes_for_only_the_time_that_is_left() {
    let mut world = world(Policy {
        idle: Some(Duration::from_secs(60)),
        ..policy(HOUR, None)
    });
    world.demand = false;
    world.run(HOUR / 2, 1);
    assert_eq!(
        (world.planner.state(), world.jobs[0].end.as_ref().unwrap().0),
        (State::Idle, 1 + 20 + 10 + 60)
    );
    world.demand = true;
    assert_eq!(reason(&mut world), EndReason::Walltime);
    assert!(world.jobs[1].walltime <= HOUR / 2 + 21 && world.now < HOUR + 30);
}

#[test]
fn a_budget_is_spent_to_within_a_minute_and_no_further() {
    let mut world = world(Policy {
        budget: Some(HOUR),
        ..policy(600, Some(10 * HOUR))
    });
    assert_eq!(reason(&mut world), EndReason::Budget);
    let spent = world.spent();
    assert!(
        (HOUR - 60 * u64::from(GPUS)..=HOUR).contains(&spent),
        "{spent}"
    );
}

#[test]
fn chains_follow_a_lasting_queue_and_not_a_brief_one() {
    let mut world = World::new(policy(10 * HOUR, None), 3, 1, 0);
    for waiting in [0, 9].repeat(20) {
        world.waiting = waiting;
        world.run(8, 1);
    }
    assert_eq!(world.jobs.len(), 1);
    world.run(120, 1);
    assert_eq!(live_jobs(&world), 3);
    for waiting in [0, 9].repeat(20) {
        world.waiting = waiting;
        world.run(45, 1);
    }
    assert_eq!((live_jobs(&world), world.jobs.len()), (3, 3));
    world.waiting = 0;
    world.run(300, 1);
    assert_eq!(live_jobs(&world), 1);
}

#[test]
fn a_saved_planner_carries_on_where_it_was() {
    let mut world = world(policy(600, Some(HOUR)));
    world.run(900, 1);
    world.restart_after(0);
    assert_eq!(
        (reason(&mut world), world.unserved),
        (EndReason::Walltime, Some(0))
    );
}

#[test]
fn a_cancellation_during_a_sleep_is_not_taken_for_idleness_or_a_time_to_renew() {
    for (idle, nap) in [(Some(Duration::from_secs(10)), 13), (None, 250)] {
        let mut world = world(Policy {
            idle,
            ..policy(330, Some(HOUR))
        });
        world.run(35, 1);
        world.demand = false;
        world.sleep(nap, |world| world.strike(0, Cause::Cancelled));
        world.demand = true;
        assert_eq!(
            (reason(&mut world), world.jobs.len()),
            (EndReason::Cancelled, 1)
        );
    }
}

#[test]
fn a_drained_partition_is_tried_ever_more_rarely_for_as_long_as_for_lasts() {
    let mut world = world(policy(600, Some(10 * HOUR)));
    world.run(100, 1);
    world.drained_until = 2 * HOUR;
    assert!(world.run(2 * HOUR, 1).is_none());
    assert_eq!(
        (world.planner.state(), world.planner.job_count()),
        (State::Ready, 2)
    );
    assert!(
        (20..150).contains(&world.submissions),
        "{}",
        world.submissions
    );
    let gap = world.unserved;
    assert_eq!(
        (reason(&mut world), world.unserved),
        (EndReason::Walltime, gap),
        "later jobs overlap again"
    );
}

#[test]
fn setting_the_clock_neither_shortens_nor_lengthens_an_endpoint() {
    let lifetime = |error: i64| {
        let mut world = world(policy(600, Some(HOUR)));
        world.run(100, 1);
        world.clock_error = error;
        assert_eq!(reason(&mut world), EndReason::Walltime);
        (world.now, world.jobs.len())
    };
    assert_eq!(
        [lifetime(2 * HOUR as i64), lifetime(-2 * HOUR as i64)],
        [lifetime(0); 2]
    );
}

#[test]
fn a_job_that_the_controller_takes_late_is_used_and_one_that_it_takes_too_late_never_runs() {
    for (lateness, jobs) in [(45, 1), (170, 1), (900, 2)] {
        let mut world = world(policy(2 * HOUR, Some(HOUR)));
        world.queue_wait = 60;
        world.next_lateness = Some(lateness);
        world.run(1200, 1);
        assert_eq!(
            (world.planner.state(), world.jobs.len()),
            (State::Ready, jobs)
        );
        assert_eq!(
            world
                .jobs
                .iter()
                .filter(|job| job.ran(world.now) > 0)
                .count(),
            1
        );
        assert!(jobs == 1 || world.jobs[0].end.as_ref().unwrap().1 == Cause::Cancelled);
    }
}

#[test]
fn a_requeued_job_is_a_preempted_one_and_leaves_no_copy() {
    for (keep_for, ending) in [
        (None, EndReason::Preempted),
        (Some(600), EndReason::Walltime),
    ] {
        let mut world = world(policy(HOUR, keep_for));
        world.run(100, 1);
        world.requeue(0);
        assert_eq!(
            (reason(&mut world), world.jobs.len()),
            (ending, 1 + usize::from(keep_for.is_some()))
        );
    }
}

#[test]
fn a_budget_counts_the_gpus_that_were_granted() {
    let mut world = world(Policy {
        budget: Some(HOUR),
        ..policy(HOUR / 2, Some(10 * HOUR))
    });
    world.granted_gpus = 4 * GPUS;
    world.run(5, 1);
    assert_eq!(
        world.jobs[0].time_limit, 420,
        "the scheduler's own limit holds it"
    );
    assert_eq!(reason(&mut world), EndReason::Budget);
    assert!(world.spent() <= HOUR);
}

#[test]
fn a_time_limit_that_the_site_has_lowered_is_renewed_in_time() {
    let mut world = world(policy(4 * HOUR, Some(HOUR)));
    world.longest_time_limit = 240;
    assert_eq!(
        (reason(&mut world), world.unserved),
        (EndReason::Walltime, Some(0))
    );
}

fn live_jobs(world: &World) -> usize {
    world.jobs.iter().filter(|job| job.end.is_none()).count()
}

#[test]
fn an_endpoint_of_one_job_that_is_given_an_hour_more_renews_without_a_gap() {
    let mut world = world(policy(600, None));
    world.run(100, 1);
    world
        .set(|change| change.end = Some(End::Later(Duration::from_secs(HOUR))))
        .unwrap();
    world.restart_after(0);
    assert_eq!(
        (reason(&mut world), world.unserved),
        (EndReason::Walltime, Some(0))
    );
    let end = world.jobs[0].start + 600 + HOUR;
    assert!((end..end + 5).contains(&world.now), "{}", world.now);
}

#[test]
fn more_time_does_not_bring_back_a_job_that_was_cancelled() {
    let mut world = world(policy(600, None));
    world.run(100, 1);
    world.strike(0, Cause::Cancelled);
    world
        .set(|change| change.end = Some(End::Later(Duration::from_secs(HOUR))))
        .unwrap();
    assert_eq!(
        (reason(&mut world), world.jobs.len()),
        (EndReason::Cancelled, 1)
    );
}

#[test]
fn chains_that_are_added_and_removed_leave_the_first_job_alone() {
    let mut world = world(policy(HOUR, None));
    world.run(100, 1);
    world.add_chain(false).unwrap();
    world.run(20, 1);
    assert!(world.planner.is_changing());
    world.run(20, 1);
    assert_eq!((live_jobs(&world), world.planner.is_changing()), (2, false));
    world.remove_last_chain().unwrap();
    world.run(5, 1);
    assert_eq!((live_jobs(&world), world.planner.is_changing()), (1, false));
    assert_eq!((&world.jobs[0].end, world.unserved), (&None, Some(0)));
}

#[test]
fn other_replicas_go_to_the_job_that_runs_unless_it_is_of_the_wrong_size() {
    for (needs_new_job, jobs) in [(false, 1), (true, 2)] {
        let mut world = world(policy(HOUR, None));
        world.run(100, 1);
        world.change_replicas(needs_new_job).unwrap();
        world.run(60, 1);
        assert_eq!(
            (
                world.jobs.len(),
                live_jobs(&world),
                world.planner.is_changing()
            ),
            (jobs, 1, false)
        );
        assert_eq!(
            (world.jobs[jobs - 1].generation, world.unserved),
            (1, Some(0))
        );
        assert_eq!(reason(&mut world), EndReason::Walltime);
        assert!(
            world.now < HOUR + 60,
            "a successor gives the endpoint no more time"
        );
    }
}

#[test]
fn a_lower_budget_cuts_the_job_short_and_one_that_is_spent_is_refused() {
    let mut world = world(policy(HOUR, None));
    world.run(320, 1);
    let error = world.set(|change| change.budget = Some(500)).unwrap_err();
    assert!(error.to_string().contains("leaves no time"), "{error}");
    world.set(|change| change.budget = Some(1200)).unwrap();
    world.run(5, 1);
    assert!(
        world.jobs[0].time_limit <= 600,
        "the scheduler's own limit holds it"
    );
    assert!(world.add_chain(false).is_err());
    assert_eq!(reason(&mut world), EndReason::Budget);
    assert!((1000..=1200).contains(&world.spent()), "{}", world.spent());
}

#[test]
fn a_higher_budget_gives_back_the_time_that_the_old_one_took() {
    let mut world = world(Policy {
        budget: Some(1200),
        ..policy(HOUR, None)
    });
    world.run(100, 1);
    world.set(|change| change.budget = None).unwrap();
    assert_eq!(
        (reason(&mut world), world.unserved),
        (EndReason::Walltime, Some(0))
    );
    assert!((HOUR..HOUR + 60).contains(&world.now), "{}", world.now);
}

#[test]
fn a_change_that_needs_a_successor_is_refused_once_one_has_been_cancelled() {
    let mut world = world(policy(600, Some(HOUR)));
    world.queue_wait = 200;
    while world.jobs.len() < 2 {
        world.run(1, 1);
    }
    world.strike(1, Cause::Cancelled);
    world.run(10, 1);
    let error = world.change_replicas(true).unwrap_err();
    assert!(format!("{error:#}").contains("was cancelled"), "{error:#}");
    world.change_replicas(false).unwrap();
    world
        .set(|change| change.end = Some(End::Later(Duration::from_secs(60))))
        .unwrap();
    world.change_replicas(true).unwrap();
}

#[test]
fn an_added_model_that_cannot_load_is_dropped_and_one_that_can_is_kept() {
    let mut world = world(policy(HOUR, None));
    world.run(100, 1);
    let good = world.add_model(false).unwrap();
    let broken = world.add_model(true).unwrap();
    assert!(world.run(200, 1).is_none());
    assert_eq!(
        (world.placements.get(&good), world.placements.get(&broken)),
        (Some(&Placement::Established), None)
    );
    assert_eq!(
        (world.planner.state(), live_jobs(&world)),
        (State::Ready, 2)
    );
}

#[test]
fn an_added_model_whose_job_fails_is_dropped_even_by_the_next_supervisor() {
    let mut world = world(policy(HOUR, None));
    world.run(100, 1);
    let added = world.add_model(false).unwrap();
    world.run(25, 1);
    world.strike(1, Cause::Failed(Error::new("out of memory")));
    world.restart_after(0);
    assert!(world.run(100, 1).is_none());
    assert!(!world.placements.contains_key(&added));
    assert_eq!(world.planner.state(), State::Ready);
}

#[test]
fn a_model_that_the_endpoint_was_asked_for_and_never_serves_ends_it() {
    let mut world = world(policy(HOUR, None));
    let second = world.add_model(false).unwrap();
    world.placements.insert(second, Placement::Established);
    world.run(25, 1);
    world.strike(1, Cause::Failed(Error::new("out of memory")));
    assert_eq!(world.run(100, 1).unwrap().detail, "out of memory");
}
