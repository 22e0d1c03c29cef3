"""From the image arrays that people store to NCHW pixels."""

from collections.abc import Iterator

import numpy as np

from .memory import check_fits

CHANNEL_COUNTS = (1, 3, 4)
DIMMEST_WHITE = 32  # a whole split darker than this is on some other scale than 0..255
ROUNDING = 1e-3  # in grey levels
CHUNK_VALUES = 2**22


def channels_first(x: np.ndarray, key: str) -> np.ndarray:
    """An NCHW view of NHW, NHWC or NCHW images."""
    if x.ndim == 3:
        return x[:, None]
    if x.ndim != 4:
        raise ValueError(
            f"{key} has shape {x.shape}, but images are (N, H, W), (N, H, W, C) or (N, C, H, W). "
            "Reshape it before saving."
        )
    first, last = x.shape[1] in CHANNEL_COUNTS, x.shape[3] in CHANNEL_COUNTS
    if first == last:
        raise ValueError(
            f"{key} has shape {x.shape}, so it is unclear which axis holds the channels. Save "
            "(N, H, W, C) or (N, C, H, W), with 1 or 3 channels and sides of 5 pixels or more."
        )
    return x if first else x.transpose(0, 3, 1, 2)


def to_pixels(x: np.ndarray, key: str) -> np.ndarray:
    """NCHW images as uint8 if that is exact, and otherwise as float32 in [0, 1]."""
    x = channels_first(x, key)
    white = _white_level(x, key)
    if x.shape[1] == 4:
        if not (x[:, 3] == white).all():
            raise ValueError(
                f"{key} has a fourth channel that is not plain opaque alpha. Save 1 or 3 "
                "channels: drop the fourth, or blend the images onto a background."
            )
        x = x[:, :3]
    if x.dtype.kind != "f":
        pixels = np.ascontiguousarray(x, dtype=np.uint8)
        return pixels * np.uint8(255) if white == 1 else pixels

    pixels = np.empty(x.shape, np.uint8)
    tolerance = max(ROUNDING, 255 * float(np.finfo(x.dtype).eps) / 2)
    for rows in _chunks(x):
        levels = x[rows].astype(np.float32) * (255 / white)
        pixels[rows] = levels.round()
        if np.abs(levels - pixels[rows]).max() > tolerance:
            return as_floats(x, white, key)
    return pixels


def as_floats(x: np.ndarray, white: int, key: str) -> np.ndarray:
    check_fits(f"{key} as float32", 4 * x.size)
    floats = x.astype(np.float32, order="C")
    floats /= white
    return floats.clip(0, 1, out=floats)


def _white_level(x: np.ndarray, key: str) -> int:
    """The value that stands for full brightness: 1 or 255."""
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{key} holds {x.dtype}. Save pixels as uint8, or as floats in [0, 1].")
    low, high = float(x.min()), float(x.max())
    if not np.isfinite([low, high]).all():
        row = next(row for row, image in enumerate(x) if not np.isfinite(image).all())
        raise ValueError(f"{key}[{row}] holds NaN or infinity. Mend or drop such images.")
    if low >= -ROUNDING / 255:
        if x.dtype.kind in "bf" and high <= 1 + ROUNDING / 255:
            return 1
        if DIMMEST_WHITE <= high <= 255 + ROUNDING:
            return 255
    cause = "it looks normalised" if low < 0 else "its value for white is unclear"
    raise ValueError(
        f"{key} is {x.dtype} and spans [{low:g}, {high:g}], so {cause}, and eps is measured on "
        "plain pixels. Save them unnormalised: uint8 with white at 255, or floats in [0, 1]."
    )


def _chunks(x: np.ndarray) -> Iterator[slice]:
    """Runs of rows small enough that arithmetic on one needs little memory."""
    step = max(1, CHUNK_VALUES // x[0].size)
    return (slice(start, start + step) for start in range(0, len(x), step))
