"""A run's data as its options want them: with a holdout, or in domains."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from avalanche_robust.experiments.data import Data, load_data
from avalanche_robust.experiments.protocol.config import Protocol
from avalanche_robust.metrics.sampling import balanced_sample, proportional_order


def prepared(protocol: Protocol, known: list[str] | None = None) -> Data:
    """known: the classes of the run that this one extends."""
    data = load_data(protocol.data, needs_test=not protocol.holdout, known=known or [])
    if protocol.domains == "stored" and data.stage_train is None:
        raise ValueError(
            f"{protocol.data} stores no domains: an .npz has them as d_train and d_test."
        )
    if protocol.domains != "stored" and data.augment is None:  # a benchmark's stages always count
        data = replace(data, stage_train=None, stage_test=None)
    data = held_out(data, protocol.holdout)
    if protocol.domains in ("rotated", "permuted"):
        (x, stages), (x_test, test_stages) = (
            _in_domains(protocol, *split)
            for split in [(data.x_train, data.y_train), (data.x_test, data.y_test)]
        )
        data = replace(data, x_train=x, stage_train=stages, x_test=x_test, stage_test=test_stages)
    return data


def held_out(data: Data, share: float) -> Data:
    """The same data with a fixed, class-balanced part of the training set for its test set."""
    if not share:
        return data
    x, y, stages, count = data.x_train, data.y_train, data.stage_train, len(data.y_train)
    lots = np.random.default_rng(0).random(count)
    held = torch.isin(torch.arange(count), balanced_sample(y, lots, int(share * count)))
    if len(y[~held].unique()) < len(y.unique()):  # a small class would be held out whole
        held = torch.isin(torch.arange(count), proportional_order(y, lots)[: int(share * count)])
    if not len(y[held].unique()) == len(y[~held].unique()) == len(y.unique()):
        raise ValueError(f"A holdout of {share} leaves a class with no image on one side.")
    if stages is not None:
        data = replace(data, stage_train=stages[~held], stage_test=stages[held])
    return replace(data, x_train=x[~held], y_train=y[~held], x_test=x[held], y_test=y[held])


def _in_domains(protocol: Protocol, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each stage gets an equal share of every class, and turns or shuffles it in its own way."""
    stages = torch.empty_like(y)
    stages[y.argsort(stable=True)] = torch.arange(len(y)) % protocol.stages
    x = x.clone()
    for stage in range(1, protocol.stages):
        images = x[stages == stage]
        if protocol.domains == "rotated":
            images = rotate(images, 180 * stage / protocol.stages, InterpolationMode.BILINEAR)
        else:
            order = np.random.RandomState(stage).permutation(x[0, 0].numel())
            images = images.flatten(2)[..., order].view_as(images)
        x[stages == stage] = images
    return x, stages
