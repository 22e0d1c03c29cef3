"""One epoch of adversarial training steps, in terms of pixels and logits alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.attacks.modes import eval_mode
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack, check_result
from avalanche_robust.bridge.heads import BatchPrototypes
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.fast.graphs import GraphCache
from avalanche_robust.method.objectives import Objective
from avalanche_robust.method.rows import Rows, join
from avalanche_robust.plugins.step import Group, Step, StepPlugin
from avalanche_robust.plugins.watchdog import Watchdog


class AdversarialEpoch:
    def __init__(
        self,
        scorer: Scorer,
        attack: Attack,
        objective: Objective | None,
        parts: list[StepPlugin],
        fast_path: FastPath,
        graphs: GraphCache,
        watchdog: Watchdog,
    ) -> None:
        self.scorer = scorer
        self.attack = attack
        self.objective = objective
        self.parts = parts
        self.fast_path = fast_path
        self.graphs = graphs
        self.watchdog = watchdog
        self.needs_logits = bool(parts or objective)
        self.needs_features = any(part.needs_features for part in parts)
        self.step: Step
        self._order: list[Group] = []
        self._classes = 0

    @property
    def shortcuts(self) -> Shortcuts:
        return self.fast_path.shortcuts

    def begin(self, clean: Rows) -> Rows:
        clean = self._admit(clean)
        anchored = self.objective is not None and self.objective.anchored_on_clean
        targets = clean
        if anchored:
            targets = Rows(clean.x, self._scores(clean).softmax(dim=1), clean.heads)
        if self.parts and not self._classes:
            self._classes = self._scores(clean[:1]).shape[1]
        mixed = next(filter(None, (part.mixed_rows(self._classes) for part in self.parts)), None)
        if mixed:
            targets = join(targets.softened(self._classes), mixed.rows)
        x_adv = self._attacked(targets)
        if mixed:
            mixed.rows = Rows(x_adv[len(clean) :], mixed.rows.y, mixed.rows.heads)
        adversarial = Group(Rows(x_adv[: len(clean)], clean.y, clean.heads))
        self.step = step = Step(Group(clean), adversarial, mixed)

        # The strategy's own criterion gets whichever group comes first.
        self._order = step.attacked
        if self.objective or any(part.needs_clean_logits for part in self.parts):
            self._order.insert(0 if anchored else 1, step.clean)
        return join(*(group.rows.unlabelled() for group in self._order))

    def attack_hidden(self, clean: Rows) -> Tensor:
        clean = self._admit(clean)
        x_adv = self._attacked(clean)
        if self.parts:
            logits = self._scores(Rows(x_adv, clean.y, clean.heads))
            for part in self.parts:
                part.judge(clean, logits)
        return x_adv

    def receive(self, logits: Tensor, features: Tensor | None) -> Tensor | None:
        step = self.step
        sizes = [len(group.rows) for group in self._order]
        for group, share in zip(self._order, logits.split(sizes), strict=True):
            group.logits = share
        if features is not None:
            for group, share in zip(self._order, features.split(sizes), strict=True):
                group.features = share
        for part in self.parts:
            part.judge(step.clean.rows, step.adversarial.logits.detach())
            part.adjust(step)
        return step.adversarial.offsets

    def loss(self) -> Tensor | None:
        step = self.step
        terms = [term for part in self.parts if (term := part.loss(step)) is not None]
        if self.objective:
            logits = step.clean.logits, step.adversarial.logits
            terms.append(self.objective.penalty(*logits, step.clean.rows.y))
        return torch.stack(terms).sum() if terms else None

    def watch(self, loss: Tensor) -> None:
        self.watchdog.see_loss(loss)

    def end(self, model: nn.Module) -> None:
        for part in self.parts:
            part.end_step(model)

    def _admit(self, rows: Rows) -> Rows:
        rows = Rows(self.watchdog.pixels(rows.x), rows.y, rows.heads)
        if isinstance(self.scorer.head, BatchPrototypes):
            with eval_mode(self.scorer), torch.no_grad():
                self.scorer.head.observe(self.scorer.outputs(rows.x), rows.y)
        for part in self.parts:
            part.meet(rows)
        return rows

    def _attacked(self, rows: Rows) -> Tensor:
        return self._by_head(rows, self._attack_one_head)

    def _scores(self, rows: Rows) -> Tensor:
        with torch.no_grad():
            return self._by_head(rows, lambda scorer, x, y: self.fast_path.freeze(scorer, x)(x))

    def _by_head(self, rows: Rows, run: Callable[[Scorer, Tensor, Tensor], Tensor]) -> Tensor:
        with eval_mode(self.scorer):
            return self.scorer.gather(rows.heads, lambda s, i: run(s, rows.x[i], rows.y[i]))

    def _attack_one_head(self, scorer: Scorer, x: Tensor, y: Tensor) -> Tensor:
        shortcuts = self.fast_path.shortcuts_for(scorer, x)
        attack = self.attack
        if isinstance(attack, AdaptivePGD):
            attack = attack.next_attack(len(x))
        if type(attack) is PGD:
            search = partial(_search, attack, scorer, shortcuts)
            if self.fast_path.enabled and not scorer.is_multi_head:
                return self.graphs.run(search, scorer, x, y, setup=(shortcuts, attack))
            return search(x, y)
        with torch.enable_grad():
            return check_result(attack(FrozenModel(scorer, shortcuts), x.clone(), y), x)


def _search(attack: PGD, scorer: Scorer, shortcuts: Shortcuts, x: Tensor, y: Tensor) -> Tensor:
    # Freezing is part of the search, so that a CUDA graph folds the current weights each time.
    model = FrozenModel(scorer, shortcuts)
    return attack.search(model, model.arrange(x), y)
