"""Which classes are old, on any kind of benchmark."""

from typing import Any

import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.training.supervised import JointTraining
from torch import Tensor

from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.method.rows import ClassKey, Rows, class_codes

LONGEST_ONLINE_STAGE = 2000  # samples, where a stream does not mark its tasks


def class_keys(dataset: Any, model: torch.nn.Module) -> list[ClassKey]:
    """Each sample's head and label."""
    labels = dataset.targets if hasattr(dataset, "targets") else (row[1] for row in dataset.eval())
    heads = dataset.targets_task_labels if has_many_heads(model) else [0] * len(dataset)
    return [(int(head), int(label)) for head, label in zip(heads, labels, strict=True)]


def is_online(experience: Any) -> bool:
    return isinstance(experience, OnlineCLExperience)


def experiences_in_training(strategy: Any) -> dict[int, Any]:
    """The data that are being trained on, by the index of their experience in the benchmark."""
    if isinstance(strategy, JointTraining):
        return {each.current_experience: each.dataset for each in strategy._experiences}
    experience = strategy.experience.logging()
    origin = experience.origin_experience if is_online(experience) else experience
    return {origin.current_experience: experience.dataset}


class Stages:
    """Follows a stream's stages. A stage is an experience, or a run of online experiences."""

    def __init__(self) -> None:
        self.index = -1
        self.earlier: set[ClassKey] = set()
        self.current: set[ClassKey] = set()
        self._samples = 0
        self._old_codes = torch.empty(0)

    def advance(self, strategy: Any) -> bool:
        """Take in the experience that is about to be trained on. Does it open a stage?"""
        dataset = strategy.experience.dataset
        classes = set(class_keys(dataset, strategy.model))
        opens = self.index < 0 or self._opens_stage(strategy.experience, classes)
        if opens:
            self.index += 1
            self.earlier |= self.current
            self.current, self._samples = set(), 0
        self.current |= classes
        self._samples += len(dataset)
        old = torch.tensor(sorted(self.earlier - self.current), device=strategy.device).long()
        self._old_codes = class_codes(*old.view(-1, 2).T)
        return opens

    def is_old(self, rows: Rows) -> Tensor:
        """Whether each row's class was in an earlier stage and is not in this one."""
        return (rows.classes()[:, None] == self._old_codes).any(dim=1)

    def _opens_stage(self, experience: Any, classes: set[ClassKey]) -> bool:
        if not is_online(experience):
            return True
        if experience.access_task_boundaries:
            return bool(experience.is_first_subexp)
        moved_on = classes.isdisjoint(self.current) and not classes <= self.earlier
        return moved_on or self._samples >= LONGEST_ONLINE_STAGE
