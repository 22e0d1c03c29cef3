"""Pickling a whole strategy between experiences, without its data."""

import io
import pickle
from types import GeneratorType
from typing import Any

import cloudpickle
from avalanche.training.utils import cycle


def dumps(strategy: Any, left_out: list[Any]) -> bytes:
    """`left_out` are large objects that `loads` will be handed again."""
    places = {id(value): place for place, value in enumerate(left_out)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, GeneratorType):
                return _restarted(value)
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(strategy)
    return file.getvalue()


def loads(pickled: bytes, left_out: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return left_out[place]

    return Unpickler(io.BytesIO(pickled)).load()


def _restarted(generator: Any) -> Any:
    """AGEM, MIR and others keep an endless stream of replay batches, which can start afresh."""
    variables = generator.gi_frame.f_locals if generator.gi_frame else {}
    if generator.__name__ == "cycle" and "loader" in variables:
        return cycle, (variables["loader"],)
    if generator.__name__ == "__iter__" and "self" in variables:
        return iter, (variables["self"],)
    return NotImplemented
