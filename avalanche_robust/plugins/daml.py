"""Distillation with an additional memory loss (Mukai et al., 2024)."""

import torch
from avalanche.training.storage_policy import ExemplarsBuffer
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy

from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.rows import join
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.distillation import TeacherPlugin
from avalanche_robust.plugins.memory import MemoryBatchPlugin


class DAMLPlugin(MemoryBatchPlugin, TeacherPlugin):
    """The whole loss for a single-head model, so the strategy's own criterion should return 0.

    Args:
        storage_policy: The buffer.
        rows: The size of each of its two memory batches.
        weight: Of the second one's cross-entropy.
    """

    def __init__(self, storage_policy: ExemplarsBuffer, rows: int, weight: float = 0.2) -> None:
        super().__init__(storage_policy, 2 * rows)
        self.weight = weight

    def begin_stage(self, strategy: object, stages: Stages) -> None:
        MemoryBatchPlugin.begin_stage(self, strategy, stages)
        TeacherPlugin.begin_stage(self, strategy, stages)
        self._seen = torch.tensor(sorted(y for _, y in stages.earlier | stages.current))

    def loss(self, step: Step) -> Tensor:
        rows, logits = step.adversarial.rows.softened(step.classes), step.adversarial.logits
        memory_loss = logits.new_zeros(())
        if (replayed := step.extra.get(self)) is not None:
            half = len(replayed.rows) // 2
            rows = join(rows, replayed.rows[:half].softened(step.classes))
            logits = torch.cat([logits, replayed.logits[:half]])
            memory_loss = cross_entropy(replayed.logits[half:], replayed.rows.y[half:])
        targets = rows.y
        if (teacher := self.teacher) is not None:
            targets = targets.index_copy(1, teacher.classes[0], teacher.logits(rows).sigmoid())
        seen = self._seen = self._seen.to(logits.device)
        binary = bce(logits[:, seen], targets[:, seen], reduction="none").sum(dim=1).mean()
        return binary + self.weight * memory_loss
