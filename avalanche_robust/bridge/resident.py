"""Serving a strategy's batches from the device, with the sampler that the strategy chose."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data_loader import MultiDatasetDataLoader
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms
from torchvision.transforms import v2

from avalanche_robust.bridge.transforms import NORMALIZE, Pipeline, pipelines, pixel_scale
from avalanche_robust.fast.augment import CropAndFlip
from avalanche_robust.fast.room import free_bytes

SHARE_OF_FREE_MEMORY = 0.25  # loading takes twice that for a moment, and training needs the rest
CROP = (transforms.RandomCrop, v2.RandomCrop)
FLIP = (transforms.RandomHorizontalFlip, v2.RandomHorizontalFlip)
# These treat every pixel alike and draw nothing at random, so they commute with crops and flips.
POINTWISE = (*NORMALIZE, transforms.ToTensor, transforms.ConvertImageDtype, v2.ToImage, v2.ToDtype)
# A dataset class from elsewhere may augment in its __getitem__, out of sight.
KNOWN_PACKAGES = ("avalanche", "avalanche_robust", "builtins", "torch", "torchvision")


class ResidentLoader:
    """The batches of `loader`, decoded once and then augmented a batch at a time."""

    def __init__(self, loader: Any, datasets: list, augment: CropAndFlip, device: Any) -> None:
        self.loader = loader
        self.augment = augment
        batches = (batch for data in datasets for batch in DataLoader(data.eval(), batch_size=1024))
        chunks = [[field.to(device) for field in batch] for batch in batches]
        self.fields = [torch.cat(field) for field in zip(*chunks, strict=True)]
        self.fill = self.fields[0].new_zeros(())
        if augment.padding:
            black = torch.zeros_like(self.fields[0][:1, :, :1, :1])
            self.fill = pixel_scale(datasets[0]).to(device)(black).to(black.dtype)

    def __getattr__(self, name: str) -> Any:
        """Plugins may ask the strategy's loader for its `dataset` or `batch_size`."""
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[list[Tensor]]:
        loader = self.loader if isinstance(self.loader, DataLoader) else self.loader._get_loader()
        batches = [torch.as_tensor(batch) for batch in loader.batch_sampler or []]
        if not batches:
            return
        order = torch.cat(batches).to(self.fill.device)
        for index in order.split([len(batch) for batch in batches]):
            x, *rest = (field[index] for field in self.fields)
            yield [self.augment(x, self.fill), *rest]


def resident(loader: Any, device: torch.device) -> Any:
    """A faster loader that draws the same kind of batches, or else `loader` itself."""
    if isinstance(loader, MultiDatasetDataLoader) and not loader.never_ending:
        datasets, collate = (
            [d for d in loader.datasets if len(d)],
            loader.loader_kwargs["collate_fn"],
        )
    elif type(loader) is DataLoader and loader.batch_sampler is not None:
        datasets, collate = [loader.dataset], loader.collate_fn
    else:
        return loader
    if collate is not default_collate or not all(isinstance(d, AvalancheDataset) for d in datasets):
        return loader
    row = datasets[0].eval()[0] if datasets else None
    if not isinstance(row, list | tuple) or not isinstance(x := row[0], Tensor):
        return loader
    if not all(isinstance(field, Tensor) for field in default_collate([row])):
        return loader
    if x.nbytes * sum(len(dataset) for dataset in datasets) > SHARE_OF_FREE_MEMORY * free_bytes(
        device
    ):
        return loader
    if (augment := crop_and_flip(datasets, x)) is None or not all(map(_is_known, datasets)):
        return loader
    return ResidentLoader(loader, datasets, augment, device)


def crop_and_flip(datasets: list[Any], x: Tensor) -> CropAndFlip | None:
    """What sets their training images, which are like `x`, apart; None if it is anything else."""
    recipes = {
        _recipe(training, evaluation, x)
        for dataset in datasets
        for training, evaluation in zip(pipelines(dataset), pipelines(dataset.eval()), strict=True)
    }
    return recipe[0] if len(recipes) == 1 and (recipe := recipes.pop()) else None


def _is_known(dataset: Any) -> bool:
    """Whether reading it once gives what reading it in each epoch would."""
    return all(
        all(type(d).__module__.partition(".")[0] in KNOWN_PACKAGES for d in pipeline.datasets)
        and all(type(transform) in POINTWISE for transform in pipeline.transforms)
        for pipeline in pipelines(dataset.eval())
    )


def _recipe(training: Pipeline, evaluation: Pipeline, x: Tensor) -> tuple[CropAndFlip, str] | None:
    """The augmentation and the rest, if a crop and a flip are all that set training apart."""
    padding, flip_probability = 0, 0.0
    rest: list[Any] = []
    for transform in training.transforms:
        is_normalised = any(isinstance(earlier, NORMALIZE) for earlier in rest)
        if type(transform) in FLIP and not flip_probability and x.ndim == 3:
            flip_probability = transform.p
        elif type(transform) in CROP and not padding and not is_normalised:
            if not (padding := _black_padding(transform, x)):
                return None
        else:
            rest.append(transform)
    if repr(rest) != repr(list(evaluation.transforms)):
        return None
    return CropAndFlip(padding, flip_probability), repr(rest)


def _black_padding(crop: Any, x: Tensor) -> int:
    """The padding of a crop that only shifts the image over a black border; else 0."""
    sides = set(crop.padding) if isinstance(crop.padding, list | tuple) else {crop.padding or 0}
    only_shifts = tuple(crop.size) == x.shape[1:] and len(sides) == 1
    return sides.pop() if only_shifts and crop.padding_mode == "constant" and not crop.fill else 0
