"""Replacing an attribute of one object for a while. No class is ever patched."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

_ABSENT = object()


@contextmanager
def override(owner: Any, path: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, the attribute at a dotted path is `replace(its value)`."""
    parent, _, name = path.rpartition(".")
    if parent:
        owner = attrgetter(parent)(owner)
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = stand_in = replace(getattr(owner, name))
    try:
        yield
    finally:
        # If the owner has put something else there meanwhile, that stays.
        if vars(owner).get(name) is stand_in:
            if before is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = before


def wrap(owner: Any, path: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, a call of the method becomes `wrapper(method, *arguments)`."""
    return override(owner, path, lambda method: partial(wrapper, method))


class NextCall:
    """Runs the next call of a strategy's method inside a context, which closes on any exception."""

    def __init__(
        self, strategy: Any, name: str, context: Callable[[], AbstractContextManager]
    ) -> None:
        self.cancel(strategy, name)
        self.strategy, self.name, self.context = strategy, name, context
        self.replaced = vars(strategy).get(name)
        vars(strategy)[name] = self

    def __call__(self, **options: Any) -> None:
        self.cancel(self.strategy, self.name)
        with self.context():
            getattr(self.strategy, self.name)(**options)

    @staticmethod
    def cancel(strategy: Any, *names: str) -> None:
        """Early stopping announces an epoch and then never runs it. Without names, cancels all."""
        for name in names or list(vars(strategy)):
            if isinstance(waiting := vars(strategy).get(name), NextCall):
                del vars(strategy)[name]
                if waiting.replaced is not None:
                    vars(strategy)[name] = waiting.replaced
