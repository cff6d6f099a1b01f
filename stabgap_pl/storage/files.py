"""The names of a run's files, and writing that a kill cannot leave half done."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from stabgap_pl.errors import InputError

CURVES_FILE = "curves.csv"
METRICS_FILE = "metrics.json"
CONFIG_FILE = "config.yaml"
LOGS_FOLDER = "lightning_logs"
LEADING_COLUMNS = ("step", "train_task", "lr", "loss")
RAW = "raw"  # the channel of the weights being trained, where their average is scored
# Adaptive evaluation's channels: the forward passes made for a cell, and the estimate of one that was scored in full.
SHARE, ESTIMATE = "share", "estimate"
OWN_TAG_PREFIX = "stabgap/"  # of the LR, loss and task in a logger
DIVERGED_TAG = f"{OWN_TAG_PREFIX}diverged"
SHARE_TAG = f"{OWN_TAG_PREFIX}forward_share"


def column_name(channel: str, task: int) -> str:
    """The main metric's channel is "".

    >>> column_name("", 2), column_name("f1", 2)
    ('task_2', 'f1_task_2')
    """
    return f"{channel}_task_{task}" if channel else f"task_{task}"


def current(path: Path) -> Path:
    """Where the latest content of `path` is."""
    return stand_in if (stand_in := _stand_in(path)).exists() else path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then replaces `path` at once: a kill leaves the old file or the new.

    Windows lets nothing replace a file that a spreadsheet holds open. Until it is free, a file beside it stands in.
    """
    partial, stand_in = path.with_name(f".{path.name}.partial"), _stand_in(path)
    try:
        yield partial
        try:
            partial.replace(path)
        except PermissionError:
            if not stand_in.exists():
                warnings.warn(f"{path} is in use, so its new content goes to {stand_in.name}.", stacklevel=1)
            partial.replace(stand_in)
        else:
            stand_in.unlink(missing_ok=True)
    finally:
        partial.unlink(missing_ok=True)


def _stand_in(path: Path) -> Path:
    return path.with_suffix(f".new{path.suffix}")


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    if not (path := current(path)).is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial:  # json's own indenting is several times slower
        partial.write_text(msgspec.json.format(json.dumps(content, allow_nan=False)) + "\n")
