"""Ending each experience on an average of its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.method.step import Step
from avalanche_robust.plugins.step import StepPlugin

STATISTICS = ("running_mean", "running_var")


class WeightAveragingPlugin(StepPlugin):
    """After an experience's last epoch, the model gets the average of the weights that it had.

    BatchNorm's statistics are averaged alike. A stop before the last epoch keeps its own weights.

    Args:
        power: Step t counts about t ** power times. 0 is the plain mean; more favours late steps.
    """

    def __init__(self, power: float = 8.0) -> None:
        if not power >= 0:
            raise ValueError(f"power is {power}; it must be 0 or more.")
        self.power = power
        self._averages: list[Tensor] = []
        self._steps = 0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs == 0:
            self._averages, self._steps = [], 0

    def observe(self, step: Step) -> None:
        weights = _weights(step.model)
        self._averages = self._averages or [weight.clone() for weight in weights]
        self._steps += 1
        torch._foreach_lerp_(self._averages, weights, (self.power + 1) / (self.power + self._steps))

    def end_epoch(self, strategy: Any) -> None:
        if self._averages and strategy.clock.train_exp_epochs == strategy.train_epochs - 1:
            torch._foreach_copy_(_weights(strategy.model), self._averages)
            self._averages = []


def _weights(model: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(STATISTICS)]
    return [t.detach() for t in (*model.parameters(), *statistics) if t.is_floating_point()]
