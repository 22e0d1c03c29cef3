"""The method `best` with one part left out. docs/best.md has the results.

avalanche-robust compare --methods best examples/ablations.py:without_averaging
"""

from typing import Any

from avalanche_robust.experiments import Setup
from avalanche_robust.experiments.methods import best


def without_balance(setup: Setup) -> Any:
    return best(setup, balance=False)


def without_teacher(setup: Setup) -> Any:
    return best(setup, distillation_weight=0, feature_weight=0)


def without_features(setup: Setup) -> Any:
    return best(setup, feature_weight=0)


def without_orthogonal_steps(setup: Setup) -> Any:
    return best(setup, orthogonal=False)


def without_averaging(setup: Setup) -> Any:
    return best(setup, average=False)
