"""Who in this interpreter still needs an endpoint that it has started. The last to leave stops it."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from llmjob._command import Command

_locks: dict[Hashable, threading.RLock] = {}
_supervisors: dict[int, Supervisor] = {}


def lock_for(key: Hashable) -> threading.RLock:
    """Calls that may mean one endpoint take turns, so that none finds it half started or half stopped."""
    return _locks.setdefault(key, threading.RLock())


@dataclass
class Supervisor:
    command: Command
    lock: threading.RLock
    holds: list[Hold] = field(default_factory=list)

    def hold(self, thread: threading.Thread) -> Hold:
        hold = Hold(self, thread)
        self.holds.append(hold)
        _supervisors[self.command.process.pid] = self
        return hold

    def keep_only(self, holds: list[Hold]) -> None:
        self.holds = holds
        if not holds and _supervisors.pop(self.command.process.pid, None) is not None:
            self.command.stop()
            self.command.check()


def supervisor_with(pid: int) -> Supervisor | None:
    return _supervisors.get(pid)


@dataclass(eq=False)
class Hold:
    supervisor: Supervisor
    thread: threading.Thread

    def release(self) -> None:
        with self.supervisor.lock:
            self.supervisor.keep_only([hold for hold in self.supervisor.holds if hold is not self])

    def release_for_thread(self) -> None:
        """Also releases those that have been forgotten: by a cell that was run twice, or by a thread that has ended."""
        with self.supervisor.lock:
            others = [hold for hold in self.supervisor.holds if hold.thread is not self.thread]
            self.supervisor.keep_only([hold for hold in others if hold.thread.is_alive()])
