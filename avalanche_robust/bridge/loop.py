"""Driving `training_step` from a strategy's own loop, whatever the order of its plugins.

For one epoch, the strategy's step methods are wrapped. The batch is thus attacked after all
plugins have shaped it, and our losses join after all plugins have added or scaled theirs.
"""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.bridge.adapters import hidden_batches
from avalanche_robust.bridge.attacker import Attacker
from avalanche_robust.bridge.batches import Layout, editable
from avalanche_robust.bridge.clean_rows import CleanRowAlarm
from avalanche_robust.bridge.features import FeatureLayer, scored
from avalanche_robust.bridge.forward import JointForward, unattacked_rows
from avalanche_robust.bridge.overrides import wrap
from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.bridge.traits import any_trait, traits_of
from avalanche_robust.checks.modes import buffers_kept, random_state_kept
from avalanche_robust.method.losses import soft_cross_entropy
from avalanche_robust.method.rows import Rows
from avalanche_robust.method.step import Group, Step, Turn, training_step

# Each is a method of the strategy, and one of `TrainingLoop` that gets the strategy's to call.
WRAPPED = (
    "_before_forward",
    "forward",
    "_after_forward",
    "_before_backward",
    "_after_backward",
    "_inner_updates",
    "_after_training_iteration",
)
Method = Callable[..., Any]


class TrainingLoop:
    layout: Layout
    step: Step

    def __init__(self, strategy: Any, attacker: Attacker, parts: list[Any]) -> None:
        self.strategy, self.attacker, self.parts = strategy, attacker, parts
        self._alarm = CleanRowAlarm(strategy)
        self._joint: JointForward | None = None
        self._turns: Any = None
        self._turn: Turn | None = None
        self._replayed: list[Group] = []
        self._trial: Step | None = None
        self._clean_x = self._handed_x = torch.empty(0)
        self._raw_output: Any = None

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        strategy = self.strategy
        with ExitStack() as stack:
            for name in filter(lambda name: hasattr(strategy, name), WRAPPED):
                stack.enter_context(wrap(strategy, name, getattr(self, name)))
            for owner, traits in traits_of(strategy):
                for path in traits.hidden_batches:
                    stack.enter_context(hidden_batches(owner, path, self))
                if traits.adapter:
                    stack.enter_context(traits.adapter(owner, self))
            stack.enter_context(self._alarm.armed())
            stack.callback(
                lambda: self._turns and self._turns.close()
            )  # lets around_update undo its work
            yield
        is_empty = isinstance(strategy.dataloader, Sized) and len(strategy.dataloader) == 0
        if hasattr(self, "step"):
            self.attacker.watchdog.check()
        elif not (strategy._stop_training or is_empty):
            raise never_called(strategy, "_before_forward")

    def attacked(self, batch: Any) -> Any:
        """A batch from outside `mbatch`, with its inputs made adversarial."""
        with self._alarm.armed(False):
            self._open()
            layout = self.layout if isinstance(batch, Mapping) else replace(self.layout, x=0, y=1)
            if len(batch[layout.x]) == 0:
                return batch
            clean = Group(self.attacker.pixels(layout.rows(batch, self.strategy.device)))
            rows = replace(clean.rows, x=self.attacker.attacked(clean.rows))
            if self.parts:
                clean.logits = self.attacker.logits(rows)
                self._replayed.append(clean)
        batch = editable(batch)
        batch[layout.x] = self._inputs(rows)
        return batch

    @contextmanager
    def clean_batch(self) -> Iterator[None]:
        batch, key = self.strategy.mbatch, self.layout.x
        adversarial, batch[key] = batch[key], self._clean_x
        try:
            yield
        finally:
            batch[key] = adversarial

    def _before_forward(self, callbacks: Method, **options: Any) -> None:
        self._finish()
        callbacks(**options)
        self._begin()

    def forward(self, forward: Method) -> Any:
        strategy = self.strategy
        step = self._trial or (self.step if self._turn is Turn.FORWARD else None)
        if step is None or self._joint is None or not strategy.is_training:
            return forward()
        if not (strategy.mb_x is self._handed_x or torch.equal(strategy.mb_x, self._handed_x)):
            raise unattacked_rows(strategy, "changes its batch after _before_forward")
        with self._alarm.armed(False):
            output = self._joint(forward, step)
        if step is self.step:
            self._run_until(Turn.CRITERION)
        return output

    def _after_forward(self, callbacks: Method, **options: Any) -> None:
        callbacks(**options)
        if self._turn is Turn.CRITERION and self.step.offsets is not None:
            self._raw_output = self.strategy.mb_output
            self.strategy.mb_output = self._shifted(self._raw_output, self.step.offsets)

    def _before_backward(self, callbacks: Method, **options: Any) -> None:
        strategy, raw, self._raw_output = self.strategy, self._raw_output, None
        strategy.mb_output = strategy.mb_output if raw is None else raw
        callbacks(**options)
        if (terms := self._terms(was_shifted=raw is not None)) is not None:
            strategy.loss = strategy.loss + terms
        self.attacker.watchdog.see_loss(strategy.loss)
        self._alarm.in_backward = True

    def _after_backward(self, callbacks: Method, **options: Any) -> None:
        self._alarm.in_backward = False
        if self._turn is Turn.BACKWARD:
            self._run_until(Turn.UPDATE)
        callbacks(**options)

    def _inner_updates(self, inner_updates: Method, **options: Any) -> None:
        """Meta-learners have no one loss to add to, so ours is one more inner update."""
        self._begin()
        self._alarm.in_backward = True
        inner_updates(**options)
        self._alarm.in_backward = False
        # A teacher that knows none of the rows' heads gives a constant 0.
        if (terms := self._terms(was_shifted=False)) is not None and terms.requires_grad:
            self.strategy.optimizer.zero_grad()
            terms.backward()
            self.strategy.optimizer.step()
        self._run_until(Turn.UPDATE)

    def _after_training_iteration(self, callbacks: Method, **options: Any) -> None:
        if self._turn is None:
            raise never_called(self.strategy, "_before_forward")
        self.attacker.watchdog.see_loss(self.strategy.loss)
        self._finish()
        callbacks(**options)
        self._alarm.next_step()

    def _open(self) -> JointForward:
        if self._joint is None:
            strategy, attacker = self.strategy, self.attacker
            self.layout = Layout.of(strategy, has_many_heads(strategy.model))
            inputs = self.layout.rows(strategy.mbatch, strategy.device)
            attacker.open(strategy, self.layout, inputs, any(p.needs_features for p in self.parts))
            self._alarm.watch(attacker.scorer, attacker.examination.entrances)
            self._joint = JointForward(strategy, attacker, self.layout)
        return self._joint

    def _begin(self) -> None:
        strategy, attacker = self.strategy, self.attacker
        with self._alarm.armed(False):
            self._open()
            batch = strategy.mbatch = editable(strategy.mbatch)
            clean = Group(attacker.pixels(self.layout.rows(batch, strategy.device)))
        self.step = Step(strategy, self.parts, attacker, self._own_loss, clean, self._replayed)
        self._turns = training_step(self.step)
        self._run_until(Turn.BATCH)
        self._clean_x = batch[self.layout.x]
        batch[self.layout.x] = self._handed_x = self._inputs(self.step.groups[0].rows)
        self._run_until(Turn.FORWARD)

    def _terms(self, was_shifted: bool) -> Tensor | None:
        if self._turn is None or self._turn >= Turn.BACKWARD:
            return None
        if self._turn is Turn.FORWARD and self.parts:  # the strategy went round forward()
            with self._alarm.armed(False):
                layer = self.attacker.examination.features or FeatureLayer()
                logits, features = scored(self.attacker.scorer, layer, self.step.rows)
            self.step.score(logits=logits, features=features)
        self._run_until(Turn.BACKWARD)
        if self.step.offsets is not None and (
            not was_shifted or any_trait(self.strategy, "needs_raw_logits")
        ):
            raise ValueError(
                f"The loss of {type(self.strategy).__name__} cannot take offsets on its logits, "
                "such as the class balance's. Pass balance=False, or leave that part out."
            )
        if self.step.terms is not None and self.step.terms.numel() != 1:
            raise ValueError("A part's loss() must return one number; end it with mean().")
        return self.step.terms

    def _finish(self) -> None:
        if self._turn is None:
            return
        if self._turn < Turn.BACKWARD and self.parts:
            raise never_called(self.strategy, "_before_backward")
        self._run_until(None)
        # A plugin that fills its buffer now must not store adversarial images.
        self.strategy.mbatch[self.layout.x], self._replayed = self._clean_x, []
        self._alarm.in_backward = False

    def _run_until(self, turn: Turn | None) -> None:
        """Let the step run to this turn of the strategy's, or to its end."""
        with self._alarm.armed(False):
            while turn is None or self._turn is None or self._turn < turn:
                if (reached := next(self._turns, None)) is None:
                    self._turn = None
                    return
                self._turn = reached

    def _own_loss(self, trial: Step) -> Tensor:
        strategy, output = self.strategy, self.strategy.mb_output
        with buffers_kept(strategy.model), random_state_kept(strategy.device):
            try:
                self._trial = trial
                strategy.mb_output = strategy.forward()
                if any_trait(strategy, "needs_raw_logits"):  # its criterion needs more than these
                    own = trial.groups[0]
                    return soft_cross_entropy(own.logits, own.rows.softened(trial.classes).y).mean()
                if (offsets := trial.total_offsets()) is not None:
                    strategy.mb_output = self._shifted(strategy.mb_output, offsets)
                return strategy.criterion()
            finally:
                self._trial, strategy.mb_output = None, output

    def _shifted(self, output: Any, offsets: Tensor) -> Any:
        reading = self.attacker.scorer.reading
        is_plain = isinstance(output, Tensor) and not (reading.link or reading.binary)
        if is_plain and output.ndim == 2:  # plugins may have changed it since
            return output + offsets
        return reading.written(output, (self._trial or self.step).groups[0].logits + offsets)

    def _inputs(self, rows: Rows) -> Any:
        x = self.attacker.scorer.scale(rows.x).contiguous()
        x = x.clone() if self.attacker.scorer.reading.in_place else x
        self._alarm.trust(x, rows)
        return x


def never_called(strategy: Any, callback: str) -> RuntimeError:
    lost = (
        "the parts' losses were left out"
        if "backward" in callback
        else "its batch was not attacked"
    )
    return RuntimeError(
        f"{type(strategy).__name__} trained without calling self.{callback}(), so {lost}. "
        "Call it where Avalanche's own templates do."
    )
