//! A partition's `TRESBillingWeights`, as a tariff.

use crate::types::{Billing, Tariff};

/// `weights` are such as `CPU=1,Mem=0.25G,GRES/gpu=2,GRES/gpu:a100=3`, and `kind` is the job's type of GPU.
pub(super) fn tariff(weights: &str, priority_flags: &str, kind: Option<&str>) -> Option<Tariff> {
    let has_flag = |flag| priority_flags.split(',').any(|set| set == flag);
    let billing = if has_flag("MAX_TRES_GRES") {
        Billing::GpusAndLargestOther
    } else if has_flag("MAX_TRES") {
        Billing::Largest
    } else {
        Billing::Sum
    };
    let mut tariff = Tariff {
        billing: Some(billing),
        ..Tariff::default()
    };
    // A GPU counts both as a GPU and as one of its type. A job that names no type may get the dearest.
    let (mut of_any_gpu, mut of_its_type) = (0.0, 0f64);
    for item in weights.trim_matches('"').to_lowercase().split(',') {
        let (name, weight) = item.split_once('=')?;
        match (name, name.strip_prefix("gres/gpu:")) {
            ("cpu", _) => tariff.per_cpu = per_unit(weight, 0)?,
            ("node", _) => tariff.per_node = per_unit(weight, 0)?,
            ("mem", _) => tariff.per_gibibyte = per_unit(weight, 2)? * 1024.0,
            ("gres/gpu", _) => of_any_gpu = per_unit(weight, 0)?,
            (_, Some(own)) if kind.is_none_or(|kind| kind.eq_ignore_ascii_case(own)) => {
                of_its_type = of_its_type.max(per_unit(weight, 0)?);
            }
            _ => {}
        }
    }
    tariff.per_gpu = match billing {
        Billing::Largest => of_its_type.max(of_any_gpu),
        Billing::Sum | Billing::GpusAndLargestOther => of_its_type + of_any_gpu,
    };
    Some(tariff)
}

/// A weight may end in K, M, G, T or P, and is then for so much. Slurm counts in units of 1024 to the power `base`.
fn per_unit(weight: &str, base: i32) -> Option<f64> {
    let Some(power) = "kmgtp".find(weight.chars().next_back()?) else {
        return weight.parse().ok();
    };
    let number: f64 = weight[..weight.len() - 1].parse().ok()?;
    Some(number / 1024f64.powi(power as i32 + 1 - base))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Resources;
    use crate::types::units::{GIB, Size};

    fn rate(weights: &str, flags: &str, kind: Option<&str>) -> f64 {
        let job = Resources {
            gpus: "2".parse().unwrap(),
            cpus: Some(4),
            mem: Some(Size(8 * GIB)),
            ..Resources::default()
        };
        tariff(weights, flags, kind).unwrap().rate(&job)
    }

    #[test]
    fn weights_are_read_in_each_of_their_forms() {
        let typed = "CPU=1,Mem=0.25G,GRES/gpu=1,GRES/gpu:a100=10,GRES/gpu:t4=2,License/matlab=99";
        assert_eq!(
            [Some("a100"), Some("t4"), Some("v100"), None].map(|kind| rate(typed, "", kind)),
            [28.0, 12.0, 8.0, 28.0]
        );
        assert_eq!(
            ["Mem=1", "mem=1M", "Mem=128T", "CPU=512K,Node=3"]
                .map(|weights| rate(weights, "", None)),
            [8192.0, 8192.0, 1.0, 5.0]
        );
        assert_eq!(rate("CPU=0.4", "", None), 1.0, "Slurm drops the fraction");
    }

    #[test]
    fn priority_flags_decide_which_parts_count() {
        let rates = ["", "CALCULATE_RUNNING,MAX_TRES", "MAX_TRES_GRES"]
            .map(|flags| rate("CPU=1,Mem=1G,GRES/gpu=3", flags, None));
        assert_eq!(rates, [18.0, 8.0, 14.0]);
    }

    #[test]
    fn weights_withstand_damage() {
        crate::testing::withstands_damage(&["CPU=1,Mem=0.25G,GRES/gpu:a100=10"], |text| {
            tariff(text, "", None)
        });
    }
}
