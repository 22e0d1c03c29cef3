"""Robust accuracy of any classifier, outside a strategy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.threat import Attack, Classifier
from avalanche_robust.bridge.scorer import Scorer, has_many_heads
from avalanche_robust.bridge.transforms import pixel_scale
from avalanche_robust.method.pixels import Bounds, PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.curve import at_strengths, falling
from avalanche_robust.metrics.judge import Attacks, Judge, Verdicts, named, seeded
from avalanche_robust.metrics.sampling import Pool, check_limit, interval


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
    """Measure `model` on batches of `(x, y)`, or `(x, y, task)` for a multi-head model.

    attack: one attack or several; `MarginAttack()` by default.
    normalization, bounds: the inputs' scale, where `loader.dataset` has no `Normalize` to find.
    max_samples: measure a class-balanced sample of this size, drawn with `seed`.
    """
    scale = PixelScale.given(normalization, bounds)
    verdicts = _measure(model, loader, Judge(named(attack), seed, fast), scale, max_samples)
    count, hits = len(verdicts.y), int(verdicts.worst_case().sum())
    by_attack = {name: int(robust.sum()) / count for name, robust in verdicts.robust.items()}
    clean = int(verdicts.clean.sum()) / count
    return RobustReport(clean, hits / count, by_attack, count, interval(hits, count))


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
    shares = [int(robust.sum()) / len(robust) for robust in falling(verdicts).values()]
    return dict(zip(sorted(set(eps)), shares, strict=True))


def _measure(
    model: Classifier, loader: Iterable, judge: Judge, scale: PixelScale | None, limit: int | None
) -> Verdicts:
    net = model if isinstance(model, nn.Module) else _Function(model)
    scale = scale or pixel_scale(getattr(loader, "dataset", None))
    weight = next(chain(net.parameters(), net.buffers()), None)
    pool = Pool(check_limit("max_samples", limit), judge.seed)

    def pooled() -> Iterator[Rows]:
        for x, y, *rest in loader:
            if has_many_heads(net) and not rest:
                raise ValueError("A multi-head model needs batches of (x, y, task label).")
            if y.shape != x.shape[:1]:
                raise ValueError(f"Labels have shape {tuple(y.shape)}; give one class a row.")
            device = x.device if weight is None else weight.device
            x, y = x.to(device), y.to(device).long()
            heads = rest[-1].to(device) if has_many_heads(net) else torch.zeros_like(y)
            yield from pool.add(Rows(scale.to(device).undo(x), y, heads))
        yield from pool.drain()

    with seeded(judge.seed, torch.device("cpu")):  # a DataLoader draws from the global generator
        parts = [judge(Scorer(net, scale), rows) for rows in pooled()]
    if not parts:
        raise ValueError("The loader gave no samples, so there is no accuracy to measure.")
    return Verdicts.join(parts)


class _Function(nn.Module):
    def __init__(self, function: Classifier) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
