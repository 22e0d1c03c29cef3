"""Calibrated logits and robustness-aware replay (Mi et al., arXiv 2311.17608)."""

from typing import Any

import torch
from avalanche.training.storage_policy import ExemplarsBuffer
from torch import Tensor
from torch.nn.functional import cross_entropy

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.bridge.stages import Stages, class_keys
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.adversarial import clean_batches
from avalanche_robust.plugins.memory import MemoryBatchPlugin


class RAERPlugin(MemoryBatchPlugin):
    """A memory batch in each step, both batches under cross-entropy on calibrated logits.

    Args:
        storage_policy: The buffer, which is offered only samples that are hard to fool.
        rows: The size of the memory batch.
        attack: The PGD whose steps are counted.
        alpha: Added to the logits of the classes that `alpha_on` names, "new" or "old".
        threshold: A sample may be stored if fewer than this share of the steps fool the model.
    """

    sets_class_means = False  # its memory may lack a class

    def __init__(
        self,
        storage_policy: ExemplarsBuffer,
        rows: int,
        attack: PGD,
        alpha: float = 3.5,
        alpha_on: str = "old",
        threshold: float = 0.5,
    ) -> None:
        super().__init__(storage_policy, rows)
        if alpha_on not in ("new", "old"):
            raise ValueError(f"alpha_on is {alpha_on!r}; it must be 'new' or 'old'.")
        self.attack, self.alpha, self.alpha_on, self.threshold = attack, alpha, alpha_on, threshold

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.store(strategy, strategy.experience.dataset)

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        super().begin_stage(strategy, stages)
        stores = filter(len, (self.storage_policy.buffer, strategy.experience.dataset))
        labels = torch.tensor([y for data in stores for _, y in class_keys(data, strategy)])
        seen = torch.tensor(sorted(y for _, y in stages.earlier | stages.current))
        counts = (labels[:, None] == seen).sum(0).clamp(min=1)
        is_new = torch.tensor([(0, y) in stages.current for y in seen.tolist()])
        offsets = (counts / counts.sum()).log() + self.alpha * (is_new == (self.alpha_on == "new"))
        self._seen, self._offsets = seen.to(strategy.device), offsets.to(strategy.device)

    def logit_offsets(self, step: Step) -> Tensor:
        """Minus the paper's v. Classes yet to come get the mean."""
        return self._offsets.mean().repeat(step.classes).index_copy(0, self._seen, self._offsets)

    def loss(self, step: Step) -> Tensor | None:
        if (replayed := step.extra.get(self)) is None:
            return None
        return cross_entropy(replayed.logits + self.logit_offsets(step), replayed.rows.y)

    def store(self, strategy: Any, dataset: Any) -> None:
        fooled = [fooled_steps(self.attack, *batch) for batch in clean_batches(strategy, dataset)]
        is_easy = torch.cat(fooled) < self.threshold * self.attack.steps
        if is_easy.any():
            super().store(strategy, dataset.subset(is_easy.nonzero().flatten().tolist()))


def fooled_steps(attack: PGD, model: Any, x: Tensor, y: Tensor) -> Tensor:
    """After how many of the attack's steps each sample is misclassified."""
    wrong = []

    def watched(point: Tensor) -> Tensor:
        wrong.append((logits := model(point)).argmax(dim=1) != y)
        return logits

    watched(attack.search(watched, x, y))
    return torch.stack(wrong[1:]).sum(dim=0)
