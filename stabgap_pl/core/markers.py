"""Which task a marker stands for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.storage.schemas import Marker


def plain_marker(marker: Any) -> Marker:
    """A copy that later changes in place cannot reach, and that a checkpoint can hold."""
    if type(marker) in (int, str):
        return marker  # type: ignore[no-any-return]
    if isinstance(marker, Enum):
        return marker.name
    if hasattr(marker, "tolist"):
        return plain_marker(marker.tolist())
    if isinstance(marker, list | tuple | range):
        return [plain_marker(item) for item in marker]
    if marker is None or (isinstance(marker, int | float | str) and marker == marker):
        return marker
    raise InputError(
        f"A task is identified by a number, a string or a list of them, but its marker is {marker!r:.60}. "
        "Mark it with its number, or with the name of its evaluation set."
    )


@dataclass(frozen=True)
class Markers:
    """Each marker that a run has seen, with its task; and the marker of the latest task."""

    known: tuple[tuple[Marker, int], ...] = ()
    current: Marker = None

    def looks_like_a_position(self, marker: Marker, keys: Sequence[Any]) -> bool:
        """A new number that names no set, and is below the last.

        >>> [Markers().after(2, 1).looks_like_a_position(marker, ["a", "b", "c"]) for marker in (0, 2, 3)]
        [True, False, False]
        """
        is_new = all(one != marker for one, _ in self.known) and _set_named(marker, keys) is None
        is_lower = type(marker) is int and type(self.current) is int and 0 <= marker < self.current <= len(keys)
        return is_new and is_lower and len(self.known) < len(keys)

    def after(self, marker: Marker, task: int) -> Markers:
        is_new = marker is not None and (marker, task) not in self.known
        return Markers((*self.known, (marker, task)) if is_new else self.known, marker)


def task_of(marker: Marker, markers: Markers, keys: Sequence[Any], trained: Collection[int]) -> int:
    """A marker seen before is a return to its task. The name of a set means that set, and anything else the next.

    >>> keys, seen = ["a", "b", "c"], Markers().after("c", 3).after(7, 1)
    >>> [task_of(marker, seen, keys, trained=[3, 1]) for marker in (7, "c", "b", 8, None)]
    [1, 3, 2, 2, 2]
    """
    known = markers.known
    if (earlier := next((task for one, task in known if one == marker), None)) is not None:
        return earlier
    named = _set_named(marker, keys)
    # Once a number has named no set, the numbers count tasks: 0, 1, 2 are then the sets "1", "2" and "3".
    is_counting = any(_is_number(one) and _set_named(one, keys) is None for one, _ in known) and _is_number(marker)
    if named is None or (is_counting and named in trained):
        return next(task for task in count(1) if task not in trained)
    if other := [one for one, task in known if task == named and _set_named(one, keys) != named]:
        raise InputError(
            f"The marker {marker!r} names an evaluation set that was taken for the task marked {other[0]!r}, which "
            "named none. Give every task a set of its own name, or put the sets in the order of the tasks."
        )
    return named


def _set_named(marker: Marker, keys: Sequence[Any]) -> int | None:
    for task, key in enumerate(keys, 1):
        is_plain = isinstance(key, Enum | tuple | int | float)
        if marker is not None and (str(marker) == str(key) or (is_plain and marker == plain_marker(key))):
            return task
    return None


def _is_number(marker: Marker) -> bool:
    return isinstance(marker, int | float)
