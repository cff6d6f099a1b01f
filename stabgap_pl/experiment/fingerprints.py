"""Digests of the code and data that a config only names."""

import os
import re
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from stabgap_pl.data.sources import image_folder
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.loading import digest_as_loaded, modules_from
from stabgap_pl.experiment.own_code import own_code
from stabgap_pl.experiment.user_code import imported_object, is_newer_than_its_import, is_users_file, source_files
from stabgap_pl.storage.configs import CONFIG_SUFFIXES, flatten
from stabgap_pl.storage.identity import CONTENT_OF, OWN_CODE, setting_of_config
from stabgap_pl.storage.schemas import Setting

_OUTPUT = re.compile(r"(^|_)(out|output|save|log|logs|dest|dump|results?|write)(_|$|file|path|dir)")

_without_a_file: dict[int, tuple[object, str]] = {}


def identify(config: Mapping[str, Any]) -> Setting:
    """A run's setting, from its full config. The classes that it names must have been imported."""
    setting, dataset = setting_of_config(config), flatten(config).get("data.dataset")
    contents = contents_named_in(setting, {key for key in setting if key.startswith(("model.", "data.init_args."))})
    if dataset and (folder := image_folder(dataset, Path.cwd())):
        contents[f"{CONTENT_OF}{setting['data.dataset']}"] = digest_as_loaded(str(folder), lambda: [folder]) or ""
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
    return digest_as_loaded(str(path), lambda: [path])


def _content_of_code(name: str) -> str | None:
    def files() -> list[Path]:
        paths = source_files(name)
        for file in modules_from(filter(is_users_file, paths)).values() if paths else ():
            if is_newer_than_its_import(Path(file)):
                raise InputError(
                    f"{file} has been edited since this process imported it. Restart Python, or reload it."
                )
        return paths

    if name.startswith("__main__.") and not hasattr(sys.modules["__main__"], "__file__"):
        found = imported_object(name)  # in a notebook, only the very same object is known to be the same code
        return _without_a_file.setdefault(id(found), (found, uuid.uuid4().hex[:12]))[1]
    home = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None) or Path.cwd()
    return digest_as_loaded(f"{name} of {home}", files)
