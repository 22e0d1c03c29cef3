"""What the parts of a method see of a training step, and how they take part in it."""

from dataclasses import dataclass, field
from typing import Any

from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.bridge.traits import Traits
from avalanche_robust.method.rows import Rows


@dataclass
class Group:
    """Rows that went through the model, and what counts of their loss."""

    rows: Rows
    weight: float = 1.0
    logits: Tensor = field(init=False)
    features: Tensor | None = None  # what the head classified, if a part asks and the model tells
    offsets: Tensor | None = None  # added to the logits in the classification loss only


@dataclass
class Step:
    """`clean` has logits only if some part asks for them; `mixed` rows are adversarial."""

    clean: Group
    adversarial: Group
    mixed: Group | None

    @property
    def attacked(self) -> list[Group]:
        return [self.adversarial, self.mixed] if self.mixed else [self.adversarial]


class StepPlugin(SupervisedPlugin):
    """A part of a method. The `AdversarialTrainingPlugin` beside it calls these hooks, in order."""

    needs_clean_logits = False
    needs_features = False

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not any(getattr(plugin, "drives_steps", False) for plugin in all_plugins(strategy)):
            raise ValueError(
                f"{type(self).__name__} works on attacked batches, but nothing attacks them. "
                "Add AdversarialTrainingPlugin() or TABAPlugin() to the strategy's plugins."
            )

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        """A stage opens. At `stages.index == 0`, forget any earlier run."""

    def meet(self, clean: Rows) -> None:
        """These rows are about to be attacked."""

    def mixed_rows(self, classes: int) -> Group | None:
        """Further rows to attack and train on, with weights over `classes` for labels."""
        return None

    def judge(self, clean: Rows, adversarial_logits: Tensor) -> None:
        """These rows were attacked, with this result."""

    def adjust(self, step: Step) -> None:
        """The logits are in, and no loss is computed yet."""

    def loss(self, step: Step) -> Tensor | None:
        return None

    def end_step(self, model: nn.Module) -> None:
        """The strategy and all its plugins have updated the weights."""

    def end_epoch(self, strategy: Any, scorer: Scorer) -> None:
        """Unlike `after_training_epoch`, this comes before any other plugin's turn."""


class PluginGroup(SupervisedPlugin):
    """A method made of parts, which it chooses once it has seen the strategy."""

    drives_steps = True
    robust_traits = Traits()  # a buffer that it holds in reserve is not the strategy's memory

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Any] = []

    def assemble(self, strategy: Any) -> list[Any]:
        raise NotImplementedError

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        groups = [type(p).__name__ for p in strategy.plugins if isinstance(p, PluginGroup)]
        if len(groups) > 1:
            raise ValueError(f"{' and '.join(groups)} are each a whole method; list only one.")
        if not self.parts or strategy.clock.train_exp_counter == 0:
            self.parts = []
            self.parts = self.assemble(strategy)
        self._relay("before_training", strategy, kwargs)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("before_train_dataset_adaptation", strategy, kwargs)

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("after_train_dataset_adaptation", strategy, kwargs)

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("before_training_epoch", strategy, kwargs)

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("before_update", strategy, kwargs)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("after_update", strategy, kwargs)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("after_training_exp", strategy, kwargs)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._relay("before_eval", strategy, kwargs)

    def _relay(self, event: str, strategy: Any, options: dict[str, Any]) -> None:
        for part in self.parts:
            getattr(part, event)(strategy, **options)


def all_plugins(strategy: Any) -> list[Any]:
    """The strategy's plugins, and the parts of each group among them."""
    return [
        part
        for plugin in strategy.plugins
        for part in (plugin, *(plugin.parts if isinstance(plugin, PluginGroup) else ()))
    ]


def find_plugins(strategy: Any, kind: type | tuple[type, ...]) -> list[Any]:
    return [plugin for plugin in all_plugins(strategy) if isinstance(plugin, kind)]


def lacks(strategy: Any, kind: type) -> bool:
    return not find_plugins(strategy, kind)
