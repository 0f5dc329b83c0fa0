//! The ways to get an engine that can serve a model on this machine, best first.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::table::Platform;
use super::{Build, FOLDER, Hardware, Recipe, flavour, program_in};
use crate::engine::{Engine, Version, convert};
use crate::os::{self, archive, files};
use crate::store::{Outline, Store};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Need {
    /// Those that would do, best first.
    pub engines: Vec<Engine>,
    pub hardware: Hardware,
    pub purpose: Purpose,
    pub may_install: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// A model, if it is known.
    Serve(Option<Box<Outline>>),
    Convert,
}

/// An engine that is on this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EngineProgram {
    pub engine: Engine,
    pub path: PathBuf,
    pub version: Option<Version>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Lead {
    Present(EngineProgram),
    Installable(Build),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Search {
    /// To be tried in order. Only the last can be present.
    pub leads: Vec<Lead>,
    /// Why others were skipped.
    pub obstacles: Vec<String>,
    /// Those that would do in their place, if there is no lead.
    pub other_engines: Vec<Engine>,
    /// Whether something could have been installed, had that been allowed.
    pub is_install_forbidden: bool,
}

impl EngineProgram {
    /// The name of its build, if llmjob installed it.
    pub fn label_in(&self, store: &Store) -> Option<String> {
        let entry = self
            .path
            .strip_prefix(store.root.join(FOLDER))
            .ok()?
            .iter()
            .next()?;
        Some(
            entry
                .to_string_lossy()
                .trim_end_matches(archive::ENDING)
                .into(),
        )
    }

    /// What keeps it from running on these GPUs, if llmjob installed it for such.
    pub fn obstacle_in(
        &self,
        store: &Store,
        hardware: Hardware,
        model: &Outline,
    ) -> Option<String> {
        if !self.label_in(store)?.ends_with(flavour(hardware.vendor)) {
            return None;
        }
        Platform::here().obstacle_to(self.engine, self.version?, hardware, Some(model))
    }
}

impl Need {
    pub fn converter(may_install: bool) -> Self {
        Self {
            engines: vec![Engine::CONVERTER],
            hardware: Hardware::default(),
            purpose: Purpose::Convert,
            may_install,
        }
    }

    /// Among engines that take the same form of weights, one that the site or the user provides comes before any of ours.
    pub async fn search(&self, store: &Store) -> Search {
        let mut search = Search::default();
        let mut unfit_builds = Vec::new();
        for alike in self
            .engines
            .chunk_by(|one, next| one.weights() == next.weights())
        {
            for &engine in alike {
                let in_image = || os::which(engine.path_in_image()?.to_str()?);
                let Some(path) = engine.program().and_then(os::which).or_else(in_image) else {
                    continue;
                };
                let version = engine.version_at(&path).await;
                if self.consider(
                    EngineProgram {
                        engine,
                        path,
                        version,
                    },
                    &mut search,
                ) {
                    return search;
                }
            }
            for &engine in alike {
                let stored = self.stored(engine, store);
                for program in stored.iter().cloned() {
                    if self.consider(program, &mut search) {
                        return search;
                    }
                }
                unfit_builds.extend(self.add_builds(engine, &stored, store, &mut search));
            }
        }
        if !search.is_install_forbidden {
            search.obstacles.extend(unfit_builds);
        }
        search.other_engines = self.other_engines();
        search
    }

    /// Returns whether it will do, which ends the search.
    fn consider(&self, program: EngineProgram, search: &mut Search) -> bool {
        match self.obstacle_to(&program) {
            Some(obstacle) => search.obstacles.push(obstacle),
            None => search.leads.push(Lead::Present(program)),
        }
        matches!(search.leads.last(), Some(Lead::Present(_)))
    }

    /// With the program's name.
    pub fn obstacle_to(&self, program: &EngineProgram) -> Option<String> {
        let EngineProgram {
            engine,
            path,
            version,
        } = program;
        let obstacle = self.obstacle(*engine, *version)?;
        let version = version
            .map(|version| format!(" {version}"))
            .unwrap_or_default();
        Some(format!(
            "{}{version} at {}: {obstacle}",
            engine.title(),
            path.display()
        ))
    }

    fn obstacle(&self, engine: Engine, version: Option<Version>) -> Option<String> {
        match &self.purpose {
            Purpose::Serve(model) => engine.refusal(model.as_ref()?, version),
            Purpose::Convert => convert::obstacle_in(version?),
        }
    }

    fn model(&self) -> Option<&Outline> {
        match &self.purpose {
            Purpose::Serve(model) => model.as_deref(),
            Purpose::Convert => None,
        }
    }

    /// The engines that were not asked for, and that could be installed here for the model.
    fn other_engines(&self) -> Vec<Engine> {
        let platform = Platform::here();
        let would_do = |engine: &Engine| {
            platform.builds(*engine, self.hardware.vendor).any(|row| {
                self.obstacle(*engine, Some(row.version)).is_none()
                    && row
                        .obstacle(&platform, self.hardware, self.model())
                        .is_none()
            })
        };
        Engine::all()
            .filter(|engine| !self.engines.contains(engine))
            .filter(would_do)
            .collect()
    }

    /// What llmjob has installed for this hardware, newest first. An archive comes before its copy in the store.
    fn stored(&self, engine: Engine, store: &Store) -> Vec<EngineProgram> {
        let platform = Platform::here();
        let program = |link: PathBuf| {
            let name = files::name(&link);
            let is_packed = name.ends_with(archive::ENDING);
            let (version, built_for) = name
                .trim_end_matches(archive::ENDING)
                .strip_prefix(engine.name())?
                .strip_prefix('-')?
                .split_once('-')?;
            let version = version.parse().ok()?;
            let suits = match self.purpose {
                Purpose::Convert => is_packed || link.is_symlink(),
                Purpose::Serve(_) => {
                    built_for == flavour(self.hardware.vendor)
                        && platform
                            .obstacle_to(engine, version, self.hardware, self.model())
                            .is_none()
                }
            };
            if !suits {
                return None;
            }
            let path = if is_packed {
                link
            } else {
                program_in(engine, &link)?
            };
            Some(EngineProgram {
                engine,
                path,
                version: Some(version),
            })
        };
        let mut programs: Vec<_> = files::entries(&store.root.join(FOLDER))
            .into_iter()
            .filter_map(program)
            .collect();
        let is_packed =
            |program: &EngineProgram| files::name(&program.path).ends_with(archive::ENDING);
        programs.sort_by_key(|program| std::cmp::Reverse((program.version, is_packed(program))));
        programs
    }

    /// Returns why the others will not do.
    fn add_builds(
        &self,
        engine: Engine,
        stored: &[EngineProgram],
        store: &Store,
        search: &mut Search,
    ) -> Vec<String> {
        let mut obstacles = Vec::new();
        let vendor = self.hardware.vendor;
        let platform = Platform::here();
        let mut rows = Vec::from_iter(platform.builds(engine, vendor));
        if rows.is_empty() {
            let hardware = if vendor.is_some() {
                "these GPUs"
            } else {
                "the CPU"
            };
            obstacles.push(format!(
                "llmjob has no build of {} for {hardware} on {}",
                engine.title(),
                platform.name
            ));
        }
        if matches!(self.purpose, Purpose::Convert) {
            // Upstream's archive holds every GPU's libraries, and is many times the size.
            rows.sort_by_key(|row| !matches!(row.recipe, Recipe::Conda(_)));
        }
        rows.retain(|row| {
            stored
                .iter()
                .all(|program| program.version != Some(row.version))
        });
        for row in rows {
            let build = row.build_on(&platform);
            let version = build.version;
            let marker = build.unfit_marker(store);
            let earlier_failure = || {
                let failure = std::fs::read_to_string(&marker).ok()?;
                Some(format!(
                    "{failure} (remove {} to try again)",
                    marker.display()
                ))
            };
            let obstacle = self
                .obstacle(engine, Some(version))
                .or_else(|| row.obstacle(&platform, self.hardware, self.model()));
            match obstacle.or_else(earlier_failure) {
                Some(obstacle) => {
                    obstacles.push(format!("{} {version}: {obstacle}", engine.title()))
                }
                None if self.may_install => search.leads.push(Lead::Installable(build)),
                None => search.is_install_forbidden = true,
            }
        }
        obstacles.dedup();
        obstacles
    }
}
