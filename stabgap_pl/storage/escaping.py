"""Keeping users' text as text in terminals and spreadsheets."""

import re
from typing import Any

# Our dashes and negative figures, such as "- (3/20)" and "-0.5 ± 0.1".
_OWN_FIGURE = re.compile(r"-( \(\d+/\d+\))?|-[\d.]+( [±\[][-\d. ,/()\]]+)?")


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def spreadsheet_text(cell: Any) -> Any:
    """Text that a spreadsheet will not run as a formula."""
    if not isinstance(cell, str) or _OWN_FIGURE.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
