"""What the benchmarks share: a scratch home, and the processes that they start."""

import json
import os
import shlex
import signal
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from math import inf
from pathlib import Path
from typing import Any

FOLDER = Path(os.environ["BENCH_FOLDER"])
TESTBED = Path(os.environ["LLMJOB_TESTBED"])
ROUNDS = int(os.environ.get("ROUNDS", "7"))
STAND_IN = "m --command 'stand-in --port {port}'"

# Detached endpoints outlive a script that does not unwind.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def run(line: str, stdin: str = "") -> str:
    done = subprocess.run(shlex.split(line), input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{line}\n{done.stderr}")
    return done.stdout.strip()


def wait_until[Found](condition: Callable[[], Found | None], seconds: float = 120) -> Found:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def status(name: str) -> Any:
    return json.loads(run(f"llmjob status {name} --json"))


@contextmanager
def endpoint(name: str, arguments: str) -> Iterator[str]:
    """Serves something, and gives its HOST:PORT."""
    url = run(f"llmjob serve {arguments} --name {name} --port auto --detach")
    try:
        yield url.split("/")[2]
    finally:
        run(f"llmjob stop {name}")


@contextmanager
def on_vllm(name: str, model: str, flags: str) -> Iterator[str]:
    """Serves one of the test bed's models on the real vLLM, and gives the engine's own socket."""
    (FOLDER / "bin/vllm").unlink(missing_ok=True)
    (FOLDER / "bin/vllm").symlink_to(TESTBED / "vllm/bin/vllm")
    flags = " ".join(f"--engine-arg={flag}" for flag in flags.split())
    with endpoint(name, f"m={TESTBED}/models/{model} --on local --engine vllm --no-isolate {flags}"):
        arguments = status(name)["models"][0]["engine_arguments"]
        yield arguments[arguments.index("--uds") + 1]


@contextmanager
def process(line: str) -> Iterator[subprocess.Popen[bytes]]:
    nowhere = subprocess.DEVNULL
    child = subprocess.Popen(shlex.split(line), stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    try:
        yield child
    finally:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def load(address: str, clients: int, seconds: float, **fields: object) -> Any:
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | fields
    return json.loads(run(f"load {address} {clients} {seconds}", json.dumps(body)))


def answers(address: str) -> bool:
    with suppress(RuntimeError):
        return bool(load(address, 1, 0, max_tokens=1))
    return False


def interleaved[Way](ways: dict[str, Way], measure: Callable[[Way], float]) -> dict[str, list[float]]:
    """Measures each way in turn, back and forth, so that a slow minute of the machine falls on all alike."""
    orders = [list(ways)[:: -1 if turn % 2 else 1] for turn in range(ROUNDS)]
    rounds = [{name: measure(ways[name]) for name in order} for order in orders]
    return {name: [one[name] for one in rounds] for name in ways}


def table(columns: dict[str, dict[str, list[float]]]) -> None:
    print(f"{'':24}", *(f"{name:>22}" for name in columns))
    for way in next(iter(columns.values())):
        print(f"{way:24}", *(f"{statistics.median(column[way]):22,.1f}" for column in columns.values()))


def report(what: str, ours: list[float], theirs: list[float], at_least: float = -inf, at_most: float = inf) -> None:
    """Prints the median and the range of each round's ratio, and whether the median meets its target."""
    ratios = [a / b for a, b in zip(ours, cycle(theirs))]
    ratio = statistics.median(ratios)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    target = f"at least {at_least}" if at_most == inf else f"at most {at_most}"
    print(f"{'met' if at_least <= ratio <= at_most else 'MISSED':7}{what}: {ratio:.2f}{spread}; the target is {target}")


def megabytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def peak_megabytes(pid: int) -> float:
    return megabytes(pid, "VmHWM")


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock for a process's CPU time, ended threads included.


def find_role(role: str) -> int:
    """The process of this benchmark's own that plays a role."""
    return int(run(f"pgrep -n -f {shlex.quote(f'^{FOLDER}/.*--llmjob-role {role}')}"))
