"""Keeping a linear head from favouring the classes of the latest stage."""

from typing import Any

import torch

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.balance import ClassPrior
from avalanche_robust.plugins.step import Step, StepPlugin


class ClassBalancePlugin(StepPlugin):
    """Trains on logits + log class count; attacks and predictions use the raw logits."""

    def __init__(self) -> None:
        super().__init__()
        self._stages = Stages()
        self._priors: list[ClassPrior] = []
        self._covered: tuple[int, int] = (0, 0)
        self._active = False

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        self._stages, self._covered = stages, (0, 0)
        self._active = not has_many_heads(strategy.model)  # separate heads do not compete

    def adjust(self, step: Step) -> None:
        if not self._active:
            return
        logits = step.adversarial.logits
        classes = logits.shape[1]
        # In an online stage, classes go on arriving and the head may go on growing.
        if self._covered != (covered := (classes, len(self._stages.current))):
            labels = [label for _, label in self._stages.earlier | self._stages.current]
            seen = torch.isin(torch.arange(classes), torch.tensor(labels)).to(logits.device)
            # Mixed rows are half old and half new, so they have a prior of their own.
            self._priors, self._covered = [ClassPrior(seen), ClassPrior(seen)], covered
        for group, prior in zip(step.attacked, self._priors, strict=False):
            prior.count(group.rows.softened(classes).y)
            group.offsets = prior.offsets()
