"""The one table type, as terminal text, Markdown, LaTeX and CSV, with every cell staying text."""

import csv
import io
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

from tabulate import tabulate

from stabgap_pl.storage.escaping import printable, spreadsheet_text

TERMINAL_WIDTH = 100
_LEAST_NAME_WIDTH = 18
_MARKDOWN = str.maketrans({c: f"\\{c}" for c in "\\`*_[]|$~#!"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;"})
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "≥": r"$\geq$", "≤": r"$\leq$"}
    | {"≈": r"$\approx$"}
)


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are left-aligned text, the others right-aligned figures.

    Attributes:
        name: That of its files.
        records: The rows of its CSV file, in which numbers are numbers.
    """

    headers: list[str]
    rows: list[list[str]]
    name: str = ""
    title: str = ""
    note: str = ""
    text_columns: int = 1
    records: list[dict[str, Any]] = field(default_factory=list)

    def as_text(self) -> str:
        """To fit a terminal, the headers take two lines, then the first column is wrapped, then the table is split."""
        table = self if self._excess() <= 0 else replace(self, headers=[*map(_in_two_lines, self.headers)])
        longest = max((len(printable(row[0])) for row in self.rows), default=0)
        width = longest - max(0, table._excess())
        if width < min(longest, _LEAST_NAME_WIDTH) and len(self.headers) > 2:
            middle = len(self.headers) // 2 + len(self.headers) % 2
            return "\n\n".join(self._with_columns(part).as_text() for part in (slice(1, middle), slice(middle, None)))
        return table._laid_out("simple", {}, max(width, _LEAST_NAME_WIDTH))

    def as_markdown(self, *, has_markup: bool = False) -> str:
        """`has_markup` is for cells that are Markdown already, and hold none of a user's text."""
        return self._laid_out("pipe", {} if has_markup else _MARKDOWN) + "\n"

    def as_latex(self) -> str:
        """With the rules of booktabs. tabulate's own booktabs style would escape our symbols again."""
        text = self._laid_out("latex_raw", _LATEX)
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            text = text.replace(r"\hline", rule, 1)
        return text + "\n"

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, [*self.records[0]], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: spreadsheet_text(cell) for key, cell in record.items()} for record in self.records)
        mark = "" if text.getvalue().isascii() else "\N{BYTE ORDER MARK}"  # without it, Excel garbles other letters
        return mark + text.getvalue()

    def _with_columns(self, part: slice) -> Table:
        headers, *rows = ([row[0], *row[part]] for row in (self.headers, *self.rows))
        return Table(headers, rows)

    def _excess(self) -> int:
        return max(map(len, self._laid_out("simple", {}).splitlines())) - TERMINAL_WIDTH

    def _laid_out(self, style: str, escapes: dict[int, str], first_width: int | None = None) -> str:
        headers = ["\n".join(map(printable, header.split("\n"))).translate(escapes) for header in self.headers]
        rows = [[printable(cell).translate(escapes) for cell in row] for row in self.rows]
        if first_width:
            rows = [[textwrap.fill(first, first_width), *others] for first, *others in rows]
        alignment = ["left"] * self.text_columns + ["right"] * (len(headers) - self.text_columns)
        return tabulate(rows, headers, style, disable_numparse=True, colalign=alignment if rows else None)


def _in_two_lines(header: str) -> str:
    return header if "\n" in header else header.replace(" ", "\n", 1) if " " in header else f"\n{header}"


FORMATS = {"md": Table.as_markdown, "tex": Table.as_latex, "csv": Table.as_csv}
