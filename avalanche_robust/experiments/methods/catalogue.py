"""Every built-in method, and its revision."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from avalanche_robust.experiments.methods import recipes, rivals
from avalanche_robust.experiments.methods.baselines import BASELINES
from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.best import BestPlugin
from avalanche_robust.plugins.taba import TABAPlugin

SUFFIXES: dict[str, tuple[Any, type]] = {
    "at": (Setup.adversarial_training, AdversarialTrainingPlugin),
    "taba": (Setup.taba, TABAPlugin),
    "best": (Setup.best, BestPlugin),
}
# How often each has changed so that its figures differ. Runs of two revisions are never averaged.
CHANGES = {"best": 2, "flair": 2, "icarl": 1}


def revision(name: str) -> int:
    return 1 + sum(CHANGES.get(part, 0) for part in name.split("+"))


def combined(baseline: str, suffix: str, setup: Setup, **arguments: Any) -> Any:
    """Each argument goes to the plugin if that takes it, and else to the baseline."""
    make, kind = SUFFIXES[suffix]
    ours = {k: arguments.pop(k) for k in inspect.signature(kind).parameters if k in arguments}
    with_plugin = replace(setup, plugins=(make(setup, **ours), *setup.plugins))
    return BASELINES[baseline](with_plugin, **arguments)


METHODS: dict[str, Callable[..., Any]] = {
    "rcl": recipes.rcl,
    "boundary-exemplar": recipes.boundary_exemplar,
    "mixup": partial(recipes.taba, boundary_only=False, task_aware=False, lam_range=(0, 1)),
    "mixup-boundary": partial(recipes.taba, task_aware=False, lam_range=(0, 1)),
    "mixup-task-aware": partial(recipes.taba, lam_range=(0, 1)),
    "taba": recipes.taba,
    "best": recipes.best,
    "flair": rivals.flair,
    "raer": rivals.raer,
    "daml": rivals.daml,
    "simplecil": rivals.simplecil,
    "joint": recipes.joint,
    **BASELINES,
    **{f"{name}+{end}": partial(combined, name, end) for name in BASELINES for end in SUFFIXES},
}
