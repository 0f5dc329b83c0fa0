//! The ways to get an engine that can serve a model on this machine, best first.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Build, FOLDER, Hardware, Platform, Recipe, flavour, program_in};
use crate::engine::{Engine, Version, convert};
use crate::os::{self, files};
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
    /// Whether something could have been installed, had that been allowed.
    pub is_install_forbidden: bool,
}

impl EngineProgram {
    /// Whether llmjob installed it, as a build for some GPUs.
    pub fn is_installed_for_gpus(&self, store: &Store) -> bool {
        let label = self
            .path
            .strip_prefix(store.root.join(FOLDER))
            .ok()
            .and_then(|path| path.iter().next());
        label.is_some_and(|label| !label.to_string_lossy().ends_with(flavour(None)))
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
                self.add_builds(engine, &stored, store, &mut search);
            }
        }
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

    /// What llmjob has installed for this hardware, newest first.
    fn stored(&self, engine: Engine, store: &Store) -> Vec<EngineProgram> {
        let program = |link: PathBuf| {
            let name = files::name(&link);
            let (version, built_for) = name
                .strip_prefix(engine.name())?
                .strip_prefix('-')?
                .split_once('-')?;
            let version = version.parse().ok()?;
            let suits = match self.purpose {
                Purpose::Convert => link.is_symlink(),
                Purpose::Serve(_) => {
                    built_for == flavour(self.hardware.vendor)
                        && engine.hardware_obstacle(version, self.hardware).is_none()
                }
            };
            let path = program_in(engine, &link).filter(|_| suits)?;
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
        programs.sort_by_key(|program| std::cmp::Reverse(program.version));
        programs
    }

    fn add_builds(
        &self,
        engine: Engine,
        stored: &[EngineProgram],
        store: &Store,
        search: &mut Search,
    ) {
        let vendor = self.hardware.vendor;
        let mut recipes = engine.recipes(vendor, &Platform::here());
        if recipes.is_empty() {
            let hardware = if vendor.is_some() {
                "these GPUs"
            } else {
                "the CPU"
            };
            search.obstacles.push(format!(
                "llmjob has no build of {} for {hardware}",
                engine.title()
            ));
        }
        if matches!(self.purpose, Purpose::Convert) {
            // Upstream's archive holds every GPU's libraries, and is many times the size.
            recipes.sort_by_key(|(_, recipe)| !matches!(recipe, Recipe::Conda(_)));
        }
        recipes.retain(|(version, _)| {
            stored
                .iter()
                .all(|program| program.version != Some(*version))
        });
        for (version, recipe) in recipes {
            let build = Build {
                engine,
                vendor,
                version,
                recipe,
            };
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
                .or_else(|| engine.hardware_obstacle(version, self.hardware));
            match obstacle.or_else(earlier_failure) {
                Some(obstacle) => search
                    .obstacles
                    .push(format!("{} {version}: {obstacle}", engine.title())),
                None if self.may_install => search.leads.push(Lead::Installable(build)),
                None => search.is_install_forbidden = true,
            }
        }
    }
}
