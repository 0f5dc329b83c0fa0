"""The bundle's llmjob, with a home of its own."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMMAND_SECONDS = 240
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
PROFILE = """default = "check"
[profiles.check]
on = "local"
gpus = 1
engine-path = "{folder}/bin/llama-server"
store = "{folder}/store"
engine-arg = ["--device=Vulkan0"]
"""
# No driver tells of the software device.
SOFTWARE_DEVICE = """gpu-vendor = "nvidia"
gpu-memory = "2G"
"""


class Llmjob:
    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self.folder = folder
        self.program = folder / "bin/llmjob"
        self.engine = folder / "bin/llama-server"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("LLMJOB_")}
        self.env["LLMJOB_HOME"] = str(folder / "home")
        profile = PROFILE.format(folder=folder)
        if is_rehearsal:
            self.env["GGML_VK_VISIBLE_DEVICES"] = "0"
            profile += SOFTWARE_DEVICE
        (folder / "home").mkdir(mode=0o700)
        (folder / "home/config.toml").write_text(profile)

    def model(self, name: str) -> Path:
        return self.folder / f"{name}.gguf"

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.program), *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=COMMAND_SECONDS, check=False)

    def run(self, *arguments: str) -> str:
        done = self.attempt(*arguments)
        if done.returncode:
            raise RuntimeError(f"llmjob {' '.join(arguments)}\n{done.stderr}")
        return done.stdout.strip()

    @contextmanager
    def serve(self, name: str, *options: str) -> Iterator[Endpoint]:
        try:
            url = self.run("serve", str(self.model(name)), "--port", "auto", "--detach", *options)
            yield Endpoint(self, url.split("/")[2])
        finally:
            self.attempt("stop", "--all")

    def estimate(self, name: str) -> float:
        """In bytes, for the slots and the context that llmjob chooses."""
        plan = self.attempt("serve", str(self.model(name)), "--dry-run", "--port", "auto")
        total = re.search(r"working memory = ([\d.]+) (\w+)", plan.stdout + plan.stderr)
        if not total:
            raise RuntimeError(f"the plan holds no estimate\n{plan.stderr}")
        return float(total[1]) * UNITS[total[2]]


@dataclass(frozen=True)
class Endpoint:
    llmjob: Llmjob
    # HOST:PORT
    address: str

    def status(self) -> Any:
        return json.loads(self.llmjob.run("status", "--json"))

    def engine_socket(self) -> str:
        arguments: list[str] = self.status()["models"][0]["engine_arguments"]
        return arguments[arguments.index("--host") + 1]
