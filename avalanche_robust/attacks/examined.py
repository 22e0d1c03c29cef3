"""What an attack does first with the model and the batch that it is handed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.threat import Classifier, check_pixels, exact, precise
from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.checks.examination import examine
from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.checks.outputs import Reading

_gradients_checked: WeakKeyDictionary[Any, Reading] = WeakKeyDictionary()


class Examined:
    """Any model as a `Classifier`. Having a `reading` tells an attack that it is one already."""

    def __init__(self, model: Any, reading: Reading) -> None:
        self.model, self.reading = model, reading
        if exact(model) is not model:
            self.exact, self.precise = (Examined(f(model), reading) for f in (exact, precise))

    def __call__(self, x: Tensor) -> Tensor:
        return self.reading.logits(self.model, x)


@contextmanager
def attacking(
    model: Any, x: Any, y: Any, *, in_a_loop: bool = False, tailored: bool = False
) -> Iterator[tuple[Classifier, Tensor, Tensor]]:
    """The model, examined and in eval mode, and copies of the batch as tensors.

    Gradients are off but available, even inside `torch.inference_mode`.

    in_a_loop: the attack may be called in each step of training, so the gradient is checked once.
    tailored: the attack is made for the model's randomness or false gradient.
    """
    with torch.inference_mode(False), torch.no_grad(), eval_mode(model), eval_mode(exact(model)):
        x = as_inputs(x, model).detach().clone()
        y = as_labels(y, len(x)).to(x.device, copy=True)
        check_pixels(x)
        if len(x) and not isinstance(getattr(model, "reading", None), Reading):
            model = Examined(model, _reading(exact(model), x, y, in_a_loop, tailored))
        with true_fp32(x.device, wanted=not in_a_loop):
            yield model, x, y


def as_inputs(x: Any, model: Any) -> Tensor:
    """NumPy's floats are double by habit, so they take the model's precision and device."""
    if isinstance(x, Tensor):
        return x
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    like = next((w for w in weights if w.is_floating_point()), torch.empty(0))
    x = torch.as_tensor(x.copy(), device=like.device)
    return x.to(like.dtype) if x.is_floating_point() else x


def as_labels(y: Any, rows: int) -> Tensor:
    """A class index for each row, or a row of class weights."""
    y = torch.as_tensor(y)
    if y.ndim not in (1, 2) or len(y) != rows:
        raise ValueError(
            f"Labels have shape {tuple(y.shape)}, but there are {rows} inputs. "
            "Give a class index or a row of class weights for each."
        )
    if y.ndim == 2 and y.shape[1] > 1:
        return y if y.is_floating_point() else y.float()
    return (y.round() if y.is_floating_point() else y).flatten().long()


def likeliest(y: Tensor) -> Tensor:
    """A soft label stands for its likeliest class."""
    return y.argmax(1) if y.ndim == 2 else y


def _reading(model: Any, x: Tensor, y: Tensor, in_a_loop: bool, tailored: bool) -> Reading:
    known = None
    with suppress(TypeError):  # not every callable can be a weak key
        known = _gradients_checked.get(model) if in_a_loop else None
    gradient = not tailored and known is None
    reading = examine(model, x, likeliest(y), steady=not tailored, gradient=gradient)
    if known is not None:
        return replace(reading, mended=known.mended, rough=known.rough)
    with suppress(TypeError):
        if gradient:
            _gradients_checked[model] = reading
    return reading
