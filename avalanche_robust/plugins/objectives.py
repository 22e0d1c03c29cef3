"""Training objectives that compare the model on clean and adversarial inputs."""

from dataclasses import dataclass

from torch import Tensor

from avalanche_robust.method.losses import divergence
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.step import StepPlugin


@dataclass(unsafe_hash=True)
class TRADES(StepPlugin):
    """The strategy's loss on clean rows, plus beta * KL(clean || adversarial) (Zhang et al., 2019).

    The attack climbs that divergence: its labels are the model's clean probabilities.
    """

    beta: float = 6.0
    criterion_on_clean = True

    def attack_labels(self, step: Step) -> Tensor:
        return step.predict(step.clean.rows).softmax(dim=1)

    def loss(self, step: Step) -> Tensor:
        return self.beta * divergence(step.adversarial.logits, step.clean.logits).mean()


@dataclass(unsafe_hash=True)
class MART(StepPlugin):
    """The strategy's loss on adversarial rows, plus MART's two terms (Wang et al., 2020).

    One pushes down the likeliest wrong class. The other is TRADES' divergence, weighted by how
    unsure the model is of the clean row.
    """

    beta: float = 6.0
    needs_clean_logits = True

    def loss(self, step: Step) -> Tensor:
        clean, adversarial = step.clean.logits, step.adversarial.logits
        y = step.clean.rows.labels[:, None]
        rival = adversarial.softmax(dim=1).scatter(1, y, 0).amax(dim=1)
        doubt = 1 - clean.softmax(dim=1).gather(1, y).squeeze(1)
        margin = -(1 - rival).clamp(min=1e-4).log()
        return (margin + self.beta * doubt * divergence(adversarial, clean)).mean()
