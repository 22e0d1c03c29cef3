"""The norms that eps is measured in, and the ball of inputs that an attack may reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Norm(Protocol):
    """What an attack needs of a norm. Any object with these three methods serves as one."""

    def random_offset(self, x: Tensor, eps: float) -> Tensor:
        """For each row of `x`, a random offset of length `eps` or less."""

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        """For each row, the step of unit length that follows `gradient` furthest."""

    def projection(self, x: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        """A function that moves its argument, in place, to pixels within `eps` of `x`."""


@dataclass(frozen=True)
class Linf:
    """No pixel moves by more than eps."""

    name: ClassVar[str] = "linf"

    def random_offset(self, x: Tensor, eps: float) -> Tensor:
        return torch.empty_like(x).uniform_(-eps, eps)

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def projection(self, x: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        low, high = (x - eps).clamp_(0, 1), (x + eps).clamp_(0, 1)
        return lambda point: point.clamp_(low, high)


@dataclass(frozen=True)
class L2:
    """The perturbation's Euclidean length is at most eps."""

    name: ClassVar[str] = "l2"

    def random_offset(self, x: Tensor, eps: float) -> Tensor:
        direction = self.steepest_ascent(torch.randn_like(x))
        return direction * torch.rand_like(_lengths(x)) * eps

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        # A confident model's gradient underflows when squared, so bring it to scale first.
        peak = gradient.abs().amax(dim=tuple(range(1, gradient.ndim)), keepdim=True)
        scaled = gradient / peak.clamp_min(torch.finfo(gradient.dtype).tiny)
        return scaled / _lengths(scaled)

    def projection(self, x: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        def project(point: Tensor) -> Tensor:
            offset = point.sub_(x)
            return offset.mul_((eps / _lengths(offset)).clamp_(max=1)).add_(x).clamp_(0, 1)

        return project


NormOrName = Norm | Literal["linf", "l2"]
NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2()}


class Ball:
    """The inputs within `eps` of a clean one that are still pixels."""

    def __init__(self, eps: float, norm: NormOrName = "linf") -> None:
        if not (norm in NORMS if isinstance(norm, str) else isinstance(norm, Norm)):
            raise ValueError(f"norm is {norm!r}; it must be 'linf' or 'l2', or a Norm object.")
        self.eps, self.norm = eps, NORMS[norm] if isinstance(norm, str) else norm
        if not 0 <= eps < float("inf"):
            raise ValueError(f"eps is {eps}; it must be a finite distance of 0 or more.")
        if self.norm == Linf() and eps >= 1:
            raise ValueError(
                f"eps is {eps:g}, but pixels lie in [0, 1], so that would reach every image. "
                f"For {eps:g} grey levels, pass eps={eps:g}/255."
            )

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return self.norm.projection(x, self.eps)

    def random_point(self, x: Tensor) -> Tensor:
        return self.projection(x)(x + self.norm.random_offset(x, self.eps))


def _lengths(x: Tensor) -> Tensor:
    """Each row's L2 norm, above 0 and shaped to broadcast against `x`."""
    lengths = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    return lengths.clamp_min(max(1e-12, torch.finfo(x.dtype).tiny))
