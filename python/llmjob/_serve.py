"""Starting an endpoint."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from llmjob import _holds
from llmjob._command import Command, Error, flags
from llmjob._endpoint import Endpoint, ls

Model = str | os.PathLike[str]


def serve(*models: Model, detach: bool = False, **options: object) -> Endpoint:
    """Serves models on any free port, and returns once they are ready.

    The GPUs are released at the end of a `with` block, by `stop`, or when the interpreter ends in any way. Calls that ask
    for the same endpoint share it, until the last has left. With `detach` or `unattended`, only `stop` and the endpoint's
    own time release them.
    """
    return _Start(models, {**options, "detach": detach}).run()


@asynccontextmanager
async def aserve(*models: Model, **options: object) -> AsyncIterator[Endpoint]:
    """As `serve`, for `async with`. The event loop goes on while it waits, and cancelling the task releases the job."""
    start = _Start(models, options)
    starting = asyncio.ensure_future(asyncio.to_thread(start.run))
    try:
        endpoint = await asyncio.shield(starting)
    except asyncio.CancelledError:
        start.cancel()
        with suppress(Error):
            await (await starting).__aexit__()
        raise
    async with endpoint:
        yield endpoint


class _Start:
    def __init__(self, models: Sequence[Model], options: Mapping[str, object]) -> None:
        is_unattended = bool(options.get("unattended"))
        self._is_detached = is_unattended or bool(options.get("detach"))
        switches = {"detach": self._is_detached or None, "unattended": is_unattended or None}
        names = [os.fspath(model) for model in models]
        self._words = ["serve", *flags({"port": "auto", **options, **switches}), "--", *names]
        self._lock = _holds.lock_for((*names, options.get("name")))
        self._thread = threading.current_thread()
        self._command: Command | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._command:
            self._command.process.terminate()

    def run(self) -> Endpoint:
        with self._lock:
            command = self._command = Command(*self._words)
            if self._is_cancelled:
                self.cancel()
            is_running = command.attend(until=lambda line: not self._is_detached and line.get("label") == "ready")
            try:
                return self._started(command) if is_running else self._found(command.output.strip())
            except BaseException:
                command.stop()
                raise

    def _started(self, command: Command) -> Endpoint:
        command.carry_on()
        name = _listed_with("pid", command.process.pid)["name"]
        return Endpoint(name, _holds.Supervisor(command, self._lock).hold(self._thread))

    def _found(self, url: str) -> Endpoint:
        status = _listed_with("url", url)
        Endpoint(status["name"]).wait()
        supervisor = None if self._is_detached else _holds.supervisor_with(status["pid"])
        return Endpoint(status["name"], supervisor.hold(self._thread) if supervisor else None)


def _listed_with(field: str, value: object) -> dict[str, Any]:
    for status in ls():
        if status[field] == value:
            return status
    raise Error("the endpoint has ended already", "`llmjob ls --all` says why")
