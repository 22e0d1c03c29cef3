"""Keeping a linear head from favouring the classes of the latest stage."""

from typing import Any

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.balance import ClassPrior
from avalanche_robust.plugins.step import Step, StepPlugin


class ClassBalancePlugin(StepPlugin):
    """Trains on logits + log class count; attacks and predictions use the raw logits."""

    def __init__(self) -> None:
        super().__init__()
        self._priors: list[ClassPrior] = []

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        # Separate heads do not compete. Mixed rows, half old and half new, have their own prior.
        self._priors = [] if has_many_heads(strategy.model) else [ClassPrior(), ClassPrior()]

    def adjust(self, step: Step) -> None:
        for group, prior in zip(step.attacked, self._priors, strict=False):
            group.offsets = prior.offsets_after(group.rows.softened(group.logits.shape[1]).y)
