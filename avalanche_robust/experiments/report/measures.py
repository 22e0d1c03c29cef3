"""The kinds of accuracy, and their statistics over seeds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from avalanche_robust.experiments.protocol.names import OTHER_THREAT, threat_name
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
    attack, _, threat = measure.partition(OTHER_THREAT)
    norm, _, eps = threat.partition("=")
    return TITLES.get(attack, attack) + (f", {threat_name(norm, float(eps))}" if eps else "")


def span(counts: Iterable[int]) -> str:
    """The one count that all runs share, or their range."""
    least, *more = sorted(set(counts))
    return f"{least:,} to {more[-1]:,}" if more else f"{least:,}"


def final_measures(runs: list[Run]) -> list[str]:
    """What any of the runs measured at its end, in the order of a table's columns."""
    attacks = {attack for run in runs for attack in run.last.attacks}
    worst = ["worst_case"] if any(len(run.last.attacks) > 1 for run in runs) else []
    others = sorted({m for run in runs for m in run.last.accuracy if OTHER_THREAT in m})
    return ["clean", *reversed(_by_strength(attacks)), *worst, *others]


def strongest_shared(measured: Iterable[Collection[str]]) -> str | None:
    """The strongest attack that is in each of the collections."""
    shared = set.intersection(*map(set, measured)) - {"clean", "worst_case"}
    shared = {attack for attack in shared if OTHER_THREAT not in attack}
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
    sampled = measure.startswith("autoattack") or images < max(
        stage.samples["clean"] for stage in stages
    )
    return Estimate(
        mean=fmean(values),
        std=stdev(values) if len(values) > 1 else None,
        seeds=len(values),
        images=images,
        # Seeds may share their sample of images, so more seeds do not narrow the interval.
        interval=_wilson(fmean(values), images) if sampled else None,
    )


def average_incremental(run: Run, measure: str) -> float | None:
    """The mean over the stages of the accuracy on all that was seen by then."""
    return fmean(stage.accuracy[measure] for stage in run.stages) if len(run.stages) > 1 else None


def forgetting(run: Run, measure: str) -> float | None:
    """The mean over the earlier experiences of their accuracy when new, less that at the end."""
    then = (stage.by_experience[measure][-1] for stage in run.stages[:-1])
    pairs = zip(then, run.last.by_experience[measure], strict=False)
    drops = [first - last for first, last in pairs if first is not None and last is not None]
    return fmean(drops) if drops else None


def over_seeds(values: Iterable[float | None]) -> Estimate | None:
    known = [100 * value for value in values if value is not None]
    if not known:
        return None
    return Estimate(fmean(known), stdev(known) if len(known) > 1 else None, len(known), 0, None)


def _wilson(per_cent: float, images: int) -> tuple[float, float]:
    low, high = interval(round(per_cent / 100 * images) / images, images)
    return 100 * low, 100 * high


def _by_strength(attacks: set[str]) -> list[str]:
    """Attacks of unknown strength come last."""
    known = [attack for attack in STRONGEST_FIRST if attack in attacks]
    return known + sorted(attacks.difference(known))
