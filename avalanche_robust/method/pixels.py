"""The map between what a model is fed and the pixels in [0, 1] that eps is measured on."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.threat import ROUNDING

Bounds = tuple[Any, Any]  # lowest and highest input: numbers, or one for each feature or channel


class PixelScale(nn.Module):
    """Turns pixels into inputs, `(pixels - mean) / std`, and back."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any = 0.0, std: Any = 1.0) -> None:
        super().__init__()
        mean, std = (torch.as_tensor(value, dtype=torch.float32).cpu() for value in (mean, std))
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError(f"A normalisation needs a finite mean and std above 0: {mean}, {std}.")
        self.is_identity = bool((mean == 0).all() and (std == 1).all())
        self.register_buffer("mean", mean.flatten())
        self.register_buffer("std", std.flatten())

    @classmethod
    def given(cls, normalization: Any, bounds: Bounds | None) -> "PixelScale | None":
        """The scale that the user's options name, if they name one."""
        if normalization is not None and bounds is not None:
            raise ValueError("normalization and bounds both say what range inputs have; pass one.")
        if normalization is not None:
            if not (hasattr(normalization, "mean") and hasattr(normalization, "std")):
                raise TypeError(f"normalization is {normalization!r}; pass Normalize(mean, std).")
            return cls(normalization.mean, normalization.std)
        if bounds is None:
            return None
        low, high = (torch.as_tensor(bound, dtype=torch.float64) for bound in bounds)
        if not (low < high).all():
            raise ValueError(f"bounds are {bounds}; each low must lie below its high.")
        return cls(-low / (high - low), 1 / (high - low))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PixelScale) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return id(self)  # torch keeps modules in sets, and moves their buffers

    def __repr__(self) -> str:
        return f"mean {self.mean.tolist()} and std {self.std.tolist()}"

    def forward(self, pixels: Tensor) -> Tensor:
        if self.is_identity:
            return pixels
        # A new tensor, since autograd cannot save a buffer that was made under inference_mode.
        gain = self.std.reciprocal()
        return (pixels - _per_channel(self.mean, pixels)) * _per_channel(gain, pixels)

    def undo(self, inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point():
            raise TypeError(
                f"Inputs are {inputs.dtype}, but attacks need floats. Add ToTensor() or "
                "ToDtype(torch.float32, scale=True) to the dataset's transforms."
            )
        if self.is_identity:
            return inputs
        return inputs * _per_channel(self.std, inputs) + _per_channel(self.mean, inputs)

    def check(self, low: float, high: float) -> None:
        """Refuse inputs that, with this scale undone, span `low` to `high` and so are no pixels."""
        if -ROUNDING <= low <= high <= 1 + ROUNDING:
            return
        if not low <= high:
            raise ValueError("The inputs hold NaN. Look at the dataset and its transforms.")
        cause = (
            "and the dataset has no Normalize transform to undo"
            if self.is_identity
            else f"even after undoing {self}"
        )
        raise ValueError(
            f"Inputs span [{low:.2f}, {high:.2f}] {cause}, but eps is measured on pixels in "
            "[0, 1]. Pass normalization=Normalize(mean, std), or bounds=(low, high) for data "
            "that are not images."
        )


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    if len(values) in (1, x.shape[1]):
        return values.view(-1, *[1] * (x.ndim - 2))
    if x.ndim == 2 and x.shape[1] % len(values) == 0:  # an image, flattened after Normalize
        return values.repeat_interleave(x.shape[1] // len(values))
    raise ValueError(
        f"The normalisation has {len(values)} channels, but inputs have shape {tuple(x.shape[1:])}."
    )
