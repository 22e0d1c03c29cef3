"""Accuracy against eps."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.metrics.judge import Verdicts, named


def at_strengths(attack: Attack | None, eps: Sequence[float]) -> dict[str, Attack]:
    """Copies of one attack with rising eps, named `NAME_eps0.03137`."""
    ((name, template),) = named(attack).items()
    if len(eps) == 0:
        raise ValueError("eps is empty; list the strengths to measure at.")
    if not (dataclasses.is_dataclass(template) and hasattr(template, "eps")):
        raise TypeError(f"{name} has no eps field to vary; use PGD, MarginAttack or AutoAttack.")
    base: Any = template
    return {f"{name}_eps{e:.6g}": dataclasses.replace(base, eps=e) for e in sorted(set(eps))}


def falling(verdicts: Verdicts) -> dict[str, Tensor]:
    """An example found within a small eps lies within every larger one too."""
    survivors = accumulate(verdicts.robust.values(), torch.logical_and)
    return dict(zip(verdicts.robust, survivors, strict=True))
