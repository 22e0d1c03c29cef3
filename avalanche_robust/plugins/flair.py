"""FLAIR's loss (Cho et al., arXiv 2312.03289), the strongest published peer of TABA."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.losses import divergence
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.distillation import TeacherPlugin


class FLAIRPlugin(TeacherPlugin):
    """The whole loss for a single-head model, so the strategy's own criterion should return 0."""

    def __init__(self, alpha: float = 1.0, beta: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha
        self.beta = beta
        self._new = torch.empty(0)

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        super().begin_stage(strategy, stages)
        self.needs_clean_logits = self.teacher is not None
        new = sorted(label for _, label in stages.current - stages.earlier)
        self._new = torch.tensor(new, device=strategy.device)

    def loss(self, step: Step) -> Tensor:
        rows, logits = step.adversarial.rows, step.adversarial.logits
        labels = rows.softened(step.classes).y.to(logits)
        learning = bce(logits[:, self._new], labels[:, self._new])
        if (teacher := self.teacher) is None:
            return learning
        old = teacher.classes[0]
        old_share = len(old) / (len(old) + len(self._new))
        taught, taught_clean = teacher.logits(rows), teacher.logits(step.clean.rows)
        keeping = bce(logits[:, old], taught.sigmoid())
        flatness = divergence((logits - step.clean.logits)[:, old], taught - taught_clean).mean()
        return (1 - old_share) * learning + self.alpha * old_share * keeping + self.beta * flatness
