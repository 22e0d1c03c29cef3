"""One training step, and what the parts of a method see of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.method.rows import Rows, join

Turn = IntEnum("Turn", "BATCH FORWARD CRITERION BACKWARD UPDATE")


def training_step(step: Step) -> Iterator[Turn]:
    """The whole step. It yields wherever the strategy has its turn."""
    for part in step.parts:
        step.gather(part, part.extra_rows(step))
    step.attack([part.attack_labels(step) for part in step.parts])
    yield Turn.BATCH  # its minibatch becomes `step.groups[0]`

    with ExitStack() as opened:
        for part in step.parts:
            opened.enter_context(part.around_update(step))
        yield Turn.FORWARD  # one pass over `step.rows` scores every group
        step.offsets = _total(part.logit_offsets(step) for part in step.parts)
        yield Turn.CRITERION  # its own loss, on logits + offsets
        step.terms = _total(part.loss(step) for part in step.parts)
        yield Turn.BACKWARD  # through that loss + terms

    yield Turn.UPDATE
    for part in step.parts:
        part.observe(step)


@dataclass
class Group:
    """Samples that go through the model together.

    Attributes:
        rows: Their pixels `rows.x` and labels `rows.y`.
        weight: The factor on their losses.
        logits: The model's, from the forward pass on.
        features: What its head classified, if a part sets `needs_features`.
    """

    rows: Rows
    weight: float = 1.0
    logits: Tensor = field(init=False, repr=False)
    features: Tensor = field(init=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This group has no {name}. The forward pass gives it logits, and features if a part "
            "sets needs_features = True; step.clean gets them only with needs_clean_logits = True."
        )


@dataclass
class Step:
    """One minibatch on its way through training.

    Attributes:
        strategy: The Avalanche strategy; `step.model` is its model.
        clean: The minibatch before the attack.
        adversarial: The same samples after it.
        extra: For each part that added samples, those samples after the attack.
        replayed: Clean batches that the strategy trained on outside its minibatch, each with the
            logits of its attacked self. They are complete in `observe`.
        notes: A dict in which a part may keep anything until the step ends.
    """

    strategy: Any
    parts: list[Any]
    attacker: Any
    own_loss: Callable[[Step], Tensor]  # the strategy's forward pass and criterion
    clean: Group
    replayed: list[Group]
    adversarial: Group = field(init=False)
    extra: dict[Any, Group] = field(default_factory=dict)
    notes: dict[Any, Any] = field(default_factory=dict)
    offsets: Tensor | None = None
    terms: Tensor | None = None

    @property
    def model(self) -> torch.nn.Module:
        return self.strategy.model

    @property
    def classes(self) -> int:
        """How many logits the model has."""
        return self.attacker.classes(self.clean.rows)

    def predict(self, rows: Rows) -> Tensor:
        """The model's logits in eval mode, without a gradient."""
        return self.attacker.logits(rows)

    def loss(self) -> Tensor:
        """The strategy's criterion plus every part's loss, at the weights as they are now.

        Each call is a forward pass of its own, and changes no statistic or random state.
        """
        trial = replace(self, clean=replace(self.clean))
        trial.adversarial = replace(self.adversarial)
        trial.extra = {part: replace(group) for part, group in self.extra.items()}
        return self.own_loss(trial) + sum(_given(part.loss(trial) for part in self.parts))

    @property
    def attacked(self) -> list[Group]:
        """`adversarial`, and each group of `extra`."""
        return [self.adversarial, *self.extra.values()]

    @property
    def groups(self) -> list[Group]:
        """All that the forward pass scores. The strategy's criterion gets the first."""
        if any(part.criterion_on_clean for part in self.parts):
            return [self.clean, *self.attacked]
        clean = [self.clean] * any(part.needs_clean_logits for part in self.parts)
        return [self.adversarial, *clean, *self.extra.values()]

    @property
    def rows(self) -> Rows:
        return join(*(group.rows.unlabelled() for group in self.groups))

    def gather(self, part: Any, rows: Rows | tuple[Tensor, Tensor] | None) -> None:
        if rows is not None and len(checked := self.attacker.admitted(rows)):
            self.extra[part] = Group(checked.fitted_to(self.clean.rows), part.extra_weight)

    def attack(self, labels: list[Tensor | None]) -> None:
        """Attack the minibatch and all extra rows in one call."""
        own = self.clean.rows
        aim, *rivals = _given(labels) or [own.y]
        if rivals:
            raise ValueError("Two parts give attack_labels, but a sample is attacked only once.")
        aims = [replace(own, y=aim), *(group.rows for group in self.extra.values())]
        if any(rows.y.ndim == 2 for rows in aims):
            aims = [rows.softened(self.classes) for rows in aims]
        self.adversarial = Group(own)
        attacked = self.attacker.attacked(join(*aims)).split([len(rows) for rows in aims])
        for group, x in zip(self.attacked, attacked, strict=True):
            group.rows = replace(group.rows, x=x)

    def score(self, **results: Tensor) -> None:
        """Share out the logits or features of `rows` among the groups."""
        sizes = [len(group.rows) for group in self.groups]
        for name, values in results.items():
            for group, share in zip(self.groups, values.split(sizes), strict=True):
                setattr(group, name, share)

    def total_offsets(self) -> Tensor | None:
        return _total(part.logit_offsets(self) for part in self.parts)


def _given(values: Iterable[Tensor | None]) -> list[Tensor]:
    return [value for value in values if value is not None]


def _total(values: Iterable[Tensor | None]) -> Tensor | None:
    given = _given(values)
    return sum(given[1:], given[0]) if given else None
