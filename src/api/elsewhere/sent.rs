//! This machine's note that an output's batch has been sent to a login node, until its results have been fetched.

use std::path::{Path, PathBuf};

use crate::api::client::Client;
use crate::api::spec;
use crate::error::{Error, Result};
use crate::os::files;

impl Client {
    fn note_for(&self, output: &Path) -> PathBuf {
        self.home
            .state
            .join("sent")
            .join(format!("{}.json", spec::path_digest(output).hex()))
    }

    pub(super) fn note_sent(&self, output: &Path, endpoint: &str) -> Result<()> {
        let note = self.note_for(output);
        note.parent().map(files::private_folder).transpose()?;
        files::write_json(&note, &endpoint, files::PRIVATE)
    }

    pub(super) fn note_fetched(&self, output: &Path) {
        std::fs::remove_file(self.note_for(output)).ok();
    }

    /// Refuses to pay again for what an unattended batch has been sent to do.
    ///
    /// # Errors
    ///
    /// If a batch for this output has been sent, and not fetched.
    pub fn check_not_sent(&self, output: &Path) -> Result<()> {
        let Some(name) = files::read_json::<String>(&self.note_for(output))? else {
            return Ok(());
        };
        let problem = format!(
            "a batch for {} has been sent to run unattended, as {name}",
            output.display()
        );
        Err(Error::usage(problem).with_hint(format!(
            "run its command again, with --unattended, to fetch its results; `llmjob stop {name}` ends it first"
        )))
    }
}
