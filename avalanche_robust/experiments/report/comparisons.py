"""Which runs share a row, which rows share a table, and what each is called."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any, TypeVar

from . import paper
from .runs import INCIDENTAL, Run

T = TypeVar("T")

TASK_OPTIONS = ("setting", "stages", "holdout")
CEILING = "joint"


@dataclass(frozen=True)
class Row:
    """The seeds of one experiment. `options` are those that set it apart in its table."""

    method: str
    options: dict[str, str]
    runs: list[Run]

    @property
    def label(self) -> str:
        return f"{self.method} ({list_options(self.options)})" if self.options else self.method

    @property
    def train_seconds(self) -> float:
        return fmean(run.train_seconds for run in self.runs)

    @property
    def is_ceiling(self) -> bool:
        return self.runs[0].method["name"] == CEILING


@dataclass(frozen=True)
class Comparison:
    """Rows measured on one task. `options` hold wherever a row does not say otherwise."""

    title: str
    options: dict[str, str]
    rows: list[Row]

    @property
    def runs(self) -> list[Run]:
        return [run for row in self.rows for run in row.runs]

    @property
    def images(self) -> str:
        return "held-out training images" if self.runs[0].config["holdout"] else "test images"


def compare(runs: list[Run]) -> list[Comparison]:
    tasks = sorted(grouped(runs, _task), key=lambda task: (_title(task[0]), _task(task[0])))
    titles = Counter(_title(task[0]) for task in tasks)
    comparisons = []
    for task in tasks:
        title = _title(task[0])
        if titles[title] > 1:
            title += f" (data {task[0].data['fingerprint']})"
        comparisons.append(_comparison(title, task))
    return comparisons


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def list_options(options: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _task(run: Run) -> tuple[Any, ...]:
    config = run.config
    # Setting 2 draws its own stages.
    stages = config["stages"] if config["setting"] == 1 else 0
    return run.data["fingerprint"], config["setting"], stages, config["holdout"]


def _title(run: Run) -> str:
    _, setting, stages, holdout = _task(run)
    source = run.config["data"]
    # Windows paths split at either slash, and results travel between systems.
    title = f"{PureWindowsPath(source).name or source}, Setting {setting}"
    if stages:
        title += f", {stages} stage{'' if stages == 1 else 's'}"
    if holdout:
        title += f", on held-out training images ({100 * holdout:g}%)"
    return title


def _comparison(title: str, runs: list[Run]) -> Comparison:
    ignored = (*INCIDENTAL, *TASK_OPTIONS, "method")
    names = list(dict.fromkeys(name for run in runs for name in run.config if name not in ignored))

    def options(run: Run) -> dict[str, str]:
        return {name: _show(name, run.config.get(name, "unset")) for name in names}

    def order(seeds: list[Run]) -> tuple[Any, ...]:
        config = seeds[0].config
        values = (config.get(name) for name in names)
        return (
            *_rank(seeds[0].method["name"]),
            config["method"],
            str(seeds[0].method["revision"]),
        ), [(0, value) if isinstance(value, int | float) else (1, str(value)) for value in values]

    experiments = sorted(grouped(runs, lambda run: run.experiment), key=order)
    usual = {}
    for name in names:
        value, count = Counter(options(seeds[0])[name] for seeds in experiments).most_common(1)[0]
        if count > len(experiments) / 2:
            usual[name] = value

    rows = []
    for variants in grouped(experiments, lambda seeds: seeds[0].config["method"]):
        chosen = [options(seeds[0]) for seeds in variants]
        telling = [n for n in names if any(choice[n] != usual.get(n) for choice in chosen)]
        revisions = {seeds[0].method["revision"] for seeds in variants}
        for seeds, choice in zip(variants, chosen, strict=True):
            shown = {name: choice[name] for name in telling}
            if len(revisions) > 1:
                shown["revision"] = str(seeds[0].method["revision"])
            rows.append(Row(seeds[0].config["method"], shown, seeds))
    return Comparison(title, usual, rows)


def _rank(method: str) -> tuple[int, str]:
    """The paper's methods in its order, then the rest by name, then the ceiling."""
    if method in paper.METHODS:
        return paper.METHODS.index(method), method
    return len(paper.METHODS) + (method == CEILING), method


def _show(name: str, value: object) -> str:
    if name == "eps" and isinstance(value, float) and value == round(value * 255) / 255:
        return f"{round(value * 255)}/255"
    return str(value)
