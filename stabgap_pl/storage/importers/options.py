"""What the user says about a log."""

from dataclasses import dataclass
from typing import Literal

Scale = Literal["fraction", "percent", "raw"]


@dataclass(frozen=True)
class Options:
    """Each is the argument of `stabgap analyze` with its name. None leaves a choice to the file."""

    switches: list[int] | None = None
    columns: list[str] | None = None
    step_column: str | None = None
    task_column: str | None = None
    step_offset: int | None = None
    between_tasks: Literal["ignore", "changed", "none"] | None = None
    scale: Scale | None = None
    decimal: Literal["point", "comma"] | None = None
    lower_is_better: bool = False
    higher_is_better: bool = False
