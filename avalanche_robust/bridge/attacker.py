"""A strategy's model during one experience: examined once, then attacked in every step."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.attacks.examined import as_labels
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack, checked_result, is_tailored
from avalanche_robust.bridge.batches import Layout
from avalanche_robust.bridge.clean_rows import entrances
from avalanche_robust.bridge.features import FeatureLayer, feature_layer
from avalanche_robust.bridge.heads import BatchPrototypes
from avalanche_robust.bridge.scorer import Scorer, training_scorer
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.bridge.transforms import fitted_scale
from avalanche_robust.bridge.watchdog import Watchdog
from avalanche_robust.checks.modes import eval_mode, random_state_kept
from avalanche_robust.checks.outputs import Reading
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.fast.graphs import GraphCache
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows, join

FINAL_ROWS = 128


@dataclass(frozen=True)
class Examination:
    """What is known of a model, and holds until its layers change."""

    layers: list[tuple[str, type]]
    step: int
    reading: Reading
    entrances: list[str]
    features: FeatureLayer | None


class Attacker:
    scorer: Scorer
    watchdog: Watchdog

    def __init__(
        self,
        attack: Attack,
        scale: PixelScale | None,
        features: str | None,
        fast_path: FastPath,
        examination: Any = None,
    ) -> None:
        self.attack, self.features, self.fast_path = attack, features, fast_path
        self.examination: Examination = examination
        self._given_scale = scale
        self._scale: PixelScale | None = None  # one object: a CUDA graph reads it where it lies
        self._graphs = GraphCache()
        self._classes = 0
        self._latest: deque[Rows] = deque(maxlen=8)

    def open(self, strategy: Any, layout: Layout, inputs: Rows, needs_features: bool) -> None:
        """Get ready for an epoch, whose first batch this is."""
        dataset = strategy.experience.dataset.train()
        self._scale = self._scale or fitted_scale(self._given_scale, dataset, inputs.x)
        self.scorer, self._classes = training_scorer(strategy, self._scale, layout), 0
        clips = bool(any_trait(strategy, "generates_inputs"))
        self.watchdog = Watchdog(self._scale, strategy.device, clips)
        layers = [(name, type(module)) for name, module in self.scorer.model.named_modules()]
        if self.examination is None or self.examination.layers != layers:
            strategy.model.to(strategy.device)  # ExpertGate leaves that to its first forward pass
            rows = replace(inputs, x=self._scale.undo(inputs.x))
            found, believes = self.watchdog.faults_of(rows), not is_tailored(self.attack)
            rows = replace(rows, x=rows.x.nan_to_num().clamp(0, 1))
            self.scorer.examine(rows, found, steady=believes, gradient=believes)
            layer = feature_layer(self.scorer, rows[:2], self.features) if needs_features else None
            known = self.scorer.reading, entrances(self.scorer, rows), layer
            self.examination = Examination(layers, strategy.clock.train_iterations, *known)
        self.scorer.reading = self.examination.reading

    def close(self) -> None:
        self._graphs.clear()
        self._latest.clear()

    def has_collapsed(self) -> bool:
        """Whether the model has only learnt to defeat its short attack, going by the last rows."""
        if not isinstance(attack := self.attack, AdaptivePGD) or not self._latest:
            return False
        last = self._latest[-1]
        rows = join(
            *(replace(r, y=r.labels) for r in self._latest if r.x.shape[1:] == last.x.shape[1:])
        )

        def verdicts(scorer: Scorer, x: Tensor, y: Tensor) -> Tensor:
            return attack.survivors(self.fast_path.freeze(scorer, x), x, y)

        with random_state_kept(last.x.device):
            return attack.review(self._by_head(rows[-FINAL_ROWS:], verdicts, any_order=True))

    def shortcuts(self) -> list[str]:
        return self.fast_path.shortcuts.names() + ["CUDA graphs"] * self._graphs.has_replayed

    def admitted(self, rows: Rows | tuple[Tensor, Tensor]) -> Rows:
        """Checked pixels and labels, on the model's device."""
        if not isinstance(rows, Rows):
            if self.scorer.is_multi_head:
                raise ValueError("A multi-head model needs extra rows as Rows(x, y, task labels).")
            rows = Rows(rows[0], rows[1], torch.zeros(len(rows[0]), dtype=torch.long))
        device = self.scorer.scale.mean.device
        x, y, heads = (f.to(device) for f in (rows.x, as_labels(rows.y, len(rows)), rows.heads))
        return self.watchdog.passed(Rows(x.detach(), y, heads, rows.extras))

    def pixels(self, inputs: Rows) -> Rows:
        """A batch of the strategy's, with its normalisation undone."""
        rows = self.watchdog.passed(replace(inputs, x=self.scorer.scale.undo(inputs.x)))
        if isinstance(self.scorer.head, BatchPrototypes):
            with eval_mode(self.scorer), torch.no_grad():
                self.scorer.head.observe(self.scorer.outputs(rows.x), rows.labels)
        self._latest.append(rows)
        return rows

    def attacked(self, rows: Rows) -> Tensor:
        return self._by_head(rows, self._attack, not isinstance(self.attack, PGD | AdaptivePGD))

    @torch.no_grad()
    def logits(self, rows: Rows) -> Tensor:
        return self._by_head(rows, lambda scorer, x, y: self.fast_path.freeze(scorer, x)(x))

    def classes(self, rows: Rows) -> int:
        self._classes = self._classes or self.logits(rows[:1]).shape[1]
        return self._classes

    def _by_head(
        self, rows: Rows, run: Callable[[Scorer, Tensor, Tensor], Tensor], any_order: bool = False
    ) -> Tensor:
        with eval_mode(self.scorer):
            return self.scorer.gather(rows, lambda s, i: run(s, rows.x[i], rows.y[i]), any_order)

    def _attack(self, scorer: Scorer, x: Tensor, y: Tensor) -> Tensor:
        shortcuts, attack = self.fast_path.shortcuts_for(scorer, x), self.attack
        if isinstance(attack, AdaptivePGD):
            attack = attack.next_attack(len(x))
        if type(attack) is not PGD:
            return checked_result(attack, FrozenModel(scorer, shortcuts), x, y)
        search = partial(_search, attack, scorer, shortcuts)
        if self.fast_path.enabled and x.is_cuda and scorer is self.scorer:
            return self._graphs.run(
                search, scorer, x, y, attack.start(x), setup=(shortcuts, attack)
            )
        return search(x, y)


def _search(attack: PGD, scorer: Scorer, shortcuts: Shortcuts, x: Tensor, *rest: Tensor) -> Tensor:
    # Freezing is part of the search, so that a CUDA graph folds the current weights each time.
    model = FrozenModel(scorer, shortcuts)
    return attack.search(model, model.arrange(x), *rest)
