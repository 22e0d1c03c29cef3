"""Deciding which samples are robust, without changing anything."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.attacks.modes import eval_mode
from avalanche_robust.attacks.pgd import PGD, cross_entropy_gradient
from avalanche_robust.attacks.threat import (
    Attack,
    Classifier,
    attack_name,
    check_attack,
    check_result,
)
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.method.rows import Rows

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

    @classmethod
    def join(cls, parts: Sequence["Verdicts"]) -> "Verdicts":
        return cls(
            torch.cat([part.y for part in parts]),
            torch.cat([part.heads for part in parts]),
            torch.cat([part.clean for part in parts]),
            {name: torch.cat([part.robust[name] for part in parts]) for name in parts[0].robust},
        )

    def worst_case(self) -> Tensor:
        return torch.stack(list(self.robust.values())).all(dim=0)


class Judge:
    """Attacks search on a fast copy; every verdict comes from `scorer` in its own precision."""

    def __init__(self, attacks: dict[str, Attack], seed: int = 0, fast: bool = True) -> None:
        self.attacks = attacks
        self.seed = seed
        self.fast = fast

    def __call__(self, scorer: Scorer, rows: Rows) -> Verdicts:
        """`rows.x` are pixels. Nothing about the model or any random state changes."""
        scorer.scale.check(*(bound.item() for bound in torch.aminmax(rows.x)))
        with eval_mode(scorer), torch.inference_mode(False), torch.no_grad():
            x, y = rows.x.clamp(0, 1), rows.y.clone()
            table = scorer.gather(rows.heads, lambda head, i: self._one_head(head, x[i], y[i]))
        clean, *robust = table.cpu().unbind(dim=1)
        return Verdicts(
            y.cpu(), rows.heads.cpu(), clean, dict(zip(self.attacks, robust, strict=True))
        )

    def _one_head(self, scorer: Scorer, x: Tensor, y: Tensor) -> Tensor:
        table = torch.zeros(len(x), 1 + len(self.attacks), dtype=torch.bool, device=x.device)
        real = FrozenModel(scorer, Shortcuts())
        with seeded(self.seed, x.device):
            logits = _logits(real, x)
            table[:, 0], right = logits.argmax(dim=1) == y, _wins(logits, y)
            if not (right.any() and self.attacks):
                return table
            x, y = x[right], y[right]
            search = FastPath(self.fast).freeze(scorer.differentiable(), x)
        for column, attack in enumerate(self.attacks.values(), start=1):
            with seeded(self.seed, x.device):
                table[right, column] = _survivors(attack, search, real, x, y)
        return table


def _survivors(attack: Any, search: FrozenModel, real: Classifier, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(attack, MarginAttack | AutoAttack):  # these batch and guard themselves
        return _wins(_logits(real, attack(search, x, y)), y)
    arrange = search.arrange if type(attack) is PGD else torch.clone
    with torch.enable_grad():
        batches = [check_result(attack(search, arrange(a), b), a) for a, b in _batches(x, y)]
    x_adv = torch.cat(batches).contiguous()
    logits = _logits(real, x_adv)
    survived = _wins(logits, y)
    blind = survived.clone()
    blind[survived] = _had_no_slope(search, x_adv[survived], y[survived], logits[survived])
    if blind.any():
        if getattr(attack, "eps", None) is None:
            raise ValueError(
                f"{int(blind.sum())} samples survived {attack_name(attack)} where their loss has "
                "no gradient, which says nothing of their robustness. Use MarginAttack, or give "
                "the attack `eps` and `norm` attributes so that MarginAttack can take them over."
            )
        second_opinion = MarginAttack(attack.eps, getattr(attack, "norm", "linf"))
        survived[blind] = _survivors(second_opinion, search, real, x[blind], y[blind])
    return survived


def _had_no_slope(model: Classifier, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    """Where cross-entropy has rounded to 0, or its gradient is 0 or NaN."""
    saturated = logits.softmax(dim=1).amax(dim=1) == 1
    if len(x) == 0:
        return saturated
    slopes = [
        cross_entropy_gradient(model, a, b).flatten(1).abs().amax(1) for a, b in _batches(x, y)
    ]
    return saturated | ~(torch.cat(slopes) > 0)


def _wins(logits: Tensor, y: Tensor) -> Tensor:
    """Whether the label's score beats all others. A tie is no robustness."""
    is_label = torch.arange(logits.shape[1], device=y.device) == y[:, None]
    own = logits.masked_fill(~is_label, -torch.inf).amax(dim=1)
    return own > logits.masked_fill(is_label, -torch.inf).amax(dim=1)


def _logits(model: Classifier, x: Tensor) -> Tensor:
    logits = torch.cat([model(batch) for (batch,) in _batches(x)])
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"The model returns shape {tuple(logits.shape)}; it must score 2 or more classes a row."
        )
    if logits.isnan().any():
        raise FloatingPointError(
            "The model returns NaN logits, so it has no accuracy to measure. "
            "Its training has probably diverged."
        )
    return logits


def _batches(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(16, 2 ** (BATCH_VALUES // tensors[0][0].numel()).bit_length() // 2)
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Every global generator starts from `seed`, and afterwards goes on as if unused."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = list(range(torch.cuda.device_count())) if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
