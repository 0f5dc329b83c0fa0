//! What the name of a GPU tells of it.

use crate::types::{Compatibility, Gpu, Vendor};

/// The instruction set of AMD's models that some builds leave out.
const GFX: [(&str, u32); 2] = [("mi50", 90_006), ("mi100", 90_008)];

/// The compute capability of NVIDIA's models for which some builds have other needs.
const CAPABILITIES: [(&str, (u32, u32)); 8] = [
    ("h100", (9, 0)),
    ("h200", (9, 0)),
    ("gh200", (9, 0)),
    ("p100", (6, 0)),
    ("p40", (6, 1)),
    ("gtx1080", (6, 1)),
    ("gtx1080ti", (6, 1)),
    ("v100", (7, 0)),
];

/// Each model, and the most GiB that it comes with.
const KNOWN: [(&str, u64); 38] = [
    ("gtx1080", 11),
    ("gtx1080ti", 11),
    ("rtx2080", 11),
    ("rtx2080ti", 11),
    ("titanrtx", 24),
    ("rtx8000", 48),
    ("rtx5090", 32),
    ("p40", 24),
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

/// The longest model that a word is, or starts with before a count of GPUs, as in `mi210x4`, `mi2104x` and `gpua100x4`.
fn model_in(word: &str) -> Option<(&'static str, u64)> {
    let word = word.strip_prefix("gpu").unwrap_or(word);
    let is_count = |rest: &str| {
        matches!(
            rest.as_bytes(),
            [] | [b'x', b'1'..=b'8'] | [b'1'..=b'8', b'x']
        )
    };
    let models = KNOWN
        .into_iter()
        .filter(|(model, _)| word.strip_prefix(model).is_some_and(is_count));
    models.max_by_key(|(model, _)| model.len())
}

fn entry<T, const N: usize>(table: [(&str, T); N], model: &str) -> Option<T> {
    let (_, value) = table.into_iter().find(|(name, _)| *name == model)?;
    Some(value)
}

/// Whether it names a part of a GPU that MIG has divided, as `a100_3g.20gb` and `a100-mig` do.
pub(crate) fn is_slice(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace("g.", "g");
    name.split(|c: char| !c.is_ascii_alphanumeric())
        .any(|word| word == "mig" || size_of_slice(word).is_some())
}

/// In GiB, of a word such as `3g20gb`.
fn size_of_slice(word: &str) -> Option<u16> {
    let (before, size) = word.strip_suffix("gb")?.rsplit_once('g')?;
    size.parse()
        .ok()
        .filter(|_| before.ends_with(|c: char| c.is_ascii_digit()))
}

/// What a name such as `a100`, `nvidia_h100_80gb` or `A100_NVLINK_80GB` tells of a GPU.
/// Where a model comes in several sizes and the name gives none, the memory is the largest, so that nothing which
/// might fit is refused.
pub(crate) fn by_name(name: &str) -> Option<Gpu> {
    let lower = name.to_ascii_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let found = words
        .iter()
        .enumerate()
        .find_map(|(at, word)| Some((at, model_in(word)?)));
    let is_sized_slice = || is_slice(name) && lower.contains("gb");
    let (position, (model, largest)) =
        found.or_else(|| is_sized_slice().then_some((0, ("", 0))))?;
    // A size stands anywhere with its unit, or bare just after the model, as in `v100-16`.
    let with_unit = words
        .iter()
        .rev()
        .find_map(|word| size_of_slice(word).or_else(|| word.strip_suffix("gb")?.parse().ok()));
    let bare = words
        .get(position + 1)
        .and_then(|word| word.trim_end_matches('g').parse::<u16>().ok());
    let bare =
        bare.filter(|size| (largest / 4..=largest).contains(&u64::from(*size)) && *size >= 12);
    let stated = with_unit.or(bare).map(u64::from);
    let vendor = if model.starts_with("mi") {
        Vendor::Amd
    } else {
        Vendor::Nvidia
    };
    Some(Gpu {
        vendor,
        name: name.into(),
        memory: Some(stated.unwrap_or(largest) << 30),
        compatibility: Compatibility {
            driver: None,
            capability: entry(CAPABILITIES, model),
            gfx: entry(GFX, model),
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
        let sizes = [
            "v100-16", "v100_32", "a100-40g", "h100-80", "a100-4", "gpuA40x4", "mi2104x", "2g.20gb",
        ];
        assert_eq!(
            sizes.map(|name| facts(name).unwrap().1),
            [16, 32, 40, 80, 80, 48, 64, 20]
        );
        for name in ["nvidia_a100_3g.20gb", "a100-mig-20gb", "a100_3g20gb"] {
            assert!(is_slice(name) && facts(name).unwrap().1 == 20, "{name}");
        }
        assert!(!is_slice("a100_80gb"));
        assert_eq!(facts("rtx2080ti"), Some((Vendor::Nvidia, 11)));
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
