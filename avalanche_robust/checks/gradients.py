"""Whether a model's input gradient tells the truth, by finite differences.

A true gradient adds up to the output's change along any path, whatever kinks lie on it. Most
models show that at once. The others are asked why not: a missing gradient leaves an error that
grows with the path, where that of low precision cancels; and a jump stays as its stretch is halved.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Classifier = Callable[[Tensor], Tensor]

RADIUS = 8 / 255  # far above the spacing of half-precision inputs
TINY_STEPS = (1e-3, 1e-4, 1e-5)  # too short for kinks, and too long for rounding: one of them is
STRETCHES, HALVINGS, CLIMBING_STEPS = 24, 12, 4
TOLERANCE = 0.04  # of the output's change
# The whole path's error over one stretch's is STRETCHES if they all agree, and its root by chance.
SYSTEMATIC = 11
# With this many values in a sample, a climb gains at least so many times what chance does.
FEWEST_VALUES, USUAL_LEAD = 32, 3
DETACHING = (torch.detach, Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
ROUNDING = [getattr(o, n) for o in (torch, Tensor) for n in ("round", "floor", "ceil", "trunc")]

NO_GRADIENT = (
    "The model's output has no gradient with respect to its input, so it cannot be attacked. "
    "Look for torch.no_grad(), detach(), NumPy, a threshold or a cast to integers in its forward "
    "pass (Avalanche's NCMClassifier has a no_grad)."
)


@dataclass(frozen=True)
class Findings:
    fault: str | None = None
    rough: bool = False  # the gradient is true where it is taken, but may mislead


def examine_gradient(model: Classifier, x: Tensor) -> Findings:
    """For a model in eval mode. Draws from the global generator."""
    probe = _Probe(model, x)
    measured, predicted = probe.along(RADIUS, stretches=2)
    if not (measured.isfinite().all() and predicted.isfinite().all()):
        return Findings()  # NaN has an error of its own
    if not _error(measured.sum(0), predicted.sum(0)) > TOLERANCE:
        return Findings()
    if measured.abs().max() <= probe.rounding:
        return Findings()  # it is constant here, as a nearest-mean head is before it has means
    if not probe.has_gradient:
        return Findings(NO_GRADIENT)
    if not predicted.any():
        return _false("is zero, yet its output changes: look for rounding or a threshold")

    if cause := _systematic_error(*probe.along(RADIUS, STRETCHES)):
        return _false(cause)
    # In low precision, every output jumps.
    jumps = any(probe.agrees_within(step) for step in TINY_STEPS) and probe.jumps()
    if x[0].numel() < FEWEST_VALUES:
        return Findings(rough=jumps)
    lead = probe.climb() / measured.sum(0).abs().mean()
    if not lead > 1:
        return _false("leads uphill no better than chance: its output jumps or ripples")
    return Findings(rough=jumps or bool(lead < USUAL_LEAD))


def _false(cause: str) -> Findings:
    advice = "An attack that follows it would fail, and pass for robustness."
    return Findings(f"The model's input gradient {cause}. {advice}")


def _error(measured: Tensor, predicted: Tensor) -> float:
    return float((measured - predicted).norm() / measured.norm().clamp(min=1e-30))


def _systematic_error(measured: Tensor, predicted: Tensor) -> str | None:
    left_over, error = measured - predicted, _error(measured.sum(0), predicted.sum(0))
    growth = (left_over.sum(0).square().mean() / left_over.square().mean()).sqrt()
    alignment = torch.cosine_similarity(measured.sum(0), predicted.sum(0), dim=0)
    if error <= TOLERANCE or growth <= SYSTEMATIC or alignment > 0.998:  # attacks ignore its length
        return None
    if alignment < -0.5:
        return "points the wrong way: look for a gradient reversal layer"
    return (
        f"is {min(error, 1):.0%} off its finite differences: look for a branch that goes through "
        "NumPy, no_grad or a backward() of your own"
    )


class _Probe:
    """One random sum of the logits, along one random line through each row."""

    def __init__(self, model: Classifier, x: Tensor) -> None:
        self.model, self.has_gradient = model, True
        self.x = x.clamp(RADIUS, 1 - RADIUS)
        # Uneven, or rounded pixels would all cross their thresholds at once.
        self.direction = torch.randn_like(x).sign() * torch.empty_like(x).uniform_(0.5, 1)
        logits = model(self.x)
        self.weights = torch.randn_like(logits) * logits.isfinite()
        size = (self.weights * logits).nan_to_num(0).abs().sum(-1).max()
        self.rounding = 4 * min(torch.finfo(logits.dtype).eps, 2**-23) * size

    def along(self, radius: float, stretches: int) -> tuple[Tensor, Tensor]:
        """The change over each stretch: as measured, and by the trapezoid rule."""
        points = torch.stack(
            [self._at(radius * (2 * i / stretches - 1)) for i in range(stretches + 1)]
        )
        values, slopes = map(torch.stack, zip(*map(self._slope, points), strict=True))
        moves = points.to(values.dtype).diff(dim=0)
        predicted = ((slopes[:-1] + slopes[1:]) / 2 * moves).flatten(2).sum(2)
        return self._change(values[:-1], values[1:]), predicted

    def agrees_within(self, step: float) -> bool:
        measured, predicted = self.along(step, stretches=1)
        return bool((measured - predicted).abs().median() < TOLERANCE * measured.abs().median())

    def jumps(self) -> bool:
        """Whether the output's change stays as we close in on where it is steepest."""
        low, high = (self.x.new_full(self.x.shape[:1], end) for end in (-RADIUS, RADIUS))
        before, after = self.model(self._at(low)), self.model(self._at(high))
        whole = self._change(before, after).abs()
        for _ in range(HALVINGS):
            middle = self.model(self._at(half := (low + high) / 2))
            is_left = self._change(before, middle).abs() > self._change(middle, after).abs()
            low, before = low.where(is_left, half), before.where(is_left[:, None], middle)
            high, after = half.where(is_left, high), middle.where(is_left[:, None], after)
        return int((self._change(before, after).abs() > 2 * TOLERANCE * whole.mean()).sum()) > 1

    def climb(self) -> Tensor:
        """How far a few signed steps up the gradient raise the sum, on average."""
        point = self._at(-RADIUS)
        start = self.model(point)
        for _ in range(CLIMBING_STEPS):
            point = point + RADIUS / 2 * self._slope(point)[1].sign()
            point = point.clamp(self.x - RADIUS, self.x + RADIUS)
        return self._change(start, self.model(point)).mean()

    def _at(self, distance: Tensor | float) -> Tensor:
        if isinstance(distance, Tensor):
            distance = distance.view(-1, *[1] * (self.x.ndim - 1))
        return self.x + distance * self.direction

    def _change(self, before: Tensor, after: Tensor) -> Tensor:
        return (self.weights * (after - before).where(self.weights != 0, 0)).sum(-1)

    def _slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits, gradient = self.model(x := x.detach().requires_grad_()), None
        if logits.requires_grad:
            (gradient,) = torch.autograd.grad(logits, x, self.weights, allow_unused=True)
        self.has_gradient = gradient is not None
        return logits.detach(), torch.zeros_like(x) if gradient is None else gradient


class Mending(TorchFunctionMode):
    """Lets the gradient through `no_grad`, `detach` and rounding. No value changes."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch._C._set_grad_enabled:
            return None
        if func in DETACHING:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func in ROUNDING and result.requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result
