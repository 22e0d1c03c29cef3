"""A strategy's model as attacks want it: pixels in, class scores out."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from avalanche.models import ExpertGate
from avalanche.models.utils import is_multi_task_module
from avalanche.training.templates.problem_type import SupervisedProblem
from torch import Tensor, nn

from avalanche_robust.bridge.heads import differentiable
from avalanche_robust.bridge.traits import traits_of
from avalanche_robust.fast.twin import shallow_copy, uncompiled
from avalanche_robust.method.pixels import PixelScale


class Scorer(nn.Module):
    """Normalises pixels, runs the model under one task label, and applies a head if needed."""

    def __init__(self, net: nn.Module, scale: PixelScale, head: nn.Module | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.net = net
        self.head = head or nn.Identity()
        self.is_multi_head = has_many_heads(net.model if isinstance(net, _OwnForward) else net)
        self.task = 0

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.outputs(pixels))

    def outputs(self, pixels: Tensor) -> Tensor:
        x = self.scale(pixels)
        if self.is_multi_head or isinstance(self.net, _OwnForward):
            return self.net(x, torch.full(x.shape[:1], self.task, device=x.device))
        return self.net(x)

    def by_head(self, heads: Tensor) -> Iterator[tuple["Scorer", Tensor | slice]]:
        """The scorer of each head in a batch, with the index of its rows."""
        if not self.is_multi_head:
            yield self, slice(None)
            return
        for task in heads.unique().tolist():
            scorer: Any = shallow_copy(self)
            scorer.task = task
            yield scorer, (heads == task).nonzero().flatten()

    def gather(self, heads: Tensor, run: Callable[["Scorer", Tensor | slice], Tensor]) -> Tensor:
        """`run(scorer, index)` for each head, put back in the order of the rows."""
        if not self.is_multi_head:
            return run(self, slice(None))
        results = torch.cat([run(scorer, index) for scorer, index in self.by_head(heads)])
        return results[heads.argsort(stable=True).argsort()]

    def differentiable(self) -> "Scorer":
        scorer: Any = shallow_copy(self)
        scorer.net = differentiable(self.net)
        return scorer


def has_many_heads(model: nn.Module) -> bool:
    return bool(is_multi_task_module(uncompiled(model)))


def training_net(model: nn.Module) -> nn.Module:
    """The part of `model` that training runs, which eval mode would otherwise swap for another."""
    model = uncompiled(model)
    if isinstance(model, ExpertGate):
        return model.expert
    if hasattr(model, "train_classifier") and hasattr(model, "eval_classifier"):
        model = shallow_copy(model)
        model.eval_classifier = model.train_classifier
    return model


def training_scorer(strategy: Any, scale: PixelScale) -> Scorer:
    """The scores that `strategy` trains, in train mode and in eval mode alike."""
    heads = [t.training_head(owner) for owner, t in traits_of(strategy) if t.training_head]
    return _scorer(strategy, training_net(strategy.model), scale, heads)


def predicting_scorer(strategy: Any, scale: PixelScale) -> Scorer:
    """The scores whose maximum `strategy.eval` takes for its prediction."""
    heads = [t.prediction_head(owner) for owner, t in traits_of(strategy) if t.prediction_head]
    return _scorer(strategy, strategy.model, scale, heads)


def _scorer(strategy: Any, net: nn.Module, scale: PixelScale, heads: list[nn.Module]) -> Scorer:
    if type(strategy).forward is not SupervisedProblem.forward:
        net = _OwnForward(strategy, net)
    head = next(iter(heads), nn.Identity())
    return Scorer(net, scale.to(strategy.device), head.to(strategy.device))


class _OwnForward(nn.Module):
    """The `forward` of a strategy that overrides it, on inputs of our choosing."""

    def __init__(self, strategy: Any, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.strategy = _NeverCopied(strategy)

    def forward(self, x: Tensor, tasks: Tensor) -> Tensor:
        stand_in = copy.copy(self.strategy.value)
        stand_in.model, stand_in.mbatch = self.model, [x, torch.zeros_like(tasks), tasks]
        return type(stand_in).forward(stand_in)


class _NeverCopied:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict) -> "_NeverCopied":
        return self
