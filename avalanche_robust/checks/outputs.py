"""Finding the logits in whatever a model returns."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from avalanche_robust.checks.containers import Path, mapped, members, tensors_in
from avalanche_robust.checks.cudnn import RECURRENT, RecurrentBackward
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.gradients import Mending

Model = Callable[[Tensor], Any]
Link = Literal["softmax", "log_softmax", "sigmoid"]

LOGIT_NAMES = ("logits", "logit", "scores", "out", "output", "pred", "probs", "probabilities")
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
SIGMOIDS = (F.sigmoid, torch.sigmoid, Tensor.sigmoid, torch.special.expit)


@dataclass(frozen=True)
class Reading:
    """How to run one model, and to get a row of logits for each input."""

    path: Path = ()
    link: Link | None = None  # what the model applies to its logits
    tapped: bool = False  # they are taken from before the link, which loses them as it saturates
    binary: bool = False  # one logit, that of class 1 against class 0
    in_place: bool = False  # the model overwrites its input
    recurrent: bool = False  # it has an LSTM or the like
    mended: bool = False  # its gradient is right only through `Mending`
    rough: bool = False  # its output jumps, so the gradient may mislead

    def logits(self, model: Model, x: Tensor) -> Tensor:
        """For a model in eval mode."""
        if len(x) == 1:  # squeeze() would take the batch's axis too
            return self.logits(model, torch.cat([x, x]))[:1]
        return self.run(model, x)[1]

    def run(self, model: Model, x: Tensor) -> tuple[Any, Tensor]:
        """The model's own output, and the logits."""
        with ExitStack() as modes:
            if self.mended and x.requires_grad and torch.is_grad_enabled():
                modes.enter_context(Mending())
            if self.recurrent and x.is_cuda and x.requires_grad:
                modes.enter_context(RecurrentBackward())
            tap = modes.enter_context(_Tap()) if self.tapped else None
            output = model(x.clone() if self.in_place else x)
        scores = _widened(tap.input if tap else self._scores(output)).to(x.device)
        if scores.ndim != 2:
            scores = scores.reshape(len(x), -1)
        if self.link == "softmax" and not tap:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        elif self.link == "sigmoid" and not tap:
            scores = scores.logit(torch.finfo(scores.dtype).eps)
        return output, F.pad(scores, (1, 0)) if self.binary else scores

    def written(self, output: Any, logits: Tensor) -> Any:
        """What the model would have returned, had these been its logits."""
        scores = logits[:, 1:] - logits[:, :1] if self.binary else logits
        if self.link is not None:
            scores = scores.sigmoid() if self.link == "sigmoid" else getattr(scores, self.link)(1)
        own = self._scores(output)
        return mapped(output, lambda t: scores.reshape(t.shape).to(t.dtype) if t is own else t)

    def ranks(self, output: Any, rows: int) -> Tensor:
        """Scores that order the classes as this output does. A plugin may have unpacked it."""
        scores = (output if isinstance(output, Tensor) else self._scores(output)).reshape(rows, -1)
        if scores.shape[1] > 1:
            return scores
        return F.pad(scores, (1, 0), value=0.5 if self.link == "sigmoid" else 0)

    def _scores(self, output: Any) -> Tensor:
        for key in self.path:
            output = members(output)[key]
        return output


def read(model: Model, x: Tensor, y: Tensor, embeds: bool = False) -> Reading:
    """How to read `model`, going by two or more rows and their classes.

    embeds: its output is no scores yet, but goes to a head outside it.
    """
    probe = x.detach().clone()
    with torch.no_grad(), _Tap() as tap:
        output = model(probe)
    reading = Reading(
        _logits_path(model, output, x, y),
        in_place=not torch.equal(probe, x),
        recurrent=tap.saw_recurrence,
    )
    if embeds:
        return reading
    scores = reading._scores(output).reshape(len(x), -1)
    tolerance = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    scores = _widened(scores)

    def equals(first: Tensor, second: Tensor) -> bool:
        same_size = first.numel() == second.numel()
        return same_size and bool((first.flatten() - second.flatten()).abs().max() <= tolerance)

    ones, binary = torch.ones_like(scores[:, 0]), scores.shape[1] == 1
    if binary and y.max() > 1:
        raise Unfit(
            f"The model returns one score for each input, but there is a class {int(y.max())}. "
            "With more than two classes, it needs a column for each class."
        )
    reading = replace(reading, binary=binary)
    if tap.link and equals(scores, tap.result):
        return replace(reading, link=tap.link, tapped=True)
    if binary and 0 <= scores.min() <= scores.max() <= 1:  # perhaps a sigmoid written by hand
        with torch.no_grad():
            wild = reading.run(model, 100 * torch.randn_like(x))[1][:, 1]
        if 0 <= wild.min() <= wild.max() <= 1 and (tap.saw_exp or (wild - 0.5).abs().max() > 0.49):
            return replace(reading, link="sigmoid")
    if not binary and scores.min() >= 0 and equals(scores.sum(1), ones):
        return replace(reading, link="softmax")
    if not binary and equals(scores.exp().sum(1), ones):
        tapped = tap.link == "softmax" and equals(scores.exp(), tap.result)
        return replace(reading, link="log_softmax", tapped=tapped)
    return reading


def _logits_path(model: Model, output: Any, x: Tensor, y: Tensor) -> Path:
    found = {
        path: tensor.reshape(len(x), -1).to(x.device)
        for path, tensor in tensors_in(output)
        if tensor.is_floating_point() and tensor.shape[:1] == x.shape[:1]
        if sum(size > 1 for size in tensor.shape[1:]) <= 1
    }
    if not found:
        shapes = [tuple(tensor.shape) for _, tensor in tensors_in(output)]
        raise Unfit(
            f"For {len(x)} inputs the model returned {type(output).__name__} with tensors of shape "
            f"{shapes}. It must return floating-point logits: a row for each input, with a column "
            "for each class, or one logit for two classes."
            + " Any further rows that were not attacked must join before the attack."
            * any(shape[:1] > x.shape[:1] for shape in shapes)
        )
    for name in LOGIT_NAMES:
        if (name,) in found:
            return (name,)
    widths = {path: scores.shape[1] for path, scores in found.items()}
    paths = [path for path in found if max(widths[path], 2) > y.max()] or list(found)
    if len(paths) > 1:
        paths = _clearly_most_accurate({path: found[path] for path in paths}, y)
    if len(paths) > 1:
        paths = _without_features(model, x, paths)
    if widths[paths[0]] > min(widths[path] for path in paths):
        raise Unfit(
            f"The model returns several tensors that could be its logits, of widths "
            f"{[widths[path] for path in paths]}. Return the logits alone, or in a dict under "
            "the key 'logits'."
        )
    return paths[0]


def _clearly_most_accurate(candidates: dict[Path, Tensor], y: Tensor) -> list[Path]:
    hits = {
        path: int(((s[:, 0] > 0 if s.shape[1] == 1 else s.argmax(1)) == y).sum())
        for path, s in candidates.items()
    }
    commonest = int(y.unique(return_counts=True)[1].max())  # any constant output may get these
    best = max(hits.values())
    is_telling = best >= commonest + max(2, len(y) // 4)
    return [path for path in hits if not is_telling or hits[path] > (best + commonest) / 2]


def _without_features(model: Model, x: Tensor, paths: list[Path]) -> list[Path]:
    """Leave out each output that another is computed from."""
    with torch.enable_grad(), RecurrentBackward():
        outputs = dict(tensors_in(model(x.detach().requires_grad_().clone())))

    def feeds(first: Tensor, second: Tensor) -> bool:
        if first is second or not (first.requires_grad and second.requires_grad):
            return False
        options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
        return torch.autograd.grad(second, first, torch.ones_like(second), **options)[0] is not None

    return [p for p in paths if not any(feeds(outputs[p], outputs[other]) for other in paths)]


def _widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


class _Tap(TorchFunctionMode):
    """Notes the last softmax or sigmoid of a pass."""

    link: Link | None = None
    saw_exp = saw_recurrence = False
    input: Tensor
    result: Tensor

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_exp |= func in (torch.exp, Tensor.exp)
        self.saw_recurrence |= func in RECURRENT
        if args and (func in SOFTMAXES or func in SIGMOIDS):
            self.link = "softmax" if func in SOFTMAXES else "sigmoid"
            self.input, self.result = args[0], result
        return result
