"""Image classification data by name, from an `.npz` file or from a folder."""

from pathlib import Path

from .dataset import Data
from .folder import load_folder
from .named import NAMED
from .npz import load_npz

__all__ = ["Data", "load_data"]


def load_data(source: str) -> Data:
    """Load a whole data set into memory. A name wins over a path: write `./mnist` for a folder."""
    if source in NAMED:
        return NAMED[source]()
    path = Path(source).expanduser()
    choices = (
        f"Give one of {', '.join(NAMED)}; an .npz file; "
        "or a folder of train/CLASS/* and test/CLASS/*."
    )
    if not source or not path.exists():
        raise FileNotFoundError(f"There is no data set, file or folder {source!r}. {choices}")
    if path.is_dir():
        return load_folder(path)
    if path.suffix.lower() == ".npz":
        return load_npz(path)
    raise ValueError(f"{path} is not an .npz file; if it is an archive, unpack it. {choices}")
