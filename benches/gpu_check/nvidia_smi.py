"""What NVIDIA's own tool says of this machine's GPUs."""

from __future__ import annotations

import csv
import shutil
import subprocess
from dataclasses import dataclass

MIB = 1 << 20
QUERY = "--query-gpu=name,memory.total,memory.used,utilization.gpu,power.draw,temperature.gpu"


@dataclass(frozen=True)
class Card:
    """Memory is in bytes. What the card does not report is None."""

    name: str
    memory_total: float | None
    memory_used: float | None
    utilisation: float | None
    power: float | None
    temperature: float | None


def number(text: str, unit: int = 1) -> float | None:
    """In place of a number it prints `[N/A]` or `[Not Supported]`."""
    return None if text.startswith("[") else float(text) * unit


def cards() -> list[Card]:
    if not shutil.which("nvidia-smi"):
        return []
    lines = subprocess.check_output(["nvidia-smi", QUERY, "--format=csv,noheader,nounits"], text=True).splitlines()
    return [
        Card(name, number(total, MIB), number(used, MIB), number(busy), number(power), number(temperature))
        for name, total, used, busy, power, temperature in csv.reader(lines, skipinitialspace=True)
    ]


def memory_used() -> float | None:
    """On all cards together, since Vulkan numbers them in its own way."""
    figures = [card.memory_used for card in cards() if card.memory_used is not None]
    return sum(figures) if figures else None
