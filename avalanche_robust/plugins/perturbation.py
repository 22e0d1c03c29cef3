"""Adversarial weight perturbation (Wu, Xia and Wang, 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from avalanche_robust.method.step import Step
from avalanche_robust.plugins.late import PLAIN_EPOCHS, LatePlugin

# The longer an experience trains, the more there is to hold back.
STEADY_EPOCHS, MOST_GROWTH = 28, 2


class WeightPerturbationPlugin(LatePlugin):
    """Each update follows the gradient at the worst weights nearby, for one more pass each way.

    Args:
        gamma: Each weight matrix moves uphill by this share of its norm. It grows in proportion
            to the epochs from the 28th of an experience, up to twice that.
        delay: It is off for this many epochs of each experience, and then rises over four.
    """

    def __init__(self, gamma: float = 0.01, delay: int = PLAIN_EPOCHS) -> None:
        super().__init__(delay)
        if not gamma >= 0:
            raise ValueError(f"gamma is {gamma}; it must be 0 or more.")
        self.gamma = gamma

    @contextmanager
    def around_update(self, step: Step) -> Iterator[None]:
        epoch = step.strategy.clock.train_exp_epochs + 1
        growth = min(max(epoch / STEADY_EPOCHS, 1), MOST_GROWTH)
        gamma = self.gamma * self.strength(step.strategy) * growth
        if not (gamma and (pairs := _slopes(step))):
            yield
            return
        weights, slopes = map(list, zip(*pairs, strict=True))
        start, uphill = torch._foreach_mul(weights, 1), _uphill(weights, slopes, gamma)
        torch._foreach_copy_(weights, uphill)
        try:
            yield
        finally:
            # Exact if nothing has moved a weight since, and else it keeps that move.
            torch._foreach_sub_(weights, uphill)
            torch._foreach_add_(weights, start)


def _slopes(step: Step) -> list[tuple[Tensor, Tensor]]:
    """The data of each matrix that is trained, with the loss's gradient."""
    trained = [p for group in step.strategy.optimizer.param_groups for p in group["params"]]
    kept = {weight: weight.grad for weight in (*trained, *step.model.parameters())}
    for weight in kept:
        weight.grad = None
    # Not autograd.grad, which reentrant gradient checkpointing refuses.
    if (loss := step.loss()).requires_grad:
        loss.backward()
    slopes = [(w.data, w.grad) for w in trained if w.ndim > 1 and w.grad is not None]
    for weight, gradient in kept.items():
        weight.grad = gradient
    return slopes


def _uphill(weights: list[Tensor], slopes: list[Tensor], gamma: float) -> tuple[Tensor, ...]:
    """w + gamma |w| g / |g|, for all weights at once: a GPU waits for Python to launch each."""
    sizes, lengths = (torch.stack([t.float().norm() for t in ts]) for ts in (weights, slopes))
    factors = gamma * sizes / lengths.clamp(min=1e-12)
    return torch._foreach_add(weights, torch._foreach_mul(slopes, factors.unbind()))
