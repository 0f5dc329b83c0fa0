"""Batches of files and of data frames."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

from llmjob import _frames, _questions, _resume
from llmjob._command import Error, UsageError, flags, run
from llmjob._questions import File, Schema

Frame = TypeVar("Frame")
Models = File | Sequence[File]


@overload
def batch(
    source: File, output: File, *, model: Models | None = None, schema: Schema | None = None, **options: object
) -> Path: ...
@overload
def batch(
    source: Frame,
    output: File | None = None,
    *,
    model: Models | None = None,
    schema: Schema | None = None,
    **options: object,
) -> Frame: ...
def batch(
    source: Any,
    output: File | None = None,
    *,
    model: Models | None = None,
    schema: Schema | None = None,
    **options: object,
) -> Any:
    """Gets an answer for each row or line of a file, as `llmjob batch` does, and returns the output's path.

    For a frame, a Series, an Arrow table, a Hugging Face data set or a list, it returns a copy with the new columns, and
    with a row for each model, sample and part.
    An interrupted call resumes when it is made again.
    With `unattended`, the first call only sends the file, and the next fetches the output. With `dry_run`, it
    returns the first request.
    """
    with tempfile.TemporaryDirectory(prefix="llmjob-") as folder:
        given = {name: value for name, value in options.items() if value is not False or name not in _SWITCHES}
        given["schema"] = _questions.schema_file(schema, Path(folder, "schema.json"))
        if isinstance(questions := options.get("questions"), Mapping):
            given["questions"] = _questions.study_file(questions, Path(folder))
        named = [] if model is None else [model] if isinstance(model, str | os.PathLike) else model
        models = [os.fspath(one) for one in named]
        # With an endpoint, the model is one of its own.
        if options.get("endpoint") is not None:
            given["model"], models = models, []

        if isinstance(source, str | os.PathLike):
            if output is None:
                raise UsageError("a file's batch needs an output", "give its path as the second argument")
            output = Path(output).expanduser()
            printed = run("batch", *flags(given), f"--output={output}", "--", str(Path(source).expanduser()), *models)
            return json.loads(printed) if options.get("dry_run") else output

        if options.get("unattended"):
            raise UsageError("an unattended batch needs files", "save the frame as Parquet, and give its path")
        if output is not None and Path(output).suffix != ".jsonl":
            raise UsageError("a frame's answers are kept as JSON lines", "name an output that ends in .jsonl")
        rows = Path(folder, "frame.jsonl")
        given = _with_usual_columns({"paths_from": ".", **given}, _frames.save(source, rows))
        words = ["batch", *flags(given)]

        def ask(answers: Path, *more: str, words: Sequence[str] = words, models: Sequence[str] = models) -> str:
            try:
                return run(*words, *more, f"--output={answers}", "--", str(rows), *models)
            except Error as error:
                raise type(error)(error.message.replace(str(rows), "the frame"), error.hint) from None

        if options.get("dry_run"):
            return json.loads(ask(Path(folder, "answers.jsonl")))
        if output is not None:
            ask(Path(output).expanduser())
            return _frames.with_answers(source, Path(output).expanduser())

        # Without models and their options, a dry run looks at nothing but the rows.
        asking = flags({name: value for name, value in given.items() if name in _questions.OPTIONS})
        first_request = ask(Path(folder, "answers.jsonl"), "--dry-run", words=["batch", *asking], models=[])
        question = [first_request, *models, str(options.get("endpoint")), *_questions.beyond_first_request(given)]
        with _resume.answers_for(rows, question) as answers:
            ask(answers, *([] if options.get("retry_failed") else ["--retry-failed"]))
            return _frames.with_answers(source, answers)


def _with_usual_columns(given: dict[str, object], columns: Sequence[str]) -> dict[str, object]:
    if list(columns) == [_frames.FILE] and given.get("questions") is None:
        given = {"attach": _frames.FILE, **given}
    if any(given.get(name) is not None for name in _questions.KINDS):
        return given
    if "messages" not in columns:
        raise UsageError("the rows need a question", "give prompt='... {column}', or embed='column'")
    return {**given, "messages": "messages"}


# No profile sets these, so the command has no way to write that they are off.
_SWITCHES = {"unattended", "retry_failed", "dry_run", "no_quotes", "rename_duplicates", "allow_formulas", "transcribe"}
