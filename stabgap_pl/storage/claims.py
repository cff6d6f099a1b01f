"""Finding a folder for a run's files without overwriting another run's."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import CURVES_FILE, METRICS_FILE


@dataclass(frozen=True)
class Claim:
    """A folder that is this run's alone."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


def local_path(folder: str, argument: str) -> Path:
    if "://" in folder:
        raise InputError(f"Curves are written row by row, which {folder} cannot take. Give a local {argument}.")
    return Path(folder).expanduser().absolute()


def claim_first_free(folders: Iterable[Path]) -> Claim | None:
    """Creating `curves.csv` is the claim, so of two runs that start together only one wins a folder."""
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                if not (folder / METRICS_FILE).exists():
                    (folder / CURVES_FILE).touch(exist_ok=False)
                    return Claim(folder)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return None


def claim_numbered(parent: Path, stem: str, first: int) -> Claim:
    """The subfolder `<stem>_N` after the highest that `parent` has."""
    claim = claim_first_free(_numbered(parent, stem, first))
    assert claim is not None
    return claim


def _numbered(parent: Path, stem: str, first: int) -> Iterator[Path]:
    taken = (re.fullmatch(rf"{stem}_(\d+)", path.name) for path in parent.glob(f"{stem}_*"))
    start = max((int(found[1]) + 1 for found in taken if found), default=first)
    return (parent / f"{stem}_{number}" for number in count(start))
