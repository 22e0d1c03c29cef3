"""The tensors inside a tuple, a dict, a dataclass or a Hugging Face output."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

Path = tuple[Any, ...]  # the keys that lead to a tensor; () for a bare one


def members(container: Any) -> dict[Any, Any]:
    """What a container holds, by key, attribute name or position."""
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, tuple | list):
        names = getattr(container, "_fields", range(len(container)))
        return dict(zip(names, container, strict=True))
    if isinstance(container, Tensor | nn.Module | type) or callable(container):
        return {}
    return dict(getattr(container, "__dict__", {}))


def replaced(container: Any, changes: dict[Any, Any]) -> Any:
    """A container of the same type, with other values under these keys."""
    if isinstance(container, tuple | list):
        values = (members(container) | changes).values()
        return getattr(container, "_make", type(container))(values)
    result = copy.copy(container)
    for key, value in changes.items():
        if isinstance(container, Mapping):
            result[key] = value
        else:
            vars(result)[key] = value
    return result


def tensors_in(container: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(container, Tensor):
        yield path, container
    for key, value in members(container).items():
        yield from tensors_in(value, (*path, key))


def mapped(container: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The container with each of its tensors changed."""
    if isinstance(container, Tensor):
        return change(container)
    changes = {
        key: mapped(value, change)
        for key, value in members(container).items()
        if any(tensors_in(value))
    }
    return replaced(container, changes) if changes else container
