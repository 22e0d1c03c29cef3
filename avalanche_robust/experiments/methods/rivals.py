"""Later work on continual learning."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from torch import Tensor

from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.plugins.daml import DAMLPlugin
from avalanche_robust.plugins.flair import FLAIRPlugin
from avalanche_robust.plugins.means import features_by_class
from avalanche_robust.plugins.raer import RAERPlugin

THEIR_STEPS = 10


def flair(setup: Setup, alpha: float = 1.0, beta: float = 1.0, attack_steps: int = 0) -> Any:
    parts = _their_attack(setup, attack_steps), setup.memory(), FLAIRPlugin(alpha, beta)
    return setup.strategy(Naive, *parts, criterion=_no_loss, lr_factor=setup.binary_lr_factor)


def raer(setup: Setup, alpha: float = 3.5, alpha_on: str = "old", attack_steps: int = 0) -> Any:
    setup.require_memory()
    training = _their_attack(setup, attack_steps)
    buffer = setup.buffer(herding=False) if setup.has_special_memory else None
    buffer = buffer or ReservoirSamplingBuffer(setup.mem_size)
    replay = RAERPlugin(buffer, setup.config.batch_size, training.attack, alpha, alpha_on)
    return setup.strategy(Naive, training, replay)


def daml(setup: Setup, weight: float = 0.2, attack_steps: int = 0) -> Any:
    setup.require_memory()
    loss = DAMLPlugin(setup.buffer(), max(1, setup.config.batch_size // 2), weight)
    training, model = _their_attack(setup, attack_steps), setup.model(nearest_mean=True)
    return setup.strategy(Naive, training, loss, model=model, criterion=_no_loss)


def simplecil(setup: Setup) -> Any:
    model = setup.with_options(head="cosine", freeze=True).model()
    return setup.strategy(Naive, PrototypesPlugin(), model=model, train_epochs=0)


class PrototypesPlugin(SupervisedPlugin):
    """Makes each class's mean feature its weight in a cosine head."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[int, int] = {}

    @torch.no_grad()
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        weight = strategy.model.classifier.classifier.weight
        for label, rows in features_by_class(strategy, strategy.experience.dataset).items():
            self.counts[label] = self.counts.get(label, 0) + len(rows)  # a class may come back
            weight[label].lerp_(rows.mean(dim=0), len(rows) / self.counts[label])


def _their_attack(setup: Setup, steps: int) -> Any:
    """Their papers train on PGD-10, which holds unless the user has chosen a number of steps."""
    chosen = setup.config.attack_steps
    steps = steps or (THEIR_STEPS if chosen == Config.attack_steps else chosen)
    return setup.adversarial_training(attack=setup.config.training_attack(steps=steps))


def _no_loss(logits: Tensor, y: Tensor) -> Tensor:
    return logits.new_zeros(())
