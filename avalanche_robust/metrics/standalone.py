"""Robust accuracy of any classifier, outside a strategy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.threat import Attack, Classifier
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.transforms import fitted_scale
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.modes import seeded
from avalanche_robust.method.pixels import Bounds, PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.curve import at_strengths, falling
from avalanche_robust.metrics.judge import Attacks, Judge, Verdicts, named
from avalanche_robust.metrics.loaders import rows_of
from avalanche_robust.metrics.sampling import Pool, check_limit, share, share_interval


@dataclass(frozen=True)
class RobustReport:
    """Accuracies as fractions of `samples`. `robust` counts those that survive every attack."""

    clean: float
    robust: float
    by_attack: dict[str, float]
    samples: int
    interval: tuple[float, float]  # of `robust`, at 95%


def robust_accuracy(
    model: Classifier, loader: Iterable, attack: Attacks = None, **options: Any
) -> float:
    """The share of samples that are right when clean and under every attack given.

    It takes the options of `robust_report`.

    >>> from avalanche_robust import PGD
    >>> x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
    >>> robust_accuracy(nn.Identity(), [(x, y)], PGD(eps=0.1))
    0.5
    """
    return robust_report(model, loader, attack, **options).robust


def robust_report(
    model: Classifier,
    loader: Iterable,
    attack: Attacks = None,
    *,
    normalization: Any = None,
    bounds: Bounds | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    fast: bool = True,
) -> RobustReport:
    """Clean and robust accuracy, with the figure of each attack and an interval.

    Args:
        model: A module, or any function that returns scores.
        loader: Batches of `(x, y)`, of `(x, y, task)` for a multi-head model, or dicts.
        attack: One attack or several; `MarginAttack()` by default.
        normalization: The inputs' `Normalize`, where `loader.dataset` has none to find.
        bounds: `(low, high)` of inputs that are not images.
        max_samples: Measure a class-balanced sample of this size. Each class is weighted by its
            share of the loader.
        seed: Of the sample and the attacks.
        fast: False attacks in plain fp32.
    """
    scale = PixelScale.given(normalization, bounds)
    verdicts = _measure(model, loader, Judge(named(attack), seed, fast), scale, max_samples)
    weights, robust = verdicts.weights, verdicts.worst_case()
    return RobustReport(
        clean=share(verdicts.clean, weights),
        robust=share(robust, weights),
        by_attack={name: share(hits, weights) for name, hits in verdicts.robust.items()},
        samples=len(robust),
        interval=share_interval(robust, weights),
    )


def robust_curve(
    model: Classifier,
    loader: Iterable,
    eps: Sequence[float],
    attack: Attack | None = None,
    *,
    normalization: Any = None,
    bounds: Bounds | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    fast: bool = True,
) -> dict[float, float]:
    """Robust accuracy at each eps. A sample broken at one eps counts as broken at all larger."""
    judge = Judge(at_strengths(attack, eps), seed, fast)
    verdicts = _measure(model, loader, judge, PixelScale.given(normalization, bounds), max_samples)
    shares = [share(robust, verdicts.weights) for robust in falling(verdicts).values()]
    return dict(zip(sorted(set(eps)), shares, strict=True))


def find_faults(
    model: Classifier, loader: Iterable, *, normalization: Any = None, bounds: Bounds | None = None
) -> list[str]:
    """All that stands between a model with its loader's first batch and a true figure.

    Training and measuring make the same examination, and raise `Unfit` with these faults.
    """
    try:
        with seeded(0, torch.device("cpu")):
            scorer, rows = next(_scored(model, loader, PixelScale.given(normalization, bounds)))
            Judge(named(None)).examine(scorer, rows)
    except Unfit as error:
        return error.faults
    return []


def _measure(
    model: Classifier, loader: Iterable, judge: Judge, scale: PixelScale | None, limit: int | None
) -> Verdicts:
    pool, parts = Pool(check_limit("max_samples", limit), judge.seed), []
    with seeded(judge.seed, torch.device("cpu")):  # a DataLoader draws from the global generator
        for scorer, rows in _scored(model, loader, scale):
            parts += [judge(scorer, full) for full in pool.add(rows)]
        parts += [judge(scorer, rest) for rest in pool.drain()]
    return pool.weighted(Verdicts.join(parts))


def _scored(
    model: Classifier, loader: Iterable, scale: PixelScale | None
) -> Iterator[tuple[Scorer, Rows]]:
    """Each batch as pixels, with the one scorer that takes them."""
    net, scorer = model if isinstance(model, nn.Module) else _Function(model), None
    for rows in filter(len, (rows_of(batch, net) for batch in loader)):
        scorer = scorer or Scorer(
            net, fitted_scale(scale, getattr(loader, "dataset", None), rows.x)
        )
        yield scorer, replace(rows, x=scorer.scale.undo(rows.x.clone()))  # a loader may reuse it
    if scorer is None:
        raise ValueError("The loader gave no samples, so there is no accuracy to measure.")


class _Function(nn.Module):
    def __init__(self, function: Classifier) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
