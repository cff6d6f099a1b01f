"""Keeping users' text as text in terminals, shells and spreadsheets."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def spreadsheet_text(cell: Any) -> Any:
    """Text that a spreadsheet will not run as a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def for_shell(path: Path) -> str:
    """`path` as one word of a command that is to be typed in the working folder."""
    short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    text = str(path.absolute() if str(short).startswith("-") else short)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:\\/-]+", text) else f'"{text}"'  # cmd knows no single quotes
