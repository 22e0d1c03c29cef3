"""Seeded samples of a test set, class by class, and how far their accuracy can be trusted."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from avalanche_robust.attacks.logits import check_count
from avalanche_robust.method.rows import Rows, class_codes, join
from avalanche_robust.metrics.intervals import interval
from avalanche_robust.metrics.judge import Verdicts

POOL_ROWS, GPU_POOL_ROWS, POOL_BYTES = 2048, 16384, 2**28


def pool_rows(device: torch.device, bytes_a_row: int) -> int:
    """How many rows are attacked together. The last few survivors cost a GPU as much as many."""
    most = GPU_POOL_ROWS if device.type == "cuda" else POOL_ROWS
    return max(1, min(most, POOL_BYTES // bytes_a_row))


def balanced_sample(labels: Tensor, lots: np.ndarray, count: int) -> Tensor:
    """The indices of `count` rows: each class's lowest lot, then each one's second, and so on.

    A smaller sample is therefore part of a larger one.
    """
    return torch.from_numpy(np.sort(np.lexsort((lots, _ranks(labels, lots)))[:count]))


def proportional_order(labels: Tensor, lots: np.ndarray) -> Tensor:
    """An order of the rows in whose every start the classes have their shares of the whole."""
    _, kind, sizes = np.unique(labels.cpu().numpy(), return_inverse=True, return_counts=True)
    return torch.from_numpy(np.lexsort((lots, (_ranks(labels, lots) + 0.5) / sizes[kind])))


def check_limit(name: str, limit: int | None) -> int | None:
    if limit is not None:
        check_count(name, limit)
    return limit


def share(hits: Tensor, weights: Tensor) -> float:
    return float(weights[hits].sum() / weights.sum())


def share_interval(hits: Tensor, weights: Tensor) -> tuple[float, float]:
    """At 95%. Uneven weights make a sample worth fewer rows (Kish's effective size)."""
    return interval(share(hits, weights), float(weights.sum() ** 2 / weights.square().sum()))


class Pool:
    """Gathers batches of any size into large ones, or into one balanced sample of `limit` rows.

    What comes out does not depend on how rows of one shape were batched on their way in.
    """

    def __init__(self, limit: int | None, seed: int) -> None:
        self.limit = limit
        self._random = np.random.default_rng(seed)
        self._batches: list[tuple[Rows, np.ndarray]] = []  # each with its rows' lots
        self._held = 0
        self._population: Counter[int] = Counter()

    def add(self, rows: Rows) -> Iterator[Rows]:
        """Yields the large batches that are complete."""
        self._batches.append((rows, self._random.random(len(rows))))
        self._held += len(rows)
        if self.limit is not None:
            self._population.update(rows.classes().tolist())
        size = pool_rows(rows.x.device, rows.x[0].nbytes)
        while self._held >= size + (self.limit or 0):
            if self.limit is None:
                is_first = np.arange(self._held) < size
                yield from (rows for rows, _ in self._taken(is_first))
                self._keep(~is_first)
            else:
                self._keep_sample(self.limit)

    def drain(self) -> Iterator[Rows]:
        if self._held and self.limit is not None:
            self._keep_sample(self.limit)
        yield from (rows for rows, _ in self._taken(np.ones(self._held, bool)))

    def weighted(self, verdicts: Verdicts) -> Verdicts:
        """The verdicts on the sample, weighted so that they estimate those on all the rows."""
        if self.limit is None:
            return verdicts
        codes = class_codes(verdicts.heads, verdicts.y).tolist()
        drawn = Counter(codes)
        weights = [self._population[code] / drawn[code] for code in codes]
        return replace(verdicts, stands_for=torch.tensor(weights, dtype=torch.float64))

    def _keep_sample(self, count: int) -> None:
        classes = torch.cat([rows.classes() for rows, _ in self._batches])
        lots = np.concatenate([lots for _, lots in self._batches])
        self._keep(np.isin(np.arange(self._held), balanced_sample(classes, lots, count)))

    def _keep(self, chosen: np.ndarray) -> None:
        self._batches, self._held = self._taken(chosen), int(chosen.sum())

    def _taken(self, chosen: np.ndarray) -> list[tuple[Rows, np.ndarray]]:
        """One batch for each shape: padded sequences have several."""
        by_shape, start = defaultdict(list), 0
        for rows, lots in self._batches:
            mine, start = chosen[start : start + len(rows)], start + len(rows)
            if mine.any():
                kept = rows if mine.all() else rows[torch.from_numpy(mine)]
                by_shape[tuple(f.shape[1:] for f in rows.fields)].append((kept, lots[mine]))
        columns = (zip(*batches, strict=True) for batches in by_shape.values())
        return [(join(*rows), np.concatenate(lots)) for rows, lots in columns]


def _ranks(labels: Tensor, lots: np.ndarray) -> np.ndarray:
    """Each row's place within its class, by lot."""
    classes = labels.cpu().numpy()
    by_class = np.lexsort((lots, classes))
    rank = np.empty_like(by_class)
    rank[by_class] = np.arange(len(lots)) - np.searchsorted(classes[by_class], classes[by_class])
    return rank
