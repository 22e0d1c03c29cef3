"""How long the package takes to start, beside `import torch`."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import OURS, Row, race

COMMANDS = {
    "`avalanche-robust --help`": ["-m", "avalanche_robust", "--help"],
    "`from avalanche_robust import PGD`": ["-c", "from avalanche_robust import PGD"],
    "torch": ["-c", "import torch"],
}


def start_up(device: torch.device, rounds: int) -> Iterator[Row]:
    start = partial(subprocess.run, check=True, capture_output=True)
    times = race({k: partial(start, [sys.executable, *c]) for k, c in COMMANDS.items()}, 3 * rounds)
    baseline = times.pop("torch")
    for name, elapsed in times.items():
        yield Row(name, {OURS: elapsed}, f"{elapsed / baseline:.2f} times `import torch`")
