//! Putting a table's answers beside its rows. They wait in a file of results until every row has one.

use std::fs::{self, File};
use std::io::Seek;
use std::path::PathBuf;

use serde_json::Value;

use super::about;
use super::answerers::Answerers;
use super::input_table::InputTable;
use super::job::BatchJob;
use super::lines;
use super::report::{Report, Score};
use super::row_results::RowResults;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::os::draft::Draft;
use crate::os::files;
use crate::os::readers::Readers;
use crate::store::Digest;
use crate::table::{Cell, Compression, Folder};

const ROOM_HINT: &str = "make room, and run the same command again: the answers are kept";

/// What a batch writes at its end, and the files beside that.
#[derive(Clone, Debug)]
pub(crate) struct Destination(pub PathBuf);

impl Destination {
    pub fn results(&self) -> PathBuf {
        self.0.with_added_extension("results.jsonl")
    }

    /// Where the results of lines go as they come: into the output, unless that is to be compressed.
    pub fn results_of_lines(&self) -> Result<PathBuf> {
        if Compression::of(&self.0).is_none() || lines::starts_like_json(&self.0) {
            return Ok(self.0.clone());
        }
        if self.0.exists() && !self.results().exists() {
            let problem = format!(
                "{} exists, and the results that it was made from do not",
                self.0.display()
            );
            return Err(Error::usage(problem).with_hint("move it away, or name another output"));
        }
        Ok(self.results())
    }

    /// For lines, once each has its result.
    pub fn compress_results(&self, job: &BatchJob) -> Result<()> {
        let Some(compression) = Compression::of(&self.0).filter(|_| job.results != self.0) else {
            return Ok(());
        };
        let compress = || {
            let draft = Draft::for_target(&self.0, job.readers)?;
            compression.pack(File::open(&job.results)?, &draft.file)?;
            draft.persist()
        };
        compress()
            .context(format!("cannot write {}", self.0.display()))
            .hint(ROOM_HINT)
    }

    fn about(&self) -> PathBuf {
        self.0.with_added_extension("about.json")
    }

    /// Only a table that is as an earlier run left it may be replaced.
    pub fn check_replaceable(&self) -> Result<()> {
        let about = match files::read_versioned::<Value>(&self.about(), about::VERSION) {
            Err(error) if error.kind() == Kind::TooNew => return Err(error),
            Ok(about)
                if about
                    .as_ref()
                    .is_none_or(|about| about["llmjob"].is_string()) =>
            {
                about
            }
            _ => {
                let problem = format!(
                    "{} exists, and llmjob did not write it",
                    self.about().display()
                );
                return Err(Error::usage(problem).with_hint("move it away, or name another output"));
            }
        };
        if fs::metadata(&self.0).map_or(true, |file| file.is_file() && file.len() == 0) {
            return Ok(());
        }
        let problem = match about {
            Some(about) if about["output_digest"] == Digest::of_file(&self.0)?.to_string() => {
                return Ok(());
            }
            Some(_) => "has been changed since llmjob wrote it",
            None => "exists, and llmjob did not write it",
        };
        Err(Error::usage(format!("{} {problem}", self.0.display()))
            .with_hint("move it away, or name another output"))
    }

    /// Writes the first `count` rows, whole or not at all.
    pub fn write(
        &self,
        job: &BatchJob,
        input_table: &InputTable,
        count: u64,
    ) -> Result<Vec<Score>> {
        self.replace(job, input_table, count).map_err(|error| {
            error
                .or_hint(ROOM_HINT)
                .during(format!("cannot write {}", self.0.display()))
        })
    }

    /// The lock on the results keeps any other batch from these drafts.
    fn replace(&self, job: &BatchJob, input_table: &InputTable, count: u64) -> Result<Vec<Score>> {
        let about_path = self.about();
        let sources = [&input_table.table.path, &self.0, &job.results, &about_path];
        let readers = Readers::of(sources.map(PathBuf::as_path));
        let table = Draft::for_target(&self.0, readers).context("cannot create it")?;
        let written = match Compression::of(&self.0) {
            Some(compression) => {
                self.write_compressed(input_table, count, compression, &table.file)
            }
            None => self.write_rows(input_table, count, &table.file),
        };
        // That would explain any other error.
        job.watch.check()?;
        let (answerers, scores) = written?;
        let about = about::describe(
            input_table,
            count,
            &answerers,
            &scores,
            input_table
                .table
                .folder()
                .map_or(job.watch.digest, Folder::digest),
            Digest::of_file(table.path())?,
        );
        self.check_replaceable()?;

        let unwritable = format!("cannot write {}", about_path.display());
        let description = Draft::for_target(&about_path, readers).context(&unwritable)?;
        serde_json::to_writer_pretty(&description.file, &about).context(&unwritable)?;
        // In this order, a crash leaves no table that the file beside it does not describe.
        fs::remove_file(table.target()).ok();
        description.persist().context(&unwritable)?;
        table.persist().context("it cannot be put in place")?;
        Ok(scores)
    }

    fn write_compressed(
        &self,
        input_table: &InputTable,
        count: u64,
        compression: Compression,
        file: &File,
    ) -> Result<(Answerers, Vec<Score>)> {
        let folder = std::path::absolute(&self.0)
            .context("cannot create it")?
            .with_file_name("");
        let mut plain = tempfile::tempfile_in(folder).context("cannot create it")?;
        let written = self.write_rows(input_table, count, &plain)?;
        plain
            .rewind()
            .and_then(|()| compression.pack(plain, file))
            .context("cannot compress it")?;
        Ok(written)
    }

    fn write_rows(
        &self,
        input_table: &InputTable,
        count: u64,
        file: &File,
    ) -> Result<(Answerers, Vec<Score>)> {
        let mut results = RowResults::open(&self.results(), input_table, count)?;
        let file = file.try_clone().context("cannot create it")?;
        let (mut writer, positions) =
            input_table
                .table
                .writer(input_table.format, file, &input_table.added)?;
        let mut rows = input_table.table.rows(&positions)?.zip(input_table.rows()?);
        let guards_formulas =
            input_table.format.is_delimited() && !input_table.asked.allows_formulas;
        let mut report = Report::new(input_table);
        for number in 1..=count {
            let (own, needed) = rows
                .next()
                .context(format!("row {number} of the input has gone"))?;
            let (mut row, needed) = (own?, needed?);
            // A file's name and its text are no cells that the user has written.
            if guards_formulas && input_table.table.folder().is_some() {
                row = row.into_iter().map(kept_as_text).collect();
            }
            let width = row.len();
            let answered = results.of_row(number, &needed)?;
            report.add_row(&needed, &answered);
            writer.start_input_row()?;
            for output_row in answered {
                row.truncate(width);
                row.extend(output_row.into_cells(input_table).map(|cell| {
                    if guards_formulas {
                        kept_as_text(cell)
                    } else {
                        cell
                    }
                }));
                writer.write(&row)?;
            }
        }
        writer.finish()?;
        Ok((results.answerers, report.scores()))
    }
}

/// With an apostrophe before anything that a spreadsheet would run as a formula.
fn kept_as_text(cell: Cell) -> Cell {
    let text = cell.text().trim();
    let is_number = text.parse().is_ok_and(f64::is_finite);
    if text.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number {
        return Cell::Text(format!("'{}", cell.text()));
    }
    cell
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formula_stays_text_and_a_number_stays_a_number() {
        let written = |text: &str| kept_as_text(Cell::Text(text.into())).text().to_owned();
        for text in ["=1+1", "\t=A1", " @SUM(A1)", "-2+3", "+cmd|x", "-inf"] {
            assert_eq!(written(text), format!("'{text}"));
        }
        for text in ["-3", "+1.5", "-1e-3", " -3\n", "a=b", ""] {
            assert_eq!(written(text), text);
        }
    }
}
