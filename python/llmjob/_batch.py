"""Batches of files and of data frames."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, overload, runtime_checkable

from llmjob import _frames, _resume
from llmjob._command import Error, UsageError, flags, run


@runtime_checkable
class PydanticModel(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


Frame = TypeVar("Frame")
File = str | os.PathLike[str]
Schema = File | Mapping[str, object] | type[PydanticModel]


@overload
def batch(
    source: File, output: File, *, model: File | None = None, schema: Schema | None = None, **options: object
) -> Path: ...
@overload
def batch(
    source: Frame,
    output: File | None = None,
    *,
    model: File | None = None,
    schema: Schema | None = None,
    **options: object,
) -> Frame: ...
def batch(
    source: Any,
    output: File | None = None,
    *,
    model: File | None = None,
    schema: Schema | None = None,
    **options: object,
) -> Any:
    """Gets an answer for each row or line of a file, as `llmjob batch` does, and returns the output's path.

    For a pandas or Polars frame it returns a copy with the new columns. An interrupted call resumes when it is made
    again. With `unattended`, the first call only sends the file, and the next fetches the output. With `dry_run`, it
    returns the first request.
    """
    with tempfile.TemporaryDirectory(prefix="llmjob-") as folder:
        if isinstance(schema, type) and issubclass(schema, PydanticModel):
            schema = schema.model_json_schema()
        if isinstance(schema, Mapping):
            Path(folder, "schema.json").write_text(json.dumps(schema))
            schema = Path(folder, "schema.json")
        # With an endpoint, the model is one of its own.
        has_endpoint = options.get("endpoint") is not None
        models = [] if has_endpoint or model is None else [os.fspath(model)]
        given = {name: value for name, value in options.items() if value is not False or name not in _SWITCHES}
        words = ["batch", *flags({**given, "schema": schema, "model": model if has_endpoint else None})]

        if isinstance(source, str | os.PathLike):
            if output is None:
                raise UsageError("a file's batch needs an output", "give its path as the second argument")
            output = Path(output).expanduser()
            printed = run(*words, f"--output={output}", "--", str(Path(source).expanduser()), *models)
            return json.loads(printed) if options.get("dry_run") else output

        if options.get("unattended"):
            raise UsageError("an unattended batch needs files", "save the frame as Parquet, and give its path")
        if output is not None and Path(output).suffix != ".jsonl":
            raise UsageError("a frame's answers are kept as JSON lines", "name an output that ends in .jsonl")
        rows = Path(folder, "frame.jsonl")
        _frames.save(source, rows)

        def ask(answers: Path, *more: str) -> str:
            try:
                return run(*words, *more, f"--output={answers}", "--", str(rows), *models)
            except Error as error:
                raise type(error)(error.message.replace(str(rows), "the frame"), error.hint) from None

        if options.get("dry_run"):
            return json.loads(ask(Path(folder, "answers.jsonl")))
        if output is not None:
            ask(Path(output).expanduser())
            return _frames.with_answers(source, Path(output).expanduser())

        first_request = ask(Path(folder, "answers.jsonl"), "--dry-run")
        with _resume.answers_for(rows, [first_request, *models, str(options.get("endpoint"))]) as answers:
            ask(answers, *([] if options.get("retry_failed") else ["--retry-failed"]))
            return _frames.with_answers(source, answers)


# No profile sets these, so the command has no way to write that they are off.
_SWITCHES = {"unattended", "retry_failed", "dry_run", "no_quotes", "rename_duplicates", "allow_formulas"}
