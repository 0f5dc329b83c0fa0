"""Memory and CPU: idle, under many streams, and for large batches and downloads."""

import hashlib
import http.server
import json
import os
import subprocess
import threading
import time
from contextlib import suppress

from harness import (
    FOLDER,
    STAND_IN,
    TESTBED,
    cpu_seconds,
    endpoint,
    find_role,
    load,
    peak_megabytes,
    report,
    run,
    status,
    wait_until,
)

IDLE_SECONDS = 30


def footprint() -> None:
    """Idle CPU and memory, memory at 2,000 streams, and the time from scancel to the end."""
    with endpoint("idle", f"{STAND_IN} --on cluster") as address:
        pids = {"supervisor": status("idle")["pid"]} | {
            role: find_role(role) for role in ("relay", "job", "agent", "process-tree")
        }
        time.sleep(6)  # The agent samples more at first.
        before = {role: cpu_seconds(pid) for role, pid in pids.items()}
        time.sleep(IDLE_SECONDS)
        shares = {role: (cpu_seconds(pid) - before[role]) / IDLE_SECONDS for role, pid in pids.items()}
        for role, pid in pids.items():
            print(f"idle {role}: {shares[role]:.3%} of a core, {peak_megabytes(pid):.0f} MB")
        report("idle memory of the largest, in MB", [max(map(peak_megabytes, pids.values()))], [1], at_most=30)
        report("idle relay, in % of a core", [shares["relay"]], [0.01], at_most=0.1)
        report("idle supervisor, which may run there too", [shares["supervisor"]], [0.01], at_most=0.1)
        load(address, 2000, 0, stream=True, max_tokens=500, pace_ms=30)
        report("gateway at 2,000 streams of 500 tokens, in MB", [peak_megabytes(pids["supervisor"])], [1], at_most=150)
        started = time.monotonic()
        run(f"ssh cluster scancel {status('idle')['jobs'][0]['id']}")
        wait_until(lambda: status("idle")["state"] == "ended")
        print(f"scancel to ended: {time.monotonic() - started:.1f} s")


def peak_of(arguments: list[str], **env: str) -> tuple[float, float]:
    """The seconds that a command takes, and the peak megabytes of it or any child that it waits for."""
    started = time.monotonic()
    child = subprocess.Popen(arguments, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0.0
    while child.poll() is None:
        with suppress(OSError, StopIteration, RuntimeError):
            peak = max(peak, peak_megabytes(child.pid))
            peak = max(peak, peak_megabytes(find_role("store")))
        time.sleep(0.2)
    if child.returncode:
        raise RuntimeError(arguments)
    return time.monotonic() - started, peak


def batch() -> None:
    """Time and memory for 100,000 and a million requests, as lines and as rows; and to resume the rows."""
    engine = ["m", "--command", "stand-in --port {port}", "--on", "local", "--parallel", "64"]
    for count in (100_000, 1_000_000):
        (FOLDER / "in.jsonl").write_text('{"prompt": "Hi", "max_tokens": 1}\n' * count)
        (FOLDER / "in.csv").write_text("id,text\n" + "".join(f"{number},Hi\n" for number in range(count)))
        rows = ["in.csv", "out.parquet", "--prompt", "{text}", "--max-tokens", "1"]
        seconds = {}
        for way, (source, output, *options) in {
            "lines": ["in.jsonl", "out.jsonl"],
            "rows": rows,
            "resumed": rows,
        }.items():
            files = [str(FOLDER / source), "-o", str(FOLDER / output)]
            seconds[way], peak = peak_of(["llmjob", "batch", *files, *engine, *options])
            print(f"{count} {way}: {seconds[way]:.1f} s, {peak:.0f} MB")
        report("rows a second, of lines a second", [seconds["lines"]], [seconds["rows"]], at_least=0.9)
        for written in FOLDER.glob("out.*"):
            written.unlink()


def download() -> None:
    """Memory while pulling 2 GiB from a local server."""
    size, block = 2 << 30, bytes(1 << 20)
    head = (TESTBED / "models/embed.gguf").read_bytes()[: len(block)]
    digest = hashlib.sha256(head)
    for _ in range(size // len(block) - 1):
        digest.update(block)
    listing = json.dumps([{"path": "m.gguf", "size": size, "lfs": {"oid": digest.hexdigest()}}]).encode()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(206 if "range" in self.headers else 200)
            self.end_headers()
            if "range" not in self.headers:
                self.wfile.write(listing)
                return
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            with suppress(ConnectionError):
                for offset in range(first, last + 1, len(block)):
                    self.wfile.write(block if offset else head)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        pull = ["llmjob", "models", "pull", "hf:o/r", "--on", "local", "--store", str(FOLDER / "store")]
        seconds, peak = peak_of(pull, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
    print(f"2 GiB download: {seconds:.1f} s, {peak:.0f} MB")
