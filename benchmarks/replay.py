"""PGD-7 replay training on the hand-tuned stack, as a method for `avalanche-robust compare`."""

from typing import Any

from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin

from benchmarks import peers


class TunedNaive(Naive):
    def _before_training_exp(self, **kwargs: Any) -> None:
        self.tuned = peers.Tuned(self.model, self.device)
        super()._before_training_exp(**kwargs)

    def _before_forward(self, **kwargs: Any) -> None:
        self.mbatch[0] = peers.pgd(self.tuned)(self.mb_x, self.mb_y)
        super()._before_forward(**kwargs)

    def forward(self) -> Any:
        return self.tuned(self.mb_x)


def hand_tuned(setup: Any) -> Any:
    return setup.strategy(TunedNaive, ReplayPlugin(setup.mem_size))
