"""What the tables say, as plain text that no format has escaped yet."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from . import paper
from .comparisons import Comparison, Row, list_options
from .measures import (
    Estimate,
    average_incremental,
    estimate,
    final_measures,
    forgetting,
    over_seeds,
    span,
    strongest_shared,
    title,
)
from .runs import LeftOut

MISSING = "-"
HEADLINE_OPTIONS = ("preset", "model", "threat", "epochs", "mem_size", "mem_per_class")
OVER_STAGES = {
    "average": ("Average", average_incremental),
    "forgetting": ("Forgetting", forgetting),
}


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns hold names, and the rest figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1
    best: frozenset[tuple[int, int]] = frozenset()  # the row and column of each column's best


def main_table(comparison: Comparison) -> Table:
    names = [[row.label] for row in comparison.rows]
    return _accuracy_table(comparison.title, comparison, comparison.rows, ["Method"], names)


def ablation_table(comparison: Comparison) -> Table | None:
    """The paper's Table 3, if either of the two methods that only it needs was run."""
    rows = [row for row in comparison.rows if row.name in paper.ABLATION]
    if {row.name for row in rows} <= {"mixup", "taba"}:
        return None
    names = [[row.label, paper.ABLATION[row.name]] for row in rows]
    header = ["Method", "Change to mixup"]
    return _accuracy_table(f"Ablation: {comparison.title}", comparison, rows, header, names)


def stages_table(comparison: Comparison) -> Table | None:
    rows = [row for row in comparison.rows if len(row.runs[0].stages) > 1]
    if not rows:
        return None
    columns = _over_stages(comparison, rows)
    best = {
        (row, column)
        for column, ((kind, _), found) in enumerate(columns.items(), start=1)
        for row in _best(rows, found, min if kind == "forgetting" else max)
    }
    return Table(
        title=f"Over the stages: {comparison.title}",
        header=[
            "Method",
            *(f"{OVER_STAGES[kind][0]}, {title(measure)}" for kind, measure in columns),
        ],
        rows=[
            [row.label, *(_text(c[i], row) for c in columns.values())] for i, row in enumerate(rows)
        ],
        notes=[
            "Average incremental accuracy (%): the mean over the stages, on all seen by then.",
            "Forgetting: each earlier stage's accuracy when new, less that at the end; the mean.",
        ],
        best=frozenset(best),
    )


def left_out_table(left_out: list[LeftOut]) -> Table:
    return Table("Not counted", ["Run", "Reason"], list(map(list, left_out)), text_columns=2)


def numbers(comparisons: list[Comparison]) -> pd.DataFrame:
    """The rows of every main table, with one number a cell."""
    records = []
    for comparison in comparisons:
        for row in comparison.rows:
            record: dict[str, object] = {
                "table": comparison.title,
                "measured_on": comparison.images,
                "method": row.method,
                "options": list_options(row.options),
                "seeds": len(row.runs),
                "train_seconds": row.train_seconds,
            }
            for measure in final_measures(comparison.runs):
                if found := estimate(row.runs, measure):
                    record |= {f"{measure}_{part}": value for part, value in _parts(found).items()}
            for (kind, measure), (found,) in _over_stages(comparison, [row]).items():
                if found:
                    record |= {
                        f"{measure}_{kind}_mean": found.mean,
                        f"{measure}_{kind}_std": found.std,
                    }
            record |= {f"{m}_paper": value for m, value in paper.published(row.runs[0]).items()}
            records.append(record)
    return pd.DataFrame(records) if records else pd.DataFrame(columns=["table", "method"])


def _accuracy_table(
    name: str, comparison: Comparison, rows: list[Row], header: list[str], names: list[list[str]]
) -> Table:
    measures = final_measures([run for row in rows for run in row.runs])
    columns = [("Seeds", [str(len(row.runs)) for row in rows])]
    best = set()
    for measure in measures:
        found = [estimate(row.runs, measure) for row in rows]
        best |= {(row, len(header) + len(columns)) for row in _best(rows, found, max)}
        columns += [(title(measure), list(map(_text, found, rows, strict=True)))]
    columns += [("Training (min)", [f"{row.train_seconds / 60:.1f}" for row in rows])]
    published = [paper.published(row.runs[0]).values() for row in rows]
    if any(published):
        cells = [" / ".join(f"{value:.2f}" for value in row) or MISSING for row in published]
        columns += [("Paper: clean / PGD / AutoAttack", cells)]
    return Table(
        title=name,
        header=header + [heading for heading, _ in columns],
        rows=[names[i] + [cells[i] for _, cells in columns] for i in range(len(rows))],
        notes=_notes(comparison, rows, measures),
        text_columns=len(header),
        best=frozenset(best),
    )


def _over_stages(
    comparison: Comparison, rows: list[Row]
) -> dict[tuple[str, str], list[Estimate | None]]:
    """Clean, and under the strongest attack that every stage of every run has."""
    attack = strongest_shared(stage.attacks for run in comparison.runs for stage in run.stages)
    return {
        (kind, measure): [over_seeds(compute(run, measure) for run in row.runs) for row in rows]
        for kind, (_, compute) in OVER_STAGES.items()
        for measure in filter(None, ("clean", attack))
    }


def _best(rows: list[Row], found: list[Estimate | None], pick: Callable[..., float]) -> list[int]:
    """Training on all classes at once is no rival."""
    means = {i: round(f.mean, 2) for i, f in enumerate(found) if f and not rows[i].is_ceiling}
    return [i for i, mean in means.items() if mean == pick(means.values())]


def _text(found: Estimate | None, row: Row) -> str:
    if not found:
        return MISSING
    text = f"{found.mean:.2f}" if found.std is None else f"{found.mean:.2f} ± {found.std:.2f}"
    remarks = []
    if found.interval:
        remarks.append(f"{found.interval[0]:.1f} to {found.interval[1]:.1f}, n={found.images}")
    if found.seeds < len(row.runs):
        remarks.append(f"{found.seeds} of {len(row.runs)} seeds")
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _notes(comparison: Comparison, rows: list[Row], measures: list[str]) -> list[str]:
    images = span(run.last.samples["clean"] for row in rows for run in row.runs)
    spread = ": mean ± standard deviation over seeds" if any(len(r.runs) > 1 for r in rows) else ""
    notes = [f"Accuracy (%) after the last stage, on {images} {comparison.images}{spread}."]
    estimates = (estimate(row.runs, measure) for row in rows for measure in measures)
    if any(found and found.interval for found in estimates):
        notes.append("In brackets: the 95% Wilson interval for the n images attacked in each run.")
    if "worst_case" in measures:
        notes.append("Worst case: the images that withstand every attack in the row.")
    usual = {
        n: comparison.options[n]
        for n in HEADLINE_OPTIONS
        if comparison.options.get(n, "None") != "None"
    }
    if usual:
        lead = "Unless a row says otherwise" if any(row.options for row in rows) else "Options"
        notes.append(f"{lead}: {list_options(usual)}.")
    return notes


def _parts(found: Estimate) -> dict[str, float | None]:
    parts = {"mean": found.mean, "std": found.std, "seeds": found.seeds, "n": found.images}
    if found.interval:
        parts["low"], parts["high"] = found.interval
    return parts
