"""Cutting a data set into stages, as an Avalanche benchmark."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from avalanche_robust.experiments.data import Data, load_data
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.names import Call
from avalanche_robust.metrics.sampling import balanced_sample

SETTING_2_SHARES = (0.05, 0.45)


class Images(Dataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x
        self.targets = y.tolist()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.x[index], self.targets[index]


def held_out(data: Data, share: float) -> Data:
    """The same data with a fixed, class-balanced part of the training set for its test set."""
    if not share:
        return data
    count = len(data.y_train)
    chosen = balanced_sample(
        data.y_train, np.random.default_rng(0).random(count), int(share * count)
    )
    held = torch.isin(torch.arange(count), chosen)
    x, y = data.x_train, data.y_train
    if not len(y[held].unique()) == len(y[~held].unique()) == len(data.class_names):
        raise ValueError(f"A holdout of {share} leaves a class with no image on one side.")
    return replace(data, x_train=x[~held], y_train=y[~held], x_test=x[held], y_test=y[held])


def stage_classes(config: Config, classes: int) -> list[list[int]]:
    """The data's labels that each stage brings."""
    order = np.arange(classes)
    if config.class_order is not None:
        order = np.random.default_rng(config.class_order).permutation(classes)
    if Call.of(config.method).target == "joint":
        return [order.tolist()]
    if config.stages >= classes:
        raise ValueError(
            f"{classes} classes cannot fill {config.stages} stages, of which the first needs two. "
            f"Pass --stages {classes - 1} or fewer."
        )
    if config.setting == 1:
        return [stage.tolist() for stage in np.array_split(order, config.stages)]
    sizes = _random_sizes(classes, config.stages, np.random.default_rng(config.seed))
    return [stage.tolist() for stage in np.split(order, sizes.cumsum()[:-1])]


def augmentation(config: Config, shape: tuple[int, ...]) -> list[Any]:
    crop, nudge = (
        transforms.RandomCrop(shape[1:], padding=max(1, min(shape[1:]) // part)) for part in (8, 16)
    )
    flip = transforms.RandomHorizontalFlip()
    choices = {"crop": [crop], "crop-flip": [crop, flip], "nudge-flip": [nudge, flip]}
    return choices.get(str(config.augment), [])


def make_benchmark(config: Config, train: Images, test: Images) -> Any:
    """Classes are numbered in their order of arrival. Inputs are pixels in [0, 1]."""
    stages = stage_classes(config, max(train.targets) + 1)
    to_pixels = transforms.ConvertImageDtype(torch.float32)
    return nc_benchmark(
        train,
        test,
        len(stages),
        task_labels=False,
        shuffle=False,
        fixed_class_order=[label for stage in stages for label in stage],
        per_exp_classes={index: len(stage) for index, stage in enumerate(stages)},
        class_ids_from_zero_from_first_exp=True,
        train_transform=transforms.Compose([*augmentation(config, train.x.shape[1:]), to_pixels]),
        eval_transform=to_pixels,
    )


def split_benchmark(data: str = "digits", stages: int = 5) -> Any:
    """Any data that `load_data` reads as a class-incremental benchmark, for scripts of your own."""
    images = load_data(data)
    config = Config(data, stages=stages).resolved(len(images.y_train))
    return make_benchmark(config, *sources(images))


def sources(data: Data) -> list[Images]:
    return [Images(data.x_train, data.y_train), Images(data.x_test, data.y_test)]


def _random_sizes(classes: int, stages: int, random: np.random.Generator) -> np.ndarray:
    low, high = (max(1, round(share * classes)) for share in SETTING_2_SHARES)
    if stages * low <= classes <= stages * high:
        for _ in range(10_000):
            # Stars and bars: every way to share out the spare classes is equally likely.
            slots = classes - stages * low + stages - 1
            bars = np.sort(random.choice(slots, stages - 1, replace=False))
            sizes = low + np.diff([-1, *bars, slots]) - 1
            if sizes.max() <= high and sizes[0] >= 2:
                return sizes
    raise ValueError(
        f"Setting 2 gives each stage {low} to {high} classes, so {classes} classes cannot make "
        f"{stages} stages. Change --stages."
    )
