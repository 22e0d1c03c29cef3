"""A data set as `train/CLASS/*` and `test/CLASS/*`."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from .dataset import Data
from .images import read_images
from .labels import OR_HOLDOUT, canonical, from_named_labels, name_order, ordered_classes, some

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in ("avif", "bmp", "gif", "jfif", "jpeg", "jpg", "png", "ppm", "tif", "tiff", "webp")
)
SYSTEM_FILES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def load_folder(root: Path, needs_test: bool, known: Sequence[str]) -> Data:
    train, test = (_find_split(root, names) for names in (TRAIN_NAMES, TEST_NAMES))
    found = some(entry.name for entry in _entries(root)) or "nothing"
    if train is None and (test is not None or not any(e.is_dir() for e in _entries(root))):
        raise FileNotFoundError(
            f"{root} has no folder named {' or '.join(TRAIN_NAMES)}; it holds {found}. Give the "
            "folder that holds train/CLASS/* and test/CLASS/*, or CLASS/* alone, or an .npz file."
        )
    if train is None and (
        inner := [e for e in _entries(root) if e.is_dir() and _find_split(e, TRAIN_NAMES)]
    ):
        raise FileNotFoundError(f"{root} has no folder named train, but {inner[0]} has. Give that.")
    if needs_test and test is None:
        raise FileNotFoundError(
            f"{root} has no folder named {' or '.join(TEST_NAMES)}; it holds {found}. {OR_HOLDOUT}"
        )
    train_paths, train_labels = _list_split(train or root)
    test_paths, test_labels = _list_split(test) if test else ([], [])
    classes = ordered_classes(train_labels, test_labels, known)
    x_train, x_test = read_images(train_paths, test_paths)
    return from_named_labels(x_train, train_labels, x_test, test_labels, classes)


def _find_split(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    return next((f for name in names for f in folders if f.name.lower() == name), None)


def _list_split(split: Path) -> tuple[list[Path], list[str]]:
    """Every image in a split, and its class."""
    paths: list[Path] = []
    labels: list[str] = []
    skipped: list[Path] = []
    entries = [entry for entry in _entries(split) if not _leads_back(entry)]
    visited = {entry.resolve() for entry in entries if entry.is_dir()}
    for entry in entries:
        if not entry.is_dir():
            if _is_image(entry):
                raise ValueError(f"{entry} has no class. Move each image into {split}/CLASS/.")
            continue
        files = list(_files_below(entry, visited))
        images = list(filter(_is_image, files))
        if not images:
            raise ValueError(
                f"The class folder {entry} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}). "
                "Add some, or remove the folder."
            )
        paths += images
        labels += [canonical(entry.name)] * len(images)
        skipped += [file.relative_to(split) for file in files if not _is_image(file)]
    if not paths:
        raise ValueError(f"{split} has no class folders. Put the images in {split}/CLASS/.")
    if skipped:
        warnings.warn(f"Skipped files in {split} of no image type: {some(skipped)}.", stacklevel=2)
    return paths, labels


def _entries(folder: Path) -> list[Path]:
    """What the user put in a folder, in the same order on every file system."""
    visible = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_FILES
    )
    return sorted(visible, key=lambda entry: name_order(canonical(entry.name)))


def _files_below(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, to each folder once."""
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in visited and not _leads_back(entry):
            visited.add(entry.resolve())
            yield from _files_below(entry, visited)


def _leads_back(entry: Path) -> bool:
    return entry.is_dir() and any(p.resolve() == entry.resolve() for p in entry.absolute().parents)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES
