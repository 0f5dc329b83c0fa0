"""The path from a client to an instant engine, against the peers and across a long round trip."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peers
from harness import FOLDER, STAND_IN, endpoint, interleaved, load, report, table

FAR, NEAR, TUNNEL = "llmjob, slurm:HOST", "llmjob, local", "ssh -L"
ROUTERS = ("vllm-router", "sglang-router")


def paced(tokens: int, gap_ms: int) -> dict[str, object]:
    """A stream whose tokens carry their send times."""
    prompt = json.dumps({"pace_ms": gap_ms, "stamp": True})
    return {"stream": True, "max_tokens": tokens, "messages": [{"role": "user", "content": prompt}]}


MEASURES: list[tuple[str, int, dict[str, object]]] = [
    ("latency_p50_us", 1, {"max_tokens": 1}),
    ("requests_per_second", 64, {"max_tokens": 1}),
    ("token_delay_p99_ms", 256, paced(50, 20)),
    ("tokens_per_second", 32, {"stream": True, "max_tokens": 500}),
    ("token_delay_max_ms", 1, paced(50, 5)),
]


def paths() -> None:
    """llmjob against a bare tunnel, the routers and nginx."""
    with ExitStack() as stack:
        start = stack.enter_context
        near, far = start(peers.engine()), start(peers.tunnel("cluster"))
        ways = {
            TUNNEL: far,
            **{f"{TUNNEL} + {name}": start(peers.router(name, far)) for name in ROUTERS},
            FAR: start(endpoint("far", f"{STAND_IN} --on cluster")),
            "nginx": start(peers.nginx(near)),
            **{name: start(peers.router(name, near)) for name in ROUTERS},
            NEAR: start(endpoint("near", f"{STAND_IN} --on local")),
        }
        columns = {
            measure: interleaved(ways, lambda at: load(at, clients, 1.5, **fields)[measure])  # noqa: B023
            for measure, clients, fields in MEASURES
        }
        # LiteLLM runs last and once: it takes seconds to work off what the others do at once.
        slow = start(peers.litellm(near))
        for measure, clients, fields in MEASURES:
            columns[measure]["LiteLLM"] = [load(slow, clients, 1.5, **fields)[measure]]
    table(columns)
    latency, requests, delay, tokens, stall = columns.values()
    for both in (f"{TUNNEL} + {name}" for name in ROUTERS):
        report(f"slurm:HOST latency, of {both}'s", latency[FAR], latency[both], at_most=0.8)
        report(f"slurm:HOST requests/s, of {both}'s", requests[FAR], requests[both], at_least=2)
    report("slurm:HOST token delay, of ssh -L's", delay[FAR], delay[TUNNEL], at_most=1)
    report("slurm:HOST longest delay on one stream, in ms", [max(stall[FAR])], [1], at_most=40)
    report("slurm:HOST tokens/s, of ssh -L's", tokens[FAR], tokens[TUNNEL], at_least=1)
    for what, rates in (("requests/s", requests), ("tokens/s", tokens)):
        faster = max((rates[name] for name in ROUTERS), key=statistics.median)
        report(f"local {what}, of the faster router's", rates[NEAR], faster, at_least=1.2)


def wan() -> None:
    """With 50 ms of round trip before ssh."""
    config = FOLDER / "cluster/ssh_config"
    proxy = f"env -C {config.parent} {sys.executable} {Path(__file__).resolve().with_name('delay.py')} ssh-22.sock"
    usual = config.read_text().replace("Host cluster cluster-bob", "Host distant cluster cluster-bob")
    config.write_text(f"Host distant\n    ProxyCommand {proxy}\n{usual}")
    with peers.tunnel("distant") as tunnel, endpoint("wan", f"{STAND_IN} --on distant") as ours:
        ways = {TUNNEL: tunnel, FAR: ours}

        def first_token(address: str, seconds: float) -> float:
            return float(load(address, 1, seconds, stream=True, max_tokens=1)["latency_p50_us"] / 1e3)

        def delay_beside_upload(address: str) -> float:
            with ThreadPoolExecutor() as pool:
                streams = pool.submit(load, address, 8, 0, **paced(150, 20))
                time.sleep(0.3)
                load(address, 1, 0, max_tokens=1, image="A" * 20_000_000)
                if streams.done():
                    raise RuntimeError("the upload outlasted the streams")
                return float(streams.result()["token_delay_max_ms"] - 25)

        def large_answer(address: str) -> float:
            return float(load(address, 1, 0, max_tokens=1, padding=20_000_000)["latency_p50_us"] / 1e3)

        columns = {
            "20_mb_answer_ms": interleaved(ways, large_answer),
            "first_token_ms": interleaved(ways, lambda address: first_token(address, 0.5)),
            "on_a_new_connection_ms": interleaved(ways, lambda address: first_token(address, 0)),
            "added_by_an_upload_ms": interleaved(ways, delay_beside_upload),
        }
    table(columns)
    large, kept, new, added = (column[FAR] for column in columns.values())
    report("a 20 MB answer, of ssh -L's time", large, columns["20_mb_answer_ms"][TUNNEL], at_most=1.2)
    report("first token, in round trips", kept, [50], at_most=1.2)
    report("the same on a new connection", new, [50], at_most=1.2)
    report("longest delay that a 20 MB upload adds, in ms", [max(added)], [1], at_most=100)
