"""Digests of the code and data that a config only names, kept true to what this process has loaded."""

import hashlib
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from stabgap_pl.data.sources import image_folder, is_image, load_images
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.own_code import own_code
from stabgap_pl.experiment.user_code import (
    imported_object,
    is_newer_than_its_import,
    is_users_file,
    source_files,
    without_comments,
)
from stabgap_pl.storage.configs import CONFIG_SUFFIXES, flatten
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


_IMPORTS = "imports at "
_OUTPUT = re.compile(r"(^|_)(out|output|save|log|logs|dest|dump|results?|write)(_|$|file|path|dir)")

_loaded: dict[str, _Loaded] = {}
_without_a_file: dict[int, tuple[object, str]] = {}


def identify(config: Mapping[str, Any]) -> Setting:
    """A run's setting, from its full config. The classes that it names must have been imported."""
    setting, dataset = setting_of_config(config), flatten(config).get("data.dataset")
    contents = contents_named_in(setting, {key for key in setting if key.startswith(("model.", "data.init_args."))})
    if dataset and (folder := image_folder(dataset, Path.cwd())):
        contents[f"{CONTENT_OF}{setting['data.dataset']}"] = _digest_of_loaded(str(folder), lambda: [folder]) or ""
    return setting | contents


def contents_named_in(values: Mapping[str, Any], keys_of_inputs: Collection[str]) -> dict[str, str]:
    """The digests of stabgap, of the code and the configs that `values` name, and of any file under those keys."""
    contents = {}
    for key, value in values.items():
        for name, text in _texts_in(key.rpartition(".")[2], value):
            is_input = (key in keys_of_inputs or text.endswith(CONFIG_SUFFIXES)) and not _OUTPUT.search(name.lower())
            if found := _content_of_file(text) if is_input and _is_file(text) else _content_of_code(text):
                contents[CONTENT_OF + text] = found
    return contents | {OWN_CODE: own_code()}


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
        new = (getattr(sys.modules.get(name), "__file__", None) for name in sys.modules.keys() - imported)
        if files := [Path(file) for file in new if isinstance(file, str) and is_users_file(Path(file))]:
            _loaded[f"{_IMPORTS}{start}"] = _Loaded(files)


@contextmanager
def loading_afresh() -> Iterator[None]:
    """Around the imports for a config. A worker outlives an edit, and must not train what it loaded before it."""
    _forget_edited()
    start, known = time.time_ns(), set(_loaded)
    with _noting_imports():
        yield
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
    for file in _unload(path for one in edited for path in one.paths):
        Path(cache_from_source(file)).unlink(missing_ok=True)  # it would hide an edit within the same second
    for name in [name for name, one in _loaded.items() if one in edited]:
        del _loaded[name]
    invalidate_caches()
    load_images.cache_clear()


def _unload(paths: Iterable[Path]) -> list[str]:
    modules = _modules_from(paths)
    for name in modules:
        del sys.modules[name]
    return [*modules.values()]


def _modules_from(paths: Iterable[Path]) -> dict[str, str]:
    wanted = {*map(str, paths)}
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return {name: file for name, file in files if isinstance(file, str) and file in wanted and name != "__main__"}


def _texts_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each with the name of the argument that it is in."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, list | dict):
        for key, inner in value.items() if isinstance(value, dict) else ((name, one) for one in value):
            yield from _texts_in(str(key), inner)


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113  # pathlib raises for some texts


def _content_of_file(text: str) -> str | None:
    path = Path(text).expanduser().absolute()
    return _digest_of_loaded(str(path), lambda: [path])


def _content_of_code(name: str) -> str | None:
    def files() -> list[Path]:
        paths = source_files(name)
        for file in _modules_from(filter(is_users_file, paths)).values() if paths else ():
            if is_newer_than_its_import(Path(file)):
                raise InputError(
                    f"{file} has been edited since this process imported it. Restart Python, or reload it."
                )
        return paths

    if name.startswith("__main__.") and not hasattr(sys.modules["__main__"], "__file__"):
        found = imported_object(name)  # in a notebook, only the very same object is known to be the same code
        return _without_a_file.setdefault(id(found), (found, uuid.uuid4().hex[:12]))[1]
    return _digest_of_loaded(name, files)


def _digest_of_loaded(name: str, find: Callable[[], list[Path]]) -> str | None:
    if name not in _loaded and (paths := find()):
        _loaded[name] = _Loaded(paths)
    return _loaded[name].digest if name in _loaded else None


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
