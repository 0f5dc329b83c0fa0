"""The build backend that pip runs: maturin's, with what it takes for the result to run on any cluster.

A Linux executable is linked by zig against glibc 2.17, since it is uploaded to clusters that are older than the machine
that built it. $LLMJOB_AGENTS names more of Rust's Linux targets, with commas or spaces between them. An executable for
each is installed beside the command, which is where llmjob looks for another platform's agent.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]
from maturin import build_editable, build_sdist, get_requires_for_build_editable, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = Mapping[str, Any] | None

FOR_OLD_GLIBC = ["--zig", "--compatibility", "manylinux2014"]
ZIG = "ziglang>=0.14,<0.18"
# maturin puts the files in this folder's `scripts` beside the command.
DATA = Path("llmjob.data")


def agent_targets() -> list[str]:
    targets = os.environ.get("LLMJOB_AGENTS", "").replace(",", " ").split()
    for target in targets:
        if not target.endswith("-unknown-linux-gnu"):
            sys.exit(f"LLMJOB_AGENTS: {target} is not a Linux target, such as x86_64-unknown-linux-gnu")
    return targets


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    requirements: list[str] = maturin.get_requires_for_build_wheel(config_settings)
    return [*requirements, ZIG] if has_glibc() or agent_targets() else requirements


def run_maturin(folder: str, settings: Settings, arguments: list[str]) -> str:
    """Returns the name of the wheel that it has put in the folder."""
    users_arguments = maturin.get_maturin_pep517_args(settings)
    name: str = maturin.build_wheel(folder, {"maturin.build-args": [*arguments, *users_arguments]})
    return name


def build_agent(target: str, settings: Settings) -> None:
    if shutil.which("rustup"):
        subprocess.run(["rustup", "target", "add", target], check=True)

    with tempfile.TemporaryDirectory() as folder:
        name = run_maturin(folder, settings, [*FOR_OLD_GLIBC, "--target", target])
        with zipfile.ZipFile(Path(folder, name)) as wheel:
            [command] = [member for member in wheel.namelist() if member.endswith("/scripts/llmjob")]
            agent = DATA / "scripts" / f"llmjob-{target}"
            agent.parent.mkdir(parents=True, exist_ok=True)
            agent.write_bytes(wheel.read(command))
            agent.chmod(0o755)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    # Only this interpreter sees the packages that pip has installed for the build.
    os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    try:
        for target in agent_targets():
            build_agent(target, config_settings)
        return run_maturin(wheel_directory, config_settings, FOR_OLD_GLIBC if has_glibc() else [])
    finally:
        shutil.rmtree(DATA, ignore_errors=True)
