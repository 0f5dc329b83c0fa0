"""Batches of files and of data frames."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, overload, runtime_checkable

from llmjob import _frames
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

    For a pandas or Polars frame it returns a copy with the new columns. Name a `.jsonl` output as well, and an
    interrupted run resumes. With `unattended`, the first call only sends the file, and the next fetches the output.
    With `dry_run`, it returns the first request.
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
        rows, answers = Path(folder, "frame.jsonl"), Path(output or Path(folder, "answers.jsonl")).expanduser()
        if answers.suffix != ".jsonl":
            raise UsageError("a frame's answers are kept as JSON lines", "name an output that ends in .jsonl")
        _frames.save(source, rows)
        try:
            printed = run(*words, f"--output={answers}", "--", str(rows), *models)
        except Error as error:
            hint = error.hint if folder not in error.hint else "name a .jsonl output too, and each row's result is kept"
            raise type(error)(error.message.replace(str(rows), "the frame"), hint) from None
        return json.loads(printed) if options.get("dry_run") else _frames.with_answers(source, answers)


# No profile sets these, so the command has no way to write that they are off.
_SWITCHES = {"unattended", "retry_failed", "dry_run", "no_quotes", "rename_duplicates", "allow_formulas"}
