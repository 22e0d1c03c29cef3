"""Where the classes are now that released checkpoints name by another module."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

MOVED = {
    "experiments.benchmark": "experiments.protocol.benchmark",
    "experiments.boundary_exemplars": "experiments.methods.boundary_exemplars",
    "method.objectives": "plugins.objectives",
}


def register() -> None:
    for old, new in MOVED.items():
        stand_in = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(stand_in)["__getattr__"] = partial(_find, f"{__package__}.{new}")


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools ask every module for its __file__ and the like
        raise AttributeError(name)
    return getattr(import_module(module), name)
