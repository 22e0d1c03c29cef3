"""Decoding image files into one array."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tqdm import tqdm

from .memory import check_fits
from .pixels import DIMMEST_WHITE

GREY_MODES = ("1", "L", "LA", "I;16", "I;16B", "I;16L")
QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


def read_images(train: Sequence[Path], test: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Both splits as uint8 NCHW, at the training set's commonest size; grey if all are grey."""
    paths = [*train, *test]
    sizes, modes = zip(*map(_header, _progress(paths, "Checking images")), strict=True)
    counts = Counter(sizes[: len(train)])
    width, height = size = min(counts, key=lambda s: (-counts[s], s[0] * s[1], s))
    mode = "L" if set(modes) <= set(GREY_MODES) else "RGB"
    shape = (len(paths), Image.getmodebands(mode), height, width)
    check_fits(f"{len(paths):,} images of {width}x{height} pixels", int(np.prod(shape)))
    if resized := len(paths) - sizes.count(size):
        warnings.warn(
            f"Resized {resized:,} of {len(paths):,} images to {width}x{height}, the commonest "
            "size in the training set.",
            stacklevel=2,
        )

    x = np.empty(shape, np.uint8)
    for row, path in enumerate(_progress(paths, "Reading images")):
        x[row] = np.atleast_3d(np.asarray(_decode(path, mode, size))).transpose(2, 0, 1)
    # 14 bits reach 64. Pillow hides whether a colour image has 16.
    dimmest = 65 if any(mode.startswith("I;16") for mode in modes) else DIMMEST_WHITE
    if (brightest := int(x.max())) < dimmest:
        raise ValueError(
            f"The brightest pixel of any image is {brightest / 255:.0%} of white, so they seem "
            "to use fewer bits than their files have, as 12-bit scans in 16-bit PNGs do. eps would "
            "then be far too large. Scale them to the files' full range."
        )
    if all((image == image[0]).all() for image in x):
        x = x[:, :1]
    return x[: len(train)], x[len(train) :]


def _header(path: Path) -> tuple[tuple[int, int], str]:
    """The upright size and the mode, without decoding a pixel."""
    with _opened(path) as image:
        # PngImageFile.getexif would decode the whole image. TIFF reports its size upright.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in QUARTER_TURNS
        size = (image.height, image.width) if turned and image.format != "TIFF" else image.size
    if image.mode in ("I", "F"):
        raise ValueError(
            f"{path} has 32-bit pixels, whose value for white is unclear. Save it as an 8-bit or "
            "16-bit PNG."
        )
    return size, image.mode


def _decode(path: Path, mode: str, size: tuple[int, int]) -> Image.Image:
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Image.convert would clip at 255 instead of scaling
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode).resize(size, Image.Resampling.BICUBIC)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({error}). Replace or remove it."
        ) from error


def _progress(paths: Sequence[Path], description: str) -> Iterator[Path]:
    return iter(tqdm(paths, description, leave=False, delay=2, disable=None))
