"""A strategy's model as attacks want it: pixels in, class scores out."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from avalanche.models import ExpertGate
from avalanche.models.utils import is_multi_task_module
from torch import Tensor, nn

from avalanche_robust.bridge.batches import Layout, cycled, has_own_forward
from avalanche_robust.bridge.heads import differentiable
from avalanche_robust.bridge.traits import traits_of
from avalanche_robust.checks.examination import ROWS, examine
from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.checks.outputs import Reading
from avalanche_robust.fast.twin import probe_of, shallow_copy, unwrapped
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows

Index = Tensor | slice


class Scorer(nn.Module):
    """Normalises pixels, runs the model under one task label, and reads its logits."""

    reading = Reading()
    extras: tuple[Tensor, ...] = ()  # of the rows that it is called on, in their order

    def __init__(self, net: nn.Module, scale: PixelScale, head: nn.Module | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.net = net
        self.head = head or nn.Identity()
        self.is_multi_head = has_many_heads(self.model)
        self.task = 0

    @property
    def model(self) -> nn.Module:
        return unwrapped(self.net.model if isinstance(self.net, _OwnForward) else self.net)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.outputs(pixels))

    def outputs(self, pixels: Tensor) -> Tensor:
        return self.reading.logits(self.call, pixels)

    def call(self, pixels: Tensor) -> Any:
        """Whatever the model itself returns."""
        x = self.scale(pixels)
        if not (self.is_multi_head or isinstance(self.net, _OwnForward)):
            return self.net(x)
        tasks = torch.full(x.shape[:1], self.task, device=x.device)
        if isinstance(self.net, _OwnForward):
            return self.net(Rows(x, tasks, tasks, tuple(cycled(e, len(x)) for e in self.extras)))
        return self.net(x, tasks)

    def examine(self, rows: Rows, found: Sequence[str] = (), **options: bool) -> None:
        """Learn how to read the model, or raise all its faults together with those `found`."""
        with eval_mode(self):
            scorer, index = next(self.by_head(rows))
            rows = rows[index]
            rows = rows[:: max(1, len(rows) // ROWS)][:ROWS]
            probe = probe_of(scorer)
            probe.extras = rows.extras
            options["embeds"] = not isinstance(self.head, nn.Identity)
            self.reading = examine(probe.call, rows.x, rows.labels, found=found, **options)

    def by_head(self, rows: Rows, any_order: bool = False) -> Iterator[tuple[Scorer, Index]]:
        """The scorer of each head in a batch, with the index of its rows.

        any_order: it may be called on any of its rows in any order, so they must share extras.
        """
        kinds = [rows.heads] * self.is_multi_head + list(rows.extras) * any_order
        indices: list[Index] = [slice(None)]
        if kinds:
            table = torch.cat([kind.reshape(len(rows), -1).cpu().double() for kind in kinds], dim=1)
            distinct, kind = table.unique(dim=0, return_inverse=True)
            indices = [
                (kind == i).nonzero().flatten().to(rows.x.device) for i in range(len(distinct))
            ]
        for index in indices:
            scorer: Any = shallow_copy(self) if kinds or rows.extras else self
            scorer.task = int(rows.heads[index][0]) if self.is_multi_head else 0
            scorer.extras = tuple(extra[index] for extra in rows.extras)
            yield scorer, index

    def gather(
        self, rows: Rows, run: Callable[[Scorer, Index], Tensor], any_order: bool = False
    ) -> Tensor:
        """`run(scorer, index)` for each head, put back in the order of the rows."""
        groups: list[Any] = list(self.by_head(rows, any_order))
        results = [run(scorer, index) for scorer, index in groups]
        if len(groups) == 1:
            return results[0]
        return torch.cat(results)[torch.cat([index for _, index in groups]).argsort()]

    def differentiable(self) -> Scorer:
        scorer: Any = shallow_copy(self)
        scorer.net = differentiable(self.net)
        return scorer


def has_many_heads(model: nn.Module) -> bool:
    return bool(is_multi_task_module(unwrapped(model)))


def training_net(model: nn.Module) -> nn.Module:
    """The part of `model` that training runs, which eval mode would otherwise swap for another."""
    model = unwrapped(model)
    if isinstance(model, ExpertGate):
        return model.expert
    if hasattr(model, "train_classifier") and hasattr(model, "eval_classifier"):
        model = shallow_copy(model)
        model.eval_classifier = model.train_classifier
    return model


def training_scorer(strategy: Any, scale: PixelScale, layout: Layout) -> Scorer:
    """The scores that `strategy` trains, in train mode and in eval mode alike."""
    heads = [t.training_head(owner) for owner, t in traits_of(strategy) if t.training_head]
    return scorer_of(strategy, training_net(strategy.model), scale, layout, *heads[:1])


def predicting_scorer(strategy: Any, scale: PixelScale, layout: Layout) -> Scorer:
    """The scores whose maximum `strategy.eval` takes for its prediction."""
    heads = [t.prediction_head(owner) for owner, t in traits_of(strategy) if t.prediction_head]
    return scorer_of(strategy, strategy.model, scale, layout, *heads[:1])


def scorer_of(
    agent: Any, net: nn.Module, scale: PixelScale, layout: Layout, head: nn.Module | None = None
) -> Scorer:
    if has_own_forward(agent):
        net = _OwnForward(agent, net, layout)
    return Scorer(net, scale, head and head.to(agent.device))


class _OwnForward(nn.Module):
    """The `forward` of a strategy that overrides it, on inputs of our choosing."""

    layout = Layout(task=-1)

    def __init__(self, strategy: Any, model: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.model = model
        self.strategy = _NeverCopied(strategy)
        self.layout = layout

    def forward(self, rows: Rows) -> Any:
        stand_in = copy.copy(self.strategy.value)
        stand_in.model, stand_in.mbatch = self.model, self.layout.batch(rows)
        return type(stand_in).forward(stand_in)


class _NeverCopied:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict) -> _NeverCopied:
        return self
