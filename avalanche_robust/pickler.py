"""Pickling a script's own functions and classes."""

from annotationlib import Format, get_annotations
from types import FunctionType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """cloudpickle's evaluates annotations, which may name what only a type checker imports."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            try:
                get_annotations(value)
            except NameError:
                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)
