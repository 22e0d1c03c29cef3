"""A short training attack that lengthens itself when the model learns to defeat it."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from avalanche_robust.attacks.examined import attacking, likeliest
from avalanche_robust.attacks.logits import check_count
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.attacks.norms import NormOrName
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack, Classifier
from avalanche_robust.checks.faults import Unfit

log = logging.getLogger(__name__)

CHECKED_ROWS, ROWS_BETWEEN_CHECKS = 64, 4096
# A sound short attack leaves few of its survivors to the long one, and a collapsed one most.
COLLAPSED_SHARE, FEWEST_MISSES = 1 / 3, 8
RUINED_SHARE = 0.75  # MarginAttack breaks up to half of even a sound PGD's survivors


@dataclass
class _Check:
    rows: int = 0
    survivors: int = 0  # of the short attack
    misses: int = 0  # survivors that the long attack breaks

    @property
    def shows_collapse(self) -> bool:
        return self.misses >= max(FEWEST_MISSES, COLLAPSED_SHARE * self.survivors)


@dataclass
class AdaptivePGD:
    """PGD of `steps` steps, doubled up to `longest` whenever they give false robustness.

    A model can learn to bend its gradients so that a short attack fails and a long one still
    succeeds. So after every 4,096 samples, the next 64 get both. It is an attack for training.
    """

    eps: float = 8 / 255
    steps: int = 2
    longest: int = 7
    norm: NormOrName = "linf"
    current: PGD = field(init=False, compare=False, repr=False)
    name: ClassVar[str] = "AdaptivePGD"

    def __post_init__(self) -> None:
        self.current = PGD(self.eps, self.steps, norm=self.norm)
        check_count("longest", self.longest)
        if self.longest < self.steps:
            raise ValueError(f"longest is {self.longest}, below steps, which is {self.steps}.")
        self._check, self._rows_until_check = _Check(), ROWS_BETWEEN_CHECKS

    def __call__(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        return self.next_attack(len(x))(model, x, y)

    def next_attack(self, rows: int) -> Attack:
        """The attack for the next batch: mostly a plain PGD, which has a faster path."""
        if self._rows_until_check <= 0 and self.current.steps < self.longest:
            return self._short_and_long
        self._rows_until_check -= rows
        return self.current

    def survivors(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        """For each row, whether it withstands the attack in use, and whether `MarginAttack`."""
        with attacking(model, x, y) as (model, x, y):
            found = self.current(model, x, y), x
            with suppress(Unfit):  # a gradient that misleads is the worst collapse
                found = found[0], MarginAttack(self.eps, self.norm)(model, x, y)
            survived, held = (model(points).argmax(dim=1) == y for points in found)
        return torch.stack([survived, held & (found[1] is not x)], dim=1)

    def review(self, survivors: Tensor) -> bool:
        """Whether these `survivors` after an experience show a collapse, which it reports."""
        survived, held = survivors.unbind(dim=1)
        check = _Check(len(survived), int(survived.sum()), int((survived & ~held).sum()))
        if collapsed := check.misses >= max(FEWEST_MISSES, RUINED_SHARE * check.survivors):
            log.warning(
                "Robustness has collapsed: %d of the %d samples that survived the training attack, "
                "PGD-%d, fell to MarginAttack. Any further training uses PGD-%d. To mend this "
                "stage, train it again with more attack steps or a lower learning rate.",
                *(check.misses, check.survivors, self.current.steps, self.longest),
            )
            self.current = PGD(self.eps, self.longest, norm=self.norm)
        return collapsed

    def _short_and_long(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        with attacking(model, x, y, in_a_loop=True) as (model, x, y):
            short = self.current(model, x, y)
            long = PGD(self.eps, self.longest, norm=self.norm)(model, x, y)
            survived, held = (model(x).argmax(dim=1) == likeliest(y) for x in (short, long))
        self._check.rows += len(x)
        self._check.survivors += int(survived.sum())
        self._check.misses += int((survived & ~held).sum())
        if self._check.rows >= CHECKED_ROWS:
            if self._check.shows_collapse:
                self._lengthen()
            self._check, self._rows_until_check = _Check(), ROWS_BETWEEN_CHECKS
        return long

    def _lengthen(self) -> None:
        steps = min(2 * self.current.steps, self.longest)
        log.warning(
            "%d of the %d rows that survived PGD-%d fell to PGD-%d; training goes on with PGD-%d.",
            self._check.misses,
            self._check.survivors,
            self.current.steps,
            self.longest,
            steps,
        )
        self.current = PGD(self.eps, steps, norm=self.norm)
