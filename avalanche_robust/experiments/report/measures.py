"""The kinds of accuracy, and their statistics over seeds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from avalanche_robust.metrics.intervals import interval

from .runs import Run

STRONGEST_FIRST = ("autoattack", "margin", "pgd")
TITLES = {
    "clean": "Clean",
    "pgd": "PGD",
    "margin": "Margin",
    "autoattack": "AutoAttack",
    "worst_case": "Worst case",
}


@dataclass(frozen=True)
class Estimate:
    """An accuracy after the last stage, in per cent."""

    mean: float
    std: float | None
    seeds: int
    images: int
    interval: tuple[float, float] | None


def title(measure: str) -> str:
    return TITLES.get(measure, measure)


def span(counts: Iterable[int]) -> str:
    """The one count that all runs share, or their range."""
    least, *more = sorted(set(counts))
    return f"{least:,} to {more[-1]:,}" if more else f"{least:,}"


def final_measures(runs: list[Run]) -> list[str]:
    """What any of the runs measured at its end, in the order of a table's columns."""
    attacks = {attack for run in runs for attack in run.last.attacks}
    worst = ["worst_case"] if any(len(run.last.attacks) > 1 for run in runs) else []
    return ["clean", *reversed(_by_strength(attacks)), *worst]


def strongest_shared(measured: Iterable[Collection[str]]) -> str | None:
    """The strongest attack that is in each of the collections."""
    shared = set.intersection(*map(set, measured)) - {"clean", "worst_case"}
    return next(iter(_by_strength(shared)), None)


def estimate(runs: list[Run], measure: str) -> Estimate | None:
    """The mean over those of the seeds that have the measure."""
    stages = [run.last for run in runs if measure in run.last.accuracy]
    if not stages:
        return None
    if measure == "worst_case":  # worst cases over different attacks are different measures
        fullest = max((s.attacks for s in stages), key=lambda a: ("autoattack" in a, len(a)))
        stages = [stage for stage in stages if stage.attacks == fullest]
    values = [100 * stage.accuracy[measure] for stage in stages]
    images = min(stage.samples[measure] for stage in stages)
    sampled = measure == "autoattack" or images < max(stage.samples["clean"] for stage in stages)
    return Estimate(
        mean=fmean(values),
        std=stdev(values) if len(values) > 1 else None,
        seeds=len(values),
        images=images,
        # Seeds may share their sample of images, so more seeds do not narrow the interval.
        interval=_wilson(fmean(values), images) if sampled else None,
    )


def _wilson(per_cent: float, images: int) -> tuple[float, float]:
    low, high = interval(round(per_cent / 100 * images) / images, images)
    return 100 * low, 100 * high


def _by_strength(attacks: set[str]) -> list[str]:
    """Attacks of unknown strength come last."""
    known = [attack for attack in STRONGEST_FIRST if attack in attacks]
    return known + sorted(attacks.difference(known))
