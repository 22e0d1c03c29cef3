"""Training objectives that compare the model on clean and adversarial inputs."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from avalanche_robust.method.losses import divergence


@dataclass(frozen=True)
class TRADES:
    """The strategy's loss on clean rows, plus beta * KL(clean || adversarial) (Zhang et al., 2019).

    The attack climbs that divergence: its labels are the model's clean probabilities.
    """

    beta: float = 6.0
    anchored_on_clean: ClassVar[bool] = True

    def penalty(self, clean: Tensor, adversarial: Tensor, y: Tensor) -> Tensor:
        return self.beta * divergence(adversarial, clean).mean()


@dataclass(frozen=True)
class MART:
    """The strategy's loss on adversarial rows, plus MART's two terms (Wang et al., 2020).

    One pushes down the likeliest wrong class. The other is TRADES' divergence, weighted by how
    unsure the model is of the clean row.
    """

    beta: float = 6.0
    anchored_on_clean: ClassVar[bool] = False

    def penalty(self, clean: Tensor, adversarial: Tensor, y: Tensor) -> Tensor:
        rival = adversarial.softmax(dim=1).scatter(1, y[:, None], 0).amax(dim=1)
        doubt = 1 - clean.softmax(dim=1).gather(1, y[:, None]).squeeze(1)
        margin = -(1 - rival).clamp(min=1e-4).log()
        return (margin + self.beta * doubt * divergence(adversarial, clean)).mean()


Objective = TRADES | MART
