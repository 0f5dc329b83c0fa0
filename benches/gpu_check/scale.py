"""How large the checks are, and the rows that they print."""

from __future__ import annotations

from dataclasses import dataclass

from random_model import Dimensions


@dataclass(frozen=True)
class Row:
    check: str
    passed: bool | None
    figures: str


@dataclass(frozen=True)
class Scale:
    # The first also serves for recovery and throughput.
    models: tuple[Dimensions, Dimensions]
    clients: int
    # In one round, for all its clients together.
    tokens: int
    # The numbers of clients at which speeds are compared.
    crowds: tuple[int, ...]
    long_prompt: int

    def tokens_for(self, clients: int) -> int:
        """For each client, so that a round takes about as long with any number of them."""
        return max(min(self.tokens // clients, self.tokens // 4), 16)


REAL = Scale(
    models=(
        Dimensions("1B", layers=16, width=2048, hidden=8192, heads=32, vocabulary=128_256),
        Dimensions("8B", layers=32, width=4096, hidden=14_336, heads=32, vocabulary=128_256),
    ),
    clients=16,
    tokens=512,
    crowds=(1, 8, 64),
    long_prompt=16_000,
)
REHEARSAL = Scale(
    models=(
        Dimensions("4M", layers=6, width=256, hidden=512, heads=8, vocabulary=1024),
        Dimensions("16M", layers=8, width=512, hidden=512, heads=8, vocabulary=1024),
    ),
    clients=2,
    tokens=48,
    crowds=(1, 3),
    long_prompt=200,
)
