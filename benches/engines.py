"""What llmjob does to the speed of engines: real ones, and their start."""

import shlex
import time

from harness import (
    FOLDER,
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
