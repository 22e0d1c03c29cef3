"""Projected gradient descent on cross-entropy: the paper's attack."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from avalanche_robust.attacks.examined import attacking
from avalanche_robust.attacks.logits import input_gradient
from avalanche_robust.attacks.norms import Ball, NormOrName
from avalanche_robust.attacks.threat import Classifier


@dataclass(frozen=True)
class PGD:
    """Climb the cross-entropy from a random start, staying within `eps` of the clean input.

    Labels are class indices, or one row of class weights per input. `step_size` defaults to
    1.75 * eps / steps, which is 2/255 at the defaults, and never to less than eps / 4.
    """

    eps: float = 8 / 255
    steps: int = 7
    step_size: float | None = None
    norm: NormOrName = "linf"
    random_start: bool = True
    name: ClassVar[str] = "PGD"

    def __post_init__(self) -> None:
        Ball(self.eps, self.norm)
        if not isinstance(self.steps, int) or self.steps < 1:
            raise ValueError(f"steps is {self.steps!r}; PGD takes a whole number of 1 or more.")
        if self.step_size is not None and self.step_size <= 0:
            raise ValueError(f"step_size is {self.step_size}; it must be above 0.")
        if self.step_size is not None and self.step_size > 2 * self.eps > 0:
            raise ValueError(
                f"step_size is {self.step_size:g}, wider than the whole ball of eps "
                f"{self.eps:g}. Both are in pixel units: for 2 grey levels, pass 2/255."
            )

    @property
    def stride(self) -> float:
        """The step size in use."""
        return self.step_size or self.eps * max(1.75 / self.steps, 0.25)

    def __call__(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        with attacking(model, x, y, in_a_loop=True) as (model, x, y):
            x_adv = self.search(model, x, y) if len(x) else x
        if x_adv.isnan().any():
            raise FloatingPointError(
                "The model's gradient with respect to its input is NaN, so PGD has nothing to "
                "follow. Look for NaN weights, or a square root or division at zero."
            )
        return x_adv

    def start(self, x: Tensor) -> Tensor:
        return Ball(self.eps, self.norm).random_point(x) if self.random_start else x.clone()

    def search(
        self, model: Classifier, x: Tensor, y: Tensor, start: Tensor | None = None
    ) -> Tensor:
        """The attack without its checks, which would make a GPU wait. NaN marks a NaN gradient."""
        ball = Ball(self.eps, self.norm)
        project = ball.projection(x)
        x_adv = self.start(x) if start is None else torch.empty_like(x).copy_(start)
        for _ in range(self.steps):
            gradient = cross_entropy_gradient(model, x_adv, y)
            project(x_adv.add_(ball.norm.steepest_ascent(gradient), alpha=self.stride))
        return x_adv.add_(gradient, alpha=0)


def cross_entropy_gradient(model: Classifier, x: Tensor, y: Tensor) -> Tensor:
    """The gradient of each row's cross-entropy with respect to that row."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = model(x)
    # Written out, the slope needs no loss node and stays finite on logits masked with -inf.
    probabilities = logits.detach().softmax(dim=1)
    if y.ndim == 1:
        labels = y.long().unsqueeze(1)
        slope = probabilities.scatter_add_(1, labels, probabilities.new_full(labels.shape, -1))
    else:
        slope = probabilities * y.sum(dim=1, keepdim=True) - y
    return input_gradient(logits, x, slope)
