"""The base of every part of a method."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_robust.bridge.stages import Stages
from avalanche_robust.method.losses import soft_cross_entropy
from avalanche_robust.method.rows import Rows
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.recipe import all_plugins
from avalanche_robust.plugins.state import Versioned


class StepPlugin(Versioned, SupervisedPlugin):
    """A part of a method. Override the hooks that you need, and any callback of Avalanche's.

    List it beside a plugin that attacks. In each step, the hooks run in the order below.

    Attributes:
        needs_clean_logits: The forward pass scores `step.clean` too.
        needs_features: Each scored group gets its `features`.
        criterion_on_clean: The strategy's own loss sees the clean samples, as in TRADES.
        extra_weight: The factor on all losses of this part's `extra_rows`.
    """

    needs_clean_logits = needs_features = criterion_on_clean = False
    extra_weight = 1.0

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not any(getattr(plugin, "drives_steps", False) for plugin in all_plugins(strategy)):
            raise ValueError(
                f"{type(self).__name__} works on attacked batches, but nothing attacks them. "
                "Add AdversarialTrainingPlugin() or TABAPlugin() to the strategy's plugins."
            )

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        """A stage opens. At `stages.index == 0`, forget any earlier run."""

    def extra_rows(self, step: Step) -> Rows | tuple[Tensor, Tensor] | None:
        """Further pixels and labels to attack and score. They come back as `step.extra[self]`."""
        return None

    def attack_labels(self, step: Step) -> Tensor | None:
        """Labels or class weights whose loss the attack climbs, in place of the batch's own."""
        return None

    def around_update(self, step: Step) -> AbstractContextManager:
        """A context from the attack until after the backward pass. It may call `step.loss()`."""
        return nullcontext()

    def logit_offsets(self, step: Step) -> Tensor | None:
        """Added to the logits for the strategy's own loss. It may run twice, so keep it pure."""
        return None

    def loss(self, step: Step) -> Tensor | None:
        """A term of the loss; by default, the cross-entropy of `extra_rows`. Keep it pure too."""
        if (extra := step.extra.get(self)) is None:
            return None
        labels = extra.rows.softened(step.classes).y
        return extra.weight * soft_cross_entropy(extra.logits, labels).mean()

    def observe(self, step: Step) -> None:
        """Once, after the update: the place to count and remember."""

    def end_epoch(self, strategy: Any) -> None:
        """Like `after_training_epoch`, but before any other plugin's turn."""
