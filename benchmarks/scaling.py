"""How time and memory grow with the work. Each case has a fresh process, for a true peak."""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

import torch

from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.protocol.config import preset
from avalanche_robust.experiments.training.runner import run
from avalanche_robust.method.rows import Rows
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from benchmarks.timing import OURS, Row, seconds

# Samples, classes, stages.
RUNS = [(2_000, 40, 2), (20_000, 40, 2), (2_000, 400, 2), (2_000, 40, 20)]
# Rows in a stage, and their side; CIFAR-100's stages have 12,000 with the memory.
BOUNDARIES = [(12_000, 32), (120_000, 32), (12_000, 224)]


def scaling(device: torch.device, rounds: int) -> Iterator[Row]:
    for samples, classes, stages in RUNS:
        name = f"`run`, {samples:,} samples, {classes} classes, {stages} stages"
        yield _in_fresh_process(name, _small_run, samples, classes, stages, str(device))
    for rows, side in BOUNDARIES:
        name = f"Boundary set, {rows:,} fooled rows of {side}x{side}"
        yield _in_fresh_process(name, _fill_boundary, rows, side)


def _in_fresh_process(name: str, work: Callable[..., None], *arguments: Any) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        elapsed, megabytes = process.submit(_cost, work, *arguments).result()
    return Row(name, {OURS: elapsed}, f"peak memory +{megabytes:.0f} MiB")


def _cost(work: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    def peak() -> float:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

    before = peak()
    return seconds(lambda: work(*arguments)), peak() - before


def _small_run(samples: int, classes: int, stages: int, device: str) -> None:
    x, y = (
        torch.randint(256, (samples, 3, 16, 16), dtype=torch.uint8),
        torch.arange(samples) % classes,
    )
    data = Data(x, y, x[: samples // 5], y[: samples // 5], [str(c) for c in range(classes)])
    options = {"stages": stages, "mem_size": 400, "attacks": ("pgd",), "device": device}
    config = preset("cpu", "random", epochs=2, attack_steps=1, **options).config("taba", 0)
    with TemporaryDirectory() as out:
        run(config, out, data=data, progress=False)


def _fill_boundary(rows: int, side: int) -> None:
    y = torch.arange(64) % 2
    batch, is_old = Rows(torch.rand(64, 3, side, side), y, y), y == 0
    boundary = BoundaryTrackingPlugin().make_boundary(batch, rows)
    for _ in range(rows // 64):
        boundary.meet(batch, is_old)
        boundary.judge(batch, is_old, fooled=y >= 0)
    boundary.next_epoch()
