"""A dataset's images as they are before its transforms, and a dataset of such images again."""

import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TransformGroups
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from avalanche.benchmarks.utils.transform_groups import EmptyTransformGroups
from torch.utils.data import ConcatDataset, Dataset
from torchvision.transforms import Compose

from avalanche_robust.bridge.transforms import pipelines
from avalanche_robust.checks.faults import Unfit


def without_transforms(dataset: Any) -> Any:
    """A copy that serves the inputs as its innermost dataset holds them."""
    if isinstance(dataset, AvalancheDataset):
        return without_transforms(dataset._flat_data)
    bare = copy.copy(dataset)
    if hasattr(bare, "_transform_groups"):
        bare._transform_groups = bare._frozen_transform_groups = EmptyTransformGroups()
    elif getattr(bare, "transform", None) is not None:
        bare.transform = None
    if isinstance(bare, FlatData | ConcatDataset):
        name = "_datasets" if isinstance(bare, FlatData) else "datasets"
        setattr(bare, name, [without_transforms(part) for part in getattr(bare, name)])
    for name in ("dataset", "_dataset"):
        if isinstance(part := getattr(bare, "__dict__", {}).get(name), Dataset | AvalancheDataset):
            setattr(bare, name, without_transforms(part))
    return bare


@dataclass(frozen=True)
class Mould:
    """All that makes original images and labels into a dataset like another, without its data."""

    kind: type
    transforms: dict[str, tuple[Any, ...]]
    has_tasks: bool
    serves_tasks: bool

    @classmethod
    def of(cls, dataset: Any) -> Mould:
        transforms = {}
        for group in ("train", "eval"):
            found = {
                repr(p.transforms): p.transforms for p in pipelines(dataset.with_transforms(group))
            }
            if len(found) > 1:
                raise Unfit("A compressed memory needs one set of transforms for a stage's images.")
            (transforms[group],) = found.values()
        has_tasks = hasattr(dataset, "targets_task_labels")
        serves_tasks = has_tasks and dataset.targets_task_labels.use_in_getitem
        return cls(type(dataset), transforms, has_tasks, serves_tasks)

    def filled(self, rows: Any, labels: list[int], tasks: list[int]) -> Any:
        """`rows` is a dataset of (original image, label)."""
        attributes = [DataAttribute(labels, "targets")]
        if self.has_tasks:
            # A plain list cannot be concatenated with the constant ones of Avalanche's benchmarks.
            runs = [ConstantSequence(task, len(list(run))) for task, run in groupby(tasks)]
            column = runs[0] if len(runs) == 1 else FlatData(runs, can_flatten=False)
            attributes.append(DataAttribute(column, "targets_task_labels", self.serves_tasks))
        groups = {group: (Compose(list(steps)), None) for group, steps in self.transforms.items()}
        return self.kind(
            [rows], data_attributes=attributes, transform_groups=TransformGroups(groups)
        )
