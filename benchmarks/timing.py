"""Clocks, and the rows of the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

OURS, PLAIN, TUNED = "ours", "plain", "hand-tuned"


@dataclass(frozen=True)
class Row:
    """`seconds` has an entry for each stack that was timed."""

    path: str
    seconds: dict[str, float]
    note: str = ""

    def line(self) -> str:
        ours = self.seconds[OURS]
        peers = [
            f"{self.seconds[name]:.3g} s, {self.seconds[name] / ours:.2f}x"
            if name in self.seconds
            else ""
            for name in (PLAIN, TUNED)
        ]
        return f"| {' | '.join([self.path, f'{ours:.3g} s', *peers, self.note])} |"


HEADER = f"| Path | Ours | {PLAIN.capitalize()} | {TUNED.capitalize()} | Note |\n{'| --- ' * 5}|"


def seconds(work: Callable[[], object], wait: bool = True) -> float:
    started = time.perf_counter()
    work()
    if wait and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(runners: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each runner's best time. They take turns, so that a busy spell falls on all of them."""
    laps = [{name: seconds(work) for name, work in runners.items()} for _ in range(rounds)]
    return {name: min(lap[name] for lap in laps) for name in runners}
