"""Seeded, class-balanced samples of a test set, and how far their accuracy can be trusted."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor

from avalanche_robust.attacks.logits import check_count
from avalanche_robust.method.rows import Rows, join

POOL_ROWS, POOL_BYTES = 2048, 2**28


def balanced_sample(labels: Tensor, lots: np.ndarray, count: int) -> Tensor:
    """The indices of `count` rows: each class's lowest lot, then each one's second, and so on.

    A smaller sample is therefore part of a larger one.
    """
    classes = labels.cpu().numpy()
    by_class = np.lexsort((lots, classes))
    rank = np.empty_like(by_class)
    rank[by_class] = np.arange(len(lots)) - np.searchsorted(classes[by_class], classes[by_class])
    return torch.from_numpy(np.sort(np.lexsort((lots, rank))[:count]))


def check_limit(name: str, limit: int | None) -> int | None:
    if limit is not None:
        check_count(name, limit)
    return limit


def interval(hits: int, count: int) -> tuple[float, float]:
    """The 95% Wilson interval of an accuracy."""
    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return float(low), float(high)


class Pool:
    """Gathers batches of any size into large ones, or into one balanced sample of `limit` rows.

    What comes out does not depend on how the rows were batched on their way in.
    """

    def __init__(self, limit: int | None, seed: int) -> None:
        self.limit = limit
        self._random = np.random.default_rng(seed)
        self._batches: list[Rows] = []
        self._lots: list[np.ndarray] = []
        self._held = 0

    def add(self, rows: Rows) -> Iterator[Rows]:
        """Yields the large batches that are complete."""
        self._batches.append(rows)
        self._lots.append(self._random.random(len(rows)))
        self._held += len(rows)
        size = max(1, min(POOL_ROWS, POOL_BYTES // rows.x[0].nbytes))
        while self._held >= size + (self.limit or 0):
            if self.limit is None:
                full = join(*self._batches)[:size]
                self._keep(slice(size, None))
                yield full
            else:
                self._keep_sample(self.limit)

    def drain(self) -> Iterator[Rows]:
        if self._held and self.limit is not None:
            self._keep_sample(self.limit)
        if self._held:
            yield join(*self._batches)

    def _keep_sample(self, count: int) -> None:
        classes = torch.cat([rows.classes() for rows in self._batches])
        self._keep(balanced_sample(classes, np.concatenate(self._lots), count).numpy())

    def _keep(self, index: slice | np.ndarray) -> None:
        rows = join(*self._batches)[index if isinstance(index, slice) else torch.from_numpy(index)]
        self._batches, self._lots = [rows], [np.concatenate(self._lots)[index]]
        self._held = len(rows)
