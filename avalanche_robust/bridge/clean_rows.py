"""Catching a strategy that trains on batches of which the plugins know nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class CleanRowAlarm:
    """Raises when the step's own backward pass reaches a row that was not attacked."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self.in_backward = False
        self._muted = False
        self._known: list[Tensor] = []
        self._hook: Any = None

    def arm(self) -> None:
        self._hook = self.strategy.model.register_forward_hook(lambda *call: self._inspect(*call))

    def disarm(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._known = None, []

    def trust(self, x: Tensor) -> None:
        if self._hook is not None:
            self._known.append(_fingerprints(x))

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def _inspect(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        if self._muted or module is not self.strategy.model or not (inputs and self._known):
            return
        if isinstance(output, Tensor) and output.requires_grad:
            strangers = ~torch.isin(_fingerprints(inputs[0]), torch.cat(self._known))
            if count := int(strangers.sum()):
                output.register_hook(lambda gradient: self._ring(count))

    def _ring(self, count: int) -> None:
        if self.in_backward:
            raise RuntimeError(
                f"{type(self.strategy).__name__}, or one of its plugins, trains on {count} rows "
                "that are not in its minibatch, so they were not attacked. Name their source on "
                "that class, as in robust_traits = Traits(hidden_batches=('replay_loader',)), or "
                "set Traits(trains_on_clean_rows=True) if they are meant to be clean."
            )


def _fingerprints(x: Tensor) -> Tensor:
    """An exact sum of each row's bits, which reshaping and flipping leave as it is."""
    return x.detach().float().flatten(1).contiguous().view(torch.int32).sum(dim=1)
