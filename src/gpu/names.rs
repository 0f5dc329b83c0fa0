//! What the name of a GPU tells of it.

use crate::types::{Cuda, Gpu, Vendor};

/// The compute capability of the models that are too old for some engines.
const OLD: [(&str, (u32, u32)); 2] = [("p100", (6, 0)), ("v100", (7, 0))];

/// Each model, and the most GiB that it comes with.
const KNOWN: [(&str, u64); 30] = [
    ("p100", 16),
    ("v100", 32),
    ("t4", 16),
    ("a2", 16),
    ("a10", 24),
    ("a10g", 24),
    ("a16", 16),
    ("a30", 24),
    ("a40", 48),
    ("a100", 80),
    ("l4", 24),
    ("l40", 48),
    ("l40s", 48),
    ("h100", 94),
    ("h200", 141),
    ("gh200", 144),
    ("b200", 180),
    ("a4000", 16),
    ("a5000", 24),
    ("a6000", 48),
    ("rtx3090", 24),
    ("rtx4090", 24),
    ("mi50", 32),
    ("mi100", 32),
    ("mi210", 64),
    ("mi250", 64),
    ("mi250x", 64),
    ("mi300a", 128),
    ("mi300x", 192),
    ("mi325x", 256),
];

/// What a name such as `a100`, `nvidia_h100_80gb` or `A100_NVLINK_80GB` tells of a GPU.
/// Where a model comes in several sizes and the name gives none, the memory is the largest, so that nothing which
/// might fit is refused.
pub(crate) fn by_name(name: &str) -> Option<Gpu> {
    let lower = name.to_ascii_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let (model, largest) = KNOWN.into_iter().find(|(model, _)| words.contains(model))?;
    let stated = words
        .iter()
        .rev()
        .find_map(|word| word.strip_suffix("gb")?.parse::<u16>().ok().map(u64::from));
    let vendor = if model.starts_with("mi") {
        Vendor::Amd
    } else {
        Vendor::Nvidia
    };
    Some(Gpu {
        vendor,
        name: name.into(),
        memory: Some(stated.unwrap_or(largest) << 30),
        cuda: Cuda {
            driver: None,
            capability: OLD
                .into_iter()
                .find(|(old, _)| *old == model)
                .map(|(_, capability)| capability),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_the_vendor_and_the_memory() {
        let facts = |name| by_name(name).map(|gpu| (gpu.vendor, gpu.memory.unwrap() >> 30));
        assert_eq!(facts("A100_NVLINK_40GB"), Some((Vendor::Nvidia, 40)));
        assert_eq!(facts("a100_80gb_1g.10gb"), Some((Vendor::Nvidia, 10)));
        assert_eq!(facts("mi210"), Some((Vendor::Amd, 64)));
        assert_eq!(facts("a1000"), None);
    }

    #[test]
    fn a_name_withstands_damage() {
        crate::testing::withstands_damage(
            &[
                "NVIDIA A100-SXM4-80GB",
                "a100_1g.10gb",
                "AMD_Instinct_MI210",
            ],
            by_name,
        );
    }
}
