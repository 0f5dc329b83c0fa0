"""Where a frame's answers are kept until its batch is complete, so that an interrupted call can resume."""

import fcntl
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from llmjob._command import Error


@contextmanager
def answers_for(rows: Path, question: Sequence[str]) -> Iterator[Path]:
    """The output for these rows and this question. It is removed after a success, or if it holds no answer."""
    digest = hashlib.sha256("\0".join(question).encode(errors="backslashreplace"))
    with rows.open("rb") as lines:
        for line in lines:
            digest.update(line)
    with _locked_folder(digest.hexdigest()[:32]) as folder:
        try:
            yield folder / "answers.jsonl"
        except BaseException as error:
            if not _has_answers(folder / "answers.jsonl.results.jsonl"):
                shutil.rmtree(folder)
                if isinstance(error, Error) and str(folder) in error.hint:
                    error.hint = "name a .jsonl output too, and each row's result is kept"
            raise
        shutil.rmtree(folder)


def _has_answers(results: Path) -> bool:
    with suppress(FileNotFoundError), results.open("rb") as lines:
        return any(b'"error":null' in line for line in lines)
    return False


@contextmanager
def _locked_folder(name: str) -> Iterator[Path]:
    """Equal calls at the same time are separate samples, so each gets a folder of its own."""
    for number in itertools.count():
        folder = _state_folder() / "frames" / f"{name}-{number}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if _try_lock(descriptor):
                yield folder
                return
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks.
    return True


def _state_folder() -> Path:
    if home := os.environ.get("LLMJOB_HOME"):
        return Path(home).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "llmjob")
