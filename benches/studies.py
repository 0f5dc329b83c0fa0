"""What planning a batch saves, against the same engine asked in the file's order."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

from streams import connect

from harness import FOLDER, TESTBED, endpoint, interleaved, on_vllm, report, run, status, table

QUESTIONS = ["Is it about the sea?", "Name its longest word.", "Would a child enjoy reading it?", "Give it a title."]
WORDS = ["the", "a", "of", "ship", "river", "city", "old", "green", "walks", "sees", "under", "stone", "letter", "road"]
# Each engine's cache holds at most eight of these documents.
LLAMACPP = "--engine llamacpp --parallel 4 --env LLAMA_ARG_CACHE_RAM=0"
# A GPU's blocks hold 16 tokens, and the CPU's at least 32.
VLLM = "--enforce-eager --max-model-len=1024 --num-gpu-blocks-override=192 --block-size=32"

Request = dict[str, Any]
seeds = count()


def request(prompt: str, max_tokens: int) -> Request:
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}


def documents(how_many: int, words: int) -> list[str]:
    """They are new at each call, so that no cache has them."""
    dice = random.Random(next(seeds))
    return [" ".join(dice.choices(WORDS, k=dice.randint(words * 3 // 4, words * 5 // 4))) for _ in range(how_many)]


def question_by_question(how_many: int, words: int) -> list[Request]:
    texts = documents(how_many, words)
    return [request(f"{text}\n\n{question}", 2) for question in QUESTIONS for text in texts]


def distinct_rows() -> list[Request]:
    return [request(f"Go on with this: {text}", 8) for text in documents(48, 60)]


def write_batch(requests: list[Request]) -> str:
    """Gives the input and the output, as arguments."""
    route = {"method": "POST", "url": "/v1/chat/completions"}
    lines = (json.dumps({"custom_id": str(number), **route, "body": body}) for number, body in enumerate(requests))
    (FOLDER / "in.jsonl").write_text("\n".join(lines))
    (FOLDER / "out.jsonl").unlink(missing_ok=True)
    return f"{FOLDER}/in.jsonl -o {FOLDER}/out.jsonl"


def by_llmjob(requests: list[Request]) -> list[Any]:
    run(f"llmjob batch {write_batch(requests)} --endpoint study")
    return [json.loads(line)["response"]["body"]["usage"] for line in (FOLDER / "out.jsonl").read_text().splitlines()]


def in_file_order(address: str, clients: int, requests: list[Request]) -> list[Any]:
    def ask(body: Request) -> Any:
        with closing(connect(address)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
            return json.load(connection.getresponse())["usage"]

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, requests))


def compare(address: str, crowds: tuple[int, ...], how_many: int, words: int) -> float:
    """Gives llmjob's seconds for each prompt token of the questions."""
    ways: dict[str, Callable[[list[Request]], list[Any]]] = {"llmjob": by_llmjob}
    ways |= {f"{clients} clients": partial(in_file_order, address, clients) for clients in crowds}
    readings: dict[str, list[float]] = {name: [] for name in ways}

    def seconds_for_1000_tokens(workload: Callable[[], list[Request]], name: str) -> float:
        requests, started = workload(), time.monotonic()
        usages = ways[name](requests)
        seconds, asked = time.monotonic() - started, sum(usage["prompt_tokens"] for usage in usages)
        cached = sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages)
        readings[name].append((asked - cached) / (asked / len(QUESTIONS)))
        return float(seconds / asked * 1000)

    names = {name: name for name in ways}
    in_file_order(address, crowds[0], distinct_rows()[:8])
    questions = interleaved(names, partial(seconds_for_1000_tokens, partial(question_by_question, how_many, words)))
    table({"ms for a prompt token": questions, "times each is read": readings})
    ours, *theirs = questions.values()
    report("prompt tokens computed, of reading each document once", readings["llmjob"], [1], at_most=1.15)
    report("time, of the engine's by itself", ours, min(theirs, key=sum), at_most=0.4)

    for_rows, *theirs = interleaved(names, partial(seconds_for_1000_tokens, distinct_rows)).values()
    report("the rate of distinct rows, of the engine's by itself", min(theirs, key=sum), for_rows, at_least=0.97)
    return sum(ours) / len(ours) / 1000


def study_llamacpp() -> None:
    """Four questions about each of 12 documents, and then distinct rows, on one real llama-server. Then with longer ones."""
    for words, context in ((600, 1024), (1200, 2048)):
        with endpoint("study", f"m={TESTBED}/models/chat.gguf --on local {LLAMACPP} --context {context}"):
            arguments = status("study")["models"][0]["engine_arguments"]
            compare(arguments[arguments.index("--host") + 1], (4, 24), 12, words)


def study_vllm() -> None:
    """The same with 24 documents on one real vLLM, and against its `run-batch` without the time that it takes to start."""
    program, folder = TESTBED / "vllm/bin/vllm", TESTBED / "models/chat"
    with on_vllm("study", "chat", VLLM) as address:
        ours = compare(address, (8, 96), 24, 600)

    def run_batch(requests: list[Request]) -> float:
        started = time.monotonic()
        settings = f"env HOME={FOLDER} VLLM_CPU_KVCACHE_SPACE=2 HF_HUB_OFFLINE=1"
        run(f"{settings} {program} run-batch -i {write_batch(requests)} --model {folder} --served-model-name m {VLLM}")
        return time.monotonic() - started

    starting = run_batch(distinct_rows()[:1])
    seconds = run_batch(question_by_question(24, 600)) - starting
    results = map(json.loads, (FOLDER / "out.jsonl").read_text().splitlines())
    tokens = sum(result["response"]["body"]["usage"]["prompt_tokens"] for result in results)
    report("time, of `vllm run-batch`'s", [ours], [seconds / tokens], at_most=0.4)
