"""Training on adversarial blends of boundary samples."""

from typing import Any

from torch import Tensor

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.balance import ClassPrior
from avalanche_robust.method.boundary import NEW, OLD
from avalanche_robust.method.losses import soft_cross_entropy
from avalanche_robust.method.mixing import mix, mix_across_heads
from avalanche_robust.method.rows import Rows
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.balance import ClassBalancePlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.step import StepPlugin

MOST_ROWS = 2**16


class MixingPlugin(StepPlugin):
    """From the second stage on, adds mixed samples to each step. `TABAPlugin` has the options."""

    def __init__(
        self,
        rows: int | None = None,
        weight: float = 1.0,
        boundary_only: bool = True,
        task_aware: bool = True,
        lam_range: tuple[float, float] = (0.45, 0.55),
    ) -> None:
        if rows is not None and not (isinstance(rows, int) and 0 <= rows <= MOST_ROWS):
            raise ValueError(
                f"mixed_rows is {rows!r}; it must be a whole number, 0 to {MOST_ROWS}."
            )
        if not weight >= 0:
            raise ValueError(f"mix_weight is {weight}; it must be 0 or more.")
        if not 0 <= lam_range[0] <= lam_range[1] <= 1:
            raise ValueError(f"lam_range is {lam_range}; it must be (low, high) within [0, 1].")
        self.rows, self.extra_weight, self.lam_range = rows, weight, lam_range
        self.boundary_only, self.task_aware = boundary_only, task_aware
        self._count = 0
        self._prior: ClassPrior | None = None

    def tracker_in(self, strategy: Any) -> BoundaryTrackingPlugin | None:
        """The strategy's tracker of the samples that pairs are drawn from."""
        trackers = find_plugins(strategy, BoundaryTrackingPlugin)
        return next((t for t in trackers if t.only_fooled == self.boundary_only), None)

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        if (tracker := self.tracker_in(strategy)) is None:
            raise ValueError("MixingPlugin draws from a BoundaryTrackingPlugin; list one with it.")
        self._tracker, self._loss = tracker, any_trait(strategy, "soft_loss") or soft_cross_entropy
        count = max(1, strategy.train_mb_size // 2) if self.rows is None else self.rows
        self._count = count if stages.index > 0 else 0
        # Blends are half old and half new, so they have class counts of their own.
        balances = find_plugins(strategy, ClassBalancePlugin) and not has_many_heads(strategy.model)
        self._prior = ClassPrior() if balances else None

    def extra_rows(self, step: Step) -> Rows | None:
        if not self._count:
            return None
        pool = self._tracker.meet(step).current
        sides = (OLD, NEW) if self.task_aware else (None, None)
        old, new = (pool.draw(self._count, side).softened(step.classes) for side in sides)
        lam = old.x.new_empty(self._count).uniform_(*self.lam_range)
        return (mix_across_heads if has_many_heads(step.model) else mix)(old, new, lam)

    def loss(self, step: Step) -> Tensor | None:
        if (mixed := step.extra.get(self)) is None:
            return None
        logits = mixed.logits + self._prior.offsets(mixed.rows.y) if self._prior else mixed.logits
        return mixed.weight * self._loss(logits, mixed.rows.y).mean()

    def observe(self, step: Step) -> None:
        if self._prior and self in step.extra:
            self._prior.count(step.extra[self].rows.y)

    def _upgrade(self, state: dict[str, Any]) -> None:
        del state["_mix"]
        state.update(extra_weight=state.pop("weight"), _loss=state.pop("_soft_loss"), _prior=None)
