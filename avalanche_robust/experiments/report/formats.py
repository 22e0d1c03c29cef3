"""Tables in each text format. Whatever a user called a thing stays text."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from .tables import Table

# An underscore inside a word is no markup.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
FORMULA_STARTS = ("=", "+", "-", "@")
LATEX_SPECIALS = str.maketrans(
    {
        **{special: "\\" + special for special in "&%$#_{}"},
        # At the start of a row these would be read as arguments of the line break before it.
        **{special: "{" + special + "}" for special in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


def one_line(text: str) -> str:
    """Line breaks and control characters would break a row, or drive a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def to_text(table: Table) -> str:
    body = _tabulated(table, one_line, "plain")
    notes = ["", *map(one_line, table.notes)] if table.notes else []
    return "\n".join([one_line(table.title), "", body, *notes])


def to_markdown(table: Table) -> str:
    notes = ["", *map(_markdown, table.notes)] if table.notes else []
    body = _tabulated(table, _markdown, "pipe")
    return "\n".join([f"## {_markdown(table.title)}", "", body, *notes, ""])


def to_latex(table: Table, label: str) -> str:
    names, frame = table.text_columns, _frame(table, _latex)
    frame.columns = [*frame.columns[:names], *map(_stacked, frame.columns[names:])]
    for row, column in np.ndindex(frame.shape):
        if column >= names:
            frame.iat[row, column] = _stacked(frame.iat[row, column], (row, column) in table.best)
    text = frame.style.hide().to_latex(
        column_format=("l" * names).ljust(len(table.header), "r"),
        caption=_latex(" ".join([f"{table.title}.", *table.notes])),
        label=label,
        hrules=True,
        position_float="centering",
    )
    shrink = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    text = text.replace("\n\\begin{tabular}{", f"\n{shrink}\n\\begin{{tabular}}{{")
    text = text.replace("\n\\end{tabular}\n", "\n\\end{tabular}}\n")
    return "% Needs \\usepackage{booktabs,graphicx}\n" + text


def to_csv(frame: pd.DataFrame) -> str:
    frame = frame.map(_spreadsheet).rename(columns=_spreadsheet)
    return frame.to_csv(index=False, float_format="%.8g", lineterminator="\n")


def _frame(table: Table, escape: Callable[[str], str]) -> pd.DataFrame:
    return (
        pd.DataFrame(table.rows, columns=table.header, dtype=object)
        .map(escape)
        .rename(columns=escape)
    )


def _tabulated(table: Table, escape: Callable[[str], str], form: str) -> str:
    sides = ["left" if i < table.text_columns else "right" for i in range(len(table.header))]
    options = {"tablefmt": form, "colalign": sides, "disable_numparse": True}
    return _frame(table, escape).to_markdown(index=False, **options)


def _markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", one_line(text).translate(LATEX_SPECIALS))


def _stacked(cell: str, bold: bool = False) -> str:
    """A LaTeX cell with its remark on a second line, which keeps the table narrow."""
    first, *rest = re.split(r" (?=\()|(?<=:) ", cell.strip(), maxsplit=1)
    first = rf"\textbf{{{first}}}" if bold else first
    if not rest:
        return first
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{first}\\\scriptsize {rest[0]}\end{{tabular}}"


def _spreadsheet(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
