"""The strategy's own forward pass, over all the rows of a step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.bridge.attacker import Attacker
from avalanche_robust.bridge.batches import Layout
from avalanche_robust.bridge.features import FeatureLayer
from avalanche_robust.checks.containers import mapped
from avalanche_robust.checks.modes import buffers_kept, random_state_kept
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.rows import Rows, join
from avalanche_robust.method.step import Step


class JointForward:
    """Further rows run with the strategy's own, so that they share BatchNorm's batch."""

    def __init__(self, strategy: Any, attacker: Attacker, layout: Layout) -> None:
        self.strategy, self.attacker, self.layout = strategy, attacker, layout
        self._previous: Rows | None = None
        self._runs_alone: bool | None = None

    def __call__(self, forward: Callable[[], Any], step: Step) -> Any:
        """Score every group of `step`. Returns the model's output for the strategy's own rows."""
        scorer, shortcuts = self.attacker.scorer, self.attacker.fast_path.shortcuts
        rows, own = step.rows, len(step.clean.rows)
        count = len(rows)
        if count == 1 and not self._can_run_alone(forward, rows):
            rows = join(rows, (self._previous or rows).fitted_to(rows))
        self._previous = rows
        x = self.strategy.mb_x
        if len(rows) > own:
            x = torch.cat([x, scorer.scale(rows.x[own:])])

        model, layer = unwrapped(self.strategy.model), self.attacker.examination.features
        kept_before = dict(vars(model))
        with (layer or FeatureLayer()).watched(scorer.model) as seen:
            output, scores = scorer.reading.run(
                lambda x: shortcuts.run(lambda x: self._run(forward, replace(rows, x=x)), x),
                shortcuts.arrange(x),
            )
        if len(scores) != len(x):
            raise unattacked_rows(self.strategy, "adds rows in its forward")
        if shortcuts.bf16 and scorer.reading.tapped:  # its probabilities are too coarse in bf16
            output = scorer.reading.written(output, scores)

        def cut(values: Tensor) -> Tensor:
            return values[:own] if values.shape[:1] == x.shape[:1] else values

        # Strategies read activations that the model keeps, such as `features`.
        for name, value in vars(model).items():
            is_fresh = isinstance(value, Tensor) and value is not kept_before.get(name)
            if is_fresh and value.shape[:1] == x.shape[:1] and value.is_floating_point():
                vars(model)[name] = value[:own].to(x.dtype)
        logits = scorer.head(scores)
        step.score(logits=logits[:count])
        if layer is not None:
            step.score(features=layer.features(seen, logits, rows.heads)[:count])
        return mapped(output, cut)

    def _run(self, forward: Callable[[], Any], inputs: Rows) -> Any:
        batch = self.strategy.mbatch
        self.strategy.mbatch = self.layout.batch(inputs, like=batch)
        try:
            return forward()
        finally:
            self.strategy.mbatch = batch

    @torch.no_grad()
    def _can_run_alone(self, forward: Callable[[], Any], row: Rows) -> bool:
        """A memory may leave one row for the last batch, on which BatchNorm1d fails."""
        if self._runs_alone is None:
            with buffers_kept(self.strategy.model), random_state_kept(row.x.device):
                try:
                    output = self._run(forward, replace(row, x=self.strategy.mb_x.clone()))
                    self._runs_alone = not isinstance(output, Tensor) or output.shape[:1] == (1,)
                except ValueError, RuntimeError, IndexError:
                    self._runs_alone = False
        return self._runs_alone


def unattacked_rows(strategy: Any, how: str) -> RuntimeError:
    return RuntimeError(
        f"{type(strategy).__name__} {how}, so it would train on rows that were not attacked. "
        "Shape mbatch in _before_forward, or in a plugin's before_forward."
    )
