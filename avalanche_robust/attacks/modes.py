"""Attack a model as it predicts, and hand it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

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
        model.eval()
        yield
    finally:
        for module, training in modes:
            vars(module)["training"] = training  # Module.__setattr__ is slow
