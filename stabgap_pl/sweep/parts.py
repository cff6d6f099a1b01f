"""A sweep file may hold several sweeps, each of which gets a folder."""

import re
from pathlib import Path
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.storage.configs import checked_section, flatten, read_config
from stabgap_pl.sweep.settings import overlaid
from stabgap_pl.sweep.spec import KEYS

_FOLDER_NAME = re.compile(r"\w[\w-]{0,79}")
_FOLDERS_OF_A_SWEEP = ("runs", "failed", "report")


def read_parts(path: Path, only: str | None = None) -> dict[str, dict[str, Any]]:
    """The keys of each sweep, by the name of its folder. A file without `parts` is one sweep, named ""."""
    shared = checked_section(read_config(path), str(path), (*KEYS, "parts"))
    parts = shared.pop("parts", None)
    parts = {str(name): one for name, one in parts.items()} if isinstance(parts, dict) else parts
    if only is not None and not (isinstance(parts, dict) and only in parts):
        listed = f"its parts are {', '.join(parts)}" if isinstance(parts, dict) else "it has no `parts`"
        raise InputError(f"--only-part {only} is not in {path}: {listed}.")
    if parts is None:
        return {"": shared}
    if not isinstance(parts, dict) or not parts:
        raise InputError("`parts` must map names to sweeps, as in `permuted: {set: {data.task_type: permuted}}`.")
    taken = [*_FOLDERS_OF_A_SWEEP]
    for name in parts:
        if not _FOLDER_NAME.fullmatch(name) or name.casefold() in taken:
            raise InputError(f"A part is a folder, and cannot be called {name!r}. Use letters, digits, _ and -.")
        taken.append(name.casefold())
    own = {name: checked_section({} if one is None else one, f"parts.{name}", KEYS) for name, one in parts.items()}
    return {name: _joined(shared, one) for name, one in own.items() if only in (None, name)}


def _joined(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A part's keys replace the file's, except that its `set` and its rows are added to the file's.

    >>> _joined({"seeds": 5, "set": {"a": 1, "b": 2}}, {"seeds": 3, "set": {"b": 4}})
    {'seeds': 3, 'set': {'a': 1, 'b': 4}}
    """
    joined = shared | own
    if isinstance(shared.get("set"), dict) and isinstance(own.get("set"), dict):
        depth = 1 if "function" in joined else 8
        joined["set"] = overlaid(flatten(shared["set"], depth), flatten(own["set"], depth))
    if isinstance(shared.get("compare"), dict) and isinstance(own.get("compare"), dict):
        dropped = [name for name, row in own["compare"].items() if row is None and name in shared["compare"]]
        joined["compare"] = {k: row for k, row in (shared["compare"] | own["compare"]).items() if k not in dropped}
    return joined
