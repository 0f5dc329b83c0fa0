"""Schemas and studies that are given as Python values, as the files that the command reads."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from llmjob._command import UsageError


@runtime_checkable
class PydanticModel(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


File = str | os.PathLike[str]
Schema = File | Mapping[str, object] | type[PydanticModel]

# A table needs one of these.
KINDS = {"prompt", "prompt_file", "embed", "messages", "questions", "transcribe"}
# Those that decide what a row is asked.
OPTIONS = {
    *KINDS,
    *("system", "schema", "labels", "model", "dimensions", "attach", "paths_from", "language"),
    *("temperature", "top_p", "top_k", "max_tokens", "seed", "stop", "reasoning_effort"),
}


def schema_file(schema: Schema | None, path: Path) -> File | None:
    """Writes it to `path`, unless it is a file already."""
    if isinstance(schema, type):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        return schema
    path.write_text(json.dumps(schema))
    return path


def study_file(questions: Mapping[str, Any], folder: Path) -> Path:
    """Writes TOML, whose texts, numbers and lists are spelt as in JSON."""
    lines = []
    for number, (name, question) in enumerate(questions.items()):
        if not isinstance(question, Mapping):
            raise UsageError(f"the question {name} is no dict", "give it as {'prompt': ..., 'labels': [...]}")
        lines.append(f"[{_spelt(name)}]")
        for key, value in question.items():
            if key == "schema":
                value = schema_file(value, folder / f"schema-{number}.json")
            if key in ("schema", "prompt_file") and value is not None:
                value = os.path.relpath(value, folder)
            if value is not None:
                lines.append(f"{_spelt(key)} = {_spelt(value)}")
    (folder / "study.toml").write_text("\n".join(lines), encoding="utf-8")
    return folder / "study.toml"


def beyond_first_request(options: Mapping[str, Any]) -> list[str]:
    """What else tells one study of a frame from another."""
    words = [f"{name}={options[name]}" for name in ("samples", "too_long") if options.get(name) is not None]
    if study := options.get("questions"):
        words.append(Path(study).read_bytes().hex())
    return words


def _spelt(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
