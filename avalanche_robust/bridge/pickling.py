"""Pickling a whole strategy between experiences, without its data."""

import io
import pickle
import sys
from types import GeneratorType, ModuleType
from typing import Any

import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.utils import cycle
from torch.utils.data import DataLoader, Dataset

from avalanche_robust.bridge import bytecode
from avalanche_robust.pickler import Pickler

THIS_PYTHON = f"{sys.implementation.cache_tag}\n".encode()  # precedes the pickle; 0.3.0 has none
# What holds its tensors on the CPU, wherever a strategy trains.
ON_THE_HOST = (
    *(AvalancheDataset, Dataset, DataLoader, ExemplarsBuffer, EvaluationPlugin),
    *(CLExperience, CLScenario, CLStream, ModuleType, type),
)


def dumps(strategy: Any, left_out: list[Any]) -> bytes:
    """`left_out` are large objects that `loads` will be handed again."""
    places = {id(value): place for place, value in enumerate(left_out)}

    class WithoutData(Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, GeneratorType):
                return _restarted(value)
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # a kept activation
                return value.detach().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            return super().reducer_override(value)

    file = io.BytesIO()
    file.write(THIS_PYTHON)
    WithoutData(file).dump(strategy)
    return file.getvalue()


def loads(pickled: bytes, left_out: list[Any], device: torch.device) -> Any:
    """The strategy, on `device`, wherever it was."""

    def moved(*name: Any) -> torch.device:
        return torch.device("cpu") if torch.device(*name).type == "cpu" else device

    def storage(content: bytes) -> Any:
        def place(loaded: Any, location: str) -> Any:
            return loaded if moved(location).type == "cpu" else loaded.to(device=device)

        return torch.load(io.BytesIO(content), place, weights_only=False)

    stand_ins: dict = {("torch", "device"): moved, ("torch.storage", "_load_from_bytes"): storage}
    if not pickled.startswith(THIS_PYTHON):
        stand_ins |= bytecode.STAND_INS

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return left_out[place]

        def find_class(self, module: str, name: str) -> Any:
            return stand_ins.get((module, name)) or super().find_class(module, name)

    strategy = Unpickler(io.BytesIO(pickled[pickled.find(pickle.PROTO) :])).load()
    if strategy.device != device:  # it was on the CPU, where nothing tells its tensors apart
        _move(strategy, device, set())
        strategy.device = device
    return strategy


def _move(value: Any, device: torch.device, seen: set[int]) -> None:
    if id(value) in seen or isinstance(value, ON_THE_HOST):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        gradient, value.grad = value.grad, None
        if value.ndim or value.requires_grad:  # optimizers count their steps on the CPU
            value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _move(member, device, seen)
    elif hasattr(value, "__dict__"):
        _move(vars(value), device, seen)
        if isinstance(vars(value).get("device"), torch.device):
            value.device = device


def _restarted(generator: Any) -> Any:
    """AGEM, MIR and others keep an endless stream of replay batches, which can start afresh."""
    variables = generator.gi_frame.f_locals if generator.gi_frame else {}
    if generator.__name__ == "cycle" and "loader" in variables:
        return cycle, (variables["loader"],)
    if generator.__name__ == "__iter__" and "self" in variables:
        return iter, (variables["self"],)
    return NotImplemented
