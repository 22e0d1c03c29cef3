"""Tables, figures and one HTML page from the results in a folder."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from avalanche_robust.files import write_atomically

from .comparisons import chosen, compare
from .figures import draw_figures
from .formats import to_csv, to_latex, to_markdown, to_text
from .page import Section, to_html
from .runs import find_runs
from .tables import ablation_table, left_out_table, main_table, numbers, stages_table

__all__ = ["write_report"]

OWN_FILE = re.compile(
    r"(curves|tradeoff|cost|forgetting)-\d+\.(png|pdf)|tables\.(md|tex|csv)|index\.html"
)
OWN_TITLE = b"<title>Robust continual learning: "


def write_report(
    folder: Path | str, *, rename: Mapping[str, str] | None = None, leave_out: Collection[str] = ()
) -> str:
    """Report on every run at or below `folder` in `folder/report`, and return its tables as text.

    Args:
        folder: One run's, a comparison's, or any above them.
        rename: Other labels for methods.
        leave_out: Methods that the report does without.
    """
    folder = Path(folder).expanduser()
    runs, left_out = find_runs(folder)
    comparisons = compare(chosen(runs, rename or {}, leave_out))
    sections = [
        Section(c, main_table(c), ablation_table(c), stages_table(c), draw_figures(c))
        for c in comparisons
    ]
    tables = {
        f"tab:{kind}-{number}": table
        for number, section in enumerate(sections, start=1)
        for kind in ("main", "stages", "ablation")
        if (table := getattr(section, kind))
    }
    apart = [left_out_table(left_out)] if left_out else []
    texts = {
        "index.html": to_html(folder.resolve().name, sections, apart),
        "tables.md": "\n".join(map(to_markdown, [*tables.values(), *apart])),
        "tables.tex": "\n".join(map(to_latex, tables.values(), tables, strict=True)),
        "tables.csv": to_csv(numbers(comparisons)),
    }
    files = {name: text.encode() for name, text in texts.items()}
    for number, section in enumerate(sections, start=1):
        for picture in section.pictures:
            files |= {
                f"{picture.name}-{number}.{end}": getattr(picture, end) for end in ("png", "pdf")
            }
    _replace_report(folder / "report", files)
    shown = [table for s in sections for table in (s.main, s.stages) if table]
    return "\n\n".join(map(to_text, shown + apart))


def _replace_report(out: Path, files: dict[str, bytes]) -> None:
    out.mkdir(exist_ok=True)
    earlier, page = [f for f in out.iterdir() if OWN_FILE.fullmatch(f.name)], out / "index.html"
    texts = [file for file in earlier if file.suffix not in (".png", ".pdf")]
    if texts and not (page.exists() and OWN_TITLE in page.read_bytes()):
        raise ValueError(f"{out} is no report of runs, and its {texts[0].name} would be lost.")
    for name, content in files.items():
        write_atomically(out / name, content)
    for file in earlier:
        if file.name not in files:
            file.unlink()
