"""From the labels that people store to 0..C-1."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from .dataset import Data, from_arrays

OR_HOLDOUT = "Add a test split, or pass --holdout 0.2 to measure on a fifth of the training images."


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


def ordered_classes(train: Iterable[str], test: Iterable[str], known: Sequence[str]) -> list[str]:
    """The classes, which both splits must hold. A test split may have `known` ones too."""
    in_train, in_test = set(train), set(test)
    if unknown := sorted(in_test - in_train - set(known)):
        raise ValueError(
            f"The test set has classes that the training set lacks: {some(unknown)}. The "
            f"training set has {some(sorted(in_train))}. Name the classes alike in both, or "
            "remove those test images."
        )
    if in_test and (untested := sorted(in_train - in_test)):
        raise ValueError(
            f"These classes have no test images, so they cannot be measured: {some(untested)}. "
            "Move some of their images to the test set, or remove the classes."
        )
    if len(in_train) + len(known) < 2:
        raise ValueError(f"The only class is {some(in_train)}. Classifying needs two or more.")
    return sorted(in_train | in_test, key=name_order)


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


def after_known(data: Data, known: Sequence[str]) -> Data:
    """The same data, with the `known` classes numbered first."""
    if not known:
        return data
    if again := {data.class_names[y] for y in data.y_train.unique().tolist()} & set(known):
        raise ValueError(
            f"The run has learnt classes named {some(sorted(again))} already. Give the new classes "
            "other names or numbers, and keep old ones in the test split only."
        )
    names = list(dict.fromkeys([*known, *data.class_names]))
    labels = torch.tensor([names.index(name) for name in data.class_names])
    return replace(
        data, y_train=labels[data.y_train], y_test=labels[data.y_test], class_names=names
    )
