"""Training on adversarial blends of boundary samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.boundary import NEW, OLD
from avalanche_robust.method.losses import soft_cross_entropy
from avalanche_robust.method.mixing import mix, mix_across_heads
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.step import Group, Step, StepPlugin, find_plugins


class MixingPlugin(StepPlugin):
    """From the second stage on, adds mixed rows to each step. `TABAPlugin` has the options."""

    def __init__(
        self,
        rows: int | None = None,
        weight: float = 1.0,
        boundary_only: bool = True,
        task_aware: bool = True,
        lam_range: tuple[float, float] = (0.45, 0.55),
    ) -> None:
        super().__init__()
        if rows is not None and (not isinstance(rows, int) or rows < 0):
            raise ValueError(f"mixed_rows is {rows!r}; it must be a whole number of 0 or more.")
        if not weight >= 0:
            raise ValueError(f"mix_weight is {weight}; it must be 0 or more.")
        if not 0 <= lam_range[0] <= lam_range[1] <= 1:
            raise ValueError(f"lam_range is {lam_range}; it must be (low, high) within [0, 1].")
        self.rows = rows
        self.weight = weight
        self.boundary_only = boundary_only
        self.task_aware = task_aware
        self.lam_range = lam_range
        self._count = 0
        self._mix = mix
        self._soft_loss: Callable[[Tensor, Tensor], Tensor] = soft_cross_entropy
        self._tracker: BoundaryTrackingPlugin

    def tracker_in(self, strategy: Any) -> BoundaryTrackingPlugin | None:
        """The strategy's tracker of the samples that pairs are drawn from."""
        trackers = find_plugins(strategy, BoundaryTrackingPlugin)
        return next((t for t in trackers if t.only_fooled == self.boundary_only), None)

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        if (tracker := self.tracker_in(strategy)) is None:
            raise ValueError("MixingPlugin draws from a BoundaryTrackingPlugin; list one with it.")
        self._tracker = tracker
        count = max(1, strategy.train_mb_size // 2) if self.rows is None else self.rows
        self._count = count if stages.index > 0 else 0
        self._mix = mix_across_heads if has_many_heads(strategy.model) else mix
        self._soft_loss = any_trait(strategy, "soft_loss") or soft_cross_entropy

    def mixed_rows(self, classes: int) -> Group | None:
        if not self._count or self._tracker.boundary is None:
            return None
        pool = self._tracker.boundary.current
        sides = (OLD, NEW) if self.task_aware else (None, None)
        old, new = (pool.draw(self._count, side).softened(classes) for side in sides)
        lam = old.x.new_empty(self._count).uniform_(*self.lam_range)
        return Group(self._mix(old, new, lam), self.weight)

    def loss(self, step: Step) -> Tensor | None:
        if (mixed := step.mixed) is None:
            return None
        logits = mixed.logits if mixed.offsets is None else mixed.logits + mixed.offsets
        return mixed.weight * self._soft_loss(logits, mixed.rows.y).mean()
