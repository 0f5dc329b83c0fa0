//! The table of builds, `builds.toml`, and what keeps one of them from running on a machine.

use std::sync::LazyLock;

use rattler_virtual_packages::{EnvOverride, LibC, Override};
use serde::Deserialize;

use super::{Build, Hardware, Recipe};
use crate::engine::{Engine, Version};
use crate::store::Outline;
use crate::types::Vendor;

#[derive(Default, Deserialize)]
struct BuildTable {
    build: Vec<BuildRow>,
}

/// The file explains the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BuildRow {
    engine: Engine,
    pub version: Version,
    gpus: Option<Vendor>,
    platforms: Vec<String>,
    glibc: Option<Version>,
    driver: Option<u32>,
    capability: Option<(u32, u32)>,
    #[serde(default)]
    lacks_gfx: Vec<String>,
    newer_driver: Option<NewerDriver>,
    pub recipe: Recipe,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewerDriver {
    driver: u32,
    /// The first and the last.
    capabilities: [(u32, u32); 2],
    #[serde(default)]
    for_integer_experts: bool,
}

/// The tests show that it parses.
static TABLE: LazyLock<BuildTable> =
    LazyLock::new(|| toml::from_str(include_str!("builds.toml")).unwrap_or_default());

/// The system that an engine is installed on.
pub(super) struct Platform {
    /// Such as `linux-x86_64`.
    pub name: String,
    glibc: Option<Version>,
}

impl Platform {
    pub fn here() -> Self {
        let libc = LibC::detect(Some(&Override::DefaultEnvVar)).ok().flatten();
        Self {
            name: format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
            glibc: libc.and_then(|libc| libc.version.to_string().parse().ok()),
        }
    }

    /// An engine's builds for these GPUs or for none, best first.
    pub fn builds(
        &self,
        engine: Engine,
        vendor: Option<Vendor>,
    ) -> impl Iterator<Item = &'static BuildRow> {
        let is_for_it = move |row: &&BuildRow| {
            row.engine == engine && row.gpus == vendor && row.platforms.contains(&self.name)
        };
        TABLE.build.iter().filter(is_for_it)
    }

    /// What keeps a version that llmjob has installed from running on this hardware.
    pub fn obstacle_to(
        &self,
        engine: Engine,
        version: Version,
        hardware: Hardware,
        model: Option<&Outline>,
    ) -> Option<String> {
        let row = self
            .builds(engine, hardware.vendor)
            .find(|row| row.version == version)?;
        row.obstacle_in_gpus(hardware, model)
    }
}

impl BuildRow {
    pub fn build_on(&self, platform: &Platform) -> Build {
        let mut recipe = self.recipe.clone();
        let is_arm = platform.name.ends_with("aarch64");
        if let Recipe::Release(release) = &mut recipe {
            for archive in &mut release.archives {
                for on_x86 in ["x64", "amd64"] {
                    *archive = archive.replace(
                        &format!("{{{on_x86}}}"),
                        if is_arm { "arm64" } else { on_x86 },
                    );
                }
            }
        }
        Build {
            engine: self.engine,
            vendor: self.gpus,
            version: self.version,
            recipe,
        }
    }

    /// What is not known is taken to suffice.
    pub fn obstacle(
        &self,
        platform: &Platform,
        hardware: Hardware,
        model: Option<&Outline>,
    ) -> Option<String> {
        if let Some((least, own)) = self.glibc.zip(platform.glibc)
            && own < least
        {
            let [least, own] = [least, own].map(Version::without_patch);
            return Some(format!(
                "it needs glibc {least} or later, and this system has {own}"
            ));
        }
        self.obstacle_in_gpus(hardware, model)
    }

    fn obstacle_in_gpus(&self, hardware: Hardware, model: Option<&Outline>) -> Option<String> {
        let gpus = hardware.compatibility;
        if let Some((least, own)) = self.capability.zip(gpus.capability)
            && own < least
        {
            return Some(format!(
                "it needs compute capability {}.{}, and the GPU has {}.{}",
                least.0, least.1, own.0, own.1
            ));
        }
        if let Some(gfx) = gpus.gfx_name().filter(|gfx| self.lacks_gfx.contains(gfx)) {
            return Some(format!("it has no kernels for the GPU, which is a {gfx}"));
        }
        let newer = self
            .newer_driver
            .as_ref()
            .filter(|newer| newer.applies(gpus.capability, model));
        let least = newer.map(|newer| newer.driver).or(self.driver)?;
        let own = gpus.driver.filter(|own| *own < least)?;
        let driver = match self.gpus {
            Some(Vendor::Amd) => "the driver of ROCm",
            _ => "NVIDIA's driver",
        };
        let case = match newer {
            Some(newer) if newer.for_integer_experts => " for quantised experts on this GPU",
            Some(_) => " for this GPU",
            None => "",
        };
        Some(format!(
            "it needs {driver} {least} or later{case}, and the node has {own}"
        ))
    }
}

impl NewerDriver {
    fn applies(&self, capability: Option<(u32, u32)>, model: Option<&Outline>) -> bool {
        let [first, last] = self.capabilities;
        capability.is_some_and(|own| (first..=last).contains(&own))
            && (!self.for_integer_experts || model.is_some_and(Outline::has_integer_experts))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::documents::CONFIG;
    use crate::types::Compatibility;

    const GLIBCS: [&str; 6] = ["2.17", "2.28", "2.31", "2.34", "2.35", "2.39"];

    /// The version that each glibc gets, or `-` for a refusal.
    fn plans(
        engine: &str,
        processor: &str,
        vendor: Vendor,
        compatibility: Compatibility,
        model: Option<&Outline>,
    ) -> String {
        let hardware = Hardware {
            vendor: Some(vendor),
            compatibility,
        };
        let plan = |glibc: &str| {
            let platform = Platform {
                name: format!("linux-{processor}"),
                glibc: glibc.parse().ok(),
            };
            let mut builds = platform.builds(engine.parse().unwrap(), hardware.vendor);
            let build = builds.find(|row| row.obstacle(&platform, hardware, model).is_none());
            build.map_or("-".into(), |row| row.version.to_string())
        };
        GLIBCS.map(plan).join(" ")
    }

    fn nvidia(driver: u32, capability: (u32, u32)) -> Compatibility {
        Compatibility {
            driver: Some(driver),
            capability: Some(capability),
            gfx: None,
        }
    }

    /// From the engines' manuals and build files, and the tags of their wheels.
    #[test]
    fn each_nvidia_driver_and_system_gets_a_build_that_runs_there_or_none() {
        const NONE: &str = "- - - - - -";
        let from_glibc_2_28 = |version: &str| format!("-{}", format!(" {version}").repeat(5));
        let from_glibc_2_34 = |version: &str| format!("- - -{}", format!(" {version}").repeat(3));
        for (driver, llamacpp, ollama, vllm) in [
            (525, None, None, "0.32.0"),
            (535, None, Some("0.24.0"), "0.32.0"),
            (550, Some("9222"), Some("0.32.15"), "0.32.0"),
            (570, Some("9222"), Some("0.32.15"), "0.32.0"),
            (575, Some("9222"), Some("0.32.15"), "0.32.0"),
            (580, Some("9222"), Some("0.32.15"), "0.35.0"),
        ] {
            let on = |engine, processor| {
                plans(
                    engine,
                    processor,
                    Vendor::Nvidia,
                    nvidia(driver, (8, 0)),
                    None,
                )
            };
            for processor in ["x86_64", "aarch64"] {
                assert_eq!(
                    on("llamacpp", processor),
                    llamacpp.map_or(NONE.into(), from_glibc_2_28),
                    "{driver}"
                );
                assert_eq!(
                    on("ollama", processor),
                    ollama.map_or(NONE.into(), from_glibc_2_28),
                    "{driver}"
                );
            }
            assert_eq!(on("vllm", "x86_64"), from_glibc_2_28(vllm));
            assert_eq!(on("vllm", "aarch64"), from_glibc_2_34(vllm));
        }
    }

    #[test]
    fn each_rocm_and_system_gets_a_build_that_runs_there_or_none() {
        let [mi100, mi250] = [90_008, 90_010];
        for (rocm, gfx, engine, expected) in [
            (5, mi250, "ollama", "- - - - - -"),
            (6, mi250, "llamacpp", "- - - - - -"),
            (6, mi250, "ollama", "- 0.17.7 0.17.7 0.17.7 0.17.7 0.17.7"),
            (6, mi100, "ollama", "- 0.17.7 0.17.7 0.17.7 0.17.7 0.17.7"),
            (6, mi250, "vllm", "- - - - - -"),
            (7, mi250, "llamacpp", "- - - - - 12651"),
            (
                7,
                mi100,
                "ollama",
                "- 0.32.15 0.32.15 0.32.15 0.32.15 0.32.15",
            ),
            (7, mi250, "vllm", "- - - - 0.34.0 0.34.0"),
            (7, mi100, "vllm", "- - - - - -"),
        ] {
            let gpus = Compatibility {
                driver: Some(rocm),
                capability: None,
                gfx: Some(gfx),
            };
            assert_eq!(
                plans(engine, "x86_64", Vendor::Amd, gpus, None),
                expected,
                "{engine} on {rocm}"
            );
            assert_eq!(
                plans(engine, "aarch64", Vendor::Amd, gpus, None),
                "- - - - - -"
            );
        }
    }

    #[test]
    fn some_gpus_and_models_need_a_newer_driver() {
        let on_newest_system = |engine, gpus, model| {
            let plans = plans(engine, "x86_64", Vendor::Nvidia, gpus, model);
            plans.rsplit(' ').next().unwrap().to_owned()
        };
        assert_eq!(
            on_newest_system("ollama", nvidia(550, (6, 0)), None),
            "0.24.0"
        );
        assert_eq!(on_newest_system("vllm", nvidia(580, (7, 0)), None), "-");
        let config =
            json!({ "num_experts": 128, "quantization_config": { "quant_method": "awq" } });
        let model = Outline {
            configs: [(CONFIG, config)].into(),
            ..Outline::default()
        };
        assert_eq!(
            on_newest_system("vllm", nvidia(570, (9, 0)), Some(&model)),
            "-"
        );
        assert_eq!(
            on_newest_system("vllm", nvidia(570, (8, 0)), Some(&model)),
            "0.32.0"
        );
        assert_eq!(
            on_newest_system("vllm", nvidia(575, (9, 0)), Some(&model)),
            "0.32.0"
        );
    }

    #[test]
    fn every_archives_name_is_filled_in_and_every_lock_is_there() {
        let platform = Platform {
            name: "linux-aarch64".into(),
            glibc: None,
        };
        assert!(TABLE.build.len() > 20);
        for row in &TABLE.build {
            match row.build_on(&platform).recipe {
                Recipe::Release(release) => assert!(!release.archives.concat().contains('{')),
                Recipe::Wheels(wheels) => assert_eq!(
                    wheels.lock.is_some(),
                    wheels.constraints().contains("transformers==")
                ),
                Recipe::Conda(_) => {}
            }
        }
    }
}
