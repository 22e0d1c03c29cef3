"""Whether a model predicts: the same output for the same input, and no statistic changed."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

REPEATS = 16  # a model that draws numbers may use them only now and then

RANDOM = (
    "The model is random when it should predict: one input gave different outputs. No attack here "
    "is valid for that, and noise would pass for robustness. Turn off its noise or dropout in eval "
    "mode (F.dropout needs training=self.training). Behind a function, call eval() on it yourself."
)


def is_random(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    before = _generators(x.device)
    first = model(x).nan_to_num(0, 0, 0)
    draws = _generators(x.device) != before
    # A GPU's sums may differ in their order from one pass to the next.
    tolerance = 0 if x.is_cpu else 1e-2 * first.clamp(min=-100).std()
    repeats = range(REPEATS if draws else 1)
    return any((model(x).nan_to_num(0, 0, 0) - first).abs().max() > tolerance for _ in repeats)


@contextmanager
def statistics_watched(faults: list[str]) -> Iterator[None]:
    """Undo what any module in train mode does to its buffers in the block, and report that."""
    kept: dict[Tensor, tuple[str, Tensor]] = {}
    thread = threading.get_ident()

    def note(module: nn.Module, inputs: tuple) -> None:
        if module.training and threading.get_ident() == thread:
            for buffer in module.buffers(recurse=isinstance(module, torch.jit.ScriptModule)):
                if buffer not in kept:
                    kept[buffer] = type(module).__name__, buffer.clone()

    hook = register_module_forward_pre_hook(note)
    try:
        yield
    finally:
        hook.remove()
        changed = {b: kind for b, (kind, old) in kept.items() if not b.allclose(old, 0, 0, True)}
        for buffer in changed:
            buffer.data.copy_(kept[buffer][1])
        if changed:
            faults.append(
                f"A {' and a '.join(sorted(set(changed.values())))} is in train mode when the "
                "model should predict, so attacks would change its statistics. Pass the module "
                "itself and not a function around it, or call eval() on it first."
            )


def _generators(device: torch.device) -> tuple:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [s.tolist() for s in states], random.getstate(), pickle.dumps(np.random.get_state())
