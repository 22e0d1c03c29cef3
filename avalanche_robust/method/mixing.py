"""Mixing pairs of samples, labels alike."""

import torch
from torch import Tensor

from avalanche_robust.method.rows import Rows, join


def mix(old: Rows, new: Rows, lam: Tensor) -> Rows:
    """Blend old and new boundary samples, with labels as class weights (Eq. 5)."""
    return Rows(_blend(old.x, new.x, lam), _blend(old.y, new.y, lam), new.heads)


def mix_across_heads(old: Rows, new: Rows, lam: Tensor) -> Rows:
    """Each blend twice, once for each parent's head, since no head knows both labels.

    The weights are doubled so that the mean over twice the rows is the loss of `mix`.
    """
    x = _blend(old.x, new.x, lam)
    return join(
        Rows(x, 2 * lam[:, None] * old.y, old.heads),
        Rows(x, 2 * (1 - lam[:, None]) * new.y, new.heads),
    )


def paste(images: Tensor, patches: Tensor, areas: tuple[float, float]) -> Tensor:
    """Each image with a random box, of a share of its area within `areas`, from its patch."""
    sides = torch.empty(len(images), 1, device=images.device).uniform_(*areas).sqrt()

    def span(size: int) -> Tensor:
        lengths = (sides * size).round()
        starts = (torch.rand_like(sides) * (size + 1 - lengths)).floor()
        places = torch.arange(size, device=images.device) - starts
        return (places >= 0) & (places < lengths)

    rows, columns = map(span, images.shape[2:])
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], patches, images)


def _blend(first: Tensor, second: Tensor, lam: Tensor) -> Tensor:
    """lam * first + (1 - lam) * second, with one lam for each row."""
    return torch.lerp(second, first, lam.view(-1, *[1] * (first.ndim - 1)))
