//! `-` as a batch's input or output. A batch reads and writes files, so these pass through a private folder.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use llmjob::{Error, Result};
use tempfile::TempDir;

use super::arguments::BatchArgs;

const PIPE: &str = "-";

#[derive(Default)]
pub(super) struct Pipes {
    folder: Option<TempDir>,
    output: Option<PathBuf>,
}

fn unusable(error: io::Error) -> Error {
    Error::new("cannot pass a pipe's data through TMPDIR")
        .because(error)
        .with_hint("make room there, or name files")
}

/// The copy of a file that not everyone may read is private, and so the output is too.
fn save_standard_input(path: &Path) -> io::Result<()> {
    let source = File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()?;
    let mut copy = File::create(path)?;
    if source.is_file() && source.permissions().mode() & 0o004 == 0 {
        copy.set_permissions(PermissionsExt::from_mode(0o600))?;
    }
    io::copy(&mut io::stdin(), &mut copy).map(drop)
}

impl Pipes {
    /// Puts a file in place of each path that is `-`.
    pub fn replace(arguments: &mut BatchArgs) -> Result<Self> {
        let BatchArgs {
            input,
            output,
            paths_from,
            unattended,
            ..
        } = arguments;
        let [reads, writes] = [&input, &output].map(|path| **path == Path::new(PIPE));
        if !reads && !writes {
            return Ok(Self::default());
        }
        if *unattended {
            return Err(
                Error::usage("an unattended batch needs files").with_hint("name one in place of -")
            );
        }
        let folder = tempfile::Builder::new()
            .prefix("llmjob-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(unusable)?;
        if reads {
            paths_from.get_or_insert(".".into());
            *input = folder.path().join("stdin.jsonl");
            save_standard_input(input).map_err(unusable)?;
        }
        if writes {
            *output = folder.path().join("stdout.jsonl");
        }
        Ok(Self {
            folder: Some(folder),
            output: writes.then(|| output.clone()),
        })
    }

    /// Prints the output. Of a table that is unfinished, it keeps the results, and returns where they are.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        let Some(output) = self.output else {
            return Ok(None);
        };
        let Ok(mut file) = File::open(&output) else {
            let has_results = output
                .with_added_extension("results.jsonl")
                .metadata()
                .is_ok_and(|file| file.len() > 0);
            return Ok(self
                .folder
                .filter(|_| has_results)
                .map(TempDir::keep)
                .and(has_results.then_some(output)));
        };
        match io::copy(&mut file, &mut io::stdout()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::new("cannot write the output")
                    .because(error)
                    .with_hint("make room for it"))
            }
            _ => Ok(None),
        }
    }
}
