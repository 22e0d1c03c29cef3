"""Catching a strategy or plugin that trains on batches of which ours know nothing.

The hooks are torch's global ones, since those on a model would travel into its copies and pickles.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from avalanche_robust.bridge.features import layer_calls
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.checks.containers import tensors_in
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.rows import Rows


def entrances(scorer: Scorer, rows: Rows) -> list[str]:
    """The model's first layer with weights, and the modules around it."""
    calls, _ = layer_calls(scorer, rows[:2])
    first = next((call.name for call in calls if any(True for _ in call.module.parameters())), "")
    return [".".join(first.split(".")[:depth]) for depth in range(first.count(".") + 2)]


class CleanRowAlarm:
    """Raises before a gradient from a row that was not attacked changes the model."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self.enabled = not any_trait(strategy, "trains_on_clean_rows")
        self.in_backward = False  # the step's own, whose gradient is sure to be used
        self._scorer: Scorer | None = None
        self._doors: dict[nn.Module, str] = dict.fromkeys(
            (strategy.model, unwrapped(strategy.model)), ""
        )
        self._attacked: list[tuple[Tensor, Rows]] = []
        self._attacked_before: list[tuple[Tensor, Rows]] = []  # a batch may be drawn a step ahead
        self._hooks: list[RemovableHandle] = []
        self._is_armed = False
        self._entered: nn.Module | None = None
        self._clean = 0  # rows in the pass that is under way
        self._tainted: dict[Tensor, tuple[Tensor, int]] = {}  # each weight's .grad, and its rows

    def watch(self, scorer: Scorer, names: list[str]) -> None:
        self._scorer = scorer
        self._doors |= {m: name for name, m in scorer.model.named_modules() if name in names}

    def trust(self, inputs: Tensor, rows: Rows) -> None:
        self._attacked.append((inputs, rows))

    def next_step(self) -> None:
        self._attacked_before, self._attacked = self._attacked, []

    @contextmanager
    def armed(self, on: bool = True) -> Iterator[None]:
        before = self._is_armed
        self._switch(on)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, on: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._is_armed, self._entered, self._clean = on, None, 0
        if on and self.enabled:
            if unwrapped(self.strategy.model) is not self.strategy.model:
                warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are")
            self._hooks.append(register_module_forward_pre_hook(self._enter))
            self._hooks.append(register_module_forward_hook(self._leave))
            self._hooks.append(register_optimizer_step_pre_hook(self._before_update))

    def _enter(self, module: nn.Module, inputs: tuple) -> None:
        if torch.compiler.is_compiling() or self._entered is not None or module not in self._doors:
            return
        if torch.is_grad_enabled() and inputs and isinstance(inputs[0], Tensor):
            count = self._unattacked(inputs[0], self._doors[module])
            self._entered, self._clean = module, count

    def _leave(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        needs_gradient = (
            [t for _, t in tensors_in(output) if t.requires_grad] if self._clean else []
        )
        for tensor in needs_gradient:
            tensor.register_hook(partial(self._reached, self._clean))
        if module is self._entered:
            self._entered = None
            if needs_gradient or not self._doors[module]:  # else the first layers are frozen
                self._clean = 0

    def _unattacked(self, x: Tensor, door: str) -> int:
        attacked = self._attacked + self._attacked_before
        if any(x.untyped_storage() is known.untyped_storage() for known, _ in attacked):
            return 0  # no GPU waits for these
        unknown = torch.ones(len(x), dtype=torch.bool, device=x.device)
        for inputs, _ in attacked:
            unknown &= ~torch.isin(_fingerprints(x), _fingerprints(inputs))
        for _, rows in attacked if door and unknown.any() else ():
            # The model may have changed the rows on their way to this layer.
            with self.armed(False):
                calls, _ = layer_calls(self._scorer, rows)  # type: ignore[arg-type]
            for call in calls:
                if call.name == door:
                    unknown &= ~torch.isin(_fingerprints(x), _fingerprints(call.input))
        return int(unknown.sum())

    def _reached(self, count: int, gradient: Tensor) -> None:
        if self.in_backward:
            raise self._error(count)
        # Another backward pass may only estimate something, as EWC's does. The update will tell.
        before = {p: _state(p.grad) for p in self.strategy.model.parameters()}

        def note() -> None:
            changed = (p for p, state in before.items() if _state(p.grad) != state)
            self._tainted |= {p: (p.grad, count) for p in changed}

        torch.autograd.Variable._execution_engine.queue_callback(note)

    def _before_update(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        tainted = {p: count for p, (grad, count) in self._tainted.items() if p.grad is grad}
        self._tainted = {p: self._tainted[p] for p in tainted}
        for group in optimizer.param_groups if tainted else ():
            if count := next((tainted[p] for p in group["params"] if p in tainted), 0):
                raise self._error(count)

    def _error(self, count: int) -> RuntimeError:
        return RuntimeError(
            f"{type(self.strategy).__name__}, or one of its plugins, trains on {count} rows "
            "that are not in its minibatch, so they were not attacked. Name their source on "
            "that class, as in robust_traits = Traits(hidden_batches=('replay_loader',)), or "
            "set Traits(trains_on_clean_rows=True) if they are meant to be as they are."
        )


def _state(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)


def _fingerprints(x: Tensor) -> Tensor:
    """An exact sum of each row's bits, which reshaping and flipping leave as it is."""
    return x.detach().float().reshape(len(x), -1).contiguous().view(torch.int32).sum(dim=1)
