"""Which classes are old, on any kind of benchmark."""

from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.training.supervised import JointTraining
from torch import Tensor

from avalanche_robust.bridge.batches import unaugmented
from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.modes import random_state_kept
from avalanche_robust.method.rows import ClassKey, Rows, class_codes

LONGEST_ONLINE_STAGE = 2000  # samples, where a stream does not mark its tasks
COMPARED_TARGETS = 32


def class_keys(dataset: Any, agent: Any) -> list[ClassKey]:
    """Each sample's head and label."""
    many_heads = has_many_heads(agent.model)
    if hasattr(dataset, "targets"):
        labels = [int(t.argmax() if np.ndim(t) and len(t) > 1 else t) for t in dataset.targets]
    else:
        labels = _labels(dataset, agent)
    heads = dataset.targets_task_labels if many_heads else [0] * len(dataset)
    return [(int(head), label) for head, label in zip(heads, labels, strict=True)]


def checked_class_keys(dataset: Any, agent: Any) -> list[ClassKey]:
    """`class_keys`, with a sample of them compared with the labels that the dataset serves."""
    keys = class_keys(dataset, agent)
    places = list(range(0, len(keys), max(1, len(keys) // COMPARED_TARGETS)))
    if places:
        check_targets([keys[i][1] for i in places], _labels(dataset.subset(places), agent))
    return keys


def check_targets(targets: list[int], labels: list[int]) -> None:
    for target, label in zip(targets, labels, strict=True):
        if target != label:
            raise Unfit(
                f"The dataset's .targets say {target} for a sample whose own label is {label}. "
                "Old and new classes, the memory and class means go by .targets, so set them to "
                "the labels that the dataset returns."
            )


def _labels(dataset: Any, agent: Any) -> list[int]:
    with random_state_kept(torch.device("cpu")):
        batches = unaugmented(agent, dataset, COMPARED_TARGETS, many_heads=False)
        return [label for _, rows in batches for label in rows.labels.tolist()]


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
    """Follows a stream's stages. A stage is an experience, or a run of online experiences.

    Attributes:
        index: The stage that is open, from 0.
        earlier: The `(head, label)` of each class of the stages before it.
        current: Those of its own classes.
    """

    def __init__(self) -> None:
        self.index = -1
        self.earlier: set[ClassKey] = set()
        self.current: set[ClassKey] = set()
        self._samples = 0
        self._old_codes = torch.empty(0)

    def advance(self, strategy: Any) -> bool:
        """Take in the experience that is about to be trained on. Does it open a stage?"""
        dataset = strategy.experience.dataset
        classes = set(checked_class_keys(dataset, strategy))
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
