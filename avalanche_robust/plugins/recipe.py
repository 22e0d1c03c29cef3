"""Several plugins as one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.core import SupervisedMetaLearningPlugin, SupervisedPlugin

from avalanche_robust.bridge.traits import Traits
from avalanche_robust.plugins.state import Versioned

CALLBACKS = [n for n in dir(SupervisedMetaLearningPlugin) if n.startswith(("before_", "after_"))]


class Recipe(Versioned, SupervisedPlugin):
    """A list of plugins, `parts`, each of which gets every callback as if it were listed itself."""

    robust_traits = Traits()  # a buffer that it holds in reserve is not the strategy's memory

    def __init__(self, *parts: Any) -> None:
        super().__init__()
        self.parts = list(parts)

    def __getattr__(self, name: str) -> Callable[..., None]:
        # Avalanche warns of a plugin whose class has callbacks that only meta-learners call.
        if name not in CALLBACKS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return partial(_relay(name), self)


def _relay(name: str) -> Callable[..., None]:
    def relay(recipe: Recipe, strategy: Any, *arguments: Any, **options: Any) -> None:
        for part in recipe.parts:
            if callback := getattr(part, name, None):
                callback(strategy, *arguments, **options)

    return relay


for _name in filter(partial(hasattr, SupervisedPlugin), CALLBACKS):
    setattr(Recipe, _name, _relay(_name))


def all_plugins(owner: Any) -> list[Any]:
    """A strategy's plugins, each recipe among them followed by its parts."""
    listed = owner.parts if isinstance(owner, Recipe) else getattr(owner, "plugins", [])
    nested = ([p, *all_plugins(p)] if isinstance(p, Recipe) else [p] for p in listed)
    return list({id(plugin): plugin for plugins in nested for plugin in plugins}.values())


def find_plugins(strategy: Any, kind: type | tuple[type, ...]) -> list[Any]:
    return [plugin for plugin in all_plugins(strategy) if isinstance(plugin, kind)]
