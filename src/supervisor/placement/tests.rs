use std::time::Duration;

use crate::supervisor::mock::{MockSite, NODE_GPUS};
use crate::supervisor::plan::Plan;

/// The GPUs of each chain's jobs, and whether it runs only on demand.
fn chains(plan: &Plan) -> Vec<(u32, bool)> {
    plan.layout
        .chains
        .values()
        .map(|template| (template.resources.gpus.count, template.is_on_demand))
        .collect()
}

async fn place(models: &[&str], options: &[(&str, &str)]) -> Plan {
    let site = MockSite::new();
    site.plan(&site.desired(models, options)).await.unwrap()
}

#[tokio::test]
async fn models_share_their_gpus_unless_one_has_resources_of_its_own() {
    assert_eq!(
        place(&["a", "b"], &[("gpus", "1")])
            .await
            .layout
            .groups
            .len(),
        1
    );
    let apart = place(&["a", "b"], &[("gpus", "1"), ("model-option", "b.gpus=2")]).await;
    assert_eq!(apart.layout.groups.len(), 2);
    assert_eq!(chains(&apart).iter().map(|(gpus, _)| gpus).sum::<u32>(), 3);
}

#[tokio::test]
async fn replicas_beyond_the_least_run_only_on_demand() {
    let plan = place(&["m"], &[("gpus", "4"), ("replicas", "1..3")]).await;
    assert_eq!(
        chains(&plan),
        [(NODE_GPUS, false), (NODE_GPUS, true), (NODE_GPUS, true)]
    );
}

#[tokio::test]
async fn the_walltime_is_the_targets_usual_one_unless_it_is_given() {
    let walltime = |plan: Plan| {
        plan.planner
            .policy()
            .walltime
            .as_ref()
            .map(Duration::as_secs)
    };
    assert_eq!(walltime(place(&["m"], &[]).await), Some(3600));
    assert_eq!(walltime(place(&["m"], &[("time", "2h")]).await), Some(7200));
}

#[tokio::test]
async fn what_the_scheduler_would_not_take_is_refused_before_anything_is_submitted() {
    let site = MockSite::new();
    site.cluster().gpu_limit = Some(1);
    let error = site
        .plan(&site.desired(&["m"], &[("gpus", "2")]))
        .await
        .unwrap_err();
    assert!(format!("{error:#}").contains("too many GPUs"), "{error:#}");
    let error = site
        .plan(&site.desired(&["m"], &[("gpus", "1"), ("budget", "0.0001")]))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("--budget"), "{error:#}");
    assert!(site.cluster().submissions.is_empty());
}
