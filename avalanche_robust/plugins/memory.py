"""The paper's memory, for strategies that have none."""

from collections import defaultdict
from typing import Any

import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.models import NCMClassifier
from avalanche.training import plugins
from avalanche.training.storage_policy import ExemplarsBuffer

from avalanche_robust.bridge.stages import Stages, class_keys, is_online
from avalanche_robust.bridge.traits import Traits
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.herding import class_mean
from avalanche_robust.plugins.buffer import HerdingBuffer, features_of
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.step import StepPlugin

MEAN_UPDATERS = (plugins.CurrentDataNCMUpdate, plugins.MemoryNCMUpdate, plugins.NCMOracle)


class MemoryPlugin(StepPlugin):
    """Trains on the union of each stage's data and a buffer, and refills that after the stage.

    If the model predicts with an `NCMClassifier`, the class means come from the buffer too.
    """

    robust_traits = Traits(has_memory=True)
    owns_buffer = False

    def __init__(self, storage_policy: ExemplarsBuffer | None = None, size: int = 2000) -> None:
        self.owns_buffer = storage_policy is None
        self.storage_policy = HerdingBuffer(size) if storage_policy is None else storage_policy
        self._pending: list[Any] = []  # the experiences of an online stage that is still open

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        if self.owns_buffer and stages.index == 0:
            self.storage_policy = HerdingBuffer(self.storage_policy.max_size)
        if self._pending and stages.index > 0:
            self._store(strategy, concat_datasets(self._pending))
        self._pending = []

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        memory = self.storage_policy.buffer
        if not len(memory):
            return
        if is_online(strategy.experience):  # the whole memory would drown a few new samples
            memory = memory.subset(
                torch.randperm(len(memory))[: len(strategy.adapted_dataset)].tolist()
            )
        strategy.adapted_dataset = strategy.adapted_dataset.concat(memory.train())

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if is_online(strategy.experience):
            self._pending.append(strategy.experience.dataset)
        else:
            self._store(strategy, strategy.experience.dataset)
            self._set_class_means(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._pending:
            self._set_class_means(strategy)

    def _store(self, strategy: Any, dataset: Any) -> None:
        self.storage_policy.post_adapt(strategy, DatasetExperience(dataset=dataset))

    def _set_class_means(self, strategy: Any) -> None:
        model = unwrapped(strategy.model)
        head = getattr(model, "eval_classifier", None)
        if not isinstance(head, NCMClassifier) or find_plugins(strategy, MEAN_UPDATERS):
            return
        buffer = self.storage_policy
        stores = [data for data in (buffer.buffer, *self._pending) if len(data)]
        if not stores:
            raise ValueError("A nearest-mean head needs exemplars, but the memory's size is 0.")
        data = concat_datasets(stores)
        features = features_of(strategy, data, getattr(model, "train_classifier", None))
        members = defaultdict(list)
        for position, (_, label) in enumerate(class_keys(data, strategy)):
            members[label].append(position)
        if empty := [y for (_, y), kept in getattr(buffer, "positions", {}).items() if not kept]:
            raise ValueError(
                f"A memory of {buffer.max_size} has no exemplar of {len(empty)} classes, so the "
                "nearest-mean head could never predict them. Give it at least one for each class."
            )
        mean = class_mean if head.normalize else lambda rows: rows.mean(dim=0)
        head.replace_class_means_dict({y: mean(features[rows]) for y, rows in members.items()})
