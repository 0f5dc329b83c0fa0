"""What llmjob does to the speed of engines: real ones, several at once, and their start."""

import json
import random
import shlex
import time
import urllib.request

from harness import (
    FOLDER,
    STAND_IN,
    TESTBED,
    answers,
    endpoint,
    free_port,
    interleaved,
    load,
    process,
    report,
    run,
    status,
    table,
    wait_until,
)
from peers import serving

MODEL = TESTBED / "models/chat.gguf"
STORY = [{"role": "user", "content": "Tell me a long story about the sea."}]


def compare(ways: dict[str, str], clients: int = 8) -> list[list[float]]:
    """Tokens/s for some clients, each of which asks for one answer of 32 tokens."""

    def rate(address: str) -> float:
        return float(load(address, clients, 0, messages=STORY, stream=True, max_tokens=32)["tokens_per_second"])

    rates = interleaved(ways, rate)
    table({"tokens_per_second": rates})
    return list(rates.values())


def llamacpp() -> None:
    """Eight clients of one real llama-server, at its own socket and through llmjob."""
    with endpoint("llama", f"m={MODEL} --on local --engine llamacpp --context 256 --parallel 8") as ours:
        arguments = status("llama")["models"][0]["engine_arguments"]
        theirs, through = compare({"direct": arguments[arguments.index("--host") + 1], "llmjob": ours})
    report("tokens/s, of talking to it directly", through, theirs, at_least=0.98)


def ollama() -> None:
    """Eight clients of a real Ollama, with its own defaults and with llmjob's."""
    address = f"127.0.0.1:{free_port()}"
    own = f"env HOME={FOLDER} OLLAMA_HOST={address} OLLAMA_NO_CLOUD=1 ollama"
    (FOLDER / "Modelfile").write_text(f"FROM {MODEL}")
    with process(f"{own} serve"), endpoint("ollama", f"m={MODEL} --on local --engine ollama") as ours:
        run(f"{own} create m -f {FOLDER}/Modelfile")
        wait_until(lambda: answers(address))
        theirs, through = compare({"its own defaults": address, "llmjob": ours})
    report("tokens/s, of its own defaults'", through, theirs, at_least=1)


def vllm() -> None:
    """96 clients of a real vLLM, by itself and with llmjob's defaults."""
    program, folder, port = TESTBED / "vllm/bin/vllm", TESTBED / "models/chat", free_port()
    address = f"127.0.0.1:{port}"
    # This build for the CPU needs the first two settings.
    own = f"env HOME={FOLDER} VLLM_CPU_KVCACHE_SPACE=2 HF_HUB_OFFLINE=1 {program} serve {folder} --enforce-eager"
    own += f" --served-model-name m --host 127.0.0.1 --port {port}"
    (FOLDER / "bin/vllm").symlink_to(program)
    with process(own), endpoint("vllm", f"m={folder} --on local --engine vllm --engine-arg=--enforce-eager") as ours:
        wait_until(lambda: answers(address), seconds=600)
        theirs, through = compare({"by itself": address, "llmjob": ours}, clients=96)
    report("tokens/s, of vLLM's by itself", through, theirs, at_least=0.97)


def start() -> None:
    """From the command to the first token of a real llama-server, on an idle cluster."""

    def by_llmjob() -> float:
        started = time.monotonic()
        with endpoint("start", f"m={MODEL} --on cluster --engine llamacpp --gpus 0 --cpus 2 --context 256") as address:
            load(address, 1, 0, max_tokens=1)
            return time.monotonic() - started

    def by_script() -> float:
        """One login submits the job and holds the tunnel. It knows the node beforehand, and asks every 20 ms."""
        started, port = time.monotonic(), free_port()
        server = f"llama-server -m {MODEL} -t 2 -c 1024 -np 4 --fit off --host 0.0.0.0 --port {port}"
        submit = f"sbatch -w gpu01 -c 2 -J script -o /dev/null --wrap {shlex.quote(server)}; sleep 600"
        with serving(f"ssh -tt -L {port}:gpu01:{port} cluster {shlex.quote(f'bash -lc {shlex.quote(submit)}')}", port):
            seconds = time.monotonic() - started
        run("ssh cluster scancel -n script")
        wait_until(lambda: not run("ssh cluster squeue -h"))
        return seconds

    seconds = interleaved({"script": by_script, "llmjob": by_llmjob}, lambda way: way())
    table({"seconds": seconds})
    report("seconds more than the script", [ours - theirs for theirs, ours in zip(*seconds.values())], [1], at_most=1)


def replicas() -> None:
    """Throughput from one and from eight engines of two slots each."""
    rates = []
    for count in (1, 8):
        with endpoint("many", f"{STAND_IN} --on cluster --replicas {count} --parallel 2 --env SLOTS=2") as address:
            wait_until(lambda count=count: status("many")["models"][0]["replicas"] == count)  # type: ignore[misc]
            rates.append(load(address, 4 * count, 5, max_tokens=1, pace_ms=50)["requests_per_second"])
    print(f"1 replica: {rates[0]:.1f} requests/s; 8 replicas: {rates[1]:.1f}, or {rates[1] / rates[0]:.2f} times")


def prefixes() -> None:
    """First token from two real llama-servers, for four long documents that are each asked about four times."""
    dice = random.Random(1)
    words = ["river", "stone", "market", "winter", "engine", "garden", "letter", "signal", "harbour", "forest"]
    documents = [" ".join(dice.choices(words, k=500)) for _ in range(4)]
    order = dice.sample(documents * 4, 16)

    def mean_wait(addresses: list[str]) -> float:
        started = time.monotonic()
        for turn, document in enumerate(order):
            body = {"messages": [{"role": "user", "content": f"{document} Question {turn}?"}], "max_tokens": 1}
            url = f"http://{addresses[turn % len(addresses)]}/v1/chat/completions"
            urllib.request.urlopen(url, json.dumps(body).encode()).read()
        return (time.monotonic() - started) / len(order)

    model = f"{TESTBED}/models/chat.gguf --on local --context 1024 --parallel 4 --cpus 1"
    with endpoint("a", model) as first, endpoint("b", model) as second:
        in_turn = mean_wait([first, second])
    with endpoint("both", f"{model} --replicas 2") as address:
        wait_until(lambda: status("both")["models"][0]["replicas"] == 2)
        ours = mean_wait([address])
    print(f"first token: {in_turn:.2f} s round-robin, {ours:.2f} s by prefix, or {ours / in_turn:.2f} of it")
