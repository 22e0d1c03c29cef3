"""Distilling on old images that have a patch of another image in them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.mixing import paste
from avalanche_robust.method.rows import Rows
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.distillation import CleanDistillationPlugin
from avalanche_robust.plugins.late import PLAIN_EPOCHS, LatePlugin
from avalanche_robust.plugins.recipe import find_plugins

PATCH_AREAS = 0.1, 0.5


class PatchDistillationPlugin(LatePlugin):
    """Gives `CleanDistillationPlugin` ever new images of the old classes, as exemplars are few.

    Each is an old image of the minibatch with a patch of any other, as in CutMix. Inputs that
    are not images get none.

    Args:
        share: How many it adds, as a share of the minibatch.
        delay: It is off for this many epochs of each experience, and then rises over four.
    """

    def __init__(self, share: float = 0.4, delay: int = PLAIN_EPOCHS) -> None:
        super().__init__(delay)
        if not 0 <= share <= 1:
            raise ValueError(f"share is {share}; it must be within [0, 1].")
        self.share = share

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        if not (listed := find_plugins(strategy, CleanDistillationPlugin)):
            raise ValueError("PatchDistillationPlugin feeds a CleanDistillationPlugin; list one.")
        self._distillation, self._stages = listed[0], stages

    def extra_rows(self, step: Step) -> Rows | None:
        batch = step.clean.rows
        count = round(self.share * self.strength(step.strategy) * len(batch))
        if not count or batch.x.ndim != 4 or self._distillation.teacher is None:
            return None
        if not (is_old := self._stages.is_old(batch)).any():
            return None
        old = batch[torch.multinomial(is_old.float(), count, replacement=True)]
        patches = batch.x[torch.randint(len(batch), (count,), device=batch.x.device)]
        step.notes[self] = replace(old, x=paste(old.x, patches, PATCH_AREAS))
        return step.notes[self]

    def loss(self, step: Step) -> Tensor | None:
        if (attacked := step.extra.get(self)) is None:
            return None
        distance = self._distillation.distance(step, step.notes[self], attacked)
        return self.strength(step.strategy) * distance
