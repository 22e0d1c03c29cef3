"""Tables, figures and one HTML page from the results in a folder."""

import re
from pathlib import Path

from .comparisons import compare
from .figures import draw_figures
from .formats import to_csv, to_latex, to_markdown, to_text
from .page import Section, to_html
from .runs import find_runs
from .tables import ablation_table, left_out_table, main_table, numbers

__all__ = ["write_report"]

FIGURE_FILE = re.compile(r"(curves|tradeoff|cost|forgetting)-\d+\.png")


def write_report(folder: Path) -> str:
    """Report on every run at or below `folder` in `folder/report`, and return the main table."""
    runs, left_out = find_runs(folder)
    comparisons = compare(runs)
    out = folder / "report"
    out.mkdir(exist_ok=True)
    for stale in out.iterdir():
        if FIGURE_FILE.fullmatch(stale.name):
            stale.unlink()

    sections = [Section(c, main_table(c), ablation_table(c), draw_figures(c)) for c in comparisons]
    for number, section in enumerate(sections, start=1):
        for picture in section.pictures:
            (out / f"{picture.name}-{number}.png").write_bytes(picture.png)

    tables = [table for s in sections for table in (s.main, s.ablation) if table]
    apart = [left_out_table(left_out)] if left_out else []
    files = {
        "tables.md": "\n".join(map(to_markdown, tables + apart)),
        "tables.tex": "\n".join(map(to_latex, tables)),
        "tables.csv": to_csv(numbers(comparisons)),
        "index.html": to_html(folder.resolve().name, sections, apart),
    }
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8")
    return "\n\n".join(map(to_text, [section.main for section in sections] + apart))
