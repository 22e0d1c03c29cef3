"""Orthogonalising the steps of whatever optimizer a strategy has."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_robust.fast.graphs import GraphCache
from avalanche_robust.method.orthogonal import even_step
from avalanche_robust.plugins.state import Versioned


class OrthogonalStepsPlugin(Versioned, SupervisedPlugin):
    """Gives each 2-D convolution's update Muon's direction, and keeps the optimizer's length.

    So the optimizer, its rate and its schedule need no change.
    """

    transient = ("_graphs", "_pending")
    _graphs: GraphCache | None = None
    _pending: tuple[list[Tensor], Tensor] | None = None  # the kernels, and their values before

    @torch.no_grad()
    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        kernels = [p for p in strategy.model.parameters() if p.ndim == 4 and p.grad is not None]
        self._pending = (kernels, _joined(kernels)) if kernels else None

    @torch.no_grad()
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._pending is None:
            return
        (kernels, before), self._pending = self._pending, None
        shapes = [kernel.shape for kernel in kernels]

        def evened(steps: Tensor) -> Tensor:
            return _joined([even_step(step) for step in _parted(steps, shapes)])

        # Some thirty tiny operations for each kernel, which a GPU replays as one graph.
        self._graphs = self._graphs or GraphCache()
        steps = self._graphs.run(evened, None, _joined(kernels).sub_(before), setup=shapes)
        torch._foreach_copy_(kernels, _parted(steps.add_(before), shapes))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._graphs = None


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _parted(values: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    parts = values.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
