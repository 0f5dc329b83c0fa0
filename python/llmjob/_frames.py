"""A pandas or Polars frame as the command's input, and its answers as new columns."""

import datetime
import importlib
import json
import math
import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llmjob._command import UsageError


def save(frame: Any, path: Path) -> None:
    """Writes JSON lines. The frames' own writers respell numbers and dates, and fail on columns that no prompt uses."""
    if _is_polars(frame):
        columns = [(column.name, _polars_values(column)) for column in frame]
    elif hasattr(frame, "columns") and hasattr(frame, "index"):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        named = [(name, frame.index.get_level_values(name)) for name in levels] + list(frame.items())
        columns = [(str(name), _pandas_values(column)) for name, column in named]
    else:
        raise UsageError(f"a {type(frame).__name__} is no table", "give a file's path, or a pandas or Polars DataFrame")
    names = [name for name, _ in columns]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"the frame has two columns called {twice}", "rename one of them")
    if len(frame) == 0:
        raise UsageError("the frame has no rows", "check the step that made it")
    # Half of a surrogate pair is written as JSON's escape for it.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in zip(*(values for _, values in columns), strict=True):
            print(json.dumps(dict(zip(names, map(_as_json, row), strict=True)), ensure_ascii=False), file=file)


def with_answers(frame: Any, answers: Path) -> Any:
    """Only the new columns are read back, so the frame keeps its own types and its index."""
    about = json.loads(Path(f"{answers}.about.json").read_bytes())
    columns: dict[str, list[object]] = {name: [] for name in about["columns"]}
    with answers.open("rb") as lines:
        for row in map(json.loads, lines):
            for name, values in columns.items():
                values.append(row[name])
    frame = frame.head(about["rows"])
    if _is_polars(frame):
        series = importlib.import_module("polars").Series
        return frame.with_columns(series(name, values, strict=False) for name, values in columns.items())
    frame = frame.copy()
    for name, values in columns.items():
        frame[name] = values
    return frame


def _is_polars(frame: Any) -> bool:
    return hasattr(frame, "write_ndjson")


def _polars_values(column: Any) -> Iterable[object]:
    values: list[object] = (column.cast(str).cast(float) if str(column.dtype) == "Float32" else column).to_list()
    return values


def _pandas_values(column: Any) -> Iterable[object]:
    return (None if is_missing else value for value, is_missing in zip(column.array, column.isna(), strict=True))


def _as_json(value: Any) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
        if math.isfinite(value):
            return float(str(value))  # By way of its text, a 32-bit number gains no digits.
        return None if math.isnan(value) else str(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")  # pandas holds a date as its midnight.
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return {str(key): _as_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(one) for one in value]
    return _as_json(value.tolist()) if hasattr(value, "tolist") else str(value)
