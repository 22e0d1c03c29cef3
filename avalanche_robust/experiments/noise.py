"""Keeping the warnings of this package's dependencies out of its commands' output."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

NOISY = re.compile(
    r"-packages[/\\](avalanche|qpsolvers|torch|torchvision|timm|wandb|ray|pyautoattack)[/\\]"
)


def quieten_dependencies() -> None:
    """A filter would not do: Avalanche resets them all at each of its deprecation warnings."""
    show = warnings.showwarning

    def show_ours(message: Any, category: type[Warning], filename: str, *rest: Any) -> None:
        if not (NOISY.search(filename) or issubclass(category, DeprecationWarning)):
            show(message, category, filename, *rest)

    warnings.showwarning = show_ours  # type: ignore[assignment]


@contextmanager
def dependencies_quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        quieten_dependencies()
        yield
