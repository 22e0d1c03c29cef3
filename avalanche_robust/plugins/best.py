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
from avalanche_robust.plugins.patches import PatchDistillationPlugin
from avalanche_robust.plugins.perturbation import WeightPerturbationPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.rehearsal import RobustRehearsal
from avalanche_robust.plugins.step import StepPlugin

STEP_SHAPERS = OrthogonalStepsPlugin, WeightAveragingPlugin, WeightPerturbationPlugin


class BestPlugin(RobustRehearsal):
    """A short attack, a balanced memory, a clean teacher, orthogonal steps and averaged weights.

    From the ninth epoch of an experience, two more parts keep it from learning its memory by heart.
    It adds only what the strategy and its other plugins lack.

    Args:
        attack: `AdaptivePGD()`, or that of an `AdversarialTrainingPlugin` already listed.
        mem_size: The size of the herded memory that it adds to a strategy without one.
        storage_policy: An Avalanche buffer to add instead.
        distillation_weight: Of the teacher's softmax.
        feature_weight: Of the teacher's features. With both 0, there is no teacher.
        orthogonal: False leaves out `OrthogonalStepsPlugin`.
        average: False leaves out `WeightAveragingPlugin`.
        perturbation: The `gamma` of `WeightPerturbationPlugin`; 0 leaves it out.
        patches: The `share` of `PatchDistillationPlugin`; 0 leaves it out.
        balance: As for `TABAPlugin`.
        objective: `TRADES()`, `MART()` or a `StepPlugin` of your own.
        normalization: The inputs' `Normalize`, where it cannot be found.
        bounds: `(low, high)` of inputs that are not images.
        features: As for `AdversarialTrainingPlugin`.
        fast: False trains and attacks in plain fp32.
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
        perturbation: float = 0.01,
        patches: float = 0.4,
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
        self.parts += [WeightPerturbationPlugin(perturbation)] if perturbation else []
        self.parts += [PatchDistillationPlugin(patches)] if patches else []

    def needs(self, part: Any, strategy: Any) -> bool:
        is_listed = find_plugins(strategy, type(part))
        if isinstance(part, PatchDistillationPlugin):
            return bool(find_plugins(strategy, CleanDistillationPlugin)) and not is_listed
        if isinstance(part, STEP_SHAPERS):
            return not (is_listed or any_trait(strategy, "constrains_steps"))
        return super().needs(part, strategy)

    def _upgrade(self, state: dict[str, Any]) -> None:
        super()._upgrade(state)
        shapers = _step_shapers(state.pop("orthogonal"), state.pop("average"))
        state["parts"] += [] if state["_has_chosen"] else shapers


def _step_shapers(orthogonal: bool, average: bool) -> list[Any]:
    return [OrthogonalStepsPlugin()] * orthogonal + [WeightAveragingPlugin()] * average
