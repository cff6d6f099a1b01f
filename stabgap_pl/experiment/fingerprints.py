"""Digests of the code and data that a config only names, kept true to what this process has loaded."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from stabgap_pl.data.sources import image_folder, load_images
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.own_code import own_code
from stabgap_pl.experiment.user_code import is_users_file, source_files, without_comments
from stabgap_pl.storage.configs import CONFIG_SUFFIXES
from stabgap_pl.storage.identity import CONTENT_OF, OWN_CODE, digest, setting_of_config
from stabgap_pl.storage.schemas import Setting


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


def identify(config: Mapping[str, Any]) -> Setting:
    """A run's setting, from its full config. The classes that it names must have been imported."""
    setting = setting_of_config(config)
    contents = {text: _content_of(key, text) for key, value in setting.items() for text in _texts_in(value)}
    return setting | {CONTENT_OF + text: found for text, found in contents.items() if found} | {OWN_CODE: own_code()}


def anything_is_edited() -> bool:
    return any(one.is_edited for name, one in _loaded.items() if not name.startswith("__main__."))


@contextmanager
def loading_afresh() -> Iterator[None]:
    """Around the imports for a config. A worker outlives an edit, and must not train what it loaded before it."""
    _forget_edited()
    start, known, imported = time.time_ns(), set(_loaded), set(sys.modules)
    try:
        yield
    finally:  # also after an error, which the user is about to mend
        new = (getattr(sys.modules.get(name), "__file__", None) for name in sys.modules.keys() - imported)
        if files := [Path(file) for file in new if isinstance(file, str) and is_users_file(Path(file))]:
            _loaded[f"imports at {start}"] = _Loaded(files)
    if racing := [
        one for name, one in _loaded.items() if name not in known and one.was_saved_between(start, time.time_ns())
    ]:
        _forget(racing)
        raise InputError(f"{racing[0].paths[0]}, or a file that goes with it, was saved while it was read. Try again.")


def _forget_edited() -> None:
    # The running script cannot be imported again, so its first digest stays the true one.
    _forget([one for name, one in _loaded.items() if not name.startswith("__main__.") and one.is_edited])


def _forget(edited: list[_Loaded]) -> None:
    if not edited:
        return
    files = {str(path) for one in edited for path in one.paths}
    for name, module in list(sys.modules.items()):
        if (file := vars(module).get("__file__") if hasattr(module, "__dict__") else None) in files:
            del sys.modules[name]
            Path(cache_from_source(file)).unlink(missing_ok=True)  # it would hide an edit within the same second
    for name in [name for name, one in _loaded.items() if one in edited]:
        del _loaded[name]
    invalidate_caches()
    load_images.cache_clear()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _content_of(key: str, text: str) -> str | None:
    """Any other file that a callback names may be its output."""
    path = image_folder(text, Path.cwd()) if key == "data.dataset" else None
    if (key.startswith("model.") or text.endswith(CONFIG_SUFFIXES)) and os.path.isfile(os.path.expanduser(text)):  # noqa: PTH111, PTH113
        path = Path(text).expanduser().absolute()
    name = str(path or text)
    if name not in _loaded and (paths := [path] if path else source_files(text)):
        _loaded[name] = _Loaded(paths)
    return _loaded[name].digest if name in _loaded else None


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return [file for file in files if file.is_file()]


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
