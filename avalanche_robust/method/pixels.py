"""The map between what a model is fed and the pixels in [0, 1] that eps is measured on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.threat import ROUNDING
from avalanche_robust.checks.faults import Unfit

Bounds = tuple[Any, Any]  # lowest and highest input: numbers, or one for each feature or channel
Shape = tuple[int, ...]
TELLING_ROWS = 4  # fewer may well lie in a narrow range


class PixelScale(nn.Module):
    """Turns pixels into inputs, `(pixels - mean) / std`, and back."""

    mean: Tensor
    std: Tensor
    shape: Shape | None = None  # in which `mean` and `std` broadcast against a sample
    dtype: torch.dtype | None = None  # of inputs in half precision; pixels have at least single
    is_claimed = False  # the user's word is all that says that the inputs are normalised

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, fixed: Tensor | None = None) -> None:
        """fixed: the features that have one value only, which no attack moves."""
        super().__init__()
        mean, std = (torch.as_tensor(value, dtype=torch.float32).cpu() for value in (mean, std))
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError(f"A normalisation needs a finite mean and std above 0: {mean}, {std}.")
        self.is_identity = bool((mean == 0).all() and (std == 1).all()) and fixed is None
        shape = torch.broadcast_shapes(mean.shape, std.shape)
        self.shape = tuple(shape) if len(shape) > 1 else None
        for name, values in {"mean": mean, "std": std, "fixed": fixed}.items():
            self.register_buffer(name, None if values is None else values.expand(shape).flatten())

    @classmethod
    def given(cls, normalization: Any, bounds: Bounds | None) -> PixelScale | None:
        """The scale that the user's options name, if they name one."""
        if normalization is not None and bounds is not None:
            raise ValueError("normalization and bounds both say what range inputs have; pass one.")
        if normalization is not None:
            if not (hasattr(normalization, "mean") and hasattr(normalization, "std")):
                raise TypeError(f"normalization is {normalization!r}; pass Normalize(mean, std).")
            scale = cls(normalization.mean, normalization.std)
            scale.is_claimed = True
            return scale
        if bounds is None:
            return None
        low, high = (torch.as_tensor(bound, dtype=torch.float64).cpu() for bound in bounds)
        if not ((low <= high).all() and (low < high).any()):
            raise ValueError(f"bounds are {bounds}; each low must lie below its high.")
        width = (high - low).masked_fill(fixed := low == high, 1)
        return cls(-low / width, 1 / width, fixed if fixed.any() else None)

    def fitted(self, inputs: Tensor, found: PixelScale) -> PixelScale:
        """A copy for inputs like these, whose dataset has the normalisation `found`."""
        if not inputs.is_floating_point():
            raise TypeError(
                f"Inputs are {inputs.dtype}, but attacks need floats. Add ToTensor() or "
                "ToDtype(torch.float32, scale=True) to the dataset's transforms."
            )
        options = [self._shaped(shape, inputs) for shape in self._shapes(inputs)]
        fitting = [scale for scale in options if scale._explains(inputs)]
        if len(fitting) > 1 and not (inputs.ndim == 4 and fitting[0] is options[0]):
            raise Unfit(
                f"The normalisation or bounds have {len(self.mean)} values, which fit several axes "
                f"of inputs of shape {tuple(inputs.shape[1:])}. Give them one of the shapes "
                f"{[scale.shape for scale in fitting]}."
            )
        scale = (fitting or options)[0]
        if scale.is_claimed and not found.is_identity:
            scale.is_claimed = False
            if found != self and found.fitted(inputs, PixelScale())._explains(inputs):
                raise Unfit(
                    f"normalization has {self}, but the dataset's own Normalize has {found} and "
                    "accounts for the inputs. Leave normalization out: it names what was done to "
                    "the data, and a Normalize inside the model needs no option."
                )
        return scale

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PixelScale) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return id(self)  # torch keeps modules in sets, and moves their buffers

    def __repr__(self) -> str:
        return f"mean {self.mean.tolist()} and std {self.std.tolist()}"

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = pixels
        if not self.is_identity:
            if (fixed := self._buffers.get("fixed")) is not None:
                pixels = pixels * ~self._spread(fixed, pixels)
            # A new tensor, since autograd cannot save a buffer that was made under inference_mode.
            gain = self.std.reciprocal()
            inputs = (pixels - self._spread(self.mean, pixels)) * self._spread(gain, pixels)
        return inputs.to(self.dtype or inputs.dtype)

    def undo(self, inputs: Tensor) -> Tensor:
        pixels = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        if self.is_identity:
            return pixels
        mean = self._spread(self.mean, inputs)
        pixels = pixels * self._spread(self.std, inputs) + mean
        slack = 2 * torch.finfo(inputs.dtype).eps * (1 + mean.abs())
        if self.dtype is not None:
            pixels = pixels.where((pixels - 0.5).abs() > 0.5 + slack, pixels.clamp(0, 1))
        if (fixed := self._buffers.get("fixed")) is not None:
            moved = self._spread(fixed, inputs) & (pixels.abs() > slack + ROUNDING)
            pixels = pixels.masked_fill(moved, torch.inf)
        return pixels

    def faults(self, low: float, high: float, rows: int) -> list[str]:
        """Of `rows` inputs that span `low` to `high` once this scale is undone."""
        if not low <= high:
            return ["The inputs hold NaN. Look at the dataset and its transforms."]
        if not -ROUNDING <= low <= high <= 1 + ROUNDING:
            cause = f"even after undoing {self}"
            if self.is_identity:
                cause = "and the dataset has no Normalize transform to undo"
            return [
                f"Inputs span [{low:.2f}, {high:.2f}] {cause}, but eps is measured on pixels in "
                "[0, 1]. Pass normalization=Normalize(mean, std), or bounds=(low, high) for data "
                "that are not images."
            ]
        if self.is_claimed and rows >= TELLING_ROWS:
            zero, one = float(self.mean.min()) - ROUNDING, float((self.mean + self.std).max())
            if zero <= low <= high <= one + ROUNDING and (zero > 0.05 or one < 0.95):
                return [
                    "The inputs lie in [0, 1] as they come, so they do not look normalised, and "
                    "normalization= would make eps mean something else. Leave it out if the model "
                    "normalises by itself. If they are normalised, pass their bounds= instead."
                ]
        return []

    def _explains(self, inputs: Tensor) -> bool:
        return bool(((self.undo(inputs) - 0.5).abs() <= 0.5 + ROUNDING).all())

    def _shaped(self, shape: Shape, inputs: Tensor) -> PixelScale:
        scale = copy.deepcopy(self).to(inputs.device)
        scale.shape, scale.dtype = shape, inputs.dtype if inputs.element_size() < 4 else None
        return scale

    def _shapes(self, x: Tensor) -> list[Shape]:
        """The ways in which the values may line up with a sample of `x`."""
        count, sample = len(self.mean), x.shape[1:]
        if count == 1 or (x.ndim == 2 and sample[0] % count == 0):
            return [(count,)]
        if self.shape and len(self.shape) <= x.ndim:
            sizes = zip(reversed(self.shape), reversed((1, *sample)), strict=False)
            if all(ours in (1, theirs) for ours, theirs in sizes):
                return [self.shape]
        axes = [axis for axis, size in enumerate(sample) if size == count]
        if not axes:
            raise Unfit(
                f"The normalisation has {count} channels, but inputs have shape {tuple(sample)}."
            )
        return [(count, *[1] * (len(sample) - axis - 1)) for axis in axes]

    def _spread(self, values: Tensor, x: Tensor) -> Tensor:
        if x.ndim == 2 and len(values) > 1:  # perhaps an image, flattened after Normalize
            return values[:, None].expand(-1, x.shape[1] // len(values)).flatten()
        return values.view(self.shape or self._shapes(x)[0])
