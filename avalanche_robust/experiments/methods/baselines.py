"""Avalanche's own strategies, with a run's memory and schedule. Keywords go to the strategy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.training import supervised as avalanche
from torchvision.transforms import Compose

from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.experiments.protocol.benchmark import augmentation


def icarl(setup: Setup) -> Any:
    model = setup.model(masked=False)  # its binary loss trains the unseen classes' outputs too
    setup.used["head"] = "nearest-mean"
    return avalanche.ICaRL(
        feature_extractor=model.feature_extractor,
        classifier=model.classifier,
        memory_size=setup.mem_size,
        fixed_memory=True,
        buffer_transform=Compose(augmentation(setup.config, setup.shape)),
        **setup.options(model, lr_factor=setup.binary_lr_factor),
    )


def agem(setup: Setup, **own: Any) -> Any:
    each, batch = setup.mem_size // setup.config.stages, setup.config.batch_size
    return setup.strategy(avalanche.AGEM, **{"patterns_per_exp": each, "sample_size": batch} | own)


def der(setup: Setup, **own: Any) -> Any:
    # It regresses on stored logits, which must not be masks.
    return with_replay_batches(avalanche.DER, setup, model=setup.model(masked=False), **own)


def with_replay_batches(kind: type, setup: Setup, **own: Any) -> Any:
    rows = min(setup.config.batch_size, setup.mem_size)  # with more, these would never replay
    return with_memory(kind, setup, **{"batch_size_mem": rows} | own)


def with_memory(kind: type, setup: Setup, **own: Any) -> Any:
    return setup.strategy(kind, mem_size=setup.mem_size, **own)


def without_memory(kind: type, setup: Setup, **own: Any) -> Any:
    return setup.strategy(kind, **own)


BASELINES: dict[str, Callable[..., Any]] = {
    "naive": partial(without_memory, avalanche.Naive),
    "replay": partial(with_memory, avalanche.Replay),
    "ewc": partial(without_memory, avalanche.EWC, ewc_lambda=100.0),
    "lwf": partial(without_memory, avalanche.LwF, alpha=1.0, temperature=2.0),
    "gdumb": partial(with_memory, avalanche.GDumb),
    "agem": agem,
    "der": der,
    "er_ace": partial(with_replay_batches, avalanche.ER_ACE),
    "icarl": icarl,
}
