"""Keeping a linear head from favouring the classes of the latest stage."""

from typing import Any

from torch import Tensor

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.balance import ClassPrior
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.step import StepPlugin


class ClassBalancePlugin(StepPlugin):
    """Trains on logits + log class count; attacks and predictions use the raw logits."""

    prior: ClassPrior | None = None

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        self.prior = None if has_many_heads(strategy.model) else ClassPrior()  # heads don't compete

    def logit_offsets(self, step: Step) -> Tensor | None:
        if self.prior is None:
            return None
        return self.prior.offsets(step.clean.rows.softened(step.classes).y)

    def observe(self, step: Step) -> None:
        if self.prior:
            self.prior.count(step.clean.rows.softened(step.classes).y)

    def _upgrade(self, state: dict[str, Any]) -> None:
        state["prior"] = next(iter(state.pop("_priors")), None)
