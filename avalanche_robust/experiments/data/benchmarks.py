"""An Avalanche benchmark as a data set whose images know their stage."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from avalanche_robust.bridge.resident import crop_and_flip
from avalanche_robust.bridge.transforms import fitted_scale
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.modes import seeded

from .dataset import Data
from .labels import OR_HOLDOUT
from .memory import check_fits


def from_benchmark(benchmark: Any, needs_test: bool) -> Data:
    """Its images are read once, as its evaluation transforms give them but unnormalised."""
    streams = {name: list(stream) for name, stream in benchmark.streams.items()}
    if "train" not in streams:
        raise ValueError(f"The benchmark has the streams {list(streams)}, and none named 'train'.")
    train, test = streams["train"], streams.get("test", [])
    if needs_test and not test:
        raise ValueError(f"The benchmark has no stream named 'test'. {OR_HOLDOUT}")
    samples = sum(len(experience.dataset) for experience in (*train, *test))
    check_fits("the benchmark", 4 * samples * np.size(np.asarray(train[0].dataset.eval()[0][0])))
    with seeded(0, torch.device("cpu")):
        x, keys, stages = map(torch.cat, zip(*map(_read, enumerate(train)), strict=True))
        parts = list(map(_read, enumerate(test))) or [(x[:0], keys[:0], stages[:0])]
    x_test, test_keys, test_stages = map(torch.cat, zip(*parts, strict=True))
    if len(test) != len(train):  # one test set for all: an image counts once its class is known
        test_stages = torch.zeros_like(test_stages)

    has_tasks = len(keys[:, 0].unique()) > 1
    classes, labels = torch.cat([keys, test_keys]).unique(dim=0, return_inverse=True)
    y, y_test = labels[: len(x)], labels[len(x) :]
    if len(y.unique()) < len(classes):
        raise ValueError("The benchmark's test stream has classes that its train stream lacks.")
    if all(((part * 255 - (part * 255).round()).abs() < 1e-3).all() for part in (x, x_test)):
        x, x_test = ((part * 255).round().byte() for part in (x, x_test))
    names = [f"{y} of task {task}" if has_tasks else str(y) for task, y in classes.tolist()]
    data = Data(x, y, x_test, y_test, names, stages, test_stages, augment=_augmentation(train, x))
    return replace(data, tasks=classes[:, 0].tolist() if has_tasks else None)


def _read(numbered: tuple[int, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """An experience's pixels, (task, label) pairs and stage."""
    stage, dataset = numbered[0], numbered[1].dataset.eval()
    batches = [batch[:2] for batch in DataLoader(dataset, 1024)]
    x, y = (torch.cat(field) for field in zip(*batches, strict=True))
    scale = fitted_scale(None, dataset, x[:64])
    x = scale.undo(x).float()
    if faults := scale.faults(float(x.min()), float(x.max()), len(x)):
        raise Unfit(
            f"{faults[0].partition(' Pass')[0]} A run needs pixels, or a Normalize to undo."
        )
    tasks = torch.tensor(list(getattr(dataset, "targets_task_labels", [0] * len(y))))
    return x.clamp(0, 1), torch.stack([tasks, y.long()], dim=1), torch.full_like(y.long(), stage)


def _augmentation(experiences: list[Any], x: Tensor) -> str:
    """The name of the one that the benchmark's training transforms amount to."""
    side, found = min(x.shape[2:] or [0]), crop_and_flip([e.dataset for e in experiences], x[0])
    names = {(0, 0.0): "none", (side // 8, 0.0): "crop", (side // 8, 0.5): "crop-flip"}
    names = {(side // 16, 0.5): "nudge-flip"} | names | {(0, 0.0): "none", (0, 0.5): "unknown"}
    return names.get((found.padding, found.flip_probability), "unknown") if found else "unknown"
