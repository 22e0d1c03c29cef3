"""Reading a dataset's transforms, to which Avalanche offers no public way."""

from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.benchmarks.utils.transforms import MultiParamTransform
from torch import nn
from torch.utils.data import ConcatDataset, Dataset
from torchvision import transforms
from torchvision.transforms import v2

from avalanche_robust.method.pixels import PixelScale

NORMALIZE = (transforms.Normalize, v2.Normalize)


@dataclass(frozen=True)
class Pipeline:
    """One way by which a dataset makes its inputs: the wrappers and the transforms, in order."""

    datasets: tuple[Any, ...]
    transforms: tuple[Any, ...]

    def scale(self) -> PixelScale:
        mean, std = torch.tensor(0.0), torch.tensor(1.0)
        for transform in self.transforms:
            if isinstance(transform, NORMALIZE):
                mean = mean + std * torch.as_tensor(transform.mean).flatten().cpu()
                std = std * torch.as_tensor(transform.std).flatten().cpu()
        return PixelScale(mean, std)


def pipelines(dataset: Any, group: str | None = None) -> list[Pipeline]:
    """Every pipeline within `dataset`; concatenated parts may each have their own."""
    if isinstance(dataset, AvalancheDataset):
        return pipelines(dataset._flat_data)
    if isinstance(dataset, _FlatDataWithTransform):
        group = group or dataset._transform_groups.current_group
        own = [dataset._frozen_transform_groups[group], dataset._transform_groups[group]]
    else:
        group, own = None, [getattr(dataset, "transform", None)]
    inner = [found for part in _parts(dataset) for found in pipelines(part, group)]
    return [
        Pipeline((*pipeline.datasets, dataset), (*pipeline.transforms, *_flattened(own)))
        for pipeline in inner or [Pipeline((), ())]
    ]


def pixel_scale(dataset: Any) -> PixelScale:
    """The normalisation that `dataset` applies in its current transform group."""
    distinct = {
        tuple(id(t) for t in pipeline.transforms if isinstance(t, NORMALIZE)): pipeline
        for pipeline in pipelines(dataset)
    }
    first, *others = (pipeline.scale() for pipeline in distinct.values())
    for other in others:
        if other != first:
            raise ValueError(
                f"Parts of the dataset are normalised differently ({first}; {other}), so eps has "
                "no one meaning. Give them the same Normalize, or pass "
                "normalization=Normalize(mean, std) if they do end up alike."
            )
    return first


def fitted_scale(given: PixelScale | None, dataset: Any, inputs: torch.Tensor) -> PixelScale:
    """The scale of `inputs`, which come from `dataset`: the one `given`, or else its own."""
    if given is None:
        return pixel_scale(dataset).fitted(inputs, found=PixelScale())
    found = {repr(pipeline.scale()): pipeline for pipeline in pipelines(dataset)}
    return given.fitted(inputs, found.popitem()[1].scale() if len(found) == 1 else PixelScale())


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, FlatData):
        return [part for part in dataset._datasets if len(part) > 0]
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    wrapped = (getattr(dataset, name, None) for name in ("dataset", "_dataset"))
    return [part for part in wrapped if isinstance(part, Dataset | AvalancheDataset)][:1]


def _flattened(transform: Any) -> list[Any]:
    if isinstance(transform, MultiParamTransform):
        parts = transform.flat_transforms(0)
    elif isinstance(transform, transforms.Compose | v2.Compose):
        parts = transform.transforms
    elif isinstance(transform, list | nn.Sequential):
        parts = transform
    else:
        return [] if transform is None else [transform]
    return [leaf for part in parts for leaf in _flattened(part)]
