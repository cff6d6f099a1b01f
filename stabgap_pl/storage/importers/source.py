"""What every reader hands on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stabgap_pl.limits import MAX_CURVE_FILE_BYTES, check_count
from stabgap_pl.metrics.curves import Steps, Values
from stabgap_pl.storage.importers.names import is_alike, split_run

EVENT_FILES = "*tfevents*"


class Origin(Enum):
    """Who wrote a file, which decides how it numbers steps."""

    STABGAP = auto()
    LIGHTNING = auto()
    PERHAPS_LIGHTNING = auto()
    AVALANCHE = auto()
    AVALANCHE_TABLE = auto()
    HUGGING_FACE = auto()
    OTHER = auto()


class Series(NamedTuple):
    """Points without missing values. `rows` is the place of each in its log, which orders those of different series."""

    rows: Steps
    steps: Steps
    values: Values
    has_percent_signs: bool = False

    def take(self, which: NDArray[np.bool_] | NDArray[np.intp]) -> Series:
        return self._replace(rows=self.rows[which], steps=self.steps[which], values=self.values[which])

    def by_step(self) -> Series:
        is_sorted = (self.steps[1:] >= self.steps[:-1]).all()
        return self if is_sorted else self.take(np.argsort(self.steps, kind="stable"))

    def first_conflict(self) -> int | None:
        """The first step that has different values."""
        _, steps, values, _ = self.by_step()
        found = steps[1:][(steps[1:] == steps[:-1]) & (values[1:] != values[:-1])]
        return int(found[0]) if len(found) else None


@dataclass(frozen=True)
class Source:
    """Named series of numbers.

    Attributes:
        read: The series of a name, in the file's order.
        diverged_column: The name of a series whose end shows that the run diverged, if there is one.
        step_name: A table's step column.
        row_tasks: The task of each row, in a table with a row for each task.
        file_starts: The first row of each later file, in a log that is made of several.
    """

    path: Path
    names: list[str]
    read: Callable[[str], Series]
    origin: Origin
    diverged_column: str | None = None
    step_name: str = "step"
    row_tasks: NDArray[np.object_] | None = None
    file_starts: tuple[int, ...] = ()

    @property
    def is_wandb_chart(self) -> bool:
        return any(name.upper().endswith("__MIN") for name in self.names)

    @property
    def may_be_sampled(self) -> bool:
        """W&B's charts keep a sample of the rows. So does its `history()`, whose `_step` then has holes."""
        if self.is_wandb_chart or "_step" not in self.names:
            return self.is_wandb_chart
        return bool((np.diff(np.unique(self.read("_step").values)) > 1).any())

    def find(self, *candidates: str, beside: str = "") -> str | None:
        """The first of `candidates` that is here, whatever its case and punctuation, and in the run of `beside`."""
        for candidate in candidates:
            candidate = split_run(beside)[0] + candidate
            if candidate in self.names:
                return candidate
            alike = [name for name in self.names if is_alike(name, candidate)]
            if len(alike) == 1:
                return alike[0]
        return None


def concatenate(parts: Sequence[Series]) -> Series:
    rows, steps, values, signs = zip(*parts, strict=True)
    return Series(np.concatenate(rows), np.concatenate(steps), np.concatenate(values), any(signs))


def chain(sources: Sequence[Source]) -> Source:
    """One log from files that follow each other in time."""
    starts = [index * MAX_CURVE_FILE_BYTES for index in range(len(sources))]  # no file has more rows than bytes

    def read(name: str) -> Series:
        parts = ((start, one.read(name)) for start, one in zip(starts, sources, strict=True) if name in one.names)
        return concatenate([part._replace(rows=part.rows + start) for start, part in parts])

    names = list(dict.fromkeys(name for one in sources for name in one.names))
    diverged = next((one.diverged_column for one in sources if one.diverged_column), None)
    return replace(sources[0], names=names, read=read, diverged_column=diverged, file_starts=tuple(starts[1:]))


def check_size(files: list[Path], what: Path) -> None:
    size = sum(file.stat().st_size for file in files)
    check_count(f"The size in bytes of {what}", size, least=0, most=MAX_CURVE_FILE_BYTES)
