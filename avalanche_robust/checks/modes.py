"""Run a model as it predicts, and hand it and the random generators back as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn


@contextmanager
def eval_mode(model: object) -> Iterator[None]:
    """Put a module in eval mode, then give each submodule its own mode back.

    Some strategies train with frozen parts, which a final `model.train()` would thaw.
    Anything that is not a module is left alone.
    """
    if not isinstance(model, nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        with suppress(NotImplementedError):  # an exported program has one mode only
            model.eval()
        yield
    finally:
        for module, training in modes:
            if "training" in vars(module):
                vars(module)["training"] = training  # Module.__setattr__ is slow
            else:  # TorchScript keeps it elsewhere
                module.training = training


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Within the block, BatchNorm and its like update copies of their statistics."""
    kept = [(m._buffers, k, v) for m in model.modules() for k, v in m._buffers.items()]
    try:
        for buffers, name, value in kept:
            buffers[name] = None if value is None else value.clone()
        yield
    finally:
        for buffers, name, value in kept:
            buffers[name] = value


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Afterwards, every global generator goes on as if it had not been used."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind, devices = ("cuda", []) if device.type == "cpu" else (device.type, [device])
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Within the block, the global generators start from `seed`."""
    with random_state_kept(device):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
