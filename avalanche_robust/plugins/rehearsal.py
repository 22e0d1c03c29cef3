"""A whole method as one plugin, made of the parts that its strategy lacks."""

import logging
from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.method.objectives import Objective
from avalanche_robust.method.pixels import Bounds
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.balance import ClassBalancePlugin
from avalanche_robust.plugins.buffer import HerdingBuffer, checked_size
from avalanche_robust.plugins.distillation import DistillationPlugin, TeacherPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.step import PluginGroup, find_plugins, lacks

log = logging.getLogger(__name__)


class RobustRehearsal(PluginGroup):
    """What `TABAPlugin` and `BestPlugin` share: an attack, a balanced memory and a teacher."""

    def __init__(
        self,
        attack: Attack | None,
        default_attack: Attack,
        mem_size: int,
        storage_policy: ExemplarsBuffer | None,
        distillation: DistillationPlugin,
        balance: bool | None,
        objective: Objective | None,
        normalization: Any,
        bounds: Bounds | None,
        fast: bool,
    ) -> None:
        super().__init__()
        self.adversarial = AdversarialTrainingPlugin(
            default_attack if attack is None else attack,
            objective=objective,
            normalization=normalization,
            bounds=bounds,
            fast=fast,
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
        self.distillation = distillation
        self.balance = balance

    @property
    def memory(self) -> ExemplarsBuffer | None:
        """The buffer that this plugin brought, if it had to."""
        return next((p.storage_policy for p in self.parts if isinstance(p, MemoryPlugin)), None)

    def assemble(self, strategy: Any) -> list[Any]:
        parts: list[Any] = []
        for listed in find_plugins(strategy, AdversarialTrainingPlugin):
            self.adversarial.check_agrees(listed, self._chosen)
        if lacks(strategy, AdversarialTrainingPlugin):
            parts.append(self.adversarial)

        brings_memory = lacks(strategy, MemoryPlugin) and not any_trait(strategy, "has_memory")
        if brings_memory:
            buffer = self.storage_policy or HerdingBuffer(self.mem_size)
            parts.append(MemoryPlugin(buffer))
            # A warning, because Python prints nothing below that level unless it is asked to.
            log.warning(
                "%s has no memory, so %s brings its own: %s of %d samples.",
                type(strategy).__name__,
                type(self).__name__,
                type(buffer).__name__,
                buffer.max_size,
            )
        balance = self.balance
        if balance is None:
            balance = brings_memory and not hasattr(strategy.model, "eval_classifier")
        if balance and lacks(strategy, ClassBalancePlugin):
            parts.append(ClassBalancePlugin())

        has_teacher = find_plugins(strategy, TeacherPlugin) or any_trait(strategy, "distills")
        if self.distillation.teaches and not has_teacher:
            parts.append(self.distillation)
        return parts
