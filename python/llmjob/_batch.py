"""Batches of files and of data frames."""

import importlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from llmjob._command import UsageError, flags, run

Frame = TypeVar("Frame")
File = str | os.PathLike[str]
Schema = File | Mapping[str, object]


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
    """
    with tempfile.TemporaryDirectory(prefix="llmjob-") as folder:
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
            run(*words, f"--output={os.fspath(output)}", "--", os.fspath(source), *models)
            return Path(output)

        if options.get("unattended"):
            raise UsageError("an unattended batch needs files", "save the frame as Parquet, and give its path")
        rows, answers = Path(folder, "frame.jsonl"), Path(output or Path(folder, "answers.jsonl"))
        if answers.suffix != ".jsonl":
            raise UsageError("a frame's answers are kept as JSON lines", "name an output that ends in .jsonl")
        _save(source, rows)
        run(*words, f"--output={answers}", "--", str(rows), *models)
        return _with_answers(source, answers)


# No profile sets these, so the command has no way to write that they are off.
_SWITCHES = {"unattended", "retry_failed", "no_quotes", "rename_duplicates", "allow_formulas"}


def _save(frame: Any, path: Path) -> None:
    if hasattr(frame, "write_ndjson"):
        frame.write_ndjson(path)
    elif hasattr(frame, "to_json") and hasattr(frame, "columns"):
        frame.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15, default_handler=str)
    else:
        raise UsageError(f"a {type(frame).__name__} is no table", "give a file's path, or a pandas or Polars DataFrame")


def _with_answers(frame: Any, answers: Path) -> Any:
    """Only the new columns are read back, so the frame keeps its own types and its index."""
    about = json.loads(Path(f"{answers}.about.json").read_bytes())
    columns: dict[str, list[object]] = {name: [] for name in about["columns"]}
    with answers.open("rb") as lines:
        for row in map(json.loads, lines):
            for name, values in columns.items():
                values.append(row[name])
    frame = frame.head(about["rows"])
    if hasattr(frame, "with_columns"):
        series = importlib.import_module("polars").Series
        return frame.with_columns(series(name, values, strict=False) for name, values in columns.items())
    return frame.assign(**columns)
