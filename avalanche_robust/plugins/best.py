"""The most robust recipe that this package knows, as one plugin."""

from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer
from torch import nn

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.pixels import Bounds
from avalanche_robust.plugins.averaging import WeightAveragingPlugin
from avalanche_robust.plugins.distillation import CLEAN_TEACHER_WEIGHT, CleanDistillationPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.orthogonal import OrthogonalStepsPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.rehearsal import RobustRehearsal
from avalanche_robust.plugins.step import StepPlugin


class BestPlugin(RobustRehearsal):
    """A short attack, a balanced memory, a clean teacher, orthogonal steps and averaged weights.

    It adds only what the strategy and its other plugins lack.

    attack: AdaptivePGD(), or that of an `AdversarialTrainingPlugin` already listed.
    distillation_weight, feature_weight: of `CleanDistillationPlugin`'s two terms.
    orthogonal, average: False leaves out `OrthogonalStepsPlugin` or `WeightAveragingPlugin`.
    The other options are `TABAPlugin`'s.
    """

    def __init__(
        self,
        attack: Attack | None = None,
        mem_size: int = 2000,
        *,
        storage_policy: ExemplarsBuffer | None = None,
        distillation_weight: float = CLEAN_TEACHER_WEIGHT,
        feature_weight: float = CLEAN_TEACHER_WEIGHT,
        orthogonal: bool = True,
        average: bool = True,
        balance: bool | None = None,
        objective: StepPlugin | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        features: str | nn.Module | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__(
            AdaptivePGD(),
            MemoryPlugin(storage_policy, mem_size),
            balance,
            CleanDistillationPlugin(distillation_weight, feature_weight),
            attack=attack,
            objective=objective,
            normalization=normalization,
            bounds=bounds,
            features=features,
            fast=fast,
        )
        self.parts += _step_shapers(orthogonal, average)

    def needs(self, part: Any, strategy: Any) -> bool:
        if isinstance(part, OrthogonalStepsPlugin | WeightAveragingPlugin):
            is_listed = find_plugins(strategy, type(part))
            return not (is_listed or any_trait(strategy, "constrains_steps"))
        return super().needs(part, strategy)

    def _upgrade(self, state: dict[str, Any]) -> None:
        super()._upgrade(state)
        shapers = _step_shapers(state.pop("orthogonal"), state.pop("average"))
        state["parts"] += [] if state["_has_chosen"] else shapers


def _step_shapers(orthogonal: bool, average: bool) -> list[Any]:
    return [OrthogonalStepsPlugin()] * orthogonal + [WeightAveragingPlugin()] * average
