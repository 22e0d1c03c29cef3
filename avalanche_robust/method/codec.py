"""Images as WebP, packed end to end."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from avalanche_robust.checks.faults import Unfit

INDEX_BYTES = 4  # where each image ends; they count against the budget too


@dataclass(frozen=True)
class Codec:
    """Codes images of one size, and gives them back in the type that they came in."""

    quality: int
    kind: Any  # Image, np.ndarray, or a tensor's dtype
    shape: tuple[int, ...]  # as the image has it

    @classmethod
    def of(cls, image: Any, quality: int) -> Codec:
        kind = image.dtype if isinstance(image, torch.Tensor) else type(image)
        kind = Image.Image if isinstance(image, Image.Image) else kind
        return cls(quality, kind, np.asarray(image).shape)

    def encode(self, image: Any) -> bytes:
        pixels = self._pixels(image)
        Image.fromarray(pixels).save(file := io.BytesIO(), "WEBP", quality=self.quality, method=6)
        # A tiny or noisy image is smaller as it is.
        return file.getvalue() if file.tell() < pixels.size else pixels.tobytes()

    def decode(self, code: bytes) -> Any:
        is_tensor = isinstance(self.kind, torch.dtype)
        shape = (*self.shape[1:], self.shape[0]) if is_tensor and self.shape[2:] else self.shape
        if len(code) == np.prod(shape):
            pixels = np.frombuffer(code, np.uint8).reshape(shape).copy()
        else:
            mode = "RGB" if shape[2:] == (3,) else "L"
            pixels = np.array(Image.open(io.BytesIO(code)).convert(mode)).reshape(shape)
        if not is_tensor:
            return Image.fromarray(pixels) if self.kind is Image.Image else pixels
        image = torch.from_numpy(pixels.transpose(2, 0, 1).copy() if shape[2:] else pixels)
        return image if self.kind == torch.uint8 else image.to(self.kind) / 255

    def _pixels(self, image: Any) -> np.ndarray:
        if isinstance(image, torch.Tensor):
            if image.is_floating_point() and 0 <= image.min() <= image.max() <= 1:
                image = (image * 255).round().byte()
            image = image.movedim(0, -1) if image.ndim == 3 else image
        pixels = np.asarray(image)
        is_picture = pixels.ndim == 2 or pixels.shape[2:] in [(1,), (3,)]
        if pixels.dtype != np.uint8 or not is_picture or getattr(image, "mode", "") == "P":
            raise Unfit(
                f"A compressed memory holds grey or RGB images, as uint8 or as floats in [0, 1]. "
                f"Before its transforms, this dataset has {pixels.dtype} of shape {self.shape}."
            )
        return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


@dataclass(frozen=True)
class Packed:
    """Coded images in one block of bytes."""

    content: bytes
    ends: np.ndarray

    @classmethod
    def of(cls, codes: Iterable[bytes], budget: int) -> Packed:
        """As many of the first as fit in `budget` bytes."""
        taken: list[bytes] = []
        for code in codes:
            if (budget := budget - len(code) - INDEX_BYTES) < 0:
                break
            taken.append(code)
        return cls(b"".join(taken), np.cumsum([len(code) for code in taken], dtype=np.uint32))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> bytes:
        return self.content[self.ends[index - 1] if index else 0 : self.ends[index]]

    @property
    def nbytes(self) -> int:
        return len(self.content) + self.ends.nbytes
