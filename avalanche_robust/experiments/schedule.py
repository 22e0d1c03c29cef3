"""The learning-rate schedule and the progress bar of a run."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from torch.optim.lr_scheduler import OneCycleLR
from tqdm import tqdm

from avalanche_robust.plugins.state import Versioned

WARM_UP_STEPS, TIMED_SECONDS = 5, 5


class OneCyclePlugin(Versioned, SupervisedPlugin):
    """One cycle of the learning rate in each experience, with the momentum started afresh."""

    def __init__(self, peak: float | list[float]) -> None:
        super().__init__()
        self.peak = peak
        self.scheduler: OneCycleLR | None = None

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        # Only now has the last plugin had its say on the loader's length.
        if strategy.clock.train_exp_epochs == 0:
            steps = strategy.train_epochs * len(strategy.dataloader) + 1
            strategy.optimizer.state.clear()
            self.scheduler = OneCycleLR(strategy.optimizer, self.peak, steps, cycle_momentum=False)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        assert self.scheduler is not None
        self.scheduler.step()
        # Avalanche's own methods have no plugin of ours to notice; look where a GPU can afford it.
        if self.scheduler.last_epoch % 128 == 0 and not strategy.loss.isfinite().all():
            raise FloatingPointError("Training diverged: the loss is not finite. Lower --lr.")

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # The scheduler wraps this method, and the wrapper cannot be pickled.
        vars(strategy.optimizer).pop("step", None)
        self.scheduler = None


class ProgressBar(BaseLogger):
    """One bar for each experience, and an estimate of the time that training still takes."""

    announced_as: str | None = None  # who the estimate is of; None for no estimate
    later: Sequence[int] = ()  # the sizes of the experiences to come

    def __init__(self, shown: bool = True) -> None:
        super().__init__()
        self.shown = shown
        self.bar: Any = None

    def before_training_epoch(self, strategy: Any, metric_values: list) -> None:
        if self.bar is None:
            self.bar = tqdm(
                desc=f"Stage {strategy.clock.train_exp_counter + 1}",
                total=strategy.train_epochs * len(strategy.dataloader),
                unit="step",
                mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
                disable=not self.shown,
            )

    def after_training_iteration(self, strategy: Any, metric_values: list) -> None:
        self.bar.update()
        steps, total = (
            strategy.clock.train_exp_iterations,
            strategy.train_epochs * len(strategy.dataloader),
        )
        if steps == min(WARM_UP_STEPS, total // 3):
            self._started = time.perf_counter(), steps
        elif self.announced_as and steps > min(WARM_UP_STEPS, total // 3):
            self._estimate(strategy, steps, total)

    def _estimate(self, strategy: Any, steps: int, total: int) -> None:
        started, first = self._started
        if (elapsed := time.perf_counter() - started) < TIMED_SECONDS and steps < total - 1:
            return
        stages = 1 + sum(self.later) / len(strategy.experience.dataset)
        seconds = elapsed / (steps - first) * (total * stages - steps)
        amount = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        # Replay, a teacher and mixing all start in the second stage.
        word = "at least" if self.later and strategy.clock.train_exp_counter == 0 else "about"
        tqdm.write(f"{self.announced_as}: training will take {word} {amount} more, by estimate")
        self.announced_as = None

    def after_training_exp(self, strategy: Any, metric_values: list) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
