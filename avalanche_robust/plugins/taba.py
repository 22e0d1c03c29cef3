"""Task-aware boundary augmentation: the paper's method as one plugin."""

from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer
from torch import nn

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack
from avalanche_robust.method.pixels import Bounds
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.distillation import DistillationPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.mixing import MixingPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.rehearsal import RobustRehearsal
from avalanche_robust.plugins.step import StepPlugin


class TABAPlugin(RobustRehearsal):
    """Adversarial training with memory, distillation, and mixing of old and new boundary samples.

    It adds only what the strategy and its other plugins lack.

    Args:
        attack: `PGD()`, or that of an `AdversarialTrainingPlugin` already listed.
        mem_size: The size of the herded memory that it adds to a strategy without one.
        storage_policy: An Avalanche buffer to add instead.
        mixed_rows: The paper's m': mixed samples in each step, by default half of
            `train_mb_size`. 0 gives RCL.
        mix_weight: The weight of their loss.
        boundary_only: The first change to Mixup: pairs come from the boundary set.
        task_aware: The second: each pair has one old and one new sample.
        lam_range: The third; Mixup has (0, 1).
        distillation_weight: 0 turns distillation off.
        temperature: Of the distillation.
        balance: Whether to train on logits + log class count. By default it does so if it adds
            the memory and the model predicts with the head that it trains.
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
        mixed_rows: int | None = None,
        mix_weight: float = 1.0,
        boundary_only: bool = True,
        task_aware: bool = True,
        lam_range: tuple[float, float] = (0.45, 0.55),
        distillation_weight: float = 1.0,
        temperature: float = 2.0,
        balance: bool | None = None,
        objective: StepPlugin | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        features: str | nn.Module | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__(
            PGD(),
            MemoryPlugin(storage_policy, mem_size),
            balance,
            DistillationPlugin(distillation_weight, temperature),
            attack=attack,
            objective=objective,
            normalization=normalization,
            bounds=bounds,
            features=features,
            fast=fast,
        )
        self.mixing = MixingPlugin(mixed_rows, mix_weight, boundary_only, task_aware, lam_range)
        self.parts += [BoundaryTrackingPlugin(only_fooled=boundary_only), self.mixing]

    def needs(self, part: Any, strategy: Any) -> bool:
        mixes = self.mixing.rows != 0 and not find_plugins(strategy, MixingPlugin)
        if isinstance(part, BoundaryTrackingPlugin):
            return mixes and self.mixing.tracker_in(strategy) is None
        return mixes if part is self.mixing else super().needs(part, strategy)

    def _upgrade(self, state: dict[str, Any]) -> None:
        super()._upgrade(state)
        if not state["_has_chosen"]:
            tracker = BoundaryTrackingPlugin(only_fooled=state["mixing"].boundary_only)
            state["parts"] += [tracker, state["mixing"]]
