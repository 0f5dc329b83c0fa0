"""Many replicas: how their speeds add up, how full they are kept, and how much of each prompt they have cached."""

import json
import random
import statistics
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import peers
from harness import STAND_IN, TESTBED, cpu_seconds, endpoint, interleaved, load, report, status, table, wait_until

WORDS = ["river", "stone", "market", "winter", "engine", "garden", "letter", "signal", "harbour", "forest"]
CONVERSATIONS, TURNS = 12, 6
ROUTERS = ("vllm-router", "sglang-router")


class Turn(NamedTuple):
    cached: int
    tokens: int
    seconds: float


def wait_for_replicas(name: str, count: int) -> None:
    wait_until(lambda: status(name)["models"][0]["replicas"] == count)


def replicas() -> None:
    """Throughput from one and from eight engines of two slots each."""
    rates = []
    for count in (1, 8):
        with endpoint("many", f"{STAND_IN} --on cluster --replicas {count} --parallel 2 --env SLOTS=2") as address:
            wait_for_replicas("many", count)
            rates.append(load(address, 4 * count, 5, max_tokens=1, pace_ms=50)["requests_per_second"])
    print(f"1 replica: {rates[0]:.1f} requests/s; 8 replicas: {rates[1]:.1f}, or {rates[1] / rates[0]:.2f} times")


def scale() -> None:
    """64 engines of 256 slots each: how full the gateway keeps them, and its CPU time for each request."""
    engines = f"{STAND_IN} --on local --cpus 1 --parallel 256 --env SLOTS=256"
    with endpoint("one", engines) as one, endpoint("all", f"{engines} --replicas 64") as many:
        wait_for_replicas("all", 64)

        def cost(name: str, address: str, clients: int, seconds: float, pace_ms: int) -> float:
            pid, before = status(name)["pid"], status(name)["models"][0]["counts"]["requests"]
            started = cpu_seconds(pid)
            load(address, clients, seconds, max_tokens=1, pace_ms=pace_ms)
            spent = cpu_seconds(pid) - started
            return float(1e6 * spent / (status(name)["models"][0]["counts"]["requests"] - before))

        costs = interleaved({"one": one, "all": many}, lambda at: cost("one" if at == one else "all", at, 1, 1, 0))
        slots, in_flight = 64 * 256, []
        with ThreadPoolExecutor() as pool:
            # With 18,000 clients and five seconds a request, some always wait.
            full = pool.submit(cost, "all", many, 18_000, 30, 5000)
            time.sleep(15)
            for _ in range(10):
                usage = json.load(urllib.request.urlopen(f"http://{many}/v1/usage"))
                in_flight.append(usage["data"][0]["counts"]["in_flight"])
                time.sleep(1.3)
        one_full = cost("one", one, 352, 5, 78)
    table({"gateway_us_a_request": costs | {"one, full": [one_full], "all, full": [full.result()]}})
    report("requests in flight, of the slots", [min(in_flight)], [slots], at_least=1)
    report("CPU time a request, of one replica's", costs["all"], costs["one"], at_most=1.2)
    report("the same, with every slot full", [full.result()], [one_full], at_most=1.2)


def converse(addresses: list[str]) -> Iterator[Turn]:
    """Sends one request at each step. The addresses take turns."""
    dice = random.Random(1)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(dice.choices(WORDS, k=words))}

    system = message("system", 80)
    conversations = [[system, message("user", 300)] for _ in range(CONVERSATIONS)]
    for number, messages in enumerate(dice.sample(conversations * TURNS, CONVERSATIONS * TURNS)):
        request = urllib.request.Request(
            f"http://{addresses[number % len(addresses)]}/v1/chat/completions",
            json.dumps({"model": "m", "messages": messages, "max_tokens": 1}).encode(),
            {"content-type": "application/json"},
        )
        started = time.monotonic()
        timings = json.load(urllib.request.urlopen(request))["timings"]
        yield Turn(timings["cache_n"], timings["cache_n"] + timings["prompt_n"], time.monotonic() - started)
        # On a CPU, llama.cpp reads fewer than 64 new tokens by a path so slow that it would hide what a cache saves.
        messages += [message("assistant", 45), message("user", 15)]


def prefixes() -> None:
    """Twelve conversations of six turns, on four real llama-servers that each cache four."""
    model = f"m={TESTBED}/models/chat.gguf --on local --context 1024 --parallel 4 --cpus 1"
    model += " --engine-arg=--cache-ram --engine-arg=0 --engine-arg=--slot-prompt-similarity --engine-arg=0.5"
    with ExitStack() as stack:
        start = stack.enter_context
        ways = {}
        for way in ("round-robin", *ROUTERS):
            workers = [start(endpoint(f"{way}-{number}", model)) for number in range(4)]
            ways[way] = [start(peers.router(way, *workers, policy="cache_aware"))] if way in ROUTERS else workers
        ways["llmjob"] = [start(endpoint("all", f"{model} --replicas 4"))]
        wait_for_replicas("all", 4)
        # Each request goes every way before the next, so that a slow minute of the machine falls on all alike.
        steps = list(zip(*map(converse, ways.values())))
    turns = dict(zip(ways, zip(*steps)))
    cached = {way: [100 * sum(t.cached for t in own) / sum(t.tokens for t in own)] for way, own in turns.items()}
    waits = {way: [1000 * statistics.mean(turn.seconds for turn in own)] for way, own in turns.items()}
    table({"cached_percent": cached, "first_token_ms": waits})
    report("cached share, of the better router's", cached["llmjob"], max(cached[way] for way in ROUTERS), at_least=1)
    report("first token, of round-robin's", waits["llmjob"], waits["round-robin"], at_most=0.5)
