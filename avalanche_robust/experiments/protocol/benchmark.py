"""Cutting a data set into stages, as an Avalanche benchmark."""

from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark, ni_benchmark
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from avalanche_robust.experiments.data import Data, load_data
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.names import Call

SETTING_2_SHARES = (0.05, 0.45)
NEVER = 2**31  # the stage of a class that has not come yet


class Images(Dataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x
        self.targets = y.tolist()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.x[index], self.targets[index]


def stage_classes(config: Config, classes: int, known: int = 0) -> list[list[int]]:
    """The data's labels that each stage brings. The first `known` are an earlier run's."""
    order: np.ndarray = np.arange(known, classes)
    count = classes - known
    if isinstance(config.class_order, int):  # as iCaRL and PyCIL draw it
        order = order[np.random.RandomState(config.class_order).permutation(count)]
    elif config.class_order is not None:
        order = np.array(config.class_order)
    if _is_joint(config):
        return [order.tolist()]
    if config.stages > (most := count - (not known)):
        raise ValueError(
            f"{count} classes cannot fill {config.stages} stages, of which the first needs two. "
            f"Pass --stages {most} or fewer."
        )
    if (first := config.first_stage) is not None:
        if not 2 <= first <= count - config.stages + 1 or config.stages == 1:
            raise ValueError(
                f"A first stage of {first} does not fit {count} classes in {config.stages} stages: "
                "it needs two classes, and must leave one for each of the others."
            )
        stages = [order[:first], *np.array_split(order[first:], config.stages - 1)]
    elif config.setting == 1:
        stages = np.array_split(order, config.stages)
    else:
        sizes = _random_sizes(count, config.stages, np.random.default_rng(config.seed))
        stages = np.split(order, sizes.cumsum()[:-1])
    return [stage.tolist() for stage in stages]


def new_classes(config: Config, data: Data, known: int = 0) -> list[list[int]]:
    """`stage_classes`, also for data whose images have stages of their own."""
    if data.stage_train is None or _is_joint(config):
        return stage_classes(config, len(data.class_names), known)
    first = torch.full((len(data.class_names),), NEVER)
    first = first.scatter_reduce(0, data.y_train, data.stage_train, "amin")
    return [(first == stage).nonzero().flatten().tolist() for stage in range(config.stages)]


def stage_of_each(config: Config, y: Tensor, own: Tensor | None, stages: list[list[int]]) -> Tensor:
    """Each image's stage: its class's, or its `own` if that is later."""
    stage_of = torch.full_like(y, NEVER)
    for index, classes in enumerate(stages):
        stage_of[torch.isin(y, torch.tensor(classes, dtype=torch.long))] = index
    return stage_of if own is None or _is_joint(config) else stage_of.maximum(own)


def augmentation(config: Config, shape: tuple[int, ...]) -> list[Any]:
    if config.augment in (None, "none"):
        return []
    crop, nudge = (
        transforms.RandomCrop(shape[1:], padding=max(1, min(shape[1:]) // part)) for part in (8, 16)
    )
    flip = transforms.RandomHorizontalFlip()
    to_bytes = transforms.ConvertImageDtype(torch.uint8)
    return {
        "crop": [crop],
        "crop-flip": [crop, flip],
        "nudge-flip": [nudge, flip],
        "randaugment": [to_bytes, transforms.RandAugment(2, 8), crop, flip],
    }[config.augment]


def make_benchmark(
    config: Config,
    train: Images,
    test: Images,
    stages: list[list[int]] | None = None,
    own: Tensor | None = None,
) -> Any:
    """Classes are numbered in their order of arrival. Inputs are pixels in [0, 1].

    own: the stage of each training image, where a class may come back.
    """
    stages = stages or stage_classes(config, max(train.targets) + 1)
    order = [label for stage in stages for label in stage]
    to_pixels = transforms.ConvertImageDtype(torch.float32)
    steps = transforms.Compose([*augmentation(config, train.x.shape[1:]), to_pixels])
    options = {"task_labels": False, "shuffle": False}
    options |= {"train_transform": steps, "eval_transform": to_pixels}
    y = torch.tensor(train.targets)
    stage_of = stage_of_each(config, y, own, stages)
    if not torch.equal(stage_of, stage_of_each(config, y, None, stages)):
        for images in {train, test}:
            images.targets = torch.tensor(order).argsort()[images.targets].tolist()
        members = [(stage_of == i).nonzero().flatten().tolist() for i in range(len(stages))]
        return ni_benchmark(train, test, len(stages), fixed_exp_assignment=members, **options)
    return nc_benchmark(
        train,
        test,
        len(stages),
        fixed_class_order=order,
        per_exp_classes={index: len(stage) for index, stage in enumerate(stages)},
        class_ids_from_zero_from_first_exp=True,
        **options,
    )


def split_benchmark(data: str = "digits", stages: int = 5, **options: Any) -> Any:
    """Any data that `load_data` reads as a class-incremental benchmark, for scripts of your own.

    Args:
        data: A name, an .npz file or a folder.
        stages: How many experiences it has.
        options: `first_stage`, `class_order` or `augment`, as a run has them.
    """
    images = load_data(data)
    return make_benchmark(Config(data, stages=stages, **options).for_data(images), *sources(images))


def sources(data: Data) -> tuple[Images, Images]:
    return Images(data.x_train, data.y_train), Images(data.x_test, data.y_test)


def _is_joint(config: Config) -> bool:
    return Call.of(config.method).target == "joint"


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
