"""A cheap attack for measuring, which spends its steps where a verdict is still open."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from avalanche_robust.attacks.batching import padded, rows_at_once
from avalanche_robust.attacks.blackbox import is_outdone
from avalanche_robust.attacks.examined import attacking, likeliest
from avalanche_robust.attacks.logits import (
    NAN_GRADIENT,
    NAN_LOGITS,
    check_count,
    first_twins,
    input_gradient,
    margins,
    predict,
)
from avalanche_robust.attacks.norms import NORMS, Ball, NormOrName
from avalanche_robust.attacks.threat import Classifier, exact
from avalanche_robust.checks.faults import Unfit


class _Round(NamedTuple):
    targets: int  # at most this many classes for each sample, the closest first
    steps: int
    closed: float = 0.0  # only classes that have closed this share of their clean gap to the label
    start: Literal["clean", "random", "best"] = "clean"
    first_step: float = 2.0  # in units of eps; 2 crosses the ball
    exact: bool = False


# What follows the single steps. The first round has no threshold and starts at random, in case
# the gradient at the clean input misleads. The last settles near-ties in the model's own precision.
_ROUNDS = (
    _Round(targets=1, steps=10, start="random"),
    _Round(targets=5, steps=8, closed=0.6),
    _Round(targets=3, steps=20, closed=0.9, start="random"),
    _Round(targets=2, steps=20, closed=0.97, start="best", first_step=0.5, exact=True),
)

USUAL_BATCH = 128
CONFIRMING_ROWS, CONFIRMING_QUERIES = 32, 1000
MISLEADING_SHARE, FEWEST_BROKEN = 1 / 8, 3


@dataclass(frozen=True)
class MarginAttack:
    """Climb a wrong class's logit minus the label's, for each of the likeliest wrong classes.

    One full step towards each of `targets` classes shows how close each comes to winning, and
    is the exact worst case of a linear model. Ever longer climbs then go to ever closer classes.
    Only the direction of a gradient and ratios of margins are used, so logit scale is irrelevant.

    Pass many samples at once: a broken one is dropped as soon as `exact(model)` confirms it, and
    batches of `batch_size` are refilled with survivors. That is 128 by default, and on a GPU as
    many as its memory holds with ease. Random starts come from the global generator.

    A few survivors get a short search without gradients. If that gains on them, or a gradient was
    zero, AutoAttack's Square search takes over.

    Raises:
        FloatingPointError: if a logit or a gradient is NaN.
        Unfit: if the model is random, or its gradient is missing, false or misleading.
    """

    eps: float = 8 / 255
    norm: NormOrName = "linf"
    targets: int = 9
    batch_size: int | None = None

    name: ClassVar[str] = "Margin"

    def __post_init__(self) -> None:
        Ball(self.eps, self.norm)
        check_count("targets", self.targets)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)

    def __call__(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        with attacking(model, x, y) as (model, x, y):
            y = likeliest(y)
            if len(x) == 0 or self.eps == 0:
                return x
            size = self.batch_size or rows_at_once(model, x, USUAL_BATCH)
            logits = predict(exact(model), x, size)
            correct = logits.argmax(1) == y
            if correct.any():
                ball = Ball(self.eps, self.norm)
                search = _Search(model, x[correct], y[correct], logits[correct], ball, size)
                x[correct] = self._attack(search)
            return x

    def _attack(self, search: _Search) -> Tensor:
        model, x, y = search.model, search.x, search.y
        for plan in (_Round(self.targets, steps=1), *_ROUNDS):
            search.play(plan)
        doubted = search.unbroken & search.met_zero_gradient
        others = (search.unbroken & ~doubted).nonzero()[:, 0]
        others = others[torch.randperm(len(others), device=others.device)]
        is_rough = model.reading.rough  # type: ignore[attr-defined]
        survivors = x[others], y[others], search.x_adv[others]
        sample, rest = others[:CONFIRMING_ROWS], others[CONFIRMING_ROWS:]
        is_suspect = len(others) and (is_rough or is_outdone(model, *survivors, search.ball))
        if is_suspect and (broken := search.square(sample, queries=CONFIRMING_QUERIES)):
            broken += search.square(sample[search.unbroken[sample]])
            if broken >= max(FEWEST_BROKEN, MISLEADING_SHARE * len(sample)):
                raise Unfit(
                    f"The model's gradient misleads: a search without it broke {broken} of "
                    f"{len(sample)} samples that had survived MarginAttack, so any figure would "
                    "overstate its robustness. Look for top-k, sorting or other jumps. "
                    "AutoAttack() includes that search; the true figure needs a tailored attack."
                )
            doubted[rest] = True
        search.square(doubted.nonzero()[:, 0])
        return search.x_adv


class _Search:
    """What is known so far about a pool of samples, all classified correctly when clean."""

    def __init__(
        self, model: Classifier, x: Tensor, y: Tensor, logits: Tensor, ball: Ball, batch_size: int
    ) -> None:
        self.model, self.x, self.y, self.ball, self.batch_size = model, x, y, ball, batch_size
        self.clean = margins(logits, y)
        self.reached = self.clean.clone()  # the highest margin seen, for each sample and class
        self.x_adv = x.clone()
        self.x_adv_margin = self.clean.amax(1)
        self.unbroken = torch.ones_like(y, dtype=torch.bool)
        self.met_zero_gradient = torch.zeros_like(self.unbroken)
        columns = torch.arange(logits.shape[1], device=logits.device)
        self.rivals = self.clean.isfinite() & (first_twins(logits, y) == columns)
        self.noise = self._rounding_noise()

    def _rounding_noise(self) -> float:
        """How far a low-precision copy may misjudge a margin, going by one clean batch."""
        if exact(self.model) is self.model:
            return 0.0
        rows = slice(self.batch_size)
        rough = margins(predict(self.model, self.x[rows], self.batch_size), self.y[rows])
        error = rough.amax(1) - self.x_adv_margin[rows]
        return error.nan_to_num(nan=0.0).abs().max().item()

    def play(self, plan: _Round) -> None:
        """Send each unbroken sample towards its closest classes, one class after another."""
        untried = self.rivals.clone()
        for _ in range(plan.targets):
            # Clean margins are negative, so the bar rises towards 0 with `closed`.
            close = self.reached + self.noise >= (1 - plan.closed) * self.clean
            candidates = untried & close & self.unbroken[:, None]
            rows = candidates.any(1).nonzero()[:, 0]
            if len(rows) == 0:
                return
            targets = self.reached.masked_fill(~candidates, -torch.inf).argmax(1)
            untried[rows, targets[rows]] = False
            before = self.x_adv_margin.clone()
            for batch in rows.split(self.batch_size):
                self._climb(batch, targets, plan)
            self._judge((self.x_adv_margin > before) & (self.x_adv_margin + self.noise >= 0))

    def _climb(self, batch: Tensor, targets: Tensor, plan: _Round) -> None:
        """Raise each row's margin towards its target, and note what is met on the way."""
        model = exact(self.model) if plan.exact else self.model
        rows = padded(batch, self.batch_size)
        x, y, target = self.x[rows], self.y[rows], targets[rows]
        best, best_margin, reached = self.x_adv[rows], self.x_adv_margin[rows], self.reached[rows]
        project = self.ball.projection(x)
        if plan.start == "random":
            point = self.ball.random_point(x)
        else:
            point = (best if plan.start == "best" else x).clone()
        weights = torch.zeros_like(reached).scatter_(1, target[:, None], 1)
        weights.scatter_(1, y[:, None], -1)
        slopes = []

        for step in range(plan.steps + 1):
            with torch.set_grad_enabled(step < plan.steps):
                leaf = point.detach().requires_grad_()
                logits = model(leaf)
            gaps = margins(logits.to(reached.dtype), y)
            reached = reached.maximum(gaps)
            margin = gaps.amax(1)
            better = (margin > best_margin).view(-1, *[1] * (x.ndim - 1))
            best, best_margin = point.where(better, best), margin.maximum(best_margin)
            if step < plan.steps:
                gradient = input_gradient(logits, leaf, weights)
                slopes.append(gradient.abs().amax(tuple(range(1, x.ndim))))
                decay = (1 + math.cos(math.pi * step / plan.steps)) / 2
                size = plan.first_step * self.ball.eps * decay
                point = project(point.add(self.ball.norm.steepest_ascent(gradient), alpha=size))

        # Checked once, after the loop, so that a GPU need not wait for the host in each step.
        slope = torch.stack(slopes)
        if not slope.isfinite().all():
            raise FloatingPointError(NAN_GRADIENT)
        if not reached.max() < torch.inf:
            raise FloatingPointError(NAN_LOGITS)
        real = slice(len(batch))
        self.x_adv[batch], self.x_adv_margin[batch] = best[real], best_margin[real]
        self.reached[batch] = reached[real]
        self.met_zero_gradient[batch] |= (slope == 0).any(0)[real]

    def square(self, rows: Tensor, **options: int) -> int:
        """Hand these rows to the Square search, and count those that it breaks."""
        if len(rows) == 0:
            return 0
        if self.ball.norm not in NORMS.values():
            raise Unfit(
                "The model's gradient vanishes or misleads, and the search that needs none knows "
                f"only 'linf' and 'l2', not {self.ball.norm!r}."
            )
        from avalanche_robust.attacks.autoattack import AutoAttack  # slow to import, rarely needed

        attack = AutoAttack(self.ball.eps, self.ball.norm, int(torch.randint(2**31, ())))
        self.x_adv[rows] = attack.square(self.model, self.x[rows], self.y[rows], **options)
        logits = predict(exact(self.model), self.x_adv[rows], self.batch_size)
        self.unbroken[rows] = logits.argmax(1) == self.y[rows]
        return int((~self.unbroken[rows]).sum())

    def _judge(self, suspects: Tensor) -> None:
        """Let the user's own model say which of these samples are broken."""
        if suspects.any():
            logits = predict(exact(self.model), self.x_adv[suspects], self.batch_size)
            self.unbroken[suspects] = logits.argmax(1) == self.y[suspects]
            self.x_adv_margin[suspects] = margins(logits, self.y[suspects]).amax(1)
