"""Copies of a model that cost microseconds, because they share its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def unwrapped(module: nn.Module) -> nn.Module:
    """The module behind `torch.compile` or `DataParallel`, which run only the original."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module whose children, tensors and attributes can be replaced without touching `module`."""
    twin = object.__new__(type(module))
    state = vars(module)
    vars(twin).update(
        state,
        _modules=state["_modules"].copy(),
        _parameters=state["_parameters"].copy(),
        _buffers=state["_buffers"].copy(),
        _compiled_call_impl=None,
    )
    return twin


def twin(
    model: nn.Module, edit: Callable[[str, nn.Module], nn.Module], name: str = ""
) -> nn.Module:
    """Shallow-copy every module of `model`, children first, passing each copy through `edit`."""
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        return model
    copied = shallow_copy(model)
    if type(model) not in (nn.BatchNorm1d, nn.BatchNorm2d):
        # A forward pass may write to buffers even in eval mode, as PackNet does to its masks.
        copied._buffers.update({k: v.clone() for k, v in model._buffers.items() if v is not None})
    for key, child in model._modules.items():
        if child is not None:
            copied._modules[key] = twin(child, edit, f"{name}.{key}")
    return edit(name, copied)


def probe_of(model: nn.Module) -> Any:
    """A twin for trial passes, whose forward may also fill a list or dict that a module keeps."""

    def with_own_containers(name: str, module: nn.Module) -> nn.Module:
        state = vars(module)
        state.update({key: copy.copy(v) for key, v in state.items() if type(v) in (dict, list)})
        return module

    return twin(model, with_own_containers)


@torch.no_grad()
def independent_copy(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode, also of a model that keeps activations of its last pass."""
    activations = {
        id(value): value.detach()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, activations).eval().requires_grad_(False)


def runs_as_written() -> bool:
    """Whether an operator may be swapped for an equal one, just now."""
    if torch.compiler.is_compiling():
        return False
    # Gradient checkpointing repeats a block later, and expects the same operations.
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None
