"""python -m benchmarks.subset cifar100 first-40.npz --classes 40"""

from pathlib import Path

import numpy as np
import tyro

from avalanche_robust.experiments import load_data


def subset(source: str, out: Path, /, classes: int) -> None:
    """Save the first classes of a data set as an .npz file."""
    data, arrays = load_data(source), {}
    for split in ("train", "test"):
        x, y = getattr(data, f"x_{split}"), getattr(data, f"y_{split}")
        arrays[f"x_{split}"] = x[y < classes].permute(0, 2, 3, 1).numpy()
        arrays[f"y_{split}"] = y[y < classes].numpy()
    np.savez(out, **arrays)


if __name__ == "__main__":
    tyro.cli(subset)
