//! Running an engine in an Apptainer image.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::engine::Invocation;
use crate::engine::install::image;
use crate::types::Vendor;

/// Runs `"$@"`, from the folder `$0` with its libraries if it is not on `PATH`.
const WITH_FALLBACK_FOLDER: &str = r#"command -v "$1" >/dev/null || export PATH="$PATH:$0" LD_LIBRARY_PATH="$0${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"; exec "$@""#;

/// Apptainer passes variables in right after an image's `99-base.sh`, and so not at all if the image lacks that script.
/// An engine would then listen on the wrong port, or without its key.
const CHECK_VARIABLES: &str = r#"[ -n "$LLMJOB_IN_IMAGE" ] || { echo "error: the image has no /.singularity.d/env/99-base.sh, so it gets no variables; make it with 'apptainer build'"; exit 1; }; exec "$@""#;

#[derive(Clone)]
pub(super) struct Container {
    pub image: PathBuf,
    pub vendor: Option<Vendor>,
    /// Those of the node that the engine must see.
    pub folders: BTreeSet<PathBuf>,
    /// Where upstream's image has the engine, if that is not on `PATH`.
    pub program_folder: Option<PathBuf>,
    /// Whether the node's environment is kept out. Its `PYTHONPATH`, for one, would break the image's Python.
    pub has_clean_env: bool,
}

impl Container {
    /// An image's own variables win over those that it inherits, so ours are passed in the way that wins over both.
    pub fn wrap(&self, inner: Invocation) -> Invocation {
        let runner = image::runner();
        let prefix = runner.to_ascii_uppercase();
        let mut argv = vec![runner.to_owned(), "exec".into()];
        // Values would otherwise pass through a shell.
        let mut env = vec![(format!("{prefix}_NO_EVAL"), "1".to_owned())];

        argv.extend(self.has_clean_env.then(|| "--cleanenv".into()));
        match self.vendor {
            Some(Vendor::Amd) => argv.push("--rocm".into()),
            Some(_) => argv.push("--nv".into()),
            None => {}
        }
        argv.extend(
            self.folders
                .iter()
                .map(|folder| format!("--bind={}", folder.display())),
        );
        for (name, value) in inner.env {
            if name == "HOME" {
                argv.retain(|word| !word.starts_with("--home="));
                argv.push(format!("--home={value}"));
            } else {
                env.push((format!("{prefix}ENV_{name}"), value));
            }
        }
        argv.push(self.image.display().to_string());
        if self.has_clean_env {
            env.push((format!("{prefix}ENV_LLMJOB_IN_IMAGE"), "1".into()));
            argv.extend(["/bin/sh", "-c", CHECK_VARIABLES, "sh"].map(String::from));
        }
        if let Some(folder) = &self.program_folder {
            argv.extend([
                "/bin/sh".into(),
                "-c".into(),
                WITH_FALLBACK_FOLDER.into(),
                folder.display().to_string(),
            ]);
        }
        argv.extend(inner.argv);
        Invocation { argv, env }
    }
}
