"""Catching a strategy that trains on batches of which the plugins know nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class CleanRowAlarm:
    """Raises when the step's own backward pass reaches a row that was not attacked."""

    def __init__(self, strategy: Any, enabled: bool) -> None:
        self.strategy = strategy
        self.enabled = enabled
        self.in_backward = False
        self._muted = False
        self._attacked: list[Tensor] = []
        self._attacked_before: list[Tensor] = []  # a batch may be drawn one step ahead
        self._hook: Any = None

    def arm(self) -> None:
        """Watch the next step."""
        self._attacked_before, self._attacked = self._attacked, []
        if self.enabled:  # in a lambda, or a deep copy of the model would copy the strategy too
            self._hook = self.strategy.model.register_forward_hook(lambda *a: self._inspect(*a))

    def disarm(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def trust(self, x: Tensor) -> None:
        self._attacked.append(x)

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def _inspect(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        if self._muted or module is not self.strategy.model or not inputs:
            return
        attacked = self._attacked + self._attacked_before
        if not attacked or any(inputs[0] is x for x in attacked):  # no GPU waits for these
            return
        if isinstance(output, Tensor) and output.requires_grad:
            known = torch.cat([_fingerprints(x) for x in attacked])
            if count := int((~torch.isin(_fingerprints(inputs[0]), known)).sum()):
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
