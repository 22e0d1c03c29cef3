"""Avalanche's own strategies, with a run's memory and schedule. Keywords go to the strategy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from avalanche.training import supervised as avalanche
from torchvision.transforms import Compose, ConvertImageDtype

from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.experiments.protocol.benchmark import augmentation


def icarl(setup: Setup) -> Any:
    setup.require_memory(compressed=False)
    # Its binary loss trains the unseen classes' outputs too.
    model, each = setup.model(nearest_mean=True, masked=False), setup.config.mem_per_class
    steps = [*augmentation(setup.config, setup.shape), ConvertImageDtype(torch.float32)]
    return avalanche.ICaRL(
        feature_extractor=model.feature_extractor,
        classifier=getattr(model, "train_classifier", None) or model.classifier,
        memory_size=each or setup.mem_size,
        fixed_memory=not each,
        buffer_transform=Compose(steps),
        **setup.options(model, lr_factor=setup.binary_lr_factor),
    )


def agem(setup: Setup, **own: Any) -> Any:
    setup.require_memory(compressed=False)
    each, batch = setup.mem_size // setup.config.stages, setup.config.batch_size
    # Its steps are projected, so its weights are never averaged.
    options = {"patterns_per_exp": each, "sample_size": batch, "cycle": True}
    return setup.strategy(avalanche.AGEM, **options | own)


def der(setup: Setup, **own: Any) -> Any:
    setup.require_memory(compressed=False)
    # It regresses on stored logits, which must not be masks.
    options = {"mem_size": setup.mem_size, "batch_size_mem": _replay_rows(setup)} | own
    strategy = setup.strategy(avalanche.DER, model=setup.model(masked=False), **options)
    if setup.config.mem_per_class:
        strategy.storage_policy = type(strategy.storage_policy)(
            setup.mem_size, False, setup.classes
        )
    return strategy


def er_ace(setup: Setup, **own: Any) -> Any:
    return with_memory(avalanche.ER_ACE, setup, **{"batch_size_mem": _replay_rows(setup)} | own)


def with_memory(kind: type, setup: Setup, **own: Any) -> Any:
    setup.require_memory()
    strategy = setup.strategy(kind, mem_size=setup.mem_size, **own)
    for owner in (strategy, *strategy.plugins) if setup.has_special_memory else ():
        if "storage_policy" in vars(owner):
            owner.storage_policy = setup.buffer(herding=False)
    return strategy


def without_memory(kind: type, setup: Setup, **own: Any) -> Any:
    return setup.strategy(kind, **own)


def _replay_rows(setup: Setup) -> int:
    """With more than the memory holds, these strategies would never replay."""
    config, held = setup.config, setup.mem_size
    if config.mem_per_class:
        held = config.mem_per_class * (config.first_stage or setup.classes // config.stages)
    return min(config.batch_size, held)


BASELINES: dict[str, Callable[..., Any]] = {
    "naive": partial(without_memory, avalanche.Naive),
    "replay": partial(with_memory, avalanche.Replay),
    "ewc": partial(without_memory, avalanche.EWC, ewc_lambda=100.0),
    "lwf": partial(without_memory, avalanche.LwF, alpha=1.0, temperature=2.0),
    "gdumb": partial(with_memory, avalanche.GDumb),
    "agem": agem,
    "der": der,
    "er_ace": er_ace,
    "icarl": icarl,
}
