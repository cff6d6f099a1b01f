"""The one table type, as terminal text, Markdown, LaTeX and CSV, with every cell staying text."""

import csv
import io
from dataclasses import dataclass

from tabulate import tabulate

from stabgap_pl.storage.escaping import printable, spreadsheet_text

_MARKDOWN = str.maketrans({c: f"\\{c}" for c in "\\`*_[]|$~#!"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;"})
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "≥": r"$\geq$"}
)


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are left-aligned text, the others right-aligned figures. `name` is for its files."""

    headers: list[str]
    rows: list[list[str]]
    name: str = ""
    title: str = ""
    note: str = ""
    text_columns: int = 1

    def as_text(self) -> str:
        return self._laid_out("simple", {})

    def as_markdown(self, *, has_markup: bool = False) -> str:
        """`has_markup` is for cells that are Markdown already, and hold none of a user's text."""
        return self._laid_out("pipe", {} if has_markup else _MARKDOWN) + "\n"

    def as_latex(self) -> str:
        return self._laid_out("latex_raw", _LATEX) + "\n"

    def as_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(spreadsheet_text, row) for row in [self.headers, *self.rows]
        )
        return "\N{BYTE ORDER MARK}" + text.getvalue()  # without it, Excel garbles ±

    def _laid_out(self, style: str, escapes: dict[int, str]) -> str:
        headers = ["\n".join(map(printable, header.split("\n"))).translate(escapes) for header in self.headers]
        rows = [[printable(cell).translate(escapes) for cell in row] for row in self.rows]
        alignment = ["left"] * self.text_columns + ["right"] * (len(headers) - self.text_columns)
        return tabulate(rows, headers, style, disable_numparse=True, colalign=alignment if rows else None)


FORMATS = {"md": Table.as_markdown, "tex": Table.as_latex, "csv": Table.as_csv}
