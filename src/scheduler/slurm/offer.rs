//! The terms on which `sbatch` would take an endpoint's jobs, and the GPUs that could be asked for.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::candidates::{Circumstances, PartitionCandidate};
use super::commands::{query, words};
use super::form::{FormPart, SbatchForm};
use super::partitions::Partition;
use super::request::{self, TestAnswer};
use super::search::{ChosenForm, FormSearch, SearchFindings};
use super::trials;
use crate::error::{Context, Error, Hint, Result};
use crate::gpu;
use crate::scheduler::job_dirs::JobDirs;
use crate::scheduler::{Needs, NodeLimit, Offer, Supply};
use crate::text::counted;
use crate::types::Isolation;
use crate::types::units::{Gpus, Span};

/// One that another release has left, and that cannot be read, is found anew.
pub(super) fn read_form(form: &Value) -> Option<SbatchForm> {
    SbatchForm::deserialize(form).ok()
}

async fn findings(folders: &JobDirs, at: Circumstances<'_>) -> Result<SearchFindings> {
    let remembered = read_form(&at.needs.form);
    if at.needs.partition.is_some() {
        // The endpoint has had jobs there, and its later ones get the same GPUs in the same way.
        let form = remembered.unwrap_or_default();
        let mut partition = at.candidates()?.swap_remove(0).partition;
        partition.nodes.retain(|node| {
            let features = form.gpu_feature.iter().flat_map(|all| all.split('&'));
            let has_type =
                form.gpu_type.is_none() || node.gpus.iter().any(|gpus| gpus.kind == form.gpu_type);
            has_type
                && features
                    .into_iter()
                    .all(|feature| node.features.iter().any(|own| own == feature))
        });
        let choice = ChosenForm {
            candidate: at.candidate(partition),
            form,
            wait: None,
            moved_to: None,
        };
        return Ok(SearchFindings {
            choice,
            was_refused: false,
            slower_partition: None,
            quicker_time: None,
        });
    }
    let known = at.survey.known.as_ref();
    let stated = known
        .and_then(|known| known.request.as_ref())
        .map(SbatchForm::deserialize)
        .transpose();
    let stated = stated
        .context("cannot read the `request` of this site's entry")
        .hint("correct it in its sites.toml")?;
    FormSearch::new(folders, at)
        .run(remembered.or(stated))
        .await
}

pub(super) async fn offer(folders: &JobDirs, at: Circumstances<'_>) -> Result<Offer> {
    if at.needs.partition.is_none() && at.needs.gpus.as_ref().is_none_or(|gpus| gpus.count > 0) {
        at.survey.check_gpus_are_not_elsewhere()?;
    }
    let findings = findings(folders, at).await?;
    let ChosenForm {
        candidate, form, ..
    } = &findings.choice;
    let PartitionCandidate {
        partition, gpus, ..
    } = candidate;
    let kind = at.needs.gpu_kind().or(form.gpu_type.as_deref());
    if at.needs.partition.is_none() && at.survey.target.agent.is_none() {
        check_processor(folders, partition, kind).await?;
    }
    let whole_node = partition.whole_node
        || at
            .options
            .sbatch_arg
            .iter()
            .any(|word| word == "--exclusive");
    // Such a site may pick another partition for another walltime.
    let is_routed = !form.sends(FormPart::Partition) && !partition.is_default;
    let name_of_nodes = || {
        let features = partition.nodes.iter().flat_map(|node| &node.features);
        features
            .chain([&partition.name])
            .find(|name| gpu::by_name(name).is_some())
            .cloned()
    };
    let node_gpus = at.survey.target.node_gpus.filter(|_| !gpus.is_slice);
    Ok(Offer {
        partition: Some(partition.name.clone()).filter(|name| !name.is_empty()),
        form: json!(form),
        notes: notes(at, &findings),
        warnings: warnings(at, &findings.choice),
        quicker_time: findings.quicker_time,
        is_for_trials: at.survey.is_for_trials(partition),
        is_in_allocation: false,
        usual_time: Some(at.usual_time(partition, form)),
        longest_time: at.longest_time(partition, form).filter(|_| !is_routed),
        time_step: Duration::from_secs(60),
        queue_timeout: None,
        gpu_name: gpus
            .name
            .clone()
            .or(kind.map(String::from))
            .or_else(|| name_of_nodes().filter(|_| gpus.on_node.is_none())),
        node_gpus: node_gpus.or(gpus.on_node).or(partition.node_gpus(kind)),
        gpu_vendor: None,
        node_cpus: at.node_cpus(partition, kind),
        node_mem: at.node_mem(partition),
        node_limit: node_limit(partition),
        whole_node,
        tariff: candidate.tariff,
        isolation: Isolation::Required,
    })
}

/// llmjob and the engines are installed for the login node's processor. A node that does not tell its own is trusted.
async fn check_processor(
    folders: &JobDirs,
    partition: &Partition,
    kind: Option<&str>,
) -> Result<()> {
    let with_gpus = partition.nodes_with(kind).map(|(node, _)| node);
    let Some(node) = with_gpus.chain(&partition.nodes).next() else {
        return Ok(());
    };
    let script = r#"uname -m; scontrol show node "$0""#;
    let answer = query(&folders.host, words(["sh", "-c", script, &node.name]))
        .await
        .unwrap_or_default();
    let mut fields = answer.split_whitespace();
    match (
        fields.next(),
        fields.find_map(|field| field.strip_prefix("Arch=")),
    ) {
        (Some(here), Some(there)) if here != there => Err(Error::new(format!(
            "the nodes of {} are {there}, and this login node is {here}",
            partition.name
        ))
        .with_hint(format!(
            "use a login node that is {there} too, or another --partition from `llmjob gpus`"
        ))),
        _ => Ok(()),
    }
}

/// `None` where the site hides its nodes.
fn node_limit(partition: &Partition) -> Option<NodeLimit> {
    let count = partition.nodes.len() as u32;
    (count > 0).then(|| NodeLimit {
        count,
        reason: format!(
            "the partition {} has {}",
            partition.name,
            counted(count, "node")
        ),
        hint: "ask for fewer, or choose another --partition from `llmjob gpus`",
    })
}

fn notes(
    at: Circumstances<'_>,
    SearchFindings {
        choice,
        was_refused,
        slower_partition,
        ..
    }: &SearchFindings,
) -> Vec<String> {
    let ChosenForm {
        candidate, form, ..
    } = choice;
    let partition = &candidate.partition;
    let name = &partition.name;
    let mut notes = Vec::new();
    if !form.sends(FormPart::Partition) && !partition.is_default {
        notes.push(format!("the site puts the job in {name}"));
    } else if at.named_partition() == Some("auto") {
        notes.push(format!(
            "--partition is auto, so {name} is chosen: it starts soonest, and then costs least"
        ));
    } else if at.named_partition().is_none() && !partition.is_default && at.can_serve(candidate) {
        let objection = at
            .survey
            .default_partition()
            .and_then(|default| at.objection(default));
        let why = if objection.is_some() {
            "the default partition is not for jobs that are renewed"
        } else if at.survey.default_partition().is_some() {
            "the default partition cannot serve this"
        } else {
            "there is no default partition"
        };
        notes.push(match slower_partition {
            Some(slower) => format!("{why}, and {slower} would start later, so {name} is chosen"),
            None => format!("{why}, so {name} is chosen"),
        });
    }
    if candidate.is_preemptible && at.needs.renews {
        notes.push(format!(
            "a job in {name} can be preempted, and is then replaced"
        ));
    }
    if at.may_omit(FormPart::PartitionList) && name.contains(',') {
        notes.push(format!(
            "the job waits in all of {name}, which cost the same"
        ));
    }
    let changes = if *was_refused {
        form.changes()
    } else {
        form.with(FormPart::Partition).changes()
    };
    if !changes.is_empty() {
        notes.push(format!(
            "to suit this site, the request has {}",
            changes.join(", ")
        ));
    }
    if let Some(gpu) = candidate
        .gpus
        .name
        .as_ref()
        .filter(|_| candidate.gpus.has_others)
    {
        notes.push(format!(
            "of the GPUs in {name}, {gpu} suits best (--gpus TYPE:N)"
        ));
    }
    notes
}

fn warnings(at: Circumstances<'_>, choice: &ChosenForm) -> Vec<String> {
    let candidate = &choice.candidate;
    let name = &candidate.partition.name;
    let mut warnings = Vec::new();
    if let Some(other) = &choice.moved_to {
        warnings.push(format!(
            "the site moves the job from {name} to {other}, whose terms may differ"
        ));
    }
    if candidate.is_preemptible && !at.needs.renews {
        warnings.push(format!(
            "a job in {name} can be preempted; with --for, it would be replaced"
        ));
    }
    if at.needs.renews && at.survey.is_for_trials(&candidate.partition) {
        warnings.push(format!(
            "{name} looks meant for short trials, and many sites forbid chains of jobs there"
        ));
    }
    warnings
}

/// Each type of GPU in each partition, with the site's answer to a job of one such GPU.
pub(super) async fn supply(folders: &JobDirs, at: Circumstances<'_>) -> Vec<Supply> {
    let found = findings(folders, at).await.ok();
    let form = found
        .map(|findings| findings.choice.form)
        .unwrap_or_default();
    let mut supplies = Vec::new();
    for partition in &at.survey.partitions {
        let mut kinds = partition.stock();
        // Where the site declares no GPUs, a profile can say how many a node has.
        if let Some(each) = at.survey.target.node_gpus.filter(|_| kinds.is_empty()) {
            kinds.insert(None, partition.stock_of_whole_nodes(each));
        }
        for (kind, (free, total)) in kinds {
            let needs = Needs {
                gpus: Some(Gpus {
                    kind: kind.clone(),
                    count: 1,
                }),
                ..at.needs.clone()
            };
            let supply = Supply {
                gpu: kind,
                free: Some(free),
                total,
                ..Supply::default()
            };
            supplies.push(
                with_terms(
                    supply,
                    folders,
                    Circumstances {
                        needs: &needs,
                        ..at
                    },
                    partition,
                    &form,
                )
                .await,
            );
        }
    }
    supplies
}

async fn with_terms(
    supply: Supply,
    folders: &JobDirs,
    at: Circumstances<'_>,
    partition: &Partition,
    form: &SbatchForm,
) -> Supply {
    let candidate = at.candidate(partition.clone());
    let form = form.aimed_at(&candidate);
    let request = at.request(&candidate, &form);
    let ask = async |form: &SbatchForm| {
        trials::ask(folders, &request::arguments(at.options, form, &request)).await
    };
    let mut answer = ask(&form.with(FormPart::Partition)).await;
    if matches!(answer, Ok(TestAnswer::Refused(_)))
        && !form.sends(FormPart::Partition)
        && !partition.is_default
    {
        // The site may pick it by itself.
        answer = ask(&form)
            .await
            .ok()
            .filter(|answer| answer.is_in(&partition.name))
            .map_or(answer, Ok);
    }
    let traits = [
        ("whole nodes", partition.whole_node),
        ("preemptible", candidate.is_preemptible),
        ("for trials", at.survey.is_for_trials(partition)),
    ];
    let mut notes: Vec<_> = traits
        .into_iter()
        .filter(|(_, holds)| *holds)
        .map(|(name, _)| name.to_owned())
        .collect();
    let mut expected_start = None;
    match answer {
        Ok(TestAnswer::Accepted { start, .. }) => expected_start = start,
        Ok(TestAnswer::Refused(words) | TestAnswer::NoNode(words)) => notes.push(words),
        Ok(TestAnswer::Unclear) => {}
        Err(error) => notes.push(format!("{error:#}")),
    }
    Supply {
        pool: partition.name.clone(),
        default: partition.is_default,
        time_limit: at
            .longest_time(partition, &form)
            .or(partition.longest_time)
            .map(Span),
        charge: candidate.tariff.map(|_| candidate.rate),
        expected_start,
        note: (!notes.is_empty()).then(|| notes.join("; ").replace('\n', " ")),
        ..supply
    }
}
