"""The one examination that a model has before any attack, in training as in measuring."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.gradients import NO_GRADIENT, Findings, examine_gradient
from avalanche_robust.checks.modes import seeded
from avalanche_robust.checks.outputs import Model, Reading, read
from avalanche_robust.checks.steadiness import RANDOM, is_random, statistics_watched

ROWS = 8


def examine(
    model: Model,
    x: Tensor,
    y: Tensor,
    *,
    found: Sequence[str] = (),
    embeds: bool = False,
    steady: bool = True,
    gradient: bool = True,
) -> Reading:
    """How to read `model`, which is in eval mode and takes the pixels `x` of the classes `y`.

    Nothing changes: no statistic, gradient or random state.

    found: faults of the data, to report together with the model's.
    embeds: its output goes to a head outside it.
    steady, gradient: whether it must be deterministic, and have a true gradient.

    Raises:
        Unfit: with every fault.
    """
    faults = list(found)
    with torch.inference_mode(False), torch.no_grad(), seeded(0, x.device), true_fp32(x.device):
        rows = torch.arange(ROWS, device=x.device) % len(x)
        x, y = x.detach()[rows], y[rows]
        with statistics_watched(faults):
            try:
                reading = read(model, x, y, embeds)
            except Unfit as error:
                faults += error.faults
            else:
                if steady and is_random(partial(reading.logits, model), x):
                    faults.append(RANDOM)
        if gradient and len(faults) == len(found):
            reading = _with_true_gradient(model, reading, x, faults)
    if faults:
        raise Unfit(*faults)
    return reading


def _with_true_gradient(model: Model, reading: Reading, x: Tensor, faults: list[str]) -> Reading:
    def findings(reading: Reading) -> Findings:
        with seeded(0, x.device):
            return examine_gradient(partial(reading.logits, model), x)

    try:
        found = findings(reading)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        found = Findings(f"The model's input gradient cannot be computed. PyTorch says: {error}")
    if found != Findings() and found.fault != NO_GRADIENT:
        with suppress(RuntimeError):  # it may need its detach(), as before numpy()
            second = findings(mended := replace(reading, mended=True))
            if second == Findings() or (found.fault and not second.fault):
                reading, found = mended, second
    if found.fault:
        faults.append(found.fault)
    return replace(reading, rough=found.rough)
