"""Task-aware boundary augmentation: the paper's method as one plugin."""

import logging
from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.objectives import Objective
from avalanche_robust.method.pixels import Bounds
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.balance import ClassBalancePlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.buffer import HerdingBuffer, checked_size
from avalanche_robust.plugins.distillation import DistillationPlugin, TeacherPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.mixing import MixingPlugin
from avalanche_robust.plugins.step import PluginGroup, find_plugins

log = logging.getLogger(__name__)


class TABAPlugin(PluginGroup):
    """Adversarial training with memory, distillation, and mixing of old and new boundary samples.

    It adds only what the strategy and its other plugins lack.

    attack: the training attack; PGD(), or that of an `AdversarialTrainingPlugin` already listed.
    mem_size: the size of the herded memory that it brings to a strategy without one.
    storage_policy: an Avalanche buffer to bring instead.
    mixed_rows: m', the mixed rows in each step; half of `train_mb_size` by default. 0 gives RCL.
    mix_weight: the weight of the mixed rows' loss.
    boundary_only, task_aware, lam_range: the paper's three changes to Mixup, which is
        `boundary_only=False, task_aware=False, lam_range=(0, 1)`.
    distillation_weight, temperature: of the distillation, where the strategy has none.
    balance: whether to train on logits + log class count. By default it does so if it brings the
        memory and the model predicts with the head that it trains.
    objective, normalization, bounds, fast: as for `AdversarialTrainingPlugin`.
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
        objective: Objective | None = None,
        normalization: Any = None,
        bounds: Bounds | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__()
        self.adversarial = AdversarialTrainingPlugin(
            attack, objective=objective, normalization=normalization, bounds=bounds, fast=fast
        )
        chosen = {
            "attack": attack is not None,
            "objective": objective is not None,
            "normalization": self.adversarial.scale is not None,
            "fast": not fast,
        }
        self._chosen = [name for name, is_chosen in chosen.items() if is_chosen]
        self.mem_size = checked_size(mem_size)
        self.storage_policy = storage_policy
        self.mixing = MixingPlugin(mixed_rows, mix_weight, boundary_only, task_aware, lam_range)
        self.distillation = DistillationPlugin(distillation_weight, temperature)
        self.balance = balance

    @property
    def memory(self) -> ExemplarsBuffer | None:
        """The buffer that this plugin brought, if it had to."""
        return next((p.storage_policy for p in self.parts if isinstance(p, MemoryPlugin)), None)

    def assemble(self, strategy: Any) -> list[Any]:
        def lacks(kind: type) -> bool:
            return not find_plugins(strategy, kind)

        parts: list[Any] = []
        for listed in find_plugins(strategy, AdversarialTrainingPlugin):
            self.adversarial.check_agrees(listed, self._chosen)
        if lacks(AdversarialTrainingPlugin):
            parts.append(self.adversarial)

        brings_memory = lacks(MemoryPlugin) and not any_trait(strategy, "has_memory")
        if brings_memory:
            buffer = self.storage_policy or HerdingBuffer(self.mem_size)
            parts.append(MemoryPlugin(buffer))
            # A warning, because Python prints nothing below that level unless it is asked to.
            log.warning(
                "%s has no memory, so TABAPlugin brings its own: %s of %d samples.",
                type(strategy).__name__,
                type(buffer).__name__,
                buffer.max_size,
            )
        balance = self.balance
        if balance is None:
            balance = brings_memory and not hasattr(strategy.model, "eval_classifier")
        if balance and lacks(ClassBalancePlugin):
            parts.append(ClassBalancePlugin())

        if (
            self.distillation.weight
            and lacks(TeacherPlugin)
            and not any_trait(strategy, "distills")
        ):
            parts.append(self.distillation)
        if self.mixing.rows != 0 and lacks(MixingPlugin):
            if self.mixing.tracker_in(strategy) is None:
                parts.append(BoundaryTrackingPlugin(only_fooled=self.mixing.boundary_only))
            parts.append(self.mixing)
        return parts
