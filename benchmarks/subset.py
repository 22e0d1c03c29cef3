"""python -m benchmarks.subset cifar100 first-40.npz --classes 40"""

from pathlib import Path

import numpy as np
import tyro

from avalanche_robust.experiments import load_data
from avalanche_robust.metrics.sampling import proportional_order


def subset(source: str, out: Path, /, classes: int | None = None, share: float = 1.0) -> None:
    """Save a part of a data set as an .npz file.

    Args:
        classes: Keep only the first so many.
        share: Keep the first such share of each class's images, in both splits.
    """
    if not 0 < share <= 1:
        raise ValueError(f"share is {share}; it must be above 0, and at most 1.")
    data, arrays = load_data(source), {}
    for split in ("train", "test"):
        x, y = getattr(data, f"x_{split}"), getattr(data, f"y_{split}")
        order = proportional_order(y, np.arange(len(y)))[: round(share * len(y))].sort().values
        kept = order if classes is None else order[y[order] < classes]
        arrays[f"x_{split}"] = x[kept].permute(0, 2, 3, 1).numpy()
        arrays[f"y_{split}"] = y[kept].numpy()
    np.savez(out, **arrays)


if __name__ == "__main__":
    tyro.cli(subset)
