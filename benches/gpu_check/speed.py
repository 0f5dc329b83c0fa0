"""llmjob's default settings, against llama-server by itself at the best settings for each load."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from llmjob_command import COMMAND_SECONDS, Llmjob
from scale import Row, Scale
from streams import stream, tokens_per_second

# Of what llama-server gives when it is set up for exactly that load.
LEAST_SPEED = 0.9
MOST_PASSES = 1.25
LONG_CLIENTS = 4
ROUNDS = 3
CACHES = {"separate": "--no-kv-unified", "shared": "--kv-unified"}

numbers = count()


def long_prompt(tokens: int) -> str:
    """No two start alike, so none is found in a cache."""
    return f"{next(numbers)}" + " a" * tokens


@contextmanager
def by_itself(llmjob: Llmjob, scale: Scale, cache: str, slots: int, context: int) -> Iterator[str]:
    socket = llmjob.folder / "engine.sock"
    socket.unlink(missing_ok=True)
    flags = f"--device Vulkan0 -ngl 999 --fit off -b 2048 -ub 2048 {CACHES[cache]} -np {slots} -c {slots * context}"
    command = [str(llmjob.engine), "-m", str(llmjob.model(scale.models[0].name)), "--host", str(socket), *flags.split()]
    server = subprocess.Popen(command, env=llmjob.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + COMMAND_SECONDS
        while not answers(str(socket)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"llama-server does not start with {flags}")
            time.sleep(0.1)
        yield str(socket)
    finally:
        server.kill()
        server.wait()


def answers(address: str) -> bool:
    with suppress(OSError, RuntimeError):
        return bool(list(stream(address, 1)))
    return False


def rate(address: str, clients: int, scale: Scale) -> float:
    """The first round compiles shaders, and the median leaves it out."""
    return statistics.median(tokens_per_second(address, clients, scale.tokens_for(clients)) for _ in range(ROUNDS))


def prompt_rate(address: str, scale: Scale) -> float:
    def once() -> float:
        started = time.monotonic()
        list(stream(address, 1, long_prompt(scale.long_prompt)))
        return scale.long_prompt / (time.monotonic() - started)

    return statistics.median(once() for _ in range(ROUNDS))


def compared(check: str, ours: float, theirs: float) -> Row:
    figures = f"{ours:.0f} tokens/s, {ours / theirs:.2f} of llama-server's {theirs:.0f} at its best flags"
    return Row(check, ours >= LEAST_SPEED * theirs, figures)


def by_default(llmjob: Llmjob, scale: Scale) -> Iterator[Row]:
    """llmjob's engine fills the GPU, so the others run after it."""
    with llmjob.serve(scale.models[0].name) as endpoint:
        ours = {clients: rate(endpoint.address, clients, scale) for clients in scale.crowds}
        reading = prompt_rate(endpoint.address, scale)
    for clients in scale.crowds:
        theirs = []
        for cache in CACHES:
            with by_itself(llmjob, scale, cache, clients, 1024) as address:
                theirs.append(rate(address, clients, scale))
        yield compared(f"clients: {clients}", ours[clients], max(theirs))
    with by_itself(llmjob, scale, "separate", 1, scale.long_prompt + 1024) as address:
        yield compared("reading a prompt", reading, prompt_rate(address, scale))


def passes(llmjob: Llmjob, scale: Scale) -> Iterator[Row]:
    """Answers of different lengths scatter a few clients over many slots."""
    log = llmjob.folder / "engine.log"
    arguments = [f"--engine-arg={word}" for word in ("--device=Vulkan0", "-lv", "5", f"--log-file={log}")]
    options = ["--parallel", "38", "--context", "512", "--env", "LLAMA_BATCH_DEBUG=1", *arguments]
    with llmjob.serve(scale.models[0].name, *options) as endpoint, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda turn: list(stream(endpoint.address, 4 + turn % 8, long_prompt(1))), range(32)))
    text = log.read_text(errors="replace")
    each = text.count("added ubatch to split") / text.count("decoding batch")
    yield Row("passes in a step", 1 <= each <= MOST_PASSES, f"{each:.2f}, with 8 clients on 38 slots")


def writing_rate(address: str, scale: Scale) -> float:
    """Each prompt is first read into its slot, so that only the answers are timed."""
    prompts = [long_prompt(scale.long_prompt) for _ in range(LONG_CLIENTS)]

    def answer(tokens: int, prompt: str) -> int:
        return len(list(stream(address, tokens, prompt)))

    with ThreadPoolExecutor(LONG_CLIENTS) as pool:
        list(pool.map(partial(answer, 2), prompts))
        started = time.monotonic()
        return sum(pool.map(partial(answer, scale.tokens_for(LONG_CLIENTS)), prompts)) / (time.monotonic() - started)


def long_contexts(llmjob: Llmjob, scale: Scale) -> Iterator[Row]:
    """In a shared cache each step attends over every request's tokens, and masks the others'."""
    with llmjob.serve(scale.models[0].name) as endpoint:
        ours = writing_rate(endpoint.address, scale)
    with by_itself(llmjob, scale, "separate", LONG_CLIENTS, scale.long_prompt + 1024) as address:
        yield compared("long contexts", ours, writing_rate(address, scale))
