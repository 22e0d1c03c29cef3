"""From the labels that people store to 0..C-1."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from .dataset import Data, from_arrays


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    shown = [repr(str(item)) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def canonical(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def name_order(name: str) -> tuple[float, str]:
    """Numbers by value, then names."""
    return (int(name) if name.isdecimal() else math.inf), name


def label_names(y: np.ndarray, key: str) -> list[str]:
    """One class name a row, from numbers, text, a column of either, or one-hot rows."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "biuf":
        if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise ValueError(
                f"{key} has shape {y.shape}, but its rows are not one-hot. Each image needs "
                "exactly one class: for soft labels, save y.argmax(1)."
            )
        y = y.argmax(axis=1)
    if y.ndim != 1 or y.dtype.kind not in "biufUS":
        raise ValueError(f"{key} is {y.dtype} of shape {y.shape}. Save one number or name a row.")
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8", "backslashreplace")
    if y.dtype.kind == "U":
        return [canonical(name) for name in y.tolist()]
    invalid = ~np.isfinite(y) | (y < 0) | (y != np.floor(y))
    if invalid.any():
        row = invalid.argmax()
        raise ValueError(
            f"{key}[{row}] is {y[row]}, but labels are whole numbers from 0 up, or names. "
            "Drop the rows that have no label, or renumber the classes."
        )
    return [str(int(label)) for label in y.tolist()]


def ordered_classes(train: Iterable[str], test: Iterable[str]) -> list[str]:
    """The classes, which both splits must hold."""
    in_train, in_test = set(train), set(test)
    if unknown := sorted(in_test - in_train):
        raise ValueError(
            f"The test set has classes that the training set lacks: {some(unknown)}. The "
            f"training set has {some(sorted(in_train))}. Name the classes alike in both, or "
            "remove those test images."
        )
    if untested := sorted(in_train - in_test):
        raise ValueError(
            f"These classes have no test images, so they cannot be measured: {some(untested)}. "
            "Move some of their images to the test set, or remove the classes."
        )
    if len(in_train) < 2:
        raise ValueError(f"The only class is {some(in_train)}. Classifying needs two or more.")
    return sorted(in_train, key=name_order)


def from_named_labels(
    x_train: np.ndarray,
    train: Sequence[str],
    x_test: np.ndarray,
    test: Sequence[str],
    classes: Sequence[str],
) -> Data:
    number = {name: index for index, name in enumerate(classes)}
    y_train, y_test = ([number[name] for name in names] for names in (train, test))
    return from_arrays(x_train, y_train, x_test, y_test, classes)
