"""Checks llmjob on this machine's GPU, and prints a table. It needs Python 3.9, a Vulkan driver and 6 GB in TMPDIR."""

from __future__ import annotations

import argparse
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from checks import CHECKS, check_all
from llmjob_command import Llmjob
from scale import REAL, REHEARSAL, Row

NO_DEVICE = """error: llama-server finds no Vulkan device
{output}
hint: name the driver's manifest, as in VK_DRIVER_FILES=/usr/share/vulkan/icd.d/nvidia_icd.json"""


def unpack_programs(folder: Path) -> None:
    with (
        zipfile.ZipFile(Path(__file__).parent) as bundle,
        bundle.open("programs.tar.xz") as packed,
        tarfile.open(fileobj=packed, mode="r|xz") as archive,
    ):
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def find_device(llmjob: Llmjob) -> str:
    listing = subprocess.run(
        [llmjob.engine, "--list-devices"], env=llmjob.env, capture_output=True, text=True, check=False
    )
    for line in listing.stdout.splitlines():
        if line.strip().startswith("Vulkan0:"):
            return line.strip()
    sys.exit(NO_DEVICE.format(output=(listing.stdout + listing.stderr).strip()))


def print_row(row: Row) -> None:
    result = {True: "ok", False: "FAILED", None: "skipped"}[row.passed]
    print(f"{row.check:22}{result:9}{row.figures}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--software", action="store_true", help="rehearse on Mesa's software device, with tiny models")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), help="for when GPU time is short")
    arguments = parser.parse_args()
    is_rehearsal = arguments.software
    # As an exception, a signal still stops the endpoint and removes the models.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started = time.monotonic()
    failures = 0
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name).resolve()
        unpack_programs(folder)
        llmjob = Llmjob(folder, is_rehearsal)
        print(f"{llmjob.run('--version')} on {find_device(llmjob)}\n")
        print(f"{'CHECK':22}{'RESULT':9}FIGURES")
        for row in check_all(llmjob, REHEARSAL if is_rehearsal else REAL, arguments.only):
            print_row(row)
            failures += row.passed is False
    print(f"\n{failures} failed, in {time.monotonic() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
