"""Taking part in a strategy's training steps, whatever the order of its plugins.

For one epoch, the strategy's own step methods are wrapped. The batch is thus attacked after all
plugins have shaped it, and our losses join after all plugins have added or scaled theirs.
"""

from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from avalanche_robust.bridge.adapters import hidden_batches
from avalanche_robust.bridge.clean_rows import CleanRowAlarm
from avalanche_robust.bridge.features import HeadInputs
from avalanche_robust.bridge.overrides import wrap
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.traits import any_trait, traits_of
from avalanche_robust.fast.frozen import Shortcuts
from avalanche_robust.fast.twin import uncompiled
from avalanche_robust.method.rows import Rows


class Steps(Protocol):
    """The other side: what happens to rows and logits, with no word of Avalanche."""

    scorer: Scorer

    @property
    def shortcuts(self) -> Shortcuts: ...

    @property
    def needs_logits(self) -> bool: ...

    @property
    def needs_features(self) -> bool: ...

    def begin(self, clean: Rows) -> Rows:
        """The rows to run the model on: the strategy's own, then any further ones."""

    def attack_hidden(self, clean: Rows) -> Tensor: ...

    def receive(self, logits: Tensor, features: Tensor | None) -> Tensor | None:
        """Take those rows' logits. Returns offsets for the strategy's criterion, if any."""

    def loss(self) -> Tensor | None: ...

    def watch(self, loss: Tensor) -> None: ...

    def end(self, model: nn.Module) -> None: ...


class TrainingLoop:
    def __init__(self, strategy: Any, steps: Steps) -> None:
        self.strategy = strategy
        self.steps = steps
        self.scorer = steps.scorer
        scripted = isinstance(strategy.model, torch.jit.ScriptModule)  # these take no hooks
        exempt = scripted or any_trait(strategy, "trains_on_clean_rows")
        self._alarm = CleanRowAlarm(strategy, enabled=not exempt)
        self._has_attacked = False
        self._clean_x: Tensor | None = None
        self._handed_x = torch.empty(0)
        self._unscored: Rows | None = None
        self._offsets: Tensor | None = None

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        strategy = self.strategy
        wrappers: dict[str, Callable[..., Any]] = {
            "_before_forward": self._attack_after,
            "forward": self._joint_forward,
            "criterion": self._offset_criterion,
            "_before_backward": self._add_loss_after,
            "_after_backward": self._leave_backward,
            "_inner_updates": self._meta_step,
            "_after_training_iteration": self._end_step,
        }
        with ExitStack() as stack:
            for name, wrapper in wrappers.items():
                if hasattr(strategy, name):
                    stack.enter_context(wrap(strategy, name, wrapper))
            for owner, traits in traits_of(strategy):
                for path in traits.hidden_batches:
                    stack.enter_context(hidden_batches(owner, path, self))
                if traits.adapter:
                    stack.enter_context(traits.adapter(owner, self))
            self._alarm.arm()
            stack.callback(self._alarm.disarm)
            yield
        if not (self._has_attacked or strategy._stop_training or _is_empty(strategy.dataloader)):
            raise unattacked(strategy, "_before_forward")

    def attacked(self, batch: Any) -> Any:
        """A batch from outside `mbatch`, with its inputs made adversarial."""
        if len(batch[0]) == 0:
            return batch
        with self._alarm.muted():
            return [self._inputs(self.steps.attack_hidden(self._rows(batch))), *batch[1:]]

    @contextmanager
    def clean_batch(self) -> Iterator[None]:
        batch = self.strategy.mbatch
        adversarial, batch[0] = batch[0], self._clean_x
        try:
            yield
        finally:
            batch[0] = adversarial

    def _attack_after(self, before_forward: Callable[..., None], **options: Any) -> None:
        before_forward(**options)
        self._attack_minibatch()

    def _attack_minibatch(self) -> None:
        batch = self.strategy.mbatch = list(self.strategy.mbatch)
        self._clean_x, self._offsets, self._has_attacked = batch[0], None, True
        with self._alarm.muted():
            self._unscored = self.steps.begin(self._rows(batch))
        batch[0] = self._handed_x = self._inputs(self._unscored.x[: len(batch[0])])

    def _joint_forward(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run the further rows with the strategy's own, so that they share BatchNorm's batch."""
        rows, strategy = self._unscored, self.strategy
        if rows is None or not strategy.is_training:
            return forward()
        self._unscored = None
        batch = strategy.mbatch
        if not _same_values(batch[0], self._handed_x):
            raise _unattacked_rows(strategy, "changes its batch after _before_forward")
        own, further = len(batch[0]), rows[len(batch[0]) :]
        x = torch.cat([batch[0], self.scorer.scale(further.x)]) if len(further) else batch[0]
        rest = [torch.cat([f, f[:1].expand(len(further), *f.shape[1:])]) for f in batch[1:]]
        if self.scorer.is_multi_head:
            rest[-1] = rows.heads

        def run(x: Tensor) -> Tensor:
            strategy.mbatch = [x, *rest]
            try:
                return forward()
            finally:
                strategy.mbatch = batch

        model = uncompiled(strategy.model)
        kept_before = dict(vars(model))
        with self._alarm.muted(), self._head_inputs() as taken:
            output = self.steps.shortcuts.run(run, self.steps.shortcuts.arrange(x))
        if len(output) != len(x):
            raise _unattacked_rows(strategy, "adds rows in its forward")
        # Strategies read activations that the model keeps, such as `features`.
        for name, value in vars(model).items():
            is_fresh = isinstance(value, Tensor) and value is not kept_before.get(name)
            if is_fresh and value.shape[:1] == x.shape[:1] and value.is_floating_point():
                vars(model)[name] = value[:own].to(output.dtype)
        self._offsets = self.steps.receive(self.scorer.head(output), taken.features(len(x)))
        return output[:own]

    def _offset_criterion(self, criterion: Callable[..., Tensor], **options: Any) -> Tensor:
        strategy = self.strategy
        if self._offsets is None or not strategy.is_training:
            return criterion(**options)
        raw, strategy.mb_output = strategy.mb_output, strategy.mb_output + self._offsets
        try:
            return criterion(**options)
        finally:
            strategy.mb_output = raw

    def _add_loss_after(self, before_backward: Callable[..., None], **options: Any) -> None:
        before_backward(**options)
        if (loss := self._our_loss()) is not None:
            self.strategy.loss = self.strategy.loss + loss
        self.steps.watch(self.strategy.loss)
        self._alarm.in_backward = True

    def _leave_backward(self, after_backward: Callable[..., None], **options: Any) -> None:
        self._alarm.in_backward = False
        after_backward(**options)

    def _meta_step(self, inner_updates: Callable[..., None], **options: Any) -> None:
        """Meta-learners have no one loss to add to, so ours is one more inner update."""
        self._attack_minibatch()
        self._alarm.in_backward = True
        inner_updates(**options)
        self._alarm.in_backward = False
        # A teacher that knows none of the rows' heads gives a constant 0.
        if (loss := self._our_loss()) is not None and loss.requires_grad:
            self.strategy.optimizer.zero_grad()
            loss.backward()
            self.strategy.optimizer.step()

    def _our_loss(self) -> Tensor | None:
        rows, self._unscored = self._unscored, None
        if rows is not None and self.steps.needs_logits:  # the strategy went round forward()
            with self._alarm.muted(), self._head_inputs() as taken:
                logits = self.scorer.gather(rows.heads, lambda score, i: score(rows.x[i]))
            self.steps.receive(logits, taken.features(len(rows)))
        return self.steps.loss()

    def _head_inputs(self) -> HeadInputs:
        return HeadInputs(self.strategy.model, self.scorer.is_multi_head, self.steps.needs_features)

    def _end_step(self, after_iteration: Callable[..., None], **options: Any) -> None:
        strategy = self.strategy
        if self._clean_x is None:
            raise unattacked(strategy, "_before_forward")
        self.steps.watch(strategy.loss)
        self.steps.end(strategy.model)
        # A plugin that fills its buffer now must not store adversarial images.
        strategy.mbatch[0], self._clean_x = self._clean_x, None
        self._alarm.disarm()  # a plugin may save the model now, and a hook cannot be pickled
        after_iteration(**options)
        self._alarm.arm()

    def _rows(self, batch: Any) -> Rows:
        x, y, tasks = (field.to(self.strategy.device) for field in (batch[0], batch[1], batch[-1]))
        if y.ndim != 1:
            raise ValueError(f"Labels have shape {tuple(y.shape)}; attacks need one class a row.")

        def one_per_row(values: Tensor) -> Tensor:
            # SCR has two views for each label; AR1 appends the labels of its latent replay.
            return values.repeat(-(-len(x) // len(values)))[: len(x)].long()

        y = one_per_row(y)
        heads = one_per_row(tasks) if self.scorer.is_multi_head else torch.zeros_like(y)
        return Rows(self.scorer.scale.undo(x.detach()), y, heads)

    def _inputs(self, pixels: Tensor) -> Tensor:
        x = self.scorer.scale(pixels).contiguous()
        self._alarm.trust(x)
        return x


def unattacked(strategy: Any, callback: str) -> RuntimeError:
    return RuntimeError(
        f"{type(strategy).__name__} trained without calling self.{callback}(), so its batch was "
        "not attacked. Call it where Avalanche's own templates do."
    )


def _unattacked_rows(strategy: Any, how: str) -> RuntimeError:
    return RuntimeError(
        f"{type(strategy).__name__} {how}, so it would train on rows that were not attacked. "
        "Shape mbatch in _before_forward, or in a plugin's before_forward."
    )


def _same_values(x: Tensor, other: Tensor) -> bool:
    return x is other or torch.equal(x, other)


def _is_empty(loader: Any) -> bool:
    return isinstance(loader, Sized) and len(loader) == 0
