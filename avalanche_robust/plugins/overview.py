"""Asking a strategy what it trains with."""

from dataclasses import dataclass
from typing import Any

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.recipe import Recipe, all_plugins, find_plugins
from avalanche_robust.plugins.step import StepPlugin


@dataclass(frozen=True)
class InUse:
    """What a strategy trains with. Print it.

    Attributes:
        attack: The training attack.
        parts: Every `StepPlugin`, and every other plugin inside a recipe.
        shortcuts: The names of the speed-ups that the latest step used.
        features: The layer that the parts' features come from, if they need any.
    """

    attack: Attack
    parts: list[Any]
    shortcuts: list[str]
    features: str | None

    def __str__(self) -> str:
        lines = {
            "attack": repr(self.attack),
            "parts": ", ".join(type(part).__name__ for part in self.parts),
            "shortcuts": ", ".join(self.shortcuts),
            "features": self.features,
        }
        return "\n".join(f"{name}: {value or 'none'}" for name, value in lines.items())


def in_use(strategy: Any) -> InUse:
    """The attack, parts and speed-ups of a strategy, which are settled once it has trained."""
    if not (drivers := find_plugins(strategy, AdversarialTrainingPlugin)):
        raise ValueError(f"This {type(strategy).__name__} has no plugin that attacks.")
    listed = {id(plugin) for plugin in strategy.plugins if not isinstance(plugin, StepPlugin)}
    parts = [p for p in all_plugins(strategy) if not (id(p) in listed or isinstance(p, Recipe))]
    attacker = drivers[0].attacker
    if attacker is None or attacker.examination is None:
        return InUse(drivers[0].attack, parts, [], None)
    layer = attacker.examination.features
    return InUse(
        drivers[0].attack,
        parts,
        attacker.shortcuts() + ["resident data"] * drivers[0].has_resident_data,
        layer and str(layer),
    )
