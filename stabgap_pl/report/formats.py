"""A table as Markdown, LaTeX and CSV, with every cell staying text."""

import csv
import io
from collections.abc import Callable

from tabulate import tabulate

from stabgap_pl.escaping import printable, spreadsheet_text
from stabgap_pl.report.tables import Table

_MARKDOWN = str.maketrans({c: f"\\{c}" for c in "\\`*_[]|$~#!"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;"})
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "≥": r"$\geq$"}
)


def as_markdown(table: Table) -> str:
    return _tabulated(table, "pipe", _MARKDOWN)


def as_latex(table: Table) -> str:
    return _tabulated(table, "latex_raw", _LATEX)


def as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_text, row) for row in [table.headers, *table.rows])
    return "\N{BYTE ORDER MARK}" + text.getvalue()  # without it, Excel garbles ±


FORMATS: dict[str, Callable[[Table], str]] = {"md": as_markdown, "tex": as_latex, "csv": as_csv}


def _tabulated(table: Table, style: str, escapes: dict[int, str]) -> str:
    headers, *rows = ([printable(cell).translate(escapes) for cell in row] for row in [table.headers, *table.rows])
    alignment = ["left", *["right"] * (len(headers) - 1)] if rows else None
    return tabulate(rows, headers, style, disable_numparse=True, colalign=alignment) + "\n"
