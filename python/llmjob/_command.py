"""Running the command: its arguments, what it says and asks, and its end."""

import getpass
import json
import keyword
import os
import queue
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any
from urllib.parse import quote

# A line of the command's stderr, as src/cli/driven.rs writes it.
Message = dict[str, Any]


class Error(Exception):
    """Something failed. `hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class UsageError(Error):
    """An option or an input is wrong."""


class UnknownKeyword(UsageError, TypeError):
    """A keyword is none of the command's options."""


def _unknown_keyword(message: Message) -> UnknownKeyword:
    def spelt(flag: str) -> str:
        name = flag.removeprefix("--").replace("-", "_")
        return f"{name}_" if keyword.iskeyword(name) else name

    suggestion = message["suggestion"]
    hint = f"did you mean {spelt(suggestion)!r}?" if suggestion else "`llmjob COMMAND --help` lists the options"
    return UnknownKeyword(f"unexpected keyword argument {spelt(message['option'])!r} ({message['option']})", hint)


def executable() -> str:
    """The one that was installed with this package, or else the one on PATH."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("llmjob") or []:
            if file.name == "llmjob":
                return os.path.abspath(str(file.locate()))
    if found := shutil.which("llmjob"):
        return found
    raise Error("the llmjob command is not installed", "install this package with pip")


def flags(options: Mapping[str, object]) -> list[str]:
    """A list repeats its flag, a dict gives KEY=VALUE, and None leaves the option out."""
    words = []
    for name, value in options.items():
        flag = "--" + name.rstrip("_").replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is False:
            words.append(f"{flag}=false")
        elif isinstance(value, Mapping):
            words += [f"{flag}={key}={one}" for key, one in value.items()]
        elif isinstance(value, list | tuple):
            words += [f"{flag}={one}" for one in value]
        elif value is not None:
            words.append(f"{flag}={value}")
    return words


class Command:
    """One run of the command, which terminates itself if this interpreter ends."""

    def __init__(self, *words: str) -> None:
        self.process = subprocess.Popen(
            [executable(), f"--driven-by={os.getpid()}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            # An interrupt of a later cell or statement is not meant for it.
            start_new_session=True,
        )
        self.output = ""
        self._messages: queue.Queue[Message | None] = queue.Queue()
        self._error: Message = {}
        self._is_done = False
        self._other_lines = ""
        self._progress_width = 0
        self._background: threading.Thread | None = None
        self._send(" ".join(quote(os.fsencode(word)) for word in ("llmjob", *words)))
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self.process.stdout and self.process.stderr
        stdout = self.process.stdout

        def read_output() -> None:
            self.output = stdout.read()

        reader = threading.Thread(target=read_output, daemon=True)
        reader.start()
        with self.process:
            for line in self.process.stderr:
                if line.startswith('{"kind":'):
                    self._messages.put(json.loads(line))
                else:
                    self._other_lines += line
            reader.join()
        self._messages.put(None)

    def attend(self, until: Callable[[Message], bool] = lambda _: False) -> bool:
        """Shows its progress and asks its questions. Returns whether it is still running, and raises if it failed."""
        try:
            if self._follow(until, can_ask=True):
                return True
        except BaseException:
            self.stop()
            raise
        self.check()
        return False

    def carry_on(self) -> None:
        """Leaves it running. Only the main thread can ask a question, so none is answered from now on."""
        self._background = threading.Thread(target=self._follow, args=(lambda _: False, False), daemon=True)
        self._background.start()

    def stop(self) -> None:
        """Returns once it has released what it holds."""
        self.process.terminate()
        if self._background:
            self._background.join()
        else:
            self._follow(lambda _: False, can_ask=False)

    def check(self) -> None:
        """Goes by what it has said: where SIGCHLD is ignored, every exit status reads as 0."""
        if self._is_done:
            return
        if self._error.get("kind") == "unknown_option":
            raise _unknown_keyword(self._error)
        if self._error:
            kind = UsageError if self._error["is_usage"] else Error
            raise kind(self._error["text"], self._error["hint"])
        said = self._other_lines.strip()
        if said.startswith("error: "):
            raise UsageError(said.removeprefix("error: "), "`llmjob --help` lists the options")
        raise Error(said or "the llmjob command was killed", "`llmjob ls --all` shows what it has left")

    def _follow(self, until: Callable[[Message], bool], can_ask: bool) -> bool:
        while message := self._messages.get():
            if message["kind"] in ("error", "unknown_option"):
                self._error = message
            elif message["kind"] == "done":
                self._is_done = True
            elif message["kind"] == "question":
                self._send(json.dumps(_ask(message) if can_ask else None))
            else:
                self._show(message)
            if until(message):
                return True
        self._messages.put(None)
        return False

    def _send(self, line: str) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):
            print(line, file=self.process.stdin, flush=True)

    def _show(self, message: Message) -> None:
        line = f"{message.get('label', ''):10} {message['text']}"
        if self._progress_width:
            line = "\r" + line.ljust(self._progress_width)
        is_progress = message["kind"] == "progress"
        self._progress_width = len(line.strip("\r")) if is_progress else 0
        with suppress(OSError, ValueError):
            print(line, end="" if is_progress else "\n", file=sys.stderr, flush=True)


def _ask(question: Message) -> str | None:
    """A notebook shows both kinds of prompt in the cell."""
    try:
        return getpass.getpass(question["text"]) if question["is_secret"] else input(question["text"])
    except (EOFError, NotImplementedError):
        return None


def run(*words: str) -> str:
    """Runs the command to its end, and returns its stdout."""
    command = Command(*words)
    command.attend()
    return command.output
