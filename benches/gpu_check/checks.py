"""The checks. Each compares what llmjob says or does with a source that is not llmjob."""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import nvidia_smi
import speed
from llmjob_command import Endpoint, Llmjob
from random_model import write_model
from scale import Row, Scale
from streams import stream, tokens_per_second

MIB = 1 << 20
# What llmjob sets aside on each GPU, beside its estimate, for the driver and the engine's runtime.
RUNTIME = 768 * MIB
# An estimate may be this far above the truth before it wastes a GPU.
LEAST_PART_USED = 0.8
LEAST_THROUGHPUT = 0.97
ROUNDS = 5
# Telemetry is sampled, and a driver frees memory some time after a process has gone.
SETTLING_SECONDS = 15


def check_all(llmjob: Llmjob, scale: Scale, wanted: list[str]) -> Iterator[Row]:
    used_before = nvidia_smi.memory_used()
    yield from guarded("inventory", lambda: iter([inventory(llmjob)]))
    write_model(llmjob.model(scale.models[0].name), scale.models[0])
    for name in wanted:
        yield from guarded(name, partial(CHECKS[name], llmjob, scale))
    yield emptied(llmjob, used_before)


def guarded(check: str, rows: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """GPU time is scarce, so one failure must not hide what the later checks would find."""
    try:
        yield from rows()
    except Exception as error:  # noqa: BLE001
        yield Row(check, False, f"{type(error).__name__}: {error}")


def once_settled(measure: Callable[[], Row]) -> Row:
    deadline = time.monotonic() + SETTLING_SECONDS
    while (row := measure()).passed is False and time.monotonic() < deadline:
        time.sleep(0.5)
    return row


def inventory(llmjob: Llmjob) -> Row:
    cards = nvidia_smi.cards()
    if not cards:
        return Row("inventory", None, "there is no nvidia-smi")
    supplies = json.loads(llmjob.run("gpus", "--json"))
    ours = sorted(supply["gpu"] for supply in supplies for _ in range(supply["total"]))
    theirs = sorted(card.name for card in cards)
    return Row("inventory", ours == theirs, f"llmjob: {', '.join(ours)}; nvidia-smi: {', '.join(theirs)}")


def memory(llmjob: Llmjob, scale: Scale) -> Iterator[Row]:
    write_model(llmjob.model(scale.models[1].name), scale.models[1])
    for dimensions in scale.models:
        yield from guarded(f"serving {dimensions.name}", partial(filled, llmjob, dimensions.name))


def filled(llmjob: Llmjob, name: str) -> Iterator[Row]:
    """Serves a model with the slots and the context that llmjob chooses, which are to fill the GPU."""
    used_before = nvidia_smi.memory_used()
    with llmjob.serve(name) as endpoint:
        log = llmjob.run("logs")
        status = endpoint.status()
        yield placement(name, log, status["warnings"])
        used_after = nvidia_smi.memory_used()
    model = status["models"][0]
    estimate = llmjob.estimate(name)
    if used_before is None or used_after is None:
        buffers = re.findall(r" buffer size = +([\d.]+) MiB", log)
        used, source = sum(map(float, buffers)) * MIB, "llama-server"
    else:
        used, source = used_after - used_before, "nvidia-smi"
    yield Row(
        f"estimate, {name}",
        estimate * LEAST_PART_USED <= used <= estimate + RUNTIME,
        f"{model['parallel']} slots of up to {model['context']} tokens: {estimate / MIB:.0f} MiB estimated, "
        f"{used / MIB:.0f} MiB by {source}",
    )


def placement(name: str, log: str, warnings: list[str]) -> Row:
    offloaded, layers = re.findall(r"offloaded (\d+)/(\d+) layers", log)[-1]
    retries = [warning for warning in warnings if "out of memory" in warning]
    passed = offloaded == layers and "Vulkan0 model buffer" in log and not retries
    return Row(f"placement, {name}", passed, "; ".join([f"{offloaded} of {layers} layers on the device", *retries]))


def under_load(llmjob: Llmjob, scale: Scale) -> Iterator[Row]:
    with llmjob.serve(scale.models[0].name, "--parallel", str(scale.clients), "--context", "2048") as endpoint:
        yield throughput(endpoint, scale)
        yield once_settled(partial(telemetry, endpoint))
        yield recovery(llmjob, endpoint, scale)


def throughput(endpoint: Endpoint, scale: Scale) -> Row:
    """Against the same engine at its own socket, each going first in turn."""
    ours, theirs = endpoint.address, endpoint.engine_socket()
    rate = partial(tokens_per_second, clients=scale.clients, tokens=scale.tokens_for(scale.clients))
    rate(theirs)  # Shaders are compiled at their first use.
    rounds = []
    for turn in range(ROUNDS):
        order = [theirs, ours] if turn % 2 else [ours, theirs]
        rounds.append({address: rate(address) for address in order})
    ratios = [rates[ours] / rates[theirs] for rates in rounds]
    ratio = statistics.median(ratios)
    return Row(
        "throughput",
        ratio >= LEAST_THROUGHPUT,
        f"{scale.clients} clients: {statistics.median(rates[ours] for rates in rounds):.0f} tokens/s, "
        f"{ratio:.2f} of the engine by itself ({min(ratios):.2f} to {max(ratios):.2f})",
    )


def telemetry(endpoint: Endpoint) -> Row:
    cards = nvidia_smi.cards()
    if not cards:
        return Row("telemetry", None, "there is no nvidia-smi")
    gpus = (endpoint.status()["jobs"][-1]["usage"] or {}).get("gpus")
    if not gpus:
        return Row("telemetry", False, "llmjob reports no GPU")
    gpu = gpus[0]
    card = cards[gpu["index"]]
    comparisons = [
        ("MiB in all", gpu["memory_total"], card.memory_total, MIB, 1),
        ("MiB used", gpu["memory_used"], card.memory_used, MIB, 64),
        ("% busy", gpu["utilisation"], card.utilisation, 1, 10),
        ("W", gpu["power"], card.power, 1, 20),
        ("°C", gpu["temperature"], card.temperature, 1, 3),
    ]
    passed = True
    figures = []
    for unit, ours, theirs, divisor, tolerance in comparisons:
        if theirs is None:
            continue
        passed &= ours is not None and abs(ours - theirs) / divisor <= tolerance
        figures.append(f"{'none' if ours is None else round(ours / divisor)}/{round(theirs / divisor)} {unit}")
    return Row("telemetry", passed, f"llmjob/nvidia-smi: {', '.join(figures)}")


def recovery(llmjob: Llmjob, endpoint: Endpoint, scale: Scale) -> Row:
    """Each token of these models is one word. A GPU's rounding may change the later words, but not their number."""
    unbroken = "".join(stream(endpoint.address, scale.tokens)).split()
    pieces = stream(endpoint.address, scale.tokens)
    first = next(pieces)
    for pid in processes_of(llmjob.engine):
        os.kill(pid, signal.SIGKILL)
    killed_at = time.monotonic()
    words = (first + "".join(pieces)).split()
    seconds = time.monotonic() - killed_at
    recoveries = endpoint.status()["models"][0]["counts"]["recoveries"]
    return Row(
        "stream recovery",
        recoveries == 1 and len(words) == scale.tokens,
        f"{len(words)} of {scale.tokens} tokens, {seconds:.1f} s after the engine was killed; "
        f"{'the same as' if words == unbroken else 'not the same as'} an unbroken answer",
    )


def emptied(llmjob: Llmjob, used_before: float | None) -> Row:
    def measure() -> Row:
        left = processes_of(llmjob.engine) + processes_of(llmjob.program)
        used = nvidia_smi.memory_used()
        if used is None or used_before is None:
            return Row("empty after stop", not left, f"{len(left)} processes left")
        figures = f"{len(left)} processes left; {used / MIB:.0f} MiB used, and {used_before / MIB:.0f} MiB before"
        return Row("empty after stop", not left and used - used_before < 64 * MIB, figures)

    return once_settled(measure)


def processes_of(program: Path) -> list[int]:
    """The bundle's programs lie in a folder of this run's own, so these are processes that it started."""
    pids = []
    for link in Path("/proc").glob("[0-9]*/exe"):
        with suppress(OSError):
            if link.readlink() == program:
                pids.append(int(link.parent.name))
    return pids


CHECKS = {
    "memory": memory,
    "load": under_load,
    "speed": speed.by_default,
    "passes": speed.passes,
    "long-contexts": speed.long_contexts,
}
