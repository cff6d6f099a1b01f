"""Noticing edits to the user's classes and image folders, which a config only names."""

import sys
from importlib.util import find_spec
from pathlib import Path

from stabgap_pl.data.sources import load_images
from stabgap_pl.experiment.cli import find_user_modules
from stabgap_pl.sweep.settings import digest

_VERSIONED_PACKAGES = ("torch", "torchvision", "lightning", "stabgap_pl")
_last_seen: dict[str, str] = {}


def fingerprint(name: str) -> str:
    """Changes when the image folder, or the source file of the user's class, that `name` refers to does."""
    if (folder := Path(name).expanduser()).is_dir():
        files = ((path.relative_to(folder), path.stat()) for path in sorted(folder.rglob("*")) if path.is_file())
        return digest([(path, stat.st_size, stat.st_mtime_ns) for path, stat in files])
    module = name.rpartition(".")[0]
    if not module or module.partition(".")[0] in _VERSIONED_PACKAGES:
        return ""
    find_user_modules()
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return ""  # the check of the setting reports it
    return digest(Path(spec.origin).read_bytes().hex()) if spec and spec.origin and spec.has_location else ""


def forget_if_edited(name: str) -> None:
    """A cluster's worker outlives a sweep, and must not train the next one on what it loaded for the last."""
    now = fingerprint(name)
    if _last_seen.setdefault(name, now) != now:
        _last_seen[name] = now
        sys.modules.pop(name.rpartition(".")[0], None)
        load_images.cache_clear()
