//! A batch's results, in OpenAI's format. The file is its own record of progress: a line is done once it is there.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Answer;
use super::input::Key;
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;

/// The version of the `llmjob` field of each line.
const VERSION: u32 = 1;
/// Beyond any response that the gateway passes on.
const LONGEST_LINE: u64 = 1 << 30;
/// How every line of ours starts, which tells a torn one from a stranger's.
const START: &str = "{\"id\":\"batch_req_";

/// How far a batch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub total: u64,
    pub completed: u64,
    pub failed: u64,
}

impl Counts {
    pub fn done(&self) -> u64 {
        self.completed + self.failed
    }
}

pub(crate) struct Output {
    /// For successes, and for errors unless they have a file of their own.
    files: Vec<(PathBuf, File)>,
    done: HashSet<Key>,
    pub counts: Counts,
}

#[derive(Serialize)]
struct Line<'a> {
    id: String,
    custom_id: &'a str,
    response: Response<'a>,
    error: Value,
    llmjob: Value,
}

#[derive(Serialize)]
struct Response<'a> {
    status_code: u16,
    request_id: &'a str,
    body: &'a RawValue,
}

#[derive(Deserialize)]
struct Earlier {
    custom_id: String,
    error: Option<serde::de::IgnoredAny>,
    llmjob: Marks,
}

#[derive(Deserialize)]
struct Marks {
    version: u64,
}

impl Output {
    /// Opens the results of any earlier run, and drops a last line that a crash tore.
    pub fn open(results: &Path, errors: Option<&Path>, total: u64) -> Result<Self> {
        let mut output =
            Self { files: Vec::new(), done: HashSet::new(), counts: Counts { total, ..Counts::default() } };
        for path in [results].into_iter().chain(errors) {
            let unwritable = format!("cannot write {}", path.display());
            let file = File::options()
                .create(true)
                .read(true)
                .append(true)
                .open(path)
                .context(&unwritable)
                .hint(files::SPACE_HINT)?;
            if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                return Err(Error::new(format!("another batch is writing {}", path.display()))
                    .with_hint("wait for it, or stop it"));
            }
            let whole = output.take_in(path, &file)?;
            file.set_len(whole)
                .context(&unwritable)
                .hint("the output must be a plain file, since a batch resumes from it")?;
            output.files.push((path.into(), file));
        }
        Ok(output)
    }

    /// Returns the length of the file's whole lines.
    fn take_in(&mut self, path: &Path, file: &File) -> Result<u64> {
        let (mut reader, mut line, mut whole) = (BufReader::new(file), Vec::new(), 0);
        while file.metadata().is_ok_and(|file| file.is_file())
            && (&mut reader)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)
                .context(format!("cannot read {}", path.display()))?
                > 0
        {
            // A power cut can leave zeroes where the last writes should be.
            let torn =
                !line.ends_with(b"\n") && line.iter().zip(START.bytes()).all(|(byte, ours)| [ours, 0].contains(byte));
            match serde_json::from_slice::<Earlier>(&line) {
                _ if torn => break,
                Ok(earlier) => {
                    files::check_version(path, earlier.llmjob.version, VERSION)?;
                    self.count(Key::of(&earlier.custom_id), earlier.error.is_none());
                }
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(_) => {
                    let problem = format!("{} holds something other than a batch's results", path.display());
                    return Err(Error::usage(problem).with_hint("name another output file, or remove that one"));
                }
            }
            whole += line.len() as u64;
            line.clear();
        }
        Ok(whole)
    }

    fn count(&mut self, key: Key, succeeded: bool) {
        if self.done.insert(key) {
            *(if succeeded { &mut self.counts.completed } else { &mut self.counts.failed }) += 1;
        }
    }

    pub fn has(&self, custom_id: &str) -> bool {
        self.done.contains(&Key::of(custom_id))
    }

    pub(super) fn add(&mut self, custom_id: &str, answer: &Answer) -> Result<()> {
        let text = String::from_utf8_lossy(&answer.body);
        // Outside its strings, JSON may hold newlines, and a line may not.
        let body = RawValue::from_string(text.replace(['\n', '\r'], " ")).ok();
        let succeeded = (200..300).contains(&answer.status) && body.is_some();
        let error = (!succeeded).then(|| {
            let told = serde_json::from_str::<Value>(&text).unwrap_or_default();
            json!({ "code": answer.status.to_string(), "message": told["error"]["message"].as_str().unwrap_or(&text) })
        });
        let mut marks = json!({ "version": VERSION });
        marks.as_object_mut().into_iter().for_each(|marks| marks.extend(answer.origin.clone()));
        let id = crate::os::random_hex(12)?;
        let response =
            Response { status_code: answer.status, request_id: &id, body: body.as_deref().unwrap_or(RawValue::NULL) };
        let line = Line { id: format!("batch_req_{id}"), custom_id, response, error: error.into(), llmjob: marks };
        let mut bytes = serde_json::to_vec(&line).context("cannot encode a result")?;
        bytes.push(b'\n');
        if let Some((path, file)) = if succeeded { self.files.first_mut() } else { self.files.last_mut() } {
            file.write_all(&bytes).map_err(|error| {
                Error::new(format!("cannot write {}", path.display()))
                    .because(error)
                    .with_hint("make room, and run it again: it resumes")
            })?;
        }
        self.count(Key::of(custom_id), succeeded);
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.files.iter().try_for_each(|(path, file)| {
            file.sync_data().context(format!("cannot write {}", path.display())).hint(files::SPACE_HINT)
        })
    }
}

/// A child that is being started shares the file for a moment, so closing it would not release the lock at once.
impl Drop for Output {
    fn drop(&mut self) {
        self.files.iter().for_each(|(_, file)| drop(file.unlock()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_cut_anywhere_resumes_with_only_its_whole_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut output = Output::open(file.path(), None, 2).unwrap();
        for (id, status) in [("a", 200), ("b", 400)] {
            output.add(id, &Answer { status, body: "{\n}".into(), origin: Default::default() }).unwrap();
        }
        drop(output);
        let whole = std::fs::read_to_string(&file).unwrap();
        for cut in 0..=whole.len() {
            std::fs::write(&file, &whole[..cut]).unwrap();
            let (counts, lines) =
                (Output::open(file.path(), None, 2).unwrap().counts, whole[..cut].matches('\n').count() as u64);
            assert_eq!((counts.completed, counts.failed), (lines.min(1), lines / 2));
            assert_eq!(
                std::fs::read_to_string(&file).unwrap(),
                whole[..whole[..cut].rfind('\n').map_or(0, |at| at + 1)]
            );
        }
    }

    #[test]
    fn a_file_that_is_not_ours_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["notes", "{\"prompt\":\"x\"}\n"] {
            std::fs::write(&file, text).unwrap();
            assert!(Output::open(file.path(), None, 1).is_err());
            assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
        }
    }

    #[test]
    fn earlier_results_withstand_damage() {
        let (line, file) = (
            r#"{"id":"batch_req_1","custom_id":"a","error":null,"llmjob":{"version":1}}"#,
            tempfile::NamedTempFile::new().unwrap(),
        );
        crate::testing::withstands_damage(&[&format!("{line}\n{line}")], |text| {
            std::fs::write(&file, text).unwrap();
            let mut output = Output { files: Vec::new(), done: HashSet::new(), counts: Counts::default() };
            output.take_in(file.path(), &file.reopen().unwrap())
        });
    }
}
