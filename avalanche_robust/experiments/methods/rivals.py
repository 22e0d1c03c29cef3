"""Later work on robust continual learning."""

from typing import Any

from avalanche.training import Naive
from torch import Tensor

from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.plugins.flair import FLAIRPlugin


def flair(setup: Setup, alpha: float = 1.0, beta: float = 1.0) -> Any:
    parts = setup.adversarial_training(), setup.memory(), FLAIRPlugin(alpha, beta)
    model, factor = setup.model(nearest_mean=True), setup.binary_lr_factor
    return setup.strategy(Naive, *parts, model=model, criterion=_no_loss, lr_factor=factor)


def _no_loss(logits: Tensor, y: Tensor) -> Tensor:
    return logits.new_zeros(())
