"""PGD for measuring, which spends no further steps on a sample that is already broken."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_robust.attacks.batching import padded
from avalanche_robust.attacks.logits import NAN_GRADIENT
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.fast.frozen import FrozenModel

STEPS_BETWEEN_LOOKS = 2


def unbroken(
    attack: PGD,
    search: FrozenModel,
    survives: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    """The indices of the samples that needed all of the attack's steps, and where they ended.

    Each other sample fooled `search` at one step, and did not `survive` the next.
    """
    x_adv = torch.cat([attack.start(search.arrange(batch)) for batch in x.split(size)]).contiguous()
    left = torch.arange(len(x), device=x.device)
    predicted = torch.empty_like(y)

    def advance(leg: PGD, rows: Tensor) -> None:
        def watched(point: Tensor) -> Tensor:
            predicted[rows] = (logits := search(point)).argmax(dim=1)
            return logits

        x_adv[rows] = leg.search(watched, search.arrange(x[rows]), y[rows], x_adv[rows])

    for remaining in range(attack.steps, 0, -STEPS_BETWEEN_LOOKS):
        leg = replace(attack, steps=min(remaining, STEPS_BETWEEN_LOOKS), step_size=attack.stride)
        for rows in filter(len, left.split(size)):
            advance(leg, padded(rows, size))
        if x_adv.isnan().any():
            raise FloatingPointError(NAN_GRADIENT)
        stays = predicted[left] == y[left]
        if remaining > STEPS_BETWEEN_LOOKS and len(fooled := left[~stays]):
            stays[~stays] = survives(x_adv[fooled], y[fooled])
            left = left[stays]
    return left, x_adv[left]
