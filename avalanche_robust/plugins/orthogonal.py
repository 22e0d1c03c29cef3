"""Orthogonalising the steps of whatever optimizer a strategy has."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_robust.method.orthogonal import even_step
from avalanche_robust.plugins.state import Versioned


class OrthogonalStepsPlugin(Versioned, SupervisedPlugin):
    """Gives each 2-D convolution's update Muon's direction, and keeps the optimizer's length.

    So the optimizer, its rate and its schedule need no change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._before: list[tuple[Tensor, Tensor]] = []

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        kernels = (p for p in strategy.model.parameters() if p.ndim == 4 and p.grad is not None)
        self._before = [(weight, weight.detach().clone()) for weight in kernels]

    @torch.no_grad()
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        for weight, before in self._before:
            torch.add(before, even_step(weight - before), out=weight)
        self._before = []
