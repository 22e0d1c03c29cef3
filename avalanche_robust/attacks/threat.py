"""What every attack shares: its signature, and the set of inputs that it may reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Classifier = Callable[[Tensor], Tensor]
Attack = Callable[[Classifier, Tensor, Tensor], Tensor]
Norm = Literal["linf", "l2"]

ROUNDING = 1e-4  # undoing a normalisation moves a pixel by far less


def exact(model: Classifier) -> Classifier:
    """The model whose verdict counts: a low-precision copy names it in its `exact` attribute."""
    return getattr(model, "exact", model)


def precise(model: Classifier) -> Classifier:
    """A faster form of `exact(model)`, if there is one that differs only in the order of sums."""
    return getattr(model, "precise", exact(model))


def attack_name(attack: Attack) -> str:
    """The name that an attack has in metric keys."""
    return getattr(attack, "name", None) or getattr(attack, "__name__", type(attack).__name__)


def check_attack(attack: Attack) -> Attack:
    if isinstance(attack, type) or not callable(attack):
        raise TypeError(f"attack is {attack!r}; pass an attack object, such as PGD(eps=8/255).")
    if type(attack).__module__.startswith("torchattacks."):
        raise TypeError(
            "A torchattacks object is bound to one model and knows nothing of normalisation. "
            f"Pass TorchAttack(torchattacks.{type(attack).__name__}, ...) instead."
        )
    return attack


def check_pixels(x: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"Inputs are {x.dtype}, but attacks need floats in [0, 1]. Divide by 255.")
    if x.numel() == 0:
        return
    low, high = (bound.item() for bound in torch.aminmax(x))
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"Inputs span [{low:.2f}, {high:.2f}], but an attack takes pixels in [0, 1]. "
            "Attack the images before they are normalised, and normalise inside the model."
        )


def check_result(x_adv: Tensor, x: Tensor) -> Tensor:
    """What an attack from outside this package returned, if that is a batch of pixels like `x`."""
    if not isinstance(x_adv, Tensor) or x_adv.shape != x.shape:
        raise TypeError(f"An attack must return a tensor of its input's shape, {tuple(x.shape)}.")
    low, high = (bound.item() for bound in torch.aminmax(x_adv.detach()))
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"The attack returned values in [{low:.2f}, {high:.2f}]. It is handed pixels in "
            "[0, 1] and must return pixels: end it with clamp(0, 1)."
        )
    return x_adv.detach()


def lengths(x: Tensor) -> Tensor:
    """Each row's L2 norm, shaped to broadcast against `x`."""
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)


@dataclass(frozen=True)
class Ball:
    """The inputs within `eps` of a clean one that are still pixels."""

    eps: float
    norm: Norm = "linf"

    def __post_init__(self) -> None:
        if self.norm not in ("linf", "l2"):
            raise ValueError(f"norm is {self.norm!r}; it must be 'linf' or 'l2'.")
        if not 0 <= self.eps < float("inf"):
            raise ValueError(f"eps is {self.eps}; it must be a finite distance of 0 or more.")
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(
                f"eps is {self.eps:g}, but pixels lie in [0, 1], so that would reach every image. "
                f"For {self.eps:g} grey levels, pass eps={self.eps:g}/255."
            )

    def random_offset(self, x: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.empty_like(x).uniform_(-self.eps, self.eps)
        direction = self.steepest_ascent(torch.randn_like(x))
        return direction * torch.rand_like(lengths(x)) * self.eps

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        """The step of unit length that follows `gradient` furthest."""
        if self.norm == "linf":
            return gradient.sign()
        # A confident model's gradient underflows when squared, so bring it to scale first.
        peak = gradient.abs().amax(dim=tuple(range(1, gradient.ndim)), keepdim=True)
        scaled = gradient / peak.clamp_min(torch.finfo(gradient.dtype).tiny)
        return scaled / lengths(scaled).clamp_min(1e-12)

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that moves its argument, in place, into the ball around `x`."""
        if self.norm == "linf":
            low, high = (x - self.eps).clamp_(0, 1), (x + self.eps).clamp_(0, 1)
            return lambda point: point.clamp_(low, high)

        def project(point: Tensor) -> Tensor:
            offset = point.sub_(x)
            shrink = (self.eps / lengths(offset).clamp_min(1e-12)).clamp_(max=1)
            return offset.mul_(shrink).add_(x).clamp_(0, 1)

        return project
