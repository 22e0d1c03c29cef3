"""Which runs share a row, which rows share a table, and what each is called."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from avalanche_robust.experiments.protocol.names import threat_name

from . import paper
from .runs import INCIDENTAL, Run

TASK_OPTIONS = ("setting", "stages", "holdout", "first_stage", "domains", "norm", "eps")
CEILING = "joint"
SHOWN_CLASSES = 5


@dataclass(frozen=True)
class Row:
    """The seeds of one experiment. `options` are those that set it apart in its table."""

    method: str
    options: dict[str, str]
    runs: list[Run]

    @property
    def name(self) -> str:
        """The method's, without its file, arguments or any other label."""
        return self.runs[0].method["name"]

    @property
    def label(self) -> str:
        return f"{self.method} ({list_options(self.options)})" if self.options else self.method

    @property
    def train_seconds(self) -> float:
        return fmean(run.train_seconds for run in self.runs)

    @property
    def is_ceiling(self) -> bool:
        return self.name == CEILING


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
    tasks = sorted(grouped(runs, _task), key=lambda task: (_title(task[0]), str(_task(task[0]))))
    titles = Counter(_title(task[0]) for task in tasks)
    comparisons = []
    for task in tasks:
        title = _title(task[0])
        if titles[title] > 1:
            rivals = [other[0] for other in tasks if _title(other[0]) == title]
            if len({_threat(run) for run in rivals}) > 1:
                title += f", {_threat(task[0])}"
            if len({run.data["fingerprint"] for run in rivals}) > 1:
                title += f" (data {task[0].data['fingerprint']})"
        comparisons.append(_comparison(title, task))
    return comparisons


def chosen(runs: list[Run], rename: Mapping[str, str], leave_out: Collection[str]) -> list[Run]:
    """A method goes by its label, or by its bare name."""

    def names(run: Run) -> list[str]:
        return [run.config["method"], run.method["name"]]

    def renamed(run: Run) -> Run:
        label, name = names(run)
        if label not in rename and name in rename:
            label = rename[name] + "".join(label.partition("(")[1:])
        return replace(run, config=run.config | {"method": rename.get(run.config["method"], label)})

    known = {name for run in runs for name in names(run)}
    if unknown := {*rename, *leave_out} - known:
        raise ValueError(
            f"No finished run has the method {min(unknown)!r}; there are {sorted(known)}."
        )
    return [renamed(run) for run in runs if not set(names(run)) & set(leave_out)]


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def list_options(options: dict[str, str]) -> str:
    return ", ".join(
        f"{name}{' ' if ' ' in name else '='}{value}" for name, value in options.items()
    )


def _task(run: Run) -> tuple[Any, ...]:
    config = run.config
    # Setting 2 draws its own stages.
    stages = config["stages"] if config["setting"] == 1 else 0
    return (
        run.data["fingerprint"],
        config["setting"],
        stages,
        config["holdout"],
        config["first_stage"],
        _threat(run),
    )


def _threat(run: Run) -> str:
    return threat_name(run.config["norm"], run.config["eps"])


def _title(run: Run) -> str:
    _, setting, stages, holdout, first_stage, _ = _task(run)
    source = run.config["data"]
    # Windows paths split at either slash, and results travel between systems.
    title = f"{PureWindowsPath(source).name or source}, Setting {setting}"
    if stages:
        title += f", {stages} stage{'' if stages == 1 else 's'}"
    if first_stage:
        title += f", the first of {first_stage} classes"
    if domains := run.config["domains"]:
        title += f", {domains} domains"
    if run.data.get("tasks"):
        title += ", with task labels"
    if holdout:
        title += f", on held-out training images ({100 * holdout:g}%)"
    return title


def _comparison(title: str, runs: list[Run]) -> Comparison:
    ignored = (*INCIDENTAL, *TASK_OPTIONS, "method", "mem_codec")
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
    usual = {"threat": _threat(runs[0])}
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
            shown |= {name: value for run in seeds for name, value in run.remarks.items()}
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
    if name == "class_order" and isinstance(value, list) and len(value) > SHOWN_CLASSES:
        digest = hashlib.sha256(str(value).encode()).hexdigest()[:4]
        return f"[{', '.join(map(str, value[:SHOWN_CLASSES]))}, ... {digest}]"
    return str(value)
