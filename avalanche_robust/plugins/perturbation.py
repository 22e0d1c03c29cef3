"""Adversarial weight perturbation (Wu, Xia and Wang, 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from avalanche_robust.method.step import Step
from avalanche_robust.plugins.late import PLAIN_EPOCHS, LatePlugin


class WeightPerturbationPlugin(LatePlugin):
    """Each update follows the gradient at the worst weights nearby, for one more pass each way.

    Args:
        gamma: Each weight matrix moves uphill by this share of its norm.
        delay: It is off for this many epochs of each experience, and then rises over four.
    """

    def __init__(self, gamma: float = 0.01, delay: int = PLAIN_EPOCHS) -> None:
        super().__init__(delay)
        if not gamma >= 0:
            raise ValueError(f"gamma is {gamma}; it must be 0 or more.")
        self.gamma = gamma

    @contextmanager
    def around_update(self, step: Step) -> Iterator[None]:
        gamma = self.gamma * self.strength(step.strategy)
        moves = [
            (weight, weight.clone(), weight + slope * (gamma * weight.norm() / _length(slope)))
            for weight, slope in (_slopes(step) if gamma else [])
        ]
        for weight, _, uphill in moves:
            weight.copy_(uphill)
        try:
            yield
        finally:
            # Exact if nothing has moved the weight since, and else it keeps that move.
            for weight, start, uphill in moves:
                weight.sub_(uphill).add_(start)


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


def _length(slope: Tensor) -> Tensor:
    return slope.float().norm().clamp(min=1e-12)
