//! The form in which a site wants to be asked for a job, and the forms that are worth trying. No I/O happens here.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::candidates::{Circumstances, PartitionCandidate};

pub(super) const DEFAULT_GPU_FLAG: &str = "--gres=gpu:{}";
const OTHER_GPU_FLAGS: [&str; 2] = ["--gpus-per-node={}", "--gpus={}"];
/// The feature by which some sites want GPU nodes to be asked for.
const GPU_FEATURE: &str = "gpu";
const MAX_OTHER_QOS: usize = 2;
const MAX_PARTITIONS: usize = 4;

/// How a request differs from the usual one. The user's own options always win over it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct SbatchForm {
    /// With `{}` for the value, or empty for none.
    pub gpu_flag: Option<String>,
    /// Whether the type of GPU is named even where there is no other.
    pub names_gpu_type: bool,
    pub constraint: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub omits: BTreeSet<FormPart>,
    /// These two single out the GPUs that suit one endpoint, and are chosen anew for the next.
    pub gpu_type: Option<String>,
    pub gpu_feature: Option<String>,
}

/// A part of the usual request that a site may refuse. They are in the order of their worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum FormPart {
    Mem,
    Cpus,
    TimeMin,
    Export,
    /// All of a list of partitions but the first.
    PartitionList,
    Partition,
}

/// A form, and the position of the candidate to try it on.
pub(super) type FormAttempt = (usize, SbatchForm);

impl SbatchForm {
    pub fn without(&self, part: FormPart) -> Self {
        let mut form = self.clone();
        form.omits.insert(part);
        form
    }

    pub fn with(&self, part: FormPart) -> Self {
        let mut form = self.clone();
        form.omits.remove(&part);
        form
    }

    pub fn sends(&self, part: FormPart) -> bool {
        !self.omits.contains(&part)
    }

    /// With nothing that was added in case the site wants it.
    pub fn without_additions(&self) -> Self {
        Self {
            names_gpu_type: false,
            constraint: None,
            account: None,
            ..self.clone()
        }
    }

    /// Such that the job gets the candidate's GPUs.
    pub fn aimed_at(&self, candidate: &PartitionCandidate) -> Self {
        let gpus = &candidate.gpus;
        Self {
            gpu_type: gpus
                .kind
                .clone()
                .filter(|_| gpus.has_others || self.names_gpu_type),
            gpu_feature: gpus.feature.clone().filter(|_| gpus.has_others),
            ..self.clone()
        }
    }

    /// How it differs from the usual request, for people to read.
    pub fn changes(&self) -> Vec<String> {
        let mut changes = Vec::new();
        match self.gpu_flag.as_deref() {
            Some("") => changes.push("no flag for GPUs".into()),
            Some(flag) => changes.push(flag.replace("{}", "N")),
            None => {}
        }
        changes.extend(self.names_gpu_type.then(|| "the GPU's type".into()));
        for (flag, value) in [
            ("constraint", &self.constraint),
            ("account", &self.account),
            ("qos", &self.qos),
        ] {
            changes.extend(value.as_ref().map(|value| format!("--{flag}={value}")));
        }
        changes.extend(self.omits.iter().map(|part| {
            match part {
                FormPart::Mem => "no --mem",
                FormPart::Cpus => "no --cpus-per-task",
                FormPart::TimeMin => "no --time-min",
                FormPart::Export => "no --export",
                FormPart::PartitionList => "one partition",
                FormPart::Partition => "no --partition",
            }
            .into()
        }));
        changes
    }
}

/// Any QOS but the first is more unusual than another flag for GPUs.
fn qos_penalty(index: usize) -> usize {
    if index == 0 { 0 } else { index + 1 }
}

impl Circumstances<'_> {
    /// What the user has asked for is never left out.
    pub fn may_omit(&self, part: FormPart) -> bool {
        let Self { needs, options, .. } = self;
        match part {
            FormPart::Mem => needs.mem.is_none() && options.mem_flag.is_none(),
            FormPart::Cpus => needs.cpus.is_none() && options.cpus_flag.is_none(),
            FormPart::TimeMin => !needs.is_time_min_asked,
            FormPart::Export => true,
            FormPart::PartitionList => self.named_partition().is_none_or(|name| name == "auto"),
            FormPart::Partition => self.named_partition().is_none(),
        }
    }

    /// `None` stands for the user's own, or else the default. That comes first if it will do.
    fn qualities(&self, candidate: &PartitionCandidate) -> Vec<Option<String>> {
        if self.asked_qos().is_some() {
            return vec![None];
        }
        let accounts = &self.survey.accounts;
        let default = accounts.default_qos(self.account());
        let is_barred = self.needs.renews && default.is_some_and(|qos| qos.is_for_trials());
        let others = accounts
            .other_qos(self.account())
            .into_iter()
            .map(|qos| Some(qos.name.clone()));
        let mut qualities: Vec<_> = (!is_barred)
            .then_some(None)
            .into_iter()
            .chain(others)
            .collect();
        qualities.retain(|qos| {
            self.allows_walltime(
                &candidate.partition,
                &SbatchForm {
                    qos: qos.clone(),
                    ..SbatchForm::default()
                },
            )
        });
        qualities.truncate(1 + MAX_OTHER_QOS);
        if qualities.is_empty() {
            vec![None]
        } else {
            qualities
        }
    }

    pub fn usual_form(&self, candidate: &PartitionCandidate) -> SbatchForm {
        SbatchForm {
            qos: self.qualities(candidate).swap_remove(0),
            ..SbatchForm::default()
        }
    }

    /// As much of a form from another day as may hold for this job.
    pub fn adapted(&self, mut form: SbatchForm, candidate: &PartitionCandidate) -> SbatchForm {
        form.omits.retain(|part| self.may_omit(*part));
        if !self.qualities(candidate).contains(&form.qos) {
            form.qos = self.usual_form(candidate).qos;
        }
        if !self.gpu_flags(candidate).contains(&form.gpu_flag)
            && form.gpu_flag.as_deref() == Some("")
        {
            form.gpu_flag = None;
        }
        // The user may since have been given a second.
        form.account = form
            .account
            .filter(|account| self.survey.accounts.sole() == Some(account));
        form
    }

    fn gpu_flags(&self, candidate: &PartitionCandidate) -> Vec<Option<String>> {
        let mut flags = vec![None];
        if self.options.gpu_flag.is_some() || candidate.gpus.count == 0 {
            return flags;
        }
        flags.extend(OTHER_GPU_FLAGS.map(|flag| Some(flag.into())));
        // Elsewhere a job that asks for no GPU gets none.
        let gets_them_anyway =
            candidate.partition.whole_node || self.survey.is_known_to_declare_no_gpus();
        if gets_them_anyway && !candidate.gpus.has_others && self.needs.gpu_kind().is_none() {
            flags.push(Some(String::new()));
        }
        flags
    }

    /// With all that a site may demand and that changes nothing about the job.
    fn with_additions(&self, form: SbatchForm, candidate: &PartitionCandidate) -> SbatchForm {
        let nodes = candidate.partition.nodes_with(None).map(|(node, _)| node);
        let mut features = nodes.flat_map(|node| &node.features);
        let sole_account = self
            .survey
            .accounts
            .sole()
            .filter(|_| self.account().is_none());
        SbatchForm {
            names_gpu_type: candidate.gpus.kind.is_some() && self.needs.gpu_kind().is_none(),
            constraint: features
                .find(|feature| *feature == GPU_FEATURE)
                .filter(|_| candidate.gpus.count > 0)
                .cloned(),
            account: sole_account.map(String::from),
            ..form
        }
    }

    /// A site may refuse for several reasons at once, and in any words. So the first of these leave out all that it
    /// could object to and add all that it could demand, and only what cannot be settled so is varied. Those that are
    /// least unusual come first.
    pub fn other_forms(&self, candidates: &[PartitionCandidate]) -> Vec<FormAttempt> {
        let mut forms = Vec::new();
        if self.may_omit(FormPart::Partition) {
            for (rank, form) in self.variations(&candidates[0]) {
                forms.push((rank + 1, (0, form.without(FormPart::Partition))));
            }
        }
        for (position, candidate) in candidates.iter().take(MAX_PARTITIONS).enumerate() {
            let partition_penalty = if position == 0 { 0 } else { 2 };
            for (rank, form) in self.variations(candidate) {
                forms.push((rank + partition_penalty, (position, form)));
            }
        }
        forms.sort_by_key(|(rank, _)| *rank);
        forms.into_iter().map(|(_, attempt)| attempt).collect()
    }

    /// Each with its rank, which is higher the more unusual it is.
    fn variations(&self, candidate: &PartitionCandidate) -> Vec<(usize, SbatchForm)> {
        let omitting = |parts: &[FormPart]| SbatchForm {
            omits: parts
                .iter()
                .copied()
                .filter(|part| self.may_omit(*part))
                .collect(),
            ..SbatchForm::default()
        };
        let bare = omitting(&[
            FormPart::Mem,
            FormPart::Cpus,
            FormPart::TimeMin,
            FormPart::Export,
            FormPart::PartitionList,
        ]);
        let sized = omitting(&[FormPart::TimeMin, FormPart::Export, FormPart::PartitionList]);
        let bodies = [
            (0, self.with_additions(bare.clone(), candidate)),
            (2, self.with_additions(sized.clone(), candidate)),
            (3, bare),
        ];
        let mut forms = Vec::new();
        for (body_penalty, body) in bodies {
            for (index, qos) in self.qualities(candidate).into_iter().enumerate() {
                for gpu_flag in self.gpu_flags(candidate) {
                    let rank = body_penalty + qos_penalty(index) + usize::from(gpu_flag.is_some());
                    forms.push((
                        rank,
                        SbatchForm {
                            gpu_flag,
                            qos: qos.clone(),
                            ..body.clone()
                        },
                    ));
                }
            }
        }
        // A site may refuse one of these two, and demand the other.
        for part in [FormPart::Mem, FormPart::Cpus]
            .into_iter()
            .filter(|part| self.may_omit(*part))
        {
            let body = SbatchForm {
                omits: sized.without(part).omits,
                ..self.usual_form(candidate)
            };
            forms.push((2, self.with_additions(body, candidate)));
        }
        forms
    }
}
