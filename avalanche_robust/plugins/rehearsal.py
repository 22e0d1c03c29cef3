"""A whole method as one plugin, made of the parts that its strategy lacks."""

import logging
from typing import Any

from avalanche.training.storage_policy import ExemplarsBuffer

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.traits import any_trait, replays_from
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.balance import ClassBalancePlugin
from avalanche_robust.plugins.distillation import DistillationPlugin, TeacherPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.recipe import Recipe, find_plugins

log = logging.getLogger(__name__)


class RobustRehearsal(Recipe):
    """What `TABAPlugin` and `BestPlugin` share: an attack, a balanced memory and a teacher.

    When training starts, the parts that the strategy has no need of move to `left_out`.
    """

    def __init__(
        self,
        default_attack: Attack,
        memory: MemoryPlugin,
        balance: bool | None,
        distillation: DistillationPlugin,
        **options: Any,
    ) -> None:
        attack = options.pop("attack")
        self.adversarial = AdversarialTrainingPlugin(attack or default_attack, **options)
        self.balance, self.distillation = balance, distillation
        chosen = {
            name: getattr(self.adversarial, name) for name in ("objective", "scale", "features")
        }
        chosen |= {"attack": attack, "fast": None if options["fast"] else False}
        self._chosen = [name for name, value in chosen.items() if value is not None]
        super().__init__(self.adversarial, memory, ClassBalancePlugin(), distillation)
        self.left_out: list[Any] = []

    @property
    def memory(self) -> ExemplarsBuffer | None:
        """The buffer that this plugin added, if it had to."""
        return next((part.storage_policy for part in find_plugins(self, MemoryPlugin)), None)

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if len(methods := find_plugins(strategy, RobustRehearsal)) > 1:
            names = " and ".join(type(method).__name__ for method in methods)
            raise ValueError(f"{names} are each a whole method; list only one.")
        if strategy.clock.train_exp_counter == 0 or not getattr(self, "_has_chosen", False):
            offered, self.parts, self.left_out = self.parts + self.left_out, [], []
            for part in offered:
                (self.parts if self.needs(part, strategy) else self.left_out).append(part)
            self._has_chosen = True
        super().before_training(strategy, **kwargs)

    def needs(self, part: Any, strategy: Any) -> bool:
        """Whether the strategy, its plugins and the parts chosen so far lack this part."""
        if part is self.adversarial:
            for listed in (others := find_plugins(strategy, AdversarialTrainingPlugin)):
                part.check_agrees(listed, self._chosen)
            return not others
        if isinstance(part, MemoryPlugin):
            return self._needs_memory(part, strategy)
        if isinstance(part, ClassBalancePlugin):
            has_linear_head = not hasattr(unwrapped(strategy.model), "eval_classifier")
            can_balance = has_linear_head and not any_trait(strategy, "needs_raw_logits")
            wanted = bool(self.memory and can_balance) if self.balance is None else self.balance
            return wanted and not find_plugins(strategy, ClassBalancePlugin)
        if part is self.distillation:
            has_teacher = find_plugins(strategy, TeacherPlugin) or any_trait(strategy, "distills")
            return part.teaches and not has_teacher
        return True

    def _needs_memory(self, part: MemoryPlugin, strategy: Any) -> bool:
        names = type(strategy).__name__, type(self).__name__
        buffer = part.storage_policy
        if not any_trait(strategy, "has_memory"):
            # A warning, because Python prints nothing below that level unless it is asked to.
            message = "%s has no memory, so %s adds one: a %s of %d samples."
            log.warning(message, *names, type(buffer).__name__, buffer.max_size)
            return True
        if not part.owns_buffer and not replays_from([strategy, *strategy.plugins], buffer):
            raise ValueError(
                f"{names[0]} or one of its plugins decides what is replayed, so the storage_policy "
                f"of {names[1]} would never be used. Leave it out, or give it to that memory."
            )
        return False

    def _upgrade(self, state: dict[str, Any]) -> None:
        size, buffer = state.pop("mem_size"), state.pop("storage_policy")
        chosen = [name.replace("normalization", "scale") for name in state["_chosen"]]
        state.update(left_out=[], _has_chosen=bool(state["parts"]), _chosen=chosen)
        if not state["parts"]:
            memory, balance = MemoryPlugin(buffer, size), ClassBalancePlugin()
            state["parts"] = [state["adversarial"], memory, balance, state["distillation"]]
