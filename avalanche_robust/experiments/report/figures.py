"""Accuracy by stage, robust against clean accuracy and against time, and forgetting maps."""

import io
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .comparisons import Comparison, Row, grouped
from .formats import one_line
from .measures import estimate, span, strongest_shared, title
from .runs import Run

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's name may hold dollar signs
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "grid.color": "0.9",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # conferences refuse Type 3
    "savefig.dpi": 130,
}
COLOURS = [f"C{index}" for index in range(10) if index != 7]  # grey is too like the ceiling
MARKERS = "osD^vPX"  # 7 markers and 9 colours make 63 different pairs
POINT_SIZE = 8
DASHES = ("-", "-.", ":")
LEGEND_LINE_INCHES = 0.21
MAPS_ACROSS = 5
MOST_LABELLED_STAGES = 10


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes


def draw_figures(comparison: Comparison) -> list[Picture]:
    """Each figure for which the runs have a measure in common."""
    drawings = {"curves": curves, "tradeoff": tradeoff, "cost": cost, "forgetting": forgetting}
    pictures = []
    with matplotlib.style.context(["default", STYLE]):
        for name, draw in drawings.items():
            if drawn := draw(comparison):
                figure, caption = drawn
                figure.savefig(png := io.BytesIO(), format="png")
                figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
                pictures.append(Picture(name, caption, png.getvalue(), pdf.getvalue()))
    return pictures


def curves(comparison: Comparison) -> tuple[Figure, str]:
    """The paper's Fig. 2."""
    attack = strongest_shared(stage.attacks for run in comparison.runs for stage in run.stages)
    measures = ["clean", attack] if attack else ["clean"]
    figure, panels = _with_legend(comparison, len(measures), lines=True)
    classes_seen = sorted({seen for run in comparison.runs for seen in run.schedule})
    for axes, measure in zip(panels, measures, strict=True):
        for row, style in zip(comparison.rows, _styles(comparison.rows), strict=True):
            for runs in grouped(row.runs, lambda run: run.schedule):
                _draw_curve(axes, runs, measure, style, row.is_ceiling)
        has_domains = any(run.has_domains for run in comparison.runs)
        axes.set(
            xlabel="Stage" if has_domains else "Classes seen",
            ylabel=_axis_label(measure),
            ylim=(0, None),
        )
        axes.set_ylim(top=min(axes.get_ylim()[1], 102))
        if len(classes_seen) <= MOST_LABELLED_STAGES and _share_stages(comparison):
            axes.set_xticks(classes_seen)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))

    caption = f"Accuracy on {comparison.images} of all classes seen so far, after each stage."
    if not attack:
        caption += (
            " No attack was run at every stage of every run, so only clean accuracy is drawn."
        )
    if any(row.is_ceiling for row in comparison.rows):
        caption += " The ceiling learns all classes at once, so it bounds only the last stage."
    if not _share_stages(comparison):
        caption += " Seeds whose stages differ in size have a line each."
    elif any(len(row.runs) > 1 for row in comparison.rows):
        caption += " Bands span one standard deviation over seeds either way."
    return figure, caption


def tradeoff(comparison: Comparison) -> tuple[Figure, str] | None:
    attack = strongest_shared(run.last.attacks for run in comparison.runs)
    if not attack:
        return None
    figure, (axes,) = _with_legend(comparison, 1, lines=False)
    for row, style in zip(comparison.rows, _styles(comparison.rows), strict=True):
        clean, robust = estimate(row.runs, "clean"), estimate(row.runs, attack)
        assert clean and robust
        style["markersize"] = POINT_SIZE
        axes.errorbar(clean.mean, robust.mean, robust.std, clean.std, elinewidth=1, **style)
    axes.margins(0.1)
    axes.set(xlabel=_axis_label("clean"), ylabel=_axis_label(attack))
    caption = f"Clean against robust accuracy on {comparison.images}, after the last stage."
    if any(run.last.samples[attack] < run.last.samples["clean"] for run in comparison.runs):
        sizes = span(run.last.samples[attack] for run in comparison.runs)
        note = f"Attacked on a sample of {sizes} images"
        axes.annotate(note, (0.02, 0.97), xycoords="axes fraction", va="top", fontsize=9)
    if any(len(row.runs) > 1 for row in comparison.rows):
        caption += " Bars span one standard deviation over seeds either way."
    return figure, caption


def cost(comparison: Comparison) -> tuple[Figure, str] | None:
    attack = strongest_shared(run.last.attacks for run in comparison.runs)
    if not attack:
        return None
    figure, (axes,) = _with_legend(comparison, 1, lines=False)
    for row, style in zip(comparison.rows, _styles(comparison.rows), strict=True):
        robust = estimate(row.runs, attack)
        assert robust
        style["markersize"] = POINT_SIZE
        axes.errorbar(row.train_seconds / 60, robust.mean, robust.std, elinewidth=1, **style)
    axes.update_datalim([(0, 0)])
    axes.margins(0.1)
    axes.set(xlabel="Training (min)", ylabel=_axis_label(attack), xlim=(0, None), ylim=(0, None))
    return figure, (
        f"Robust accuracy on {comparison.images} after the last stage, against the time of "
        "training on whatever hardware ran it."
    )


def forgetting(comparison: Comparison) -> tuple[Figure, str] | None:
    maps = []
    for row in comparison.rows:
        schedules = [] if row.is_ceiling else grouped(row.runs, lambda run: run.schedule)
        for runs in schedules:
            seeds = ", ".join(str(run.seed) for run in runs)
            maps.append((f"{row.label}, seed {seeds}" if len(schedules) > 1 else row.label, runs))
    measured = [stage.by_experience for _, runs in maps for run in runs for stage in run.stages]
    attack = strongest_shared(measured) if measured else None
    if not attack:
        return None

    down = math.ceil(len(maps) / MAPS_ACROSS)
    across = math.ceil(len(maps) / down)
    figure = Figure(figsize=(2.6 * across + 1.4, 2.7 * down + 0.9))
    panels = [figure.add_subplot(down, across, place + 1) for place in range(len(maps))]
    grids = [_forgetting_grid(runs, attack) for _, runs in maps]
    top = max(1, *(np.nanmax(grid) for grid in grids))
    for axes, (label, _), grid in zip(panels, maps, grids, strict=True):
        _draw_map(axes, label, grid, top)
    bar = figure.colorbar(
        panels[0].collections[0], ax=panels, label=_axis_label(attack), shrink=min(1, 1.5 / down)
    )
    bar.solids.set_rasterized(False)  # type: ignore[union-attr]
    figure.supxlabel("Experience tested", fontsize=10)
    figure.supylabel("After stage", fontsize=10)
    return figure, (
        f"Robust accuracy on each experience's {comparison.images} after each stage, as the mean "
        "over seeds with the same stages. Read down a column to see an experience being forgotten."
    )


def _draw_curve(
    axes: Axes, runs: list[Run], measure: str, style: dict[str, Any], is_ceiling: bool
) -> None:
    values = 100 * np.array([[stage.accuracy[measure] for stage in run.stages] for run in runs])
    mean, classes_seen = values.mean(axis=0), runs[0].schedule
    axes.plot(classes_seen, mean, clip_on=False, **style)
    if is_ceiling:
        axes.axhline(mean[-1], color=style["color"], linestyle=style["linestyle"])
    elif len(runs) > 1:
        std = values.std(axis=0, ddof=1)
        axes.fill_between(classes_seen, mean - std, mean + std, fc=style["color"], alpha=0.13)


def _forgetting_grid(runs: list[Run], attack: str) -> np.ndarray:
    """Per cent, stage by experience; NaN where the experience is still to come."""
    rows = [
        100 * np.array([stage.by_experience[attack] for stage in stages], float).mean(axis=0)
        for stages in zip(*(run.stages for run in runs), strict=True)
    ]
    return np.array(
        [np.pad(row, (0, len(rows) - len(row)), constant_values=np.nan) for row in rows]
    )


def _draw_map(axes: Axes, label: str, grid: np.ndarray, top: float) -> None:
    stages = len(grid)
    edges = np.arange(stages + 1) + 0.5
    axes.pcolormesh(edges, edges, grid, vmin=0, vmax=top)  # an image would be no vector in a PDF
    axes.set(aspect=1, ylim=(edges[-1], edges[0]))
    axes.set_title(_wrap(label, 28), fontsize=10)
    ticks = range(1, stages + 1, math.ceil(stages / MOST_LABELLED_STAGES))
    axes.set(xticks=ticks, yticks=ticks)
    axes.tick_params(labelsize=8, length=0)
    if stages > MOST_LABELLED_STAGES:
        return
    for stage, experience in np.argwhere(~np.isnan(grid)).tolist():
        value = grid[stage, experience]
        axes.text(
            experience + 1,
            stage + 1,
            f"{value:.0f}",
            ha="center",
            va="center",
            fontsize=min(9, 65 / stages),
            color="black" if value > 0.55 * top else "white",
        )


def _with_legend(comparison: Comparison, panels: int, lines: bool) -> tuple[Figure, list[Axes]]:
    """Panels side by side, in a figure large enough for a legend of every row beside them."""
    labels = [_wrap(row.label + " (ceiling)" * row.is_ceiling, 36) for row in comparison.rows]
    legend_lines = [line for label in labels for line in label.split("\n")]
    width = 4.6 * panels + 1.2 + 0.075 * max(map(len, legend_lines))
    height = max(4.2, LEGEND_LINE_INCHES * len(legend_lines) + 1.2)
    figure = Figure(figsize=(width, height))
    axes = [figure.add_subplot(1, panels, place + 1) for place in range(panels)]
    for panel in axes:
        panel.grid()
        panel.set_axisbelow(True)
    plain: dict[str, Any] = {} if lines else {"linestyle": "", "markersize": POINT_SIZE}
    handles = [Line2D([], [], **style | plain) for style in _styles(comparison.rows)]
    legend = figure.legend(handles, ["name"] * len(handles), loc="outside right center")
    # Some matplotlib releases drop a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return figure, axes


def _styles(rows: list[Row]) -> list[dict[str, Any]]:
    styles = [
        {
            "color": COLOURS[index % len(COLOURS)],
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": DASHES[index // len(COLOURS) % len(DASHES)],
            "markersize": 5,
        }
        for index in range(len(rows))
    ]
    ceiling = {"color": "black", "linestyle": "--"}
    return [s | ceiling if row.is_ceiling else s for s, row in zip(styles, rows, strict=True)]


def _share_stages(comparison: Comparison) -> bool:
    rows = (row for row in comparison.rows if not row.is_ceiling)
    return len({run.schedule for row in rows for run in row.runs}) <= 1


def _axis_label(measure: str) -> str:
    if measure == "clean":
        return "Clean accuracy (%)"
    return f"Robust accuracy, {one_line(title(measure))} (%)"


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(one_line(text), width, max_lines=4, placeholder=" ...")
