"""Copies of a model that cost microseconds, because they share its weights."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn


def uncompiled(module: nn.Module) -> nn.Module:
    """The module behind `torch.compile`, whose graph knows only the original's weights."""
    return getattr(module, "_orig_mod", module) if "_orig_mod" in module._modules else module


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
    model = uncompiled(model)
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
