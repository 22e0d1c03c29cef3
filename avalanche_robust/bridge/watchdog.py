"""Stopping a run whose inputs are no pixels, whose labels are no classes, or that has diverged."""

from dataclasses import replace

import torch
from torch import Tensor

from avalanche_robust.checks.faults import Unfit
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows

GPU_INTERVAL = 128  # looking makes a GPU wait, so there the evidence is gathered between looks

NO_CLASS = (
    "A label is negative, or a row of class weights does not add up to 1. An attack needs one "
    "true class for each sample: drop unlabelled samples. Multi-label data are not supported."
)


class Watchdog:
    def __init__(self, scale: PixelScale, device: torch.device, clip: bool = False) -> None:
        self.scale = scale
        self.clip = clip
        self._interval = 1 if device.type == "cpu" else GPU_INTERVAL
        self._sightings = self._rows = 0
        self._low = torch.full((), torch.inf, device=device)
        self._high = -self._low
        self._finite, self._labelled = torch.ones(2, dtype=torch.bool, device=device)

    def faults_of(self, rows: Rows, is_first: bool = True) -> list[str]:
        self._note(rows)
        self._rows = self._rows if is_first else 1  # a narrow range says nothing of later rows
        faults = self._faults()
        if rows.y.ndim == 2 and ((rows.y.sum(1) - 1).abs() > 0.02).any():
            faults.append(NO_CLASS)
        return faults

    def passed(self, rows: Rows) -> Rows:
        """`rows` without the rounding that undoing a normalisation leaves."""
        self._note(rows)
        self._look()
        return replace(rows, x=rows.x.clamp(0, 1), y=rows.y.clamp(min=0))

    def see_loss(self, loss: Tensor) -> None:
        self._finite = self._finite & torch.as_tensor(loss).isfinite().all()
        self._look()

    def check(self) -> None:
        if faults := self._faults():
            raise Unfit(*faults)
        if not self._finite:
            raise FloatingPointError(
                "Training diverged: the loss, or the attack's gradient, is no longer finite. "
                "Lower the learning rate, or pass fast=False to rule out bf16. If this is the "
                "first step, the model cannot yet predict in eval mode: give layers such as "
                "BatchRenorm2D their running_mean and running_var."
            )

    def _note(self, rows: Rows) -> None:
        if len(rows) and not self.clip:
            low, high = torch.aminmax(rows.x)
            self._low, self._high = self._low.minimum(low), self._high.maximum(high)
            self._rows += len(rows)
        self._labelled = self._labelled & (rows.y >= 0).all()

    def _faults(self) -> list[str]:
        span = self._low.item(), self._high.item(), self._rows
        return (self.scale.faults(*span) if self._rows else []) + [NO_CLASS] * (not self._labelled)

    def _look(self) -> None:
        if self._sightings % self._interval == 0:
            self.check()
        self._sightings += 1
