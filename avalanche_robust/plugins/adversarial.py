"""Adversarial training for any strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack, check_attack
from avalanche_robust.bridge.loop import TrainingLoop, unattacked
from avalanche_robust.bridge.overrides import NextEpoch, override
from avalanche_robust.bridge.resident import resident
from avalanche_robust.bridge.scorer import training_scorer
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.bridge.transforms import pixel_scale
from avalanche_robust.fast.frozen import FastPath
from avalanche_robust.fast.graphs import GraphCache
from avalanche_robust.method.objectives import Objective
from avalanche_robust.method.pixels import Bounds, PixelScale
from avalanche_robust.plugins.epoch import AdversarialEpoch
from avalanche_robust.plugins.step import Step, StepPlugin, find_plugins
from avalanche_robust.plugins.watchdog import Watchdog


class AdversarialTrainingPlugin(SupervisedPlugin):
    """Makes every row that the strategy trains on adversarial, replayed rows included.

    attack: called as `attack(model, x, y)` on pixels in [0, 1]; the paper's PGD by default.
    objective: `TRADES()` or `MART()`; by default the strategy's own loss on adversarial rows.
    normalization: the inputs' `Normalize`, where it cannot be found among the transforms.
    bounds: `(low, high)` of inputs that are not images; eps is then a share of that range.
    fast: False trains and attacks in plain fp32, from the strategy's own loader.
    """

    drives_steps = True

    def __init__(
        self,
        attack: Attack | None = None,
        *,
        objective: Objective | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__()
        self.attack = PGD() if attack is None else check_attack(attack)
        if not isinstance(objective, Objective | None):
            raise TypeError(f"objective is {objective!r}; pass TRADES(), MART() or None.")
        self.objective = objective
        self.scale = PixelScale.given(normalization, bounds)
        self.fast = fast
        self.last_step: Step | None = None  # for metrics, until the experience ends
        self._epoch_announced = False
        self._scale_in_use: PixelScale | None = None
        self._stages = Stages()
        self._fast_path = FastPath(fast)
        self._graphs = GraphCache()
        self._loaders: tuple[Any, Any] = (None, None)  # the strategy's, and its stand-in

    def settings(self) -> dict[str, Any]:
        return {
            "attack": self.attack,
            "objective": self.objective,
            "normalization": self.scale,
            "fast": self.fast,
        }

    def check_agrees(self, other: "AdversarialTrainingPlugin", names: list[str]) -> None:
        ours, theirs = self.settings(), other.settings()
        for name in names:
            if ours[name] != theirs[name]:
                raise ValueError(
                    f"Two plugins differ in their {name}: {ours[name]!r} and {theirs[name]!r}. "
                    "A row is attacked only once, so set it in one place."
                )

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if refusal := any_trait(strategy, "refusal"):
            raise ValueError(f"{type(strategy).__name__} cannot train adversarially: {refusal}.")
        for other in find_plugins(strategy, AdversarialTrainingPlugin):
            self.check_agrees(other, list(self.settings()))
        if strategy.clock.train_exp_counter == 0:
            self._stages, self._fast_path = Stages(), FastPath(self.fast)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._scale_in_use = None
        parts = find_plugins(strategy, StepPlugin)
        if parts and self._leads(strategy) and self._stages.advance(strategy):
            for part in parts:
                part.begin_stage(strategy, self._stages)

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._epoch_announced = True
        if self._leads(strategy):
            NextEpoch(strategy, partial(self._adversarial_epoch, strategy))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.train_epochs > 0 and not self._epoch_announced:
            raise unattacked(strategy, "_before_training_epoch")
        self._epoch_announced = False
        NextEpoch.cancel(strategy)
        self._graphs, self._loaders, self.last_step = GraphCache(), (None, None), None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": (None, None), "last_step": None}

    def _leads(self, strategy: Any) -> bool:
        return find_plugins(strategy, AdversarialTrainingPlugin)[0] is self

    @contextmanager
    def _adversarial_epoch(self, strategy: Any) -> Iterator[None]:
        # One object for the whole experience: a CUDA graph reads its buffers where they lie.
        scale = self._scale_in_use or self.scale or pixel_scale(strategy.experience.dataset.train())
        self._scale_in_use = scale
        scorer = training_scorer(strategy, scale)
        parts = find_plugins(strategy, StepPlugin)
        watchdog = Watchdog(scale, strategy.device, bool(any_trait(strategy, "generates_inputs")))
        epoch = AdversarialEpoch(
            scorer, self.attack, self.objective, parts, self._fast_path, self._graphs, watchdog
        )
        with (
            override(strategy, "dataloader", partial(self._loader, strategy)),
            TrainingLoop(strategy, epoch).intercepted(),
        ):
            yield
        watchdog.check()
        self.last_step = getattr(epoch, "step", None)
        for part in parts:
            part.end_epoch(strategy, scorer)

    def _loader(self, strategy: Any, loader: Any) -> Any:
        # Decoding the data once pays only if they are read more than once.
        if not self.fast or strategy.train_epochs < 2:
            return loader
        if loader is not self._loaders[0]:
            self._loaders = (loader, resident(loader, strategy.device))
        return self._loaders[1]
