"""A data set in one `.npz` file."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy

from .dataset import Data
from .labels import OR_HOLDOUT, from_named_labels, label_names, ordered_classes, some
from .memory import check_fits
from .pixels import as_floats, to_pixels

TEST_NAMES = ("test", "val", "valid", "validation")
KEY_PAIRS = (("x_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels"))


class Entry(NamedTuple):
    """An array in the file, as its header describes it."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def load_npz(path: Path, needs_test: bool, known: Sequence[str]) -> Data:
    with _naming_damage(path):
        archive = ZipFile(path)
    with archive:
        keys = {n.lower()[:-4]: n[:-4] for n in archive.namelist() if n.endswith(".npy")}
        if (found := _find_split(archive, keys, ("train", ""))) is None:
            raise ValueError(
                f"{path} has no x_train; it holds {some(keys.values(), 8) or 'no arrays'}. Save it "
                "with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
            )
        tested = _find_split(archive, keys, TEST_NAMES)
        if needs_test and tested is None:
            raise ValueError(
                f"{path} has no x_test; it holds {some(keys.values(), 8)}. {OR_HOLDOUT}"
            )
        (x_train, y_train), (x_test, y_test) = found, tested or found
        domains = [
            _read(archive, _header(archive, keys[k])) for k in ("d_train", "d_test") if k in keys
        ]
        check_fits(
            f"{path} (images {x_train.shape} and {x_test.shape})",
            stored_bytes=x_train.size + x_test.size,
            file_bytes=max(e.size * e.dtype.itemsize for e in (x_train, y_train, x_test, y_test)),
        )
        if y_train.shape[1:] != y_test.shape[1:] and min(len(y_train.shape), len(y_test.shape)) > 1:
            raise ValueError(
                f"{y_train.key} has shape {y_train.shape} and {y_test.key} {y_test.shape}, so "
                "their columns are not the same classes. Save one class number a row."
            )
        train_labels, test_labels = (
            label_names(_read(archive, y), y.key) for y in (y_train, y_test)
        )
        classes = ordered_classes(train_labels, test_labels, known)
        train = to_pixels(_read(archive, x_train), x_train.key)
        test = to_pixels(_read(archive, x_test), x_test.key) if tested else train[:0]

    if train.shape[1:] != test.shape[1:]:
        raise ValueError(
            f"{x_train.key} has shape {x_train.shape} and {x_test.key} {x_test.shape}. Give the "
            "images of both the same size and number of channels."
        )
    if train.dtype == np.uint8 != test.dtype:
        train = as_floats(train, 255, x_train.key)
    elif test.dtype == np.uint8 != train.dtype:
        test = as_floats(test, 255, x_test.key)
    data = from_named_labels(train, train_labels, test, test_labels[: len(test)], classes)
    return _with_domains(data, domains)


def _with_domains(data: Data, domains: list[np.ndarray]) -> Data:
    """Arrays that are not one domain for each image are something else, and are left alone."""
    if [d.shape for d in domains] != [y.shape for y in (data.y_train, data.y_test) if len(y)]:
        return data
    names, stages = np.unique(np.concatenate(domains), return_inverse=True)
    train, test = torch.from_numpy(stages).split([len(data.y_train), len(data.y_test)])
    return (
        replace(data, stage_train=train, stage_test=test)
        if len(train.unique()) == len(names)
        else data
    )


def _find_split(
    archive: ZipFile, spelling: dict[str, str], names: tuple[str, ...]
) -> tuple[Entry, Entry] | None:
    """The images and labels of the first of `names` that the file holds."""
    for name in names:
        for pair in KEY_PAIRS:
            x_key, y_key = (pattern.format(name).strip("_") for pattern in pair)
            if x_key not in spelling:
                continue
            if y_key not in spelling:
                raise ValueError(f"{archive.filename} has {x_key} but no {y_key}. Add the labels.")
            x, y = (_header(archive, spelling[key]) for key in (x_key, y_key))
            if x.shape[:1] != y.shape[:1]:
                raise ValueError(
                    f"{x.key} has shape {x.shape} but {y.key} has {y.shape}. Each needs one row "
                    "for each image, along the first axis."
                )
            return x, y
    return None


def _header(archive: ZipFile, key: str) -> Entry:
    with _naming_damage(archive.filename), archive.open(f"{key}.npy") as file:
        oldest = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if oldest else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError(
            f"{key} holds pickled Python objects, which could run code when loaded. Save a plain "
            "array: np.stack(images) once they have one size, or np.array(labels, dtype=str)."
        )
    if 0 in shape:
        raise ValueError(f"{key} is empty, with shape {shape}. Both splits need images.")
    return Entry(key, shape, dtype)


def _read(archive: ZipFile, entry: Entry) -> np.ndarray:
    with _naming_damage(archive.filename), archive.open(f"{entry.key}.npy") as file:
        return npy.read_array(file, allow_pickle=False)


@contextmanager
def _naming_damage(path: Path | str | None) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, EOFError, OSError, ValueError, zlib.error) as error:
        raise ValueError(
            f"{path} is damaged, cut short or not an .npz file ({error}). Copy it again, or save "
            "it again with np.savez."
        ) from error
