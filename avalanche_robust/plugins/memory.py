"""The paper's memory, for strategies that have none."""

from typing import Any

import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.models import NCMClassifier
from avalanche.training.storage_policy import ExemplarsBuffer
from torch.utils.data import DataLoader

from avalanche_robust.bridge.batches import Layout
from avalanche_robust.bridge.resident import resident
from avalanche_robust.bridge.stages import Stages, is_online
from avalanche_robust.bridge.traits import Traits
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.rows import Rows
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.buffer import HerdingBuffer
from avalanche_robust.plugins.means import set_class_means
from avalanche_robust.plugins.step import StepPlugin


class MemoryPlugin(StepPlugin):
    """Trains on the union of each stage's data and a buffer, and refills that after the stage.

    If the model predicts with an `NCMClassifier`, the class means come from the buffer too. With
    a size of 0, each class keeps the mean that it had after its own stage.

    Args:
        storage_policy: Any of Avalanche's buffers; by default a `HerdingBuffer`.
        size: Of that default.
    """

    robust_traits = Traits(has_memory=True)
    sets_class_means, owns_buffer = True, False

    def __init__(self, storage_policy: ExemplarsBuffer | None = None, size: int = 2000) -> None:
        self.owns_buffer = storage_policy is None
        self.storage_policy = HerdingBuffer(size) if storage_policy is None else storage_policy
        self._pending: list[Any] = []  # the experiences of an online stage that is still open

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        if self.owns_buffer and stages.index == 0:
            self.storage_policy.clear()
        if self._pending and stages.index > 0:
            self.store(strategy, concat_datasets(self._pending))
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
        stage = strategy.experience.dataset
        if is_online(strategy.experience):
            self._pending.append(stage)
            return
        self.store(strategy, stage)
        self._set_class_means(strategy, [] if len(self.storage_policy.buffer) else [stage])

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._pending:
            self._set_class_means(strategy, self._pending)

    def store(self, strategy: Any, dataset: Any) -> None:
        self.storage_policy.post_adapt(strategy, DatasetExperience(dataset=dataset))

    def _set_class_means(self, strategy: Any, others: list[Any]) -> None:
        buffer, head = self.storage_policy, getattr(unwrapped(strategy.model), "eval_classifier", 0)
        empty = [kept for kept in getattr(buffer, "positions", {}).values() if not kept]
        if empty and buffer.max_size and isinstance(head, NCMClassifier):
            raise ValueError(
                f"A memory of {buffer.max_size} has no exemplar of {len(empty)} classes, so the "
                "nearest-mean head could never predict them. Give it at least one for each class."
            )
        set_class_means(strategy, [buffer.buffer, *others])


class MemoryBatchPlugin(MemoryPlugin):
    """Replays `rows` different samples in each step as extra rows, and not within the stage."""

    transient = ("_loader", "_batches")

    def __init__(self, storage_policy: ExemplarsBuffer, rows: int) -> None:
        super().__init__(storage_policy)
        self.rows = rows
        self._loader: Any = None
        self._batches: Any = None

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._loader, self._batches = None, iter(())
        if len(memory := self.storage_policy.buffer):
            options = {"shuffle": True, "drop_last": True, "collate_fn": memory.collate_fn}
            loader = DataLoader(memory.train(), min(self.rows, len(memory)), **options)
            self._loader = resident(loader, strategy.device)

    def extra_rows(self, step: Step) -> Rows | None:
        if self._loader is None:
            return None
        if (batch := next(self._batches, None)) is None:
            batch = next(batches := iter(self._loader))
            self._batches = batches
        layout = Layout(task=-1 if step.attacker.scorer.is_multi_head else None)
        return step.attacker.pixels(layout.rows(batch, step.strategy.device))
