//! A batch's results, in OpenAI's format. The file is its own record of progress: a line is done once it is there.

use std::path::Path;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::answer::Answer;
use super::earlier::{Earlier, read_results};
use super::job::BatchJob;
use super::model::BatchModel;
use super::origin::Origin;
use super::pace::Pace;
use super::resume::{Progress, Resumption};
use super::sink::Sink;
use super::verdict::RowVerdict;
use crate::error::{Context, Error, Hint, Result};
use crate::openai;
use crate::os::files;
use crate::translate::INVALID_ANSWER;

pub(crate) struct BatchOutput {
    results: Sink,
    errors: Option<Sink>,
    pub(super) earlier: Earlier,
    pub progress: Progress,
    pub(super) pace: Pace,
    /// Of those that this run has added.
    pub first_error: Option<String>,
}

#[derive(Serialize)]
struct ResultLine<'a> {
    id: String,
    custom_id: &'a str,
    response: ResultResponse<'a>,
    error: Value,
    llmjob: &'a Origin,
}

#[derive(Serialize)]
struct ResultResponse<'a> {
    status_code: u16,
    request_id: &'a str,
    body: &'a RawValue,
}

impl BatchOutput {
    /// Takes over the results of any earlier run, unless they are not this job's. Then the files are left as they are.
    pub fn resume(job: &BatchJob) -> Result<Self> {
        let mut results = Sink::open(&job.results, job.readers)?;
        let mut errors = job
            .errors
            .as_deref()
            .map(|path| Sink::open(path, job.readers))
            .transpose()?;
        let Resumption {
            earlier,
            progress,
            untidy,
        } = Resumption::read(job)?;
        for sink in [&mut results]
            .into_iter()
            .chain(&mut errors)
            .filter(|sink| untidy.contains(&sink.path))
        {
            sink.rewrite(job.readers, |line, json| {
                job.retries(line, &job.judge(line, json))
            })?;
        }
        Ok(Self {
            results,
            errors,
            earlier,
            progress,
            pace: Pace::start(),
            first_error: None,
        })
    }

    /// How many earlier results could not be checked against their requests.
    pub fn unchecked(&self) -> u64 {
        self.earlier.untied()
    }

    /// Refuses a model whose files are no longer those that gave its earlier answers.
    pub fn check_weights(&mut self, now: &Origin) -> Result<()> {
        self.earlier.check_weights(now, &self.results.path)
    }

    /// Whether that takes the digest of its files, and not only their stamp.
    pub fn needs_digest(&self, now: &Origin) -> bool {
        self.earlier.needs_digest(now)
    }

    pub fn has_answers_from(&self, model: &str) -> bool {
        self.earlier.has_answers_from(model)
    }

    pub(super) fn add(
        &mut self,
        custom_id: &str,
        model: &BatchModel,
        answer: &Answer,
        verdict: &RowVerdict,
    ) -> Result<()> {
        let repaired = openai::without_lone_surrogates(&answer.body);
        let text = String::from_utf8_lossy(repaired.as_ref().unwrap_or(&answer.body));
        // Outside its strings, JSON may hold newlines, and a line may not.
        let body = RawValue::from_string(text.replace(['\n', '\r'], " ")).ok();
        let succeeded = answer.status.is_success()
            && body.is_some()
            && !matches!(verdict, RowVerdict::Failed(_));
        let mut error = Value::Null;
        if succeeded {
            self.check_weights(&answer.origin)?;
        } else if let RowVerdict::Failed(fault) = verdict {
            error = json!({ "code": INVALID_ANSWER, "message": fault });
        } else {
            let told = serde_json::from_str::<Value>(&text).unwrap_or_default();
            error = json!({ "code": answer.status.as_str(), "message": told["error"]["message"].as_str().unwrap_or(&text) });
        }
        if self.first_error.is_none() {
            self.first_error = error["message"].as_str().map(String::from);
        }
        let id = crate::os::random_hex(12)?;
        let body = body.as_deref().unwrap_or(RawValue::NULL);
        let response = ResultResponse {
            status_code: answer.status.as_u16(),
            request_id: &id,
            body,
        };
        let line = ResultLine {
            id: format!("batch_req_{id}"),
            custom_id,
            response,
            error,
            llmjob: &answer.origin,
        };
        let line = serde_json::to_vec(&line).context("cannot encode a result")?;
        let Progress {
            counts,
            missing,
            spent,
            ..
        } = &mut self.progress;
        if succeeded {
            self.results.append(line)?;
            counts.completed += 1;
            counts.cut += u64::from(*verdict == RowVerdict::Cut);
        } else {
            self.errors
                .as_mut()
                .unwrap_or(&mut self.results)
                .append(line)?;
            counts.failed += 1;
        }
        if let Some(missing) = missing.get_mut(&model.base) {
            *missing = missing.saturating_sub(1);
        }
        spent.add(answer.origin.time.unwrap_or_default());
        Ok(())
    }

    /// Lets another take over the same files.
    pub fn unlock(&self) {
        for sink in self.sinks() {
            sink.file.unlock().ok();
        }
    }

    fn sinks(&self) -> impl Iterator<Item = &Sink> {
        [&self.results].into_iter().chain(&self.errors)
    }

    /// Fails if another program has replaced, changed or removed a file, so that results would go astray.
    pub(super) fn check_undisturbed(&self) -> Result<()> {
        match self.sinks().find(|sink| !sink.is_undisturbed()) {
            Some(sink) => Err(disturbed(&sink.path)),
            None => Ok(()),
        }
    }

    /// Makes sure that the files at their paths hold every result that has been counted, on the disk.
    pub fn finish(&self) -> Result<()> {
        self.check_undisturbed()?;
        let mut found = 0;
        for sink in self.sinks() {
            sink.file
                .sync_data()
                .context(format!("cannot write {}", sink.path.display()))
                .hint(files::SPACE_HINT)?;
            read_results(&sink.path, |_, _| {
                found += 1;
                Ok(())
            })?;
        }
        if found == self.progress.counts.done() + self.progress.former {
            Ok(())
        } else {
            Err(disturbed(&self.results.path))
        }
    }
}

fn disturbed(path: &Path) -> Error {
    Error::new(format!(
        "another program has changed {} while results were being added",
        path.display()
    ))
    .with_hint(
        "close it there, and run the same command again: it resumes from what the file holds",
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use http::StatusCode;

    use super::*;
    use crate::batch::input;
    use crate::batch::survey::Survey;
    use crate::batch::watch::{InputWatch, Stamp};
    use crate::os::readers::Readers;

    const WHOLE: RowVerdict = RowVerdict::Whole { tokens: 0 };

    /// A job of the lines `a` and `b`, of which the first has been answered and the second has failed.
    fn finished(folder: &Path) -> (BatchJob, String) {
        let model = BatchModel {
            adapters: Vec::new(),
            name: "m".into(),
            base: "m".into(),
            source: "m.gguf".into(),
        };
        let path = folder.join("in");
        fs::write(
            &path,
            r#"{"custom_id":"a","prompt":"x"} {"custom_id":"b","prompt":"y"}"#,
        )
        .unwrap();
        let input = input::BatchInput::lines(&path);
        let job = BatchJob {
            name: "out".into(),
            survey: Survey::of(&input, std::slice::from_ref(&model), None, |_| Ok(()))
                .unwrap()
                .into(),
            watch: InputWatch::start(vec![Stamp::of(&path)]).unwrap().into(),
            readers: Readers::of([path.as_path()]),
            input,
            results: folder.join("out"),
            errors: None,
            models: vec![model.clone()],
            retry_failed: false,
        };
        let mut output = BatchOutput::resume(&job).unwrap();
        for (item, status) in input::Items::open(&job.input)
            .unwrap()
            .zip([StatusCode::OK, StatusCode::BAD_REQUEST])
        {
            let mut answer = Answer::new(status, &Default::default(), "{\n}".into());
            let item = item.unwrap();
            answer.tie_to(&item, &model);
            output
                .add(&item.custom_id, &model, &answer, &WHOLE)
                .unwrap();
        }
        let text = fs::read_to_string(&job.results).unwrap();
        (job, text)
    }

    fn resume(job: &BatchJob, text: &str) -> Result<(u64, String)> {
        fs::write(&job.results, text).unwrap();
        let done = BatchOutput::resume(job)?.progress.counts.done();
        Ok((done, fs::read_to_string(&job.results).unwrap()))
    }

    #[test]
    fn a_file_cut_anywhere_resumes_with_only_its_whole_results() {
        let folder = tempfile::tempdir().unwrap();
        let (job, whole) = finished(folder.path());
        for cut in 0..whole.len() {
            let kept = &whole[..whole[..=cut].rfind('\n').map_or(0, |at| at + 1)];
            let after = ["", "\n", "\0\0"][if whole[cut..].starts_with('\n') {
                0
            } else {
                cut % 3
            }];
            let expected = (kept.lines().count() as u64, kept.into());
            assert_eq!(
                resume(&job, &format!("{}{after}", &whole[..cut])),
                Ok(expected),
                "{cut}"
            );
        }
    }

    #[test]
    fn a_file_that_was_saved_again_keeps_each_result_on_a_line_of_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let (job, whole) = finished(folder.path());
        let parse = |text: &str| {
            text.lines()
                .map(|line| serde_json::from_str(line).unwrap())
                .collect::<Vec<Value>>()
        };
        let indented: String = parse(&whole)
            .iter()
            .map(|line| format!("{line:#}\n"))
            .collect();
        let spaced = whole.replace("\":", "\": ").trim_end().to_owned();
        for saved in [
            indented,
            spaced,
            format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n")),
            whole.replace('\n', ""),
        ] {
            let (done, text) = resume(&job, &saved).unwrap();
            assert!(
                done == 2 && text.ends_with("}\n") && parse(&text) == parse(&whole),
                "{text}"
            );
        }
    }

    #[test]
    fn a_file_that_is_not_ours_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (job, whole) = finished(folder.path());
        let torn_in_the_middle = format!("{}\n{whole}", &whole[..whole.find("\"error\"").unwrap()]);
        for text in [
            "notes",
            "{\"prompt\":\"x\"}\n",
            "{\"id\":\"batch_req_1\"}",
            &torn_in_the_middle,
            &whole.repeat(2),
        ] {
            assert!(resume(&job, text).is_err(), "{text}");
            assert_eq!(fs::read_to_string(&job.results).unwrap(), text);
        }
    }

    #[test]
    fn earlier_results_withstand_damage() {
        let folder = tempfile::tempdir().unwrap();
        let (job, whole) = finished(folder.path());
        crate::testing::withstands_damage(&[&whole], |text| {
            fs::write(&job.results, text).unwrap();
            let mut earlier = Earlier::default();
            read_results(&job.results, |line, _| {
                earlier.record(line, false, &WHOLE, &job.results)
            })
        });
    }
}
