"""Tracking the samples that lie near the decision boundary."""

from typing import Any

import torch

from avalanche_robust.bridge.stages import LONGEST_ONLINE_STAGE, Stages, is_online
from avalanche_robust.method.boundary import NEW, OLD, BoundarySet
from avalanche_robust.method.rows import Rows, join
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.step import StepPlugin

POOLS = 4  # old and new, for this epoch and the next


class BoundaryTrackingPlugin(StepPlugin):
    """Keeps the clean samples that were misclassified under attack in the last epoch.

    Args:
        max_megabytes: The cap on the images held. Past it, those held are a uniform sample.
        only_fooled: False keeps every sample, which is what plain Mixup draws from.
    """

    _has_met = False

    def __init__(self, *, max_megabytes: float = 256, only_fooled: bool = True) -> None:
        if not max_megabytes > 0:
            raise ValueError(f"max_megabytes is {max_megabytes}; it must be above 0.")
        self.max_megabytes = max_megabytes
        self.only_fooled = only_fooled
        self.boundary: BoundarySet | None = None
        self.size = 0  # how many rows were fooled in the last epoch, held or not
        self.rows_seen = 0  # out of how many
        self._judged = 0
        self._stages = Stages()
        self._expected_rows = 0

    @property
    def samples(self) -> Rows | None:
        """The boundary samples held: `.x` as pixels in [0, 1], and `.y`."""
        if self.boundary is None:
            return None
        return join(self.boundary.current.side(OLD), self.boundary.current.side(NEW))

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        self.boundary, self._stages, self._has_met = None, stages, False

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        online = is_online(strategy.experience)
        self._expected_rows = LONGEST_ONLINE_STAGE if online else len(strategy.adapted_dataset)

    def make_boundary(self, like: Rows, expected_rows: int) -> BoundarySet:
        affordable = int(self.max_megabytes * 2**20 / POOLS / like.x[0].nbytes)
        return BoundarySet(like, max(1, min(affordable, expected_rows)))

    def meet(self, step: Step) -> BoundarySet:
        """The boundary set. In a stage's first epoch, it has now met this step's samples too."""
        clean = step.clean.rows
        if self.boundary is None:
            self.boundary = self.make_boundary(clean, self._expected_rows)
        if not self._has_met:
            self.boundary.meet(clean, self._stages.is_old(clean))
            self._has_met = True
        return self.boundary

    def extra_rows(self, step: Step) -> None:
        self.meet(step)

    def observe(self, step: Step) -> None:
        boundary, self._has_met = self.meet(step), False
        judged = [(step.clean.rows, step.adversarial.logits)]
        for group in step.replayed:
            boundary.meet(group.rows, self._stages.is_old(group.rows))
            judged.append((group.rows, group.logits))
        for clean, logits in judged:
            fooled = logits.argmax(dim=1) != clean.labels
            keep = fooled if self.only_fooled else torch.ones_like(fooled)
            boundary.judge(clean, self._stages.is_old(clean), keep)
            self._judged += len(clean)

    def end_epoch(self, strategy: Any) -> None:
        if self.boundary is not None:
            self.size = int(self.boundary.upcoming.counts.sum())
            self.rows_seen, self._judged = self._judged, 0
            self.boundary.next_epoch()
