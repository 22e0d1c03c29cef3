"""Parts that set in only once the model has seen its data many times."""

from typing import Any

from avalanche_robust.plugins.step import StepPlugin

PLAIN_EPOCHS, RISING_EPOCHS = 8, 4


class LatePlugin(StepPlugin):
    """A regulariser. It would only slow the first epochs of an experience, where nets underfit."""

    def __init__(self, delay: int) -> None:
        super().__init__()
        if not delay >= 0:
            raise ValueError(f"delay is {delay}; it must be 0 or more epochs.")
        self.delay = delay

    def strength(self, strategy: Any) -> float:
        """0 for `delay` epochs, and then rising to 1."""
        return min(max((strategy.clock.train_exp_epochs + 1 - self.delay) / RISING_EPOCHS, 0), 1)
