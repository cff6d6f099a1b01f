"""What this process has loaded of the user's code and data, and loading it anew once it has been edited."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path

from stabgap_pl.data.sources import is_image, load_images
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.user_code import is_users_file, without_comments
from stabgap_pl.storage.identity import digest

_IMPORTS = "imports at "


class _Loaded:
    """Files and folders, as they were when this process read them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._states = self._read_states()
        self._digest: str | None = None

    @property
    def is_edited(self) -> bool:
        return self._read_states() != self._states

    @property
    def digest(self) -> str:
        """Of the content alone, so that a copy elsewhere has the same."""
        self._digest = self._digest or digest(sorted(map(_digest_of, self.paths)))[:12]
        return self._digest

    def was_saved_between(self, start: int, end: int) -> bool:
        return any(start < saved <= end for _, _, saved in self._states)

    def _read_states(self) -> list[tuple[Path, int, int]]:
        states = ((file, file.stat()) for path in self.paths for file in _files_in(path))
        return [(file, state.st_size, state.st_mtime_ns) for file, state in states]


_loaded: dict[str, _Loaded] = {}
_searched: list[str] = []  # the folders that `_search_in` has added to sys.path


def digest_as_loaded(name: str, find: Callable[[], list[Path]]) -> str | None:
    if name not in _loaded and (paths := find()):
        _loaded[name] = _Loaded(paths)
    return _loaded[name].digest if name in _loaded else None


@contextmanager
def with_new_modules() -> Iterator[None]:
    """Around a worker's run, which must not start from what the last one left in the user's modules."""
    for name in [name for name in _loaded if name.startswith(_IMPORTS)]:
        _unload(_loaded.pop(name).paths)
    with _noting_imports():
        yield


def anything_is_edited() -> bool:
    return any(one.is_edited for name, one in _loaded.items() if not name.startswith("__main__."))


@contextmanager
def _noting_imports() -> Iterator[None]:
    start, imported = time.time_ns(), set(sys.modules)
    try:
        yield
    finally:  # also after an error, which the user is about to mend
        # Not the late parts of a package that was there before, such as a torch built from source.
        names = (name for name in sys.modules.keys() - imported if name.partition(".")[0] not in imported)
        new = (getattr(sys.modules.get(name), "__file__", None) for name in names)
        if files := [Path(file) for file in new if isinstance(file, str) and is_users_file(Path(file))]:
            _loaded[f"{_IMPORTS}{start}"] = _Loaded(files)


@contextmanager
def loading_afresh(*folders: str) -> Iterator[None]:
    """Around the imports for a config. A worker outlives an edit, and must not train what it loaded before it.

    Modules are also sought in the working folder and in `folders`. Those come last, so they cannot shadow a package.
    """
    _search_in([str(Path.cwd()), *folders])
    _forget_edited()
    start, known = time.time_ns(), set(_loaded)
    with _noting_imports():
        yield
    if racing := [
        one for name, one in _loaded.items() if name not in known and one.was_saved_between(start, time.time_ns())
    ]:
        _forget(racing)
        raise InputError(f"{racing[0].paths[0]}, or a file that goes with it, was saved while it was read. Try again.")


def _search_in(folders: list[str]) -> None:
    """Another project may have modules of the same names."""
    for left in {*_searched} - {*folders}:
        _searched.remove(left)
        sys.path[:] = [folder for folder in sys.path if folder != left]
        _unload(path for one in _loaded.values() for path in one.paths if path.is_relative_to(left))
    for folder in folders:
        if folder not in sys.path:
            sys.path.append(folder)
            _searched.extend({folder} - {*_searched})


def _forget_edited() -> None:
    # The running script cannot be imported again, so its first digest stays the true one.
    _forget([one for name, one in _loaded.items() if not name.startswith("__main__.") and one.is_edited])


def _forget(edited: list[_Loaded]) -> None:
    if not edited:
        return
    for file in _unload(path for one in edited for path in one.paths):
        Path(cache_from_source(file)).unlink(missing_ok=True)  # it would hide an edit within the same second
    for name in [name for name, one in _loaded.items() if one in edited]:
        del _loaded[name]
    invalidate_caches()
    load_images.cache_clear()


def _unload(paths: Iterable[Path]) -> list[str]:
    modules = modules_from(paths)
    for name in modules:
        del sys.modules[name]
    return [*modules.values()]


def modules_from(paths: Iterable[Path]) -> dict[str, str]:
    wanted = {*map(str, paths)}
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return {name: file for name, file in files if isinstance(file, str) and file in wanted and name != "__main__"}


def _files_in(path: Path) -> list[Path]:
    """A folder is one of images."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders.sort()
        files += [Path(folder, name) for name in sorted(names)]
    return [file for file in files if is_image(file.relative_to(path)) and file.is_file()]


def _digest_of(path: Path) -> str:
    if is_users_file(path):
        return hashlib.sha256(without_comments(path.read_bytes())).hexdigest()
    whole = hashlib.sha256()
    for file in _files_in(path):
        with file.open("rb") as content:
            whole.update(
                os.fsencode(file.relative_to(path).as_posix()) + hashlib.file_digest(content, "sha256").digest()
            )
    return whole.hexdigest()
