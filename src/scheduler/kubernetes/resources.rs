//! Reading the names and the amounts of Kubernetes's resources.

/// NVIDIA's domain also has network cards, and shares of a GPU's memory.
pub(super) fn is_gpu(resource: &str) -> bool {
    let of_nvidia = resource.strip_prefix("nvidia.com/");
    resource.ends_with("/gpu")
        || of_nvidia.is_some_and(|name| {
            name.starts_with("mig-") || name == "gpu.shared" || crate::gpu::by_name(name).is_some()
        })
}

/// Reads a Kubernetes quantity such as `500m` or `4Gi`.
pub(super) fn quantity(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(
        text.find(|c: char| c.is_ascii_alphabetic())
            .unwrap_or(text.len()),
    );
    let base: f64 = if unit.ends_with('i') { 1024.0 } else { 1000.0 };
    let power = ["m", "", "K", "M", "G", "T", "P"]
        .iter()
        .position(|name| *name == unit.trim_end_matches('i').replace('k', "K"))?;
    Some(number.parse::<f64>().ok()? * base.powi(power as i32 - 1))
}
