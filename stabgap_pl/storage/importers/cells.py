"""Numbers as people write them: with percent signs, decimal commas and marks between thousands."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Values

_MISSING = ["", "na", "n/a", "#n/a", "null", "none", "-"]
_OTHER_MARK = {".": ",", ",": "."}
_SPACE_BETWEEN_THOUSANDS = "(?<=\\d)[ '\u2019\u00a0\u2009\u202f](?=\\d{3}(?!\\d))"
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,250 is 1250 or 1.25


def decimal_mark(text: str) -> str | None:
    """The mark that the text's numbers show to be the decimal one.

    >>> decimal_mark("1.000;87,5"), decimal_mark("1,000;0.875"), decimal_mark("1,000;87")
    (',', '.', None)
    """
    sure = r"(?<![\w.,])(0[M]\d+|\d+[M](\d\d?|\d{4,})|\d{4,}[M]\d+)(?![\d.,])"
    marks = [mark for mark in ".," if mark in text and re.search(sure.replace("M", mark), text)]
    return marks[0] if len(marks) == 1 else None


@dataclass(frozen=True)
class Cells:
    """Reads the columns of one file.

    Attributes:
        mark: Gives the file's decimal mark, if that is known. Few files need it.
        may_be_large: Whether a score can be in the thousands, as a perplexity can.
    """

    path: Path
    mark: Callable[[], str | None]
    separator: str
    may_be_large: bool

    def scores(self, column: pd.Series[float]) -> tuple[Values, bool]:
        """The numbers, and whether they have percent signs."""
        if pd.api.types.is_numeric_dtype(column):
            return np.asarray(column, np.float64), False
        codes, text = _distinct(column)
        signed = np.asarray(text.str.contains("%", regex=False), bool)
        values = self._numbers(column, codes, text.str.strip("% \u00a0\u202f"), self._mark_in_scores)
        if signed.any() and (unsure := ~signed & (values > 0) & (values <= 1)).any():
            self._refuse(column, unsure[codes], "has no % sign as others do, so it may be a fraction. Add the sign")
        return values[codes], bool(signed.any())

    def steps(self, column: pd.Series[float]) -> Values:
        if pd.api.types.is_numeric_dtype(column):
            return np.asarray(column, np.float64)
        codes, text = _distinct(column)
        return self._numbers(column, codes, text, self._mark_in_steps)[codes]

    def _numbers(
        self,
        column: pd.Series[float],
        codes: NDArray[np.intp],
        text: pd.Series[str],
        settle: Callable[[pd.Series[str], str], str | None],
    ) -> Values:
        text = text.mask(text.isin(_MISSING), "nan").str.replace("\N{MINUS SIGN}", "-")
        text = text.str.replace(_SPACE_BETWEEN_THOUSANDS, "", regex=True)
        either = np.asarray(text.str.fullmatch(_EITHER), bool)
        # The column's other numbers may show what the mark in those is.
        sure = text[~either]
        grouping = [mark for mark in ".," if sure.str.contains(rf"\d[{mark}]\d{{3}}[.,]\d").any()]
        marks = [_OTHER_MARK[mark] for mark in grouping] or [
            mark for mark in ".," if sure.str.contains(f"[{mark}]").any()
        ]
        mark = marks[0] if len(marks) == 1 else None
        if either.any() and mark is None:
            found = {cell[-4] for cell in text[either]}
            if (mark := settle(text, found.pop()) if len(found) == 1 else self.mark()) is None:
                problem = "may be in thousands or have decimals. Name the decimal mark with --decimal point or comma"
                self._refuse(column, either[codes], problem)
        if mark is not None and (either.any() or grouping):
            grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+([{mark}]\d*)?")
            text = text.mask(grouped, text.str.replace(_OTHER_MARK[mark], "", regex=False))
        text = text.str.replace(",", ".")
        try:
            return text.to_numpy(object).astype(float)
        except ValueError:
            wrong = pd.to_numeric(text, errors="coerce").isna() & (text != "nan")
            self._refuse(column, np.asarray(wrong)[codes], "is not a number")

    def _mark_in_scores(self, text: pd.Series[str], found: str) -> str | None:
        return (self.mark() or ("." if found == "." else None)) if self.may_be_large else found

    def _mark_in_steps(self, text: pd.Series[str], found: str) -> str | None:
        mark = self.mark() or ("." if self.separator == "," else None)
        is_whole = text[text.str.fullmatch(_EITHER)].str.endswith("000").all()
        # A format that wrote step 1 as 1.000 would not write step 900 as 900.
        if text.str.fullmatch(r"\d+").any() or not is_whole:
            if mark == found:
                raise InputError(
                    f"{self.path} uses {found!r} as its decimal mark, and also between the thousands of its steps. "
                    "Write the steps without it."
                )
            return _OTHER_MARK[found]
        return mark

    def _refuse(self, column: pd.Series[float], wrong: NDArray[np.bool_], problem: str) -> NoReturn:
        row = int(wrong.argmax())
        cell = str(column.iloc[row])[:40]
        raise InputError(f"{self.path}: {cell!r} in column {column.name!r}, data row {row + 1}, {problem}.") from None


def _distinct(column: pd.Series[float]) -> tuple[NDArray[np.intp], pd.Series[str]]:
    """Text is slow to work on, and scores repeat."""
    codes, cells = pd.factorize(column.fillna("").astype(str))
    return codes, pd.Series([cell.strip().lower() for cell in cells], dtype=object)
