"""Tables in each text format. Whatever a user called a thing stays text."""

import re
from collections.abc import Callable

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
    lines = ["  ".join(cells).rstrip() for cells in _aligned(table, one_line)]
    notes = ["", *map(one_line, table.notes)] if table.notes else []
    return "\n".join([one_line(table.title), "", *lines, *notes])


def to_markdown(table: Table) -> str:
    header, *rows = _aligned(table, _markdown)
    rule = [
        "-" * max(len(cell) - 1, 2) + ("-" if column < table.text_columns else ":")
        for column, cell in enumerate(header)
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
    notes = ["", *map(_markdown, table.notes)] if table.notes else []
    return "\n".join([f"## {_markdown(table.title)}", "", *lines, *notes, ""])


def to_latex(table: Table) -> str:
    names = table.text_columns
    header, *rows = (
        "    " + " & ".join([*cells[:names], *map(_stacked, cells[names:])]) + r" \\"
        for cells in _aligned(table, _latex)
    )
    columns = ("l" * names).ljust(len(table.header), "r")
    caption = _latex(" ".join([f"{table.title}.", *table.notes]))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{caption}}}",
        r"  \smallskip",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{columns}}}",
        r"    \toprule",
        header,
        r"    \midrule",
        *rows,
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def to_csv(frame: pd.DataFrame) -> str:
    frame = frame.map(_spreadsheet).rename(columns=_spreadsheet)
    return frame.to_csv(index=False, float_format="%.8g", lineterminator="\n")


def _aligned(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, escaped and padded to their column's width."""
    rows = [list(map(escape, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(width) if column < table.text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def _markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", one_line(text).translate(LATEX_SPECIALS))


def _stacked(cell: str) -> str:
    """A LaTeX cell with its remark on a second line, which keeps the table narrow."""
    first, *rest = re.split(r" (?=\()|(?<=:) ", cell.strip(), maxsplit=1)
    if not rest:
        return cell
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{first}\\\scriptsize {rest[0]}\end{{tabular}}"


def _spreadsheet(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
