"""Image classification data by name, from an `.npz` file or from a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .benchmarks import from_benchmark
from .dataset import Data
from .folder import load_folder
from .labels import after_known
from .named import NAMED
from .npz import load_npz

__all__ = ["Data", "load_data"]


def load_data(source: Any, *, needs_test: bool = True, known: Sequence[str] = ()) -> Data:
    """Load a whole data set into memory.

    Args:
        source: A name, an .npz file, a folder or an Avalanche benchmark. A name wins over a path:
            write `./mnist` for a folder.
        needs_test: False accepts data that have no test split.
        known: Classes that a model has learnt already. They come first, and are only tested.
    """
    if hasattr(source, "streams"):
        data = from_benchmark(source, needs_test)
    else:
        data = NAMED[source]() if source in NAMED else _from_disk(str(source), needs_test, known)
    return after_known(data, known)


def _from_disk(source: str, needs_test: bool, known: Sequence[str]) -> Data:
    path = Path(source).expanduser()
    choices = (
        f"Give one of {', '.join(NAMED)}; an .npz file; "
        "or a folder of train/CLASS/* and test/CLASS/*."
    )
    if not source or not path.exists():
        raise FileNotFoundError(f"There is no data set, file or folder {source!r}. {choices}")
    if path.is_dir():
        return load_folder(path, needs_test, known)
    if path.suffix.lower() == ".npz":
        return load_npz(path, needs_test, known)
    raise ValueError(f"{path} is not an .npz file; if it is an archive, unpack it. {choices}")
