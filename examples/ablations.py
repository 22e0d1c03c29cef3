"""`BestPlugin` with all of its parts, and with one left out. docs/best.md has the results.

avalanche-robust compare --methods best examples/ablations.py:all_parts
"""

from typing import Any

from avalanche_robust.experiments import Setup
from avalanche_robust.experiments.methods import best
from avalanche_robust.experiments.schedule import OneCyclePlugin


def all_parts(setup: Setup, **changes: Any) -> Any:
    """Without averaging, this is the method `best`."""
    return best(setup, **{"average": True} | changes)


def without_balance(setup: Setup) -> Any:
    return all_parts(setup, balance=False)


def without_teacher(setup: Setup) -> Any:
    return all_parts(setup, distillation_weight=0, feature_weight=0)


def without_features(setup: Setup) -> Any:
    return all_parts(setup, feature_weight=0)


def without_orthogonal_steps(setup: Setup) -> Any:
    return all_parts(setup, orthogonal=False)


def constant_rate(setup: Setup, **changes: Any) -> Any:
    strategy = all_parts(setup, **changes)
    strategy.plugins = [p for p in strategy.plugins if not isinstance(p, OneCyclePlugin)]
    return strategy


def constant_rate_without_averaging(setup: Setup) -> Any:
    return constant_rate(setup, average=False)
