"""Standard AutoAttack, on the models and inputs that continual learning makes."""

import logging
import math
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import pyautoattack
import torch
import torch.nn.functional as F
from pyautoattack.autopgd_base import APGDAttack_targeted
from torch import Tensor

from avalanche_robust.attacks.examined import attacking, likeliest
from avalanche_robust.attacks.logits import (
    NAN_GRADIENT,
    check_count,
    check_logits,
    first_twins,
    input_gradient,
    predict,
)
from avalanche_robust.attacks.norms import L2, Ball, Linf, Norm, NormOrName
from avalanche_robust.attacks.threat import Classifier, exact, precise
from avalanche_robust.checks.modes import random_state_kept

NORM_NAMES: dict[Norm, str] = {Linf(): "Linf", L2(): "L2"}
STANDARD_TARGETS = 9
SQUARE_QUERIES = 5000
DLR_CLASSES = 4  # the targeted DLR loss reads the four largest logits
SQUARE_TILES = 5  # Square's L2 start lays this many tiles along an image's height

# pyautoattack's remarks go here, and show only where the user has set up logging.
logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class AutoAttack:
    """The standard ensemble of Croce and Hein (2020): APGD-CE, targeted APGD and FAB, Square.

    On images with ten or more distinct classes this is pyautoattack's own run for the same `seed`
    and `batch_size`. Otherwise:

    - The targeted attacks take every wrong class. Below four classes, where the DLR loss is
      undefined, targeted APGD climbs its numerator: the target's logit minus the label's.
    - Classes masked with -inf are left out, and classes that share one score (the unseen classes
      of a growing head) count as one.

    Inputs that Square cannot take, such as flat ones, are laid out on a square for it.
    Handed a low-precision copy, only FAB and Square search on it; both APGDs use `precise(model)`,
    and every verdict `exact(model)`. A sample that it cannot break comes back unchanged.

    Raises:
        FloatingPointError: if a logit or a gradient is NaN.
        Unfit: if the model is random, or its gradient is missing or false.
    """

    eps: float = 8 / 255
    norm: NormOrName = "linf"
    seed: int = 0
    batch_size: int = 250

    name: ClassVar[str] = "AutoAttack"

    def __post_init__(self) -> None:
        if Ball(self.eps, self.norm).norm not in NORM_NAMES:
            raise ValueError(f"norm is {self.norm!r}, but AutoAttack knows only 'linf' and 'l2'.")
        check_count("batch_size", self.batch_size)

    def __call__(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        return self._run(model, x, y, only=None, queries=SQUARE_QUERIES)

    def square(
        self, model: Classifier, x: Tensor, y: Tensor, queries: int = SQUARE_QUERIES
    ) -> Tensor:
        """Run only Square, the member of the ensemble that needs no gradient."""
        return self._run(model, x, y, only="square", queries=queries)

    def _run(
        self, model: Classifier, x: Tensor, y: Tensor, only: str | None, queries: int
    ) -> Tensor:
        # pyautoattack reseeds every generator, not only that of the device it runs on.
        every_gpu = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        examined = attacking(model, x, y, tailored=only == "square")
        with (
            examined as (model, x, y),
            random_state_kept(x.device),
            torch.random.fork_rng(every_gpu),
        ):
            y = likeliest(y)
            if len(x) == 0 or self.eps == 0:
                return x
            logits = predict(exact(model), x, self.batch_size)
            correct = logits.argmax(1) == y
            if not correct.any():
                return x
            canvas = _Canvas(
                x, Ball(self.eps, self.norm).norm, standard=only is None and x.ndim == 4
            )
            classes = _Classes(logits, y[correct])
            if classes.count < 2:
                return x

            def adapted(net: Classifier) -> Classifier:
                return lambda images: classes.merge(_guarded(net, canvas.inputs(images)))

            ensemble = self._ensemble(adapted(exact(model)), classes.count, x.device)
            ensemble.square.n_queries = queries
            if only is None:
                ensemble.apgd.model = ensemble.apgd_targeted.model = adapted(precise(model))
                # Four fifths of the passes, for the last few samples that break.
                ensemble.fab.predict = ensemble.square.predict = adapted(model)
            else:
                ensemble.attacks_to_run = [only]
            images, labels = canvas.images(x[correct]), classes.index[y[correct]]
            tracer = sys.gettrace()  # pyautoattack clears it, which stops debuggers and coverage
            try:
                found, predicted = ensemble.run_standard_evaluation(
                    images, labels, batch_size=self.batch_size
                )
            finally:
                sys.settrace(tracer)
            broken = predicted != labels
            x[correct.nonzero()[broken, 0]] = canvas.inputs(found)[broken]
            return x

    def _ensemble(self, model: Any, classes: int, device: torch.device) -> Any:
        norm = NORM_NAMES[Ball(self.eps, self.norm).norm]
        options: dict[str, Any] = {"eps": self.eps, "norm": norm, "seed": self.seed}
        ensemble = pyautoattack.AutoAttack(model, device=device, **options)
        if classes < DLR_CLASSES:
            ensemble.apgd_targeted = _MarginAPGD(model, device=device, **options)
        targets = min(STANDARD_TARGETS, classes - 1)
        ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = targets
        ensemble.logger = ensemble.apgd.logger = ensemble.apgd_targeted.logger = logger
        return ensemble


class _MarginAPGD(APGDAttack_targeted):
    def dlr_loss_targeted(self, logits: Tensor, y: Tensor) -> Tensor:
        rows = torch.arange(len(y), device=y.device)
        return logits[rows, self.y_target] - logits[rows, y]


class _Canvas:
    """Turns inputs of any shape into contiguous fp32 images that Square accepts, and back."""

    def __init__(self, x: Tensor, norm: Norm, standard: bool) -> None:
        self.shape, self.dtype = x.shape[1:], x.dtype
        self.features = self.shape.numel()
        side = math.ceil(math.sqrt(self.features))
        self.channels, self.height, self.width = self.shape if x.ndim == 4 else (1, side, side)
        # Square never moves the last row or column, so add spare ones unless that would
        # depart from the standard attack.
        height, width = (size + (not standard) for size in (self.height, self.width))
        if norm == L2() and not _tiles_fit(height, width):
            height = width = SQUARE_TILES * math.ceil(max(height, width) / SQUARE_TILES)
        self.border = (0, width - self.width, 0, height - self.height)

    def images(self, x: Tensor) -> Tensor:
        spare = self.channels * self.height * self.width - self.features
        flat = F.pad(x.flatten(1).float(), (0, spare))
        images = flat.reshape(-1, self.channels, self.height, self.width)
        return F.pad(images, self.border).contiguous()

    def inputs(self, images: Tensor) -> Tensor:
        flat = images[:, :, : self.height, : self.width].flatten(1)[:, : self.features]
        # FAB steps to NaN where the gradient is zero. That is no fault of the model's logits.
        return flat.reshape(-1, *self.shape).to(self.dtype).nan_to_num()


def _tiles_fit(height: int, width: int) -> bool:
    """Whether the tiles of Square's L2 start stay inside the image; it crashes otherwise."""
    tile, spare = divmod(height, SQUARE_TILES)
    return tile == 1 or (tile > 1 and min(height % tile, width % tile) >= spare // 2)


class _Classes:
    """The classes that can win, with twins merged into one."""

    def __init__(self, logits: Tensor, y: Tensor) -> None:
        self.unmasked = logits.isfinite().any(0)
        kept, index = first_twins(logits, y)[self.unmasked].unique(return_inverse=True)
        self.count = len(kept)
        self.index = torch.full_like(self.unmasked, -1, dtype=torch.long)
        self.index[self.unmasked] = index

    def merge(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.count < logits.shape[1]:
            # The maximum keeps the prediction right even where twins turn out to differ.
            index = self.index[self.unmasked].expand(len(logits), -1)
            merged = logits.new_full((len(logits), self.count), -torch.inf)
            logits = merged.scatter_reduce(1, index, logits[:, self.unmasked], "amax")
        if logits.min() == -torch.inf:  # a mask that differs from row to row
            lowest = logits.detach().nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
            logits = logits.maximum(lowest - lowest.abs() - 1)
        return logits if logits.requires_grad else _break_ties(logits)


def _break_ties(logits: Tensor) -> Tensor:
    """Lift a tied winner by one rounding step: Square takes a tie for success and gives up."""
    top, winner = logits.max(1, keepdim=True)
    tied = (logits == top).sum(1, keepdim=True) > 1
    return logits.scatter(1, winner, top.nextafter(torch.where(tied, torch.inf, top)))


def _guarded(model: Classifier, x: Tensor) -> Tensor:
    return _InputOnly.apply(x, model) if x.requires_grad else check_logits(model(x))


class _InputOnly(torch.autograd.Function):
    """A model whose backward pass stops at its input: FAB's would fill every `.grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, model: Classifier) -> Tensor:
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.logits = model(ctx.x)
        return check_logits(ctx.logits.detach())

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        gradient = input_gradient(ctx.logits, ctx.x, weights)
        if not gradient.isfinite().all():
            raise FloatingPointError(NAN_GRADIENT)
        return gradient, None
