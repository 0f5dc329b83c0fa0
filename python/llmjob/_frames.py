"""A table in memory as the command's input, and its answers as new columns."""

import base64
import datetime
import importlib
import io
import itertools
import json
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmjob._command import UsageError

# The column that a list of pictures or paths makes.
FILE = "file"
BYTES = bytes | bytearray | memoryview


def save(frame: Any, path: Path) -> list[str]:
    """Writes JSON lines, and returns the columns' names.

    The frames' own writers respell numbers and dates, and fail on columns that no prompt uses.
    """
    columns = _columns(_as_table(frame))
    names = [name for name, _ in columns]
    if twice := next((name for name, count in Counter(names).items() if count > 1), None):
        raise UsageError(f"the frame has two columns called {twice}", "rename one of them")
    if len(frame) == 0:
        raise UsageError("the frame has no rows", "check the step that made it")
    # Half of a surrogate pair is written as JSON's escape for it.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in zip(*(values for _, values in columns), strict=True):
            print(json.dumps(dict(zip(names, map(_as_json, row), strict=True)), ensure_ascii=False), file=file)
    return names


def _as_table(source: Any) -> Any:
    """Gives a list or a Series a column to be in."""
    if isinstance(source, list | tuple):
        return [one if isinstance(one, Mapping) else {_column_for(one): one} for one in source]
    if hasattr(source, "to_frame") and not hasattr(source, "columns"):
        return source.to_frame(source.name or "text")
    return source


def _column_for(value: object) -> str:
    if isinstance(value, list):
        return "messages"
    return FILE if isinstance(value, BYTES | io.BytesIO | os.PathLike) or _is_picture(value) else "text"


def _columns(table: Any) -> list[tuple[str, Iterable[object]]]:
    if isinstance(table, list):
        names = dict.fromkeys(name for row in table for name in row)
        return [(str(name), [row.get(name) for row in table]) for name in names]
    if _is_data_set(table):
        if table.format["type"] == "custom":
            raise UsageError("the data set has a transform, which is not in its rows", "apply it with map()")
        return _columns(table.with_format("arrow")[:])
    if _is_arrow(table):
        return [(name, _arrow_values(column)) for name, column in zip(table.column_names, table.columns, strict=True)]
    if _is_polars(table):
        return [(column.name, _polars_values(column)) for column in table]
    if hasattr(table, "columns") and hasattr(table, "index"):
        levels = [name for name in table.index.names if name is not None and name not in table.columns]
        named = [(name, table.index.get_level_values(name)) for name in levels] + list(table.items())
        return [(str(name), _pandas_values(column)) for name, column in named]
    hint = "give a path, a list, a pandas or Polars DataFrame, an Arrow table, or one split of a data set"
    raise UsageError(f"a {type(table).__name__} is no table", hint)


def with_answers(frame: Any, answers: Path) -> Any:
    """Only the new columns are read back, so the frame keeps its own types and its index."""
    about = json.loads(Path(f"{answers}.about.json").read_bytes())
    columns: dict[str, list[object]] = {name: [] for name in about["columns"]}
    with answers.open("rb") as lines:
        for row in map(json.loads, lines):
            for name, values in columns.items():
                values.append(row[name])
    positions = _input_rows(about, columns)
    frame = _as_table(frame)
    if isinstance(frame, list):
        return [{**frame[at], **{name: values[row] for name, values in columns.items()}} for row, at in enumerate(positions)]
    if _is_data_set(frame) or _is_arrow(frame):
        frame = frame.take(positions) if _is_arrow(frame) else frame.select(positions)
        for name, values in columns.items():
            column = _arrow_column(values)
            frame = frame.append_column(name, column) if _is_arrow(frame) else frame.add_column(name, column)
        return frame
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


def _arrow_column(values: list[object]) -> Any:
    """Values that share no type become their JSON."""
    pyarrow = importlib.import_module("pyarrow")
    with suppress(pyarrow.ArrowException, OverflowError):
        return pyarrow.array(values)
    return pyarrow.array([None if value is None else json.dumps(value, ensure_ascii=False) for value in values])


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


def _is_arrow(table: Any) -> bool:
    return hasattr(table, "append_column")


def _is_data_set(table: Any) -> bool:
    return hasattr(table, "with_format") and hasattr(table, "add_column")


def _is_picture(value: object) -> bool:
    return hasattr(value, "getexif")


def _arrow_values(column: Any) -> Iterable[object]:
    for chunk in getattr(column, "chunks", [column]):
        yield from (chunk.cast("string").cast("float64") if chunk.type == "float32" else chunk).to_pylist()


def _polars_values(column: Any) -> Iterable[object]:
    values: list[object] = (column.cast(str).cast(float) if str(column.dtype) == "Float32" else column).to_list()
    return values


def _pandas_values(column: Any) -> Iterable[object]:
    return (None if is_missing else value for value, is_missing in zip(column.array, column.isna(), strict=True))


def _as_png(picture: Any) -> bytes:
    picture = importlib.import_module("PIL.ImageOps").exif_transpose(picture)
    if picture.mode in ("I", "F"):
        raise UsageError(f"a picture of mode {picture.mode} does not say which value is white", "scale it to mode L")
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").convert("I;16")
    fits = picture.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
    file = io.BytesIO()
    (picture if fits else picture.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _text_or_url(contents: bytes) -> str:
    """What is not text becomes a URL of its own bytes, which the command attaches, and keeps out of prompts."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in contents:
            return contents.decode()
    return f"data:;base64,{base64.b64encode(contents).decode()}"


def _as_json(value: Any) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    # NumPy would give nanoseconds as a bare number.
    if str(getattr(value, "dtype", "")) in ("datetime64[ns]", "timedelta64[ns]"):
        return _as_json(value.astype(str(value.dtype).replace("ns", "us")).tolist())
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
        if math.isfinite(value):
            return float(str(value))  # By way of its text, a 32-bit number gains no digits.
        return None if math.isnan(value) else str(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")  # pandas holds a date as its midnight.
    if isinstance(value, BYTES | io.BytesIO):
        return _text_or_url(value.getvalue() if isinstance(value, io.BytesIO) else bytes(value))
    if _is_picture(value):
        return _text_or_url(_as_png(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(one) for one in value]
    return _as_json(value.tolist()) if hasattr(value, "tolist") else str(value)
