"""Many replicas: how their speeds add up, how full they are kept, and how much of each prompt they have cached."""

import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import peers
from harness import STAND_IN, TESTBED, cpu_seconds, endpoint, interleaved, load, report, status, table, wait_until

WORDS = ["river", "stone", "market", "winter", "engine", "garden", "letter", "signal", "harbour", "forest"]
CONVERSATIONS, TURNS = 12, 6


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


def converse(addresses: list[str], seed: int) -> tuple[float, float]:
    """The share of prompt tokens that were cached, and the mean time to first token. The addresses take turns."""
    dice = random.Random(seed)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(dice.choices(WORDS, k=words))}

    system = message("system", 80)
    conversations = [[system, message("user", 200)] for _ in range(CONVERSATIONS)]
    # The same order for every way.
    order = random.Random(0).sample(conversations * TURNS, CONVERSATIONS * TURNS)
    cached, tokens, waits = 0, 0, []
    for number, messages in enumerate(order):
        request = urllib.request.Request(
            f"http://{addresses[number % len(addresses)]}/v1/chat/completions",
            json.dumps({"model": "m", "messages": messages, "max_tokens": 1}).encode(),
            {"content-type": "application/json"},
        )
        started = time.monotonic()
        timings = json.load(urllib.request.urlopen(request))["timings"]
        waits.append(time.monotonic() - started)
        cached += timings["cache_n"]
        tokens += timings["cache_n"] + timings["prompt_n"]
        messages += [message("assistant", 8), message("user", 8)]
    return cached / tokens, statistics.mean(waits)


def prefixes() -> None:
    """Twelve conversations of six turns, on four real llama-servers that each cache four."""
    model = f"m={TESTBED}/models/chat.gguf --on local --context 1024 --parallel 4 --cpus 2"
    model += " --engine-arg=--cache-ram --engine-arg=0 --engine-arg=--slot-prompt-similarity --engine-arg=0.5"
    figures = {}
    for way in ("round-robin", "vllm-router", "sglang-router"):
        with ExitStack() as stack:
            workers = [stack.enter_context(endpoint(f"w{number}", model)) for number in range(4)]
            if way != "round-robin":
                workers = [stack.enter_context(peers.router(way, *workers, policy="cache_aware"))]
            figures[way] = converse(workers, seed=1)
    with endpoint("all", f"{model} --replicas 4") as address:
        wait_for_replicas("all", 4)
        figures["llmjob"] = converse([address], seed=1)
    table({
        "cached_percent": {way: [100 * share] for way, (share, _) in figures.items()},
        "first_token_ms": {way: [1000 * wait] for way, (_, wait) in figures.items()},
    })
    better = max(figures[name][0] for name in ("vllm-router", "sglang-router"))
    report("cached share, of the better router's", [figures["llmjob"][0]], [better], at_least=1)
    report("first token, of round-robin's", [figures["llmjob"][1]], [figures["round-robin"][1]], at_most=0.5)
