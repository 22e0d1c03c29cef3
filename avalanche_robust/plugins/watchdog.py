"""Stopping a run whose inputs are no pixels or whose loss has diverged."""

import torch
from torch import Tensor

from avalanche_robust.method.pixels import PixelScale

GPU_INTERVAL = 128  # looking makes a GPU wait, so there the evidence is gathered between looks


class Watchdog:
    def __init__(self, scale: PixelScale, device: torch.device, clip: bool) -> None:
        self.scale = scale
        self.clip = clip
        self._interval = GPU_INTERVAL if device.type == "cuda" else 1
        self._sightings = 0
        self._low, self._high = torch.full((2,), 0.5, device=device)
        self._finite = torch.ones((), dtype=torch.bool, device=device)

    def pixels(self, x: Tensor) -> Tensor:
        """`x` without the rounding that undoing a normalisation leaves."""
        if not self.clip:
            low, high = torch.aminmax(x)
            self._low, self._high = self._low.minimum(low), self._high.maximum(high)
            self._look()
        return x.clamp(0, 1)

    def see_loss(self, loss: Tensor) -> None:
        self._finite &= torch.as_tensor(loss).isfinite().all()
        self._look()

    def check(self) -> None:
        self.scale.check(self._low.item(), self._high.item())
        if not self._finite:
            raise FloatingPointError(
                "Training diverged: the loss, or the attack's gradient, is no longer finite. "
                "Lower the learning rate, or pass fast=False to rule out bf16."
            )

    def _look(self) -> None:
        if self._sightings % self._interval == 0:
            self.check()
        self._sightings += 1
