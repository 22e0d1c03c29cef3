"""The paper's methods, and this package's own."""

from typing import Any

from avalanche.training import Naive

from avalanche_robust.experiments.methods.boundary_exemplars import BoundaryExemplarBuffer
from avalanche_robust.experiments.methods.setup import Setup


def taba(setup: Setup, **changes: Any) -> Any:
    return setup.strategy(Naive, setup.taba(**changes), model=setup.model(nearest_mean=True))


def rcl(setup: Setup, **changes: Any) -> Any:
    return taba(setup, **{"mixed_rows": 0} | changes)


def boundary_exemplar(setup: Setup, share: float = 0.5, **changes: Any) -> Any:
    setup.require_memory(compressed=False)
    attack, each = setup.config.training_attack(), setup.config.mem_per_class
    memory = BoundaryExemplarBuffer(each or setup.mem_size, attack, share, per_class=bool(each))
    return rcl(setup, storage_policy=memory, **changes)


def best(setup: Setup, **changes: Any) -> Any:
    return setup.strategy(Naive, setup.best(**changes))


def joint(setup: Setup) -> Any:
    return setup.strategy(Naive, setup.adversarial_training())
