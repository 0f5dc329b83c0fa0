"""A pandas or Polars frame as the command's input, and its answers as new columns."""

import datetime
import importlib
import itertools
import json
import math
import numbers
from collections import Counter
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
    if twice := next((name for name, count in Counter(names).items() if count > 1), None):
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
    positions = _input_rows(about, columns)
    if _is_polars(frame):
        return frame[positions].with_columns(_polars_column(name, values) for name, values in columns.items())
    frame = frame.iloc[positions].copy()
    for name, values in columns.items():
        frame[name] = _pandas_column(values)
    if about["scores"]:
        frame.attrs["scores"] = about["scores"]
    return frame


def _input_rows(about: Any, columns: Mapping[str, list[object]]) -> list[int]:
    """For each row of the output, the position of the frame's row that it answers."""
    parts = columns.get(about["part_column"]) or [1] * (about["rows"] * about["copies"])
    return [(copy - 1) // about["copies"] for copy in itertools.accumulate(int(part == 1) for part in parts)]


def _has_long_integer(value: object) -> bool:
    """Whether it holds one that a float would round."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_has_long_integer, value))
    return isinstance(value, int) and abs(value) > 2**53


def _fit_int64(values: list[object]) -> bool:
    return all(value is None or (type(value) is int and -(2**63) <= value < 2**63) for value in values)


def _polars_column(name: str, values: list[object]) -> Any:
    polars = importlib.import_module("polars")
    would_round = _has_long_integer(values) and not _fit_int64(values)
    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    return polars.Series(name, values, dtype=polars.Object if would_round or len(kinds) > 1 else None, strict=False)


def _pandas_column(values: list[object]) -> Any:
    """Left to itself, pandas makes floats of integers that have a missing value or a fraction among them."""
    if not _has_long_integer(values):
        return values
    pandas = importlib.import_module("pandas")
    return pandas.array(values, dtype="Int64" if _fit_int64(values) else object)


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
