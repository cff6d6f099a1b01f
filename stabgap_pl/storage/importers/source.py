"""What every reader hands on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from stabgap_pl.limits import MAX_CURVE_FILE_BYTES, check_count
from stabgap_pl.metrics.curves import Steps, Values

Series = tuple[Steps, Values]


class Origin(Enum):
    """Who wrote a file, which decides how it numbers steps."""

    STABGAP = auto()
    LIGHTNING = auto()
    PERHAPS_LIGHTNING = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Source:
    """Named series of numbers.

    Attributes:
        read: The steps and values of a name, in the file's order, without missing values.
        diverged_column: The name of a series whose end shows that the run diverged, if there is one.
    """

    path: Path
    names: list[str]
    read: Callable[[str], Series]
    origin: Origin
    diverged_column: str | None = None


def words(name: str) -> list[str]:
    """
    >>> words("Val/Acc_Task2 (%)")
    ['val', 'acc', 'task', '2']
    """
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def check_size(files: list[Path], what: Path) -> None:
    size = sum(file.stat().st_size for file in files)
    check_count(f"The size in bytes of {what}", size, least=0, most=MAX_CURVE_FILE_BYTES)
