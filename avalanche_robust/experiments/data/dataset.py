"""The one form that every source is brought to."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Data:
    """NCHW images with int64 labels that index `class_names`.

    Images are uint8, or float32 in [0, 1] where 8 bits would not hold them exactly.

    Attributes:
        stage_train: Each training image's stage, for domains and benchmarks; `stage_test` likewise.
        tasks: Each class's task label, if a benchmark has them.
        augment: The augmentation that a benchmark's own transforms amount to.
    """

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    class_names: list[str]
    stage_train: Tensor | None = None
    stage_test: Tensor | None = None
    tasks: list[int] | None = None
    augment: str | None = None

    def fingerprint(self) -> str:
        """A short hash of the images and labels in their order, whatever file they came from."""
        digest = hashlib.sha256()
        for tensor in (value for value in vars(self).values() if isinstance(value, Tensor)):
            array = tensor.contiguous().numpy()
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).data)
        return digest.hexdigest()[:16]


def from_arrays(
    x_train: np.ndarray,
    y_train: np.ndarray | Sequence[int],
    x_test: np.ndarray,
    y_test: np.ndarray | Sequence[int],
    class_names: Iterable[object],
) -> Data:
    return Data(
        x_train=torch.from_numpy(np.ascontiguousarray(x_train)),
        y_train=torch.tensor(y_train, dtype=torch.int64),
        x_test=torch.from_numpy(np.ascontiguousarray(x_test)),
        y_test=torch.tensor(y_test, dtype=torch.int64),
        class_names=[str(name) for name in class_names],
    )
