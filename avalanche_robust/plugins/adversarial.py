"""Adversarial training for any strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack, check_attack
from avalanche_robust.bridge.attacker import Attacker
from avalanche_robust.bridge.batches import unaugmented
from avalanche_robust.bridge.clean_rows import CleanRowAlarm
from avalanche_robust.bridge.features import layer_name
from avalanche_robust.bridge.heads import output_to_device
from avalanche_robust.bridge.loop import TrainingLoop, never_called
from avalanche_robust.bridge.overrides import NextCall, override
from avalanche_robust.bridge.resident import resident
from avalanche_robust.bridge.stages import Stages, is_online
from avalanche_robust.bridge.traits import check_strategy
from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.fast.frozen import FastPath, FrozenModel
from avalanche_robust.method.pixels import Bounds, PixelScale
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.recipe import Recipe, find_plugins
from avalanche_robust.plugins.step import StepPlugin

SETTINGS = ("attack", "objective", "scale", "features", "fast")
ONLINE_STEPS_BETWEEN_EXAMINATIONS = 1000


class AdversarialTrainingPlugin(Recipe):
    """Makes every sample that the strategy trains on adversarial, replayed ones included.

    Args:
        attack: Called as `attack(model, x, y)` on pixels in [0, 1]; the paper's PGD by default.
        objective: `TRADES()`, `MART()` or a `StepPlugin` of your own. By default the strategy's
            own loss sees the adversarial samples, and nothing is added.
        normalization: The inputs' `Normalize`, where it cannot be found among the transforms.
        bounds: `(low, high)` of inputs that are not images; eps is then a share of that range.
        features: The layer whose input are the features, or its name; `"NAME:output"` for a
            layer's output. By default the output of `model.feature_extractor`, or else the input
            of the layer that computes the logits.
        fast: False trains and attacks in plain fp32, from the strategy's own loader.
    """

    drives_steps = True
    has_resident_data = False
    has_collapsed = False  # whether the last experience ended on false robustness
    transient = ("attacker", "last_step", "_loaders")

    def __init__(
        self,
        attack: Attack | None = None,
        *,
        objective: StepPlugin | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        features: str | nn.Module | None = None,
        fast: bool = True,
    ) -> None:
        if not isinstance(objective, StepPlugin | None):
            raise TypeError(f"objective is {objective!r}; pass TRADES(), MART() or a StepPlugin.")
        super().__init__(*filter(None, [objective]))
        self.attack = PGD() if attack is None else check_attack(attack)
        self.objective, self.features, self.fast = objective, features, fast
        self.scale = PixelScale.given(normalization, bounds)
        self.attacker: Attacker | None = None
        self.last_step: Step | None = None  # for metrics, until the experience ends
        self._epoch_announced = False
        self._stages, self._fast_path = Stages(), FastPath(fast)
        self._loaders: tuple[Any, Any] | None = None  # the strategy's, and its stand-in

    def check_agrees(self, other: AdversarialTrainingPlugin, names: Any = SETTINGS) -> None:
        for name in names:
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                raise ValueError(
                    f"Two plugins differ in their {name.replace('scale', 'normalization')}: "
                    f"{ours!r} and {theirs!r}. A row is attacked only once, so set it in one place."
                )

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        check_strategy(strategy)
        self.features = layer_name(strategy.model, self.features)
        if strategy.clock.train_exp_counter == 0:
            self._stages, self._fast_path, self.attacker = Stages(), FastPath(self.fast), None
        super().before_training(strategy, **kwargs)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        check_strategy(strategy)
        leader = find_plugins(strategy, AdversarialTrainingPlugin)[0]
        self.check_agrees(leader)
        self.parts = [self.objective] if self.objective and leader is self else []
        if leader is self:
            known = self.attacker and self.attacker.examination
            age = strategy.clock.train_iterations - known.step if known else 0
            if not is_online(strategy.experience) or age > ONLINE_STEPS_BETWEEN_EXAMINATIONS:
                known = None
            features: Any = self.features
            self.attacker = Attacker(self.attack, self.scale, features, self._fast_path, known)
            if (parts := self.step_parts(strategy)) and self._stages.advance(strategy):
                for part in parts:
                    part.begin_stage(strategy, self._stages)
        super().before_train_dataset_adaptation(strategy, **kwargs)

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._epoch_announced = True
        if self.attacker is not None:
            NextCall(strategy, "training_epoch", partial(self._adversarial_epoch, strategy))
            for name in ("_after_training_epoch", "_after_training_exp"):
                NextCall(strategy, name, partial(self._no_clean_training, strategy))
        super().before_training_epoch(strategy, **kwargs)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.train_epochs > 0 and not self._epoch_announced:
            raise never_called(strategy, "_before_training_epoch")
        NextCall.cancel(strategy)
        self._epoch_announced, self._loaders, self.last_step = False, None, None
        if self.attacker is not None:
            self.has_collapsed = (
                not is_online(strategy.experience) and self.attacker.has_collapsed()
            )
            self.attacker.close()
        super().after_training_exp(strategy, **kwargs)

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        output_to_device(strategy)
        super().after_eval_forward(strategy, **kwargs)

    def step_parts(self, strategy: Any) -> list[StepPlugin]:
        """Every `StepPlugin` of the strategy, in the order in which their hooks run."""
        return sorted(find_plugins(strategy, StepPlugin), key=lambda part: part is self.objective)

    @contextmanager
    def _adversarial_epoch(self, strategy: Any) -> Iterator[None]:
        assert self.attacker is not None
        loop = TrainingLoop(strategy, self.attacker, self.step_parts(strategy))
        loader = override(strategy, "dataloader", partial(self._loader, strategy))
        with true_fp32(strategy.device, wanted=not self.fast), loader, loop.intercepted():
            yield
        self.last_step = getattr(loop, "step", None)
        for part in loop.parts:
            part.end_epoch(strategy)

    def _no_clean_training(self, strategy: Any) -> Any:
        alarm = CleanRowAlarm(strategy)
        if self.attacker is not None and self.attacker.examination is not None:
            alarm.watch(self.attacker.scorer, self.attacker.examination.entrances)
        return alarm.armed()

    def _loader(self, strategy: Any, loader: Any) -> Any:
        # Decoding the data once pays only if they are read more than once.
        if not self.fast or strategy.train_epochs < 2:
            return loader
        if self._loaders is None or loader is not self._loaders[0]:
            self._loaders = (loader, resident(loader, strategy.device))
        self.has_resident_data = self._loaders[1] is not loader
        return self._loaders[1]

    def _upgrade(self, state: dict[str, Any]) -> None:
        del state["_scale_in_use"], state["_graphs"]
        state.update(parts=[], features=None)


def clean_batches(strategy: Any, dataset: Any) -> Iterator[tuple[FrozenModel, Tensor, Tensor]]:
    """A dataset's unaugmented pixels and labels, each batch with the model as attacks take it."""
    attacker = find_plugins(strategy, AdversarialTrainingPlugin)[0].attacker
    for _, rows in unaugmented(strategy, dataset, 128, many_heads=False):
        x = attacker.scorer.scale.undo(rows.x).clamp(0, 1)
        with eval_mode(attacker.scorer):
            model = attacker.fast_path.freeze(attacker.scorer, x)
        yield model, x, rows.labels
