"""What the tables say, as plain text that no format has escaped yet."""

from dataclasses import dataclass, field

import pandas as pd

from . import paper
from .comparisons import Comparison, Row, list_options
from .measures import Estimate, estimate, final_measures, span, title
from .runs import LeftOut

MISSING = "-"
HEADLINE_OPTIONS = ("preset", "model", "eps", "epochs", "mem_size")


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns hold names, and the rest figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1


def main_table(comparison: Comparison) -> Table:
    names = [[row.label] for row in comparison.rows]
    return _accuracy_table(comparison.title, comparison, comparison.rows, ["Method"], names)


def ablation_table(comparison: Comparison) -> Table | None:
    """The paper's Table 3, if either of the two methods that only it needs was run."""
    rows = [row for row in comparison.rows if row.method in paper.ABLATION]
    if {row.method for row in rows} <= {"mixup", "taba"}:
        return None
    names = [[row.label, paper.ABLATION[row.method]] for row in rows]
    header = ["Method", "Change to mixup"]
    return _accuracy_table(f"Ablation: {comparison.title}", comparison, rows, header, names)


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
            record |= {f"{m}_paper": value for m, value in paper.published(row.runs[0]).items()}
            records.append(record)
    return pd.DataFrame(records) if records else pd.DataFrame(columns=["table", "method"])


def _accuracy_table(
    name: str, comparison: Comparison, rows: list[Row], header: list[str], names: list[list[str]]
) -> Table:
    measures = final_measures([run for row in rows for run in row.runs])
    columns = [("Seeds", [str(len(row.runs)) for row in rows])]
    columns += [(title(measure), [_cell(row, measure) for row in rows]) for measure in measures]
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
    )


def _cell(row: Row, measure: str) -> str:
    found = estimate(row.runs, measure)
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
    usual = {n: comparison.options[n] for n in HEADLINE_OPTIONS if n in comparison.options}
    if usual:
        lead = "Unless a row says otherwise" if any(row.options for row in rows) else "Options"
        notes.append(f"{lead}: {list_options(usual)}.")
    return notes


def _parts(found: Estimate) -> dict[str, float | None]:
    parts = {"mean": found.mean, "std": found.std, "seeds": found.seeds, "n": found.images}
    if found.interval:
        parts["low"], parts["high"] = found.interval
    return parts
