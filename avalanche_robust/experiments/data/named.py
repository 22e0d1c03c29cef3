"""Well-known data sets, kept where Avalanche keeps them so that its benchmarks share the files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
from avalanche.benchmarks.datasets import TinyImagenet, default_dataset_location
from sklearn.datasets import load_digits
from torchvision import datasets

from .dataset import Data, from_arrays
from .images import read_images
from .memory import check_fits


def _digits() -> Data:
    digits = load_digits()
    x, y = (digits.images[:, None] / 16).astype(np.float32), digits.target
    # Every fifth image of each class: no random generator, so no library version, changes it.
    test = np.zeros(len(y), bool)
    for label in digits.target_names:
        test[np.flatnonzero(y == label)[4::5]] = True
    return from_arrays(x[~test], y[~test], x[test], y[test], digits.target_names)


def _cifar(dataset: type[datasets.CIFAR10], folder: str) -> Data:
    with _fetching(folder, 60_000 * 3 * 32 * 32) as root:
        train, test = (dataset(root, train=split, download=True) for split in (True, False))
    x_train, x_test = (split.data.transpose(0, 3, 1, 2) for split in (train, test))
    return from_arrays(x_train, train.targets, x_test, test.targets, train.classes)


def _mnist(dataset: type[datasets.MNIST], folder: str) -> Data:
    with _fetching(folder, 70_000 * 28 * 28) as root:
        train, test = (dataset(root, train=split, download=True) for split in (True, False))
    return Data(train.data[:, None], train.targets, test.data[:, None], test.targets, train.classes)


def _svhn() -> Data:
    with _fetching("svhn", 99_289 * 3 * 32 * 32) as root:
        train, test = (datasets.SVHN(root, split, download=True) for split in ("train", "test"))
    return from_arrays(train.data, train.labels, test.data, test.labels, range(10))


def _tiny_imagenet() -> Data:
    with _fetching("tinyimagenet", 110_000 * 3 * 64 * 64) as root:
        train, test = (TinyImagenet(root, train=split) for split in (True, False))
    # Avalanche lists the images in the file system's order, which differs between machines.
    (y_train, train_paths), (y_test, test_paths) = (
        zip(*sorted(zip(split.targets, split.data, strict=True)), strict=True)
        for split in (train, test)
    )
    x_train, x_test = read_images(train_paths, test_paths)
    return from_arrays(x_train, y_train, x_test, y_test, train.id2label.values())


@contextmanager
def _fetching(folder: str, stored_bytes: int) -> Iterator[Path]:
    check_fits(folder, stored_bytes)
    root = default_dataset_location(folder)
    try:
        yield root
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        raise FileNotFoundError(
            f"{root} holds no intact copy of {folder}, and fetching one failed ({error}). Check "
            "the network, or copy that folder from a machine that has it, or give the data as an "
            ".npz file or a folder of images."
        ) from error


NAMED: dict[str, Callable[[], Data]] = {
    "digits": _digits,
    "cifar10": partial(_cifar, datasets.CIFAR10, "cifar10"),
    "cifar100": partial(_cifar, datasets.CIFAR100, "cifar100"),
    "mnist": partial(_mnist, datasets.MNIST, "mnist"),
    "fashion-mnist": partial(_mnist, datasets.FashionMNIST, "fashionmnist"),
    "svhn": _svhn,
    "tiny-imagenet": _tiny_imagenet,
}
