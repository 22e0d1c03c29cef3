"""Random crops and flips for a whole batch at once, on whatever device it lies."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class CropAndFlip:
    """Each image gets its own shift of up to `padding` pixels, and its own coin for a flip."""

    padding: int = 0
    flip_probability: float = 0.0

    def __call__(self, x: Tensor, fill: Tensor) -> Tensor:
        """`fill` is the border's value, and broadcasts against `x`."""
        if self == CropAndFlip():
            return x
        count, channels, height, width = x.shape
        pad, device = self.padding, x.device
        padded = fill.expand(count, channels, height + 2 * pad, width + 2 * pad).contiguous()
        padded[:, :, pad : pad + height, pad : pad + width] = x
        # Every possible crop is a view, so one indexing operation cuts all the images.
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * pad + 1, (2, count), device=device)
        crops = windows[torch.arange(count, device=device), :, top, left]
        flipped = torch.rand(count, 1, 1, 1, device=device) < self.flip_probability
        return torch.where(flipped, crops.flip(3), crops)
