"""iCaRL's choice of exemplars, and the class means that it predicts with."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def herding_order(features: Tensor, count: int) -> list[int]:
    """Repeatedly take the row that brings the mean of those taken closest to the mean of all."""
    unit = normalize(features.cpu().float(), dim=1)
    # Taking f as the k-th row leaves |k * mean - taken - f| to minimise, so the best f has the
    # highest f . (k * mean - taken) - |f|^2 / 2. That score moves by one product for each pick.
    pull = unit @ unit.mean(dim=0)
    score = pull - unit.square().sum(dim=1) / 2
    order = []
    for _ in range(min(count, len(unit))):
        order.append(pick := int(score.argmax()))
        score.add_(pull).addmv_(unit, unit[pick], alpha=-1)
        score[pick] = -torch.inf
    return order


def class_mean(features: Tensor) -> Tensor:
    """The direction of the mean of the L2-normalised features."""
    return normalize(normalize(features, dim=1).mean(dim=0), dim=0)


def quotas(total: int, available: list[int]) -> list[int]:
    """Share `total` equally; what a small class cannot use goes to the others."""
    shares = [0] * len(available)
    smallest_first = sorted(range(len(available)), key=lambda i: (available[i], -i))
    for done, i in enumerate(smallest_first):
        shares[i] = min(available[i], total // (len(available) - done))
        total -= shares[i]
    return shares
