"""The most robust recipe that this package knows, as one plugin."""

from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.objectives import Objective
from avalanche_robust.method.pixels import Bounds
from avalanche_robust.plugins.averaging import WeightAveragingPlugin
from avalanche_robust.plugins.distillation import CLEAN_TEACHER_WEIGHT, CleanDistillationPlugin
from avalanche_robust.plugins.orthogonal import OrthogonalStepsPlugin
from avalanche_robust.plugins.rehearsal import RobustRehearsal
from avalanche_robust.plugins.step import lacks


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
        objective: Objective | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__(
            attack,
            AdaptivePGD(),
            mem_size,
            storage_policy,
            CleanDistillationPlugin(distillation_weight, feature_weight),
            balance,
            objective,
            normalization,
            bounds,
            fast,
        )
        self.orthogonal = orthogonal
        self.average = average

    def assemble(self, strategy: Any) -> list[Any]:
        parts = super().assemble(strategy)
        if any_trait(strategy, "constrains_steps"):
            return parts
        if self.orthogonal and lacks(strategy, OrthogonalStepsPlugin):
            parts.append(OrthogonalStepsPlugin())
        if self.average and lacks(strategy, WeightAveragingPlugin):
            parts.append(WeightAveragingPlugin())
        return parts
