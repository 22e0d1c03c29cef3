"""Deciding which samples are robust, without changing anything."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.batching import padded, rows_at_once
from avalanche_robust.attacks.blackbox import is_outdone
from avalanche_robust.attacks.margin import CONFIRMING_ROWS, MarginAttack
from avalanche_robust.attacks.pgd import PGD, cross_entropy_gradient
from avalanche_robust.attacks.threat import (
    Attack,
    Classifier,
    attack_name,
    check_attack,
    checked_result,
    declared_ball,
    is_tailored,
)
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.watchdog import Watchdog
from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.modes import eval_mode, seeded
from avalanche_robust.checks.outputs import Reading
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.fast.twin import shallow_copy
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.early_stop import unbroken

Attacks = Attack | Sequence[Attack] | Mapping[str, Attack] | None
BATCH_VALUES = 2**19  # 128 CIFAR images, once rounded down to a power of two


def named(attacks: Attacks) -> dict[str, Attack]:
    """The attacks by their names in metric keys; `MarginAttack` if none is given."""
    if attacks is None:
        attacks = MarginAttack()
    if isinstance(attacks, Mapping | Sequence) and not attacks:
        raise ValueError("No attack is listed; leave the argument out for MarginAttack.")
    if isinstance(attacks, Mapping):
        return {name: check_attack(attack) for name, attack in attacks.items()}
    listed = [check_attack(a) for a in (attacks if isinstance(attacks, Sequence) else [attacks])]
    names = [attack_name(attack) for attack in listed]
    if len(set(names)) < len(names):
        raise ValueError(
            f"The attacks are named {names}, but a figure needs one attack of its own. "
            "Name them apart: attack={'Weak': PGD(eps=2/255), 'Strong': PGD()}."
        )
    return dict(zip(names, listed, strict=True))


@dataclass(frozen=True)
class Verdicts:
    """For each row: its label, whether it is right when clean, and under each attack as well."""

    y: Tensor
    heads: Tensor
    clean: Tensor
    robust: dict[str, Tensor]
    stands_for: Tensor | None = None  # in a sample: for how many rows of the whole

    @classmethod
    def join(cls, parts: Sequence[Verdicts]) -> Verdicts:
        return cls(
            torch.cat([part.y for part in parts]),
            torch.cat([part.heads for part in parts]),
            torch.cat([part.clean for part in parts]),
            {name: torch.cat([part.robust[name] for part in parts]) for name in parts[0].robust},
            torch.cat([part.weights for part in parts]),
        )

    @property
    def weights(self) -> Tensor:
        return torch.ones(len(self.y)).double() if self.stands_for is None else self.stands_for

    def worst_case(self) -> Tensor:
        return torch.stack(list(self.robust.values())).all(dim=0)


class Judge:
    """Attacks search on a fast copy; every verdict comes from the model in its own precision.

    It examines each head at its first rows, so it serves one model whose weights do not change.
    """

    def __init__(self, attacks: dict[str, Attack], seed: int = 0, fast: bool = True) -> None:
        self.attacks = attacks
        self.seed = seed
        self._fast_path = FastPath(fast)
        self._readings: dict[int, Reading] = {}
        self._attacked: set[int] = set()

    def __call__(self, scorer: Scorer, rows: Rows, predicted: Tensor | None = None) -> Verdicts:
        """`rows.x` are pixels. Nothing about the model or any random state changes.

        predicted: the class that somebody took the model to predict for each row, or -1.
        """
        with (
            eval_mode(scorer),
            torch.inference_mode(False),
            torch.no_grad(),
            true_fp32(rows.x.device),
        ):
            self.examine(scorer, rows)
            x, y = rows.x.clamp(0, 1), rows.labels.clone()
            theirs = torch.full_like(y, -1) if predicted is None else predicted
            table = scorer.gather(
                rows, lambda head, i: self._one_head(head, x[i], y[i], theirs[i]), any_order=True
            )
        clean, *robust = table.cpu().unbind(dim=1)
        return Verdicts(
            y.cpu(), rows.heads.cpu(), clean, dict(zip(self.attacks, robust, strict=True))
        )

    def examine(self, scorer: Scorer, rows: Rows) -> None:
        """Raise every fault of these rows, and of each head that is new."""
        watchdog = Watchdog(scorer.scale, rows.x.device)
        found = watchdog.faults_of(rows, is_first=not self._readings)
        believed = [not is_tailored(attack) for attack in self.attacks.values()]
        options = {"steady": any(believed) or not believed, "gradient": any(believed)}
        for head, index in scorer.by_head(rows):
            if head.task not in self._readings:
                head, own = head.differentiable(), rows[index]
                head.examine(replace(own, x=own.x.nan_to_num().clamp(0, 1)), found, **options)
                self._readings[head.task] = scorer.reading = head.reading
        if found:
            raise Unfit(*found)

    def scores(self, scorer: Scorer, rows: Rows) -> Tensor:
        """The clean logits of a few rows."""
        self.examine(scorer, rows)
        with seeded(self.seed, rows.x.device):
            return scorer.gather(rows, lambda head, i: self._real(head)(rows.x[i]))

    def _real(self, scorer: Scorer) -> FrozenModel:
        scorer.reading = self._readings[scorer.task]
        return FrozenModel(scorer, Shortcuts())

    def _one_head(self, scorer: Scorer, x: Tensor, y: Tensor, predicted: Tensor) -> Tensor:
        table = torch.zeros(len(x), 1 + len(self.attacks), dtype=torch.bool, device=x.device)
        real = self._real(scorer)
        with seeded(self.seed, x.device):
            logits = _logits(real, x)
            check_predictions(logits, predicted)
            table[:, 0], right = logits.argmax(dim=1) == y, _wins(logits, y)
            if not (right.any() and self.attacks):
                return table
            x, y, is_first = x[right], y[right], scorer.task not in self._attacked
            self._attacked.add(scorer.task)
            search = self._fast_path.freeze(scorer.differentiable(), x)
        for column, attack in enumerate(self.attacks.values(), start=1):
            with seeded(self.seed, x.device):
                table[right, column] = _survivors(attack, search, real, x, y, is_first)
        return table


def check_predictions(logits: Tensor, predicted: Tensor, rival: Tensor | None = None) -> None:
    """Refuse a strategy that prefers `predicted` to `rival`, by default the model's own choice."""
    rival = logits.argmax(dim=1) if rival is None else rival
    ours, theirs = (logits.gather(1, c.clamp(min=0).view(len(c), -1)) for c in (rival, predicted))
    differ = (ours - theirs > 1e-2 * ours.abs() + 1e-4) & (predicted.view(len(ours), -1) >= 0)
    if differ.any():
        raise Unfit(
            "The strategy predicts other classes than its model does, so attacking the model "
            "would not measure it. If a plugin corrects the outputs, declare that on its class: "
            "robust_traits = Traits(prediction_head=...)."
        )


def _survivors(
    attack: Any,
    search: FrozenModel,
    real: Classifier,
    x: Tensor,
    y: Tensor,
    spot_check: bool = False,
) -> Tensor:
    if isinstance(attack, MarginAttack | AutoAttack):  # these batch and guard themselves
        return _wins(_logits(real, attack(search, x, y)), y)
    if type(attack) is not PGD:
        batches = zip(x.split(_usual_size(x)), y.split(_usual_size(x)), strict=True)
        x_adv = torch.cat([checked_result(attack, search, a, b) for a, b in batches])
        return _withstood(attack, search, real, x, y, x_adv.contiguous(), spot_check)
    survived = torch.zeros_like(y, dtype=torch.bool)
    size = _size(real, x)
    left, x_adv = unbroken(attack, search, lambda a, b: _wins(_logits(real, a), b), x, y, size)
    if len(left):
        survived[left] = _withstood(attack, search, real, x[left], y[left], x_adv, spot_check)
    return survived


def _withstood(
    attack: Any,
    search: FrozenModel,
    real: Classifier,
    x: Tensor,
    y: Tensor,
    x_adv: Tensor,
    spot_check: bool,
) -> Tensor:
    """Which samples are right at `x_adv`, and not merely because the attack had no way to go."""
    logits = _logits(real, x_adv)
    survived = _wins(logits, y)
    if is_tailored(attack):
        return survived
    doubted = survived.clone()
    doubted[survived] = _had_no_slope(search, x_adv[survived], y[survived], logits[survived])
    ball, others = declared_ball(attack), survived & ~doubted
    if spot_check and ball and others.any():
        rows = x[others], y[others]
        if search.reading.rough or is_outdone(search, *rows, x_adv[others], ball):
            # It raises if the gradient misleads. If the attack is merely weak, that is its figure.
            MarginAttack(ball.eps, ball.norm)(search, *(t[: 4 * CONFIRMING_ROWS] for t in rows))
    if doubted.any():
        if ball is None:
            raise Unfit(
                f"{int(doubted.sum())} samples survived {attack_name(attack)} where their loss has "
                "no gradient to follow, which says nothing of their robustness. Use MarginAttack, "
                "or give the attack both `eps` and `norm` attributes so that it can take them over."
            )
        second_opinion = MarginAttack(ball.eps, ball.norm)
        survived[doubted] = _survivors(second_opinion, search, real, x[doubted], y[doubted])
    return survived


def _had_no_slope(model: FrozenModel, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    """Where cross-entropy has rounded to 0, or the model's own gradient is 0 or NaN."""
    saturated = logits.softmax(dim=1).amax(dim=1) == 1
    if len(x) == 0:
        return saturated
    if model.reading.mended:
        unmended: Any = shallow_copy(model.source)
        unmended.reading = replace(model.reading, mended=False)
        model = FrozenModel(unmended, model.shortcuts)
    slopes = _in_batches(partial(cross_entropy_gradient, model), _size(model, x), x, y)
    return saturated | ~(slopes.flatten(1).abs().amax(1) > 0)


def _wins(logits: Tensor, y: Tensor) -> Tensor:
    """Whether the label's score beats all others. A tie is no robustness."""
    is_label = torch.arange(logits.shape[1], device=y.device) == y[:, None]
    own = logits.masked_fill(~is_label, -torch.inf).amax(dim=1)
    return own > logits.masked_fill(is_label, -torch.inf).amax(dim=1)


def _logits(model: Classifier, x: Tensor) -> Tensor:
    logits = _in_batches(model, _size(model, x), x)
    if logits.isnan().any():
        raise FloatingPointError(
            "The model returns NaN logits, so it has no accuracy to measure. "
            "Its training has probably diverged."
        )
    return logits


def _in_batches(run: Callable[..., Tensor], size: int, *tensors: Tensor) -> Tensor:
    batches = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    return torch.cat([run(*(padded(t, size) for t in batch))[: len(batch[0])] for batch in batches])


def _size(model: Classifier, x: Tensor) -> int:
    return rows_at_once(model, x, _usual_size(x))


def _usual_size(x: Tensor) -> int:
    return max(16, 2 ** (BATCH_VALUES // x[0].numel()).bit_length() // 2)
