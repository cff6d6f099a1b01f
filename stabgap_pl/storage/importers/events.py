"""TensorBoard event files, with every point."""

import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import DIVERGED_TAG
from stabgap_pl.storage.importers.names import counting_order, words
from stabgap_pl.storage.importers.source import EVENT_FILES, Origin, Series, Source, check_size

_HEADER = struct.Struct("<QI")  # a record's length and its checksum; the data and another checksum follow
_CHECKSUM_BYTES = 4


def read_events(path: Path) -> Source:
    """One event file, or a folder's, with the subfolders in which `add_scalars` puts each curve."""
    is_folder = path.is_dir()
    files = [*path.glob(EVENT_FILES), *path.glob(f"*/{EVENT_FILES}")] if is_folder else [path]
    files.sort(key=counting_order)  # the names of files begun in the same second end in .9, .10 and so on
    check_size(files, path)
    points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    written: defaultdict[Path, set[str]] = defaultdict(set)
    rows = count()
    for file in files:
        prefix = f"{file.parent.name}/" if is_folder and file.parent != path else ""
        own = written[file.parent]
        for event, row in zip(_events(file), rows, strict=False):
            # A resumed run takes back the steps from here on.
            if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                for name in own:
                    known = np.frombuffer(points[name]).reshape(-1, 3)
                    points[name] = array("d", known[known[:, 1] < event.step].tobytes())
            for tag, value in _scalars(event):
                points[prefix + tag].extend((row, event.step, value))
                own.add(prefix + tag)

    def read(name: str) -> Series:
        rows, steps, values = np.frombuffer(points[name]).reshape(-1, 3).T
        present = np.isfinite(values)
        return Series(rows[present].astype(np.int64), steps[present].astype(np.int64), values[present])

    names = [name for name, values in points.items() if values]
    diverged = (n for n in names if n == DIVERGED_TAG or ("loss" in words(n) and not math.isfinite(points[n][-1])))
    return Source(path, names, read, _origin(path if is_folder else path.parent, names), next(diverged, None))


def _origin(folder: Path, tags: list[str]) -> Origin:
    if any("/eval_phase/" in tag for tag in tags):
        return Origin.AVALANCHE
    if "hp_metric" in tags or (folder / "hparams.yaml").exists():
        return Origin.LIGHTNING
    if "train/epoch" in tags and any(tag.endswith("_steps_per_second") for tag in tags):
        return Origin.HUGGING_FACE
    return Origin.PERHAPS_LIGHTNING if "epoch" in tags else Origin.OTHER


def _events(file: Path) -> Iterator[Any]:
    try:
        yield from map(Event.FromString, _records(file))
    except DecodeError as error:
        raise InputError(f"{file} is damaged, or not a TensorBoard event file.") from error


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:  # TensorFlow 2's scalars
            tensor = value.tensor
            packed = struct.unpack("<f", tensor.tensor_content) if len(tensor.tensor_content) == 4 else ()
            for number in (*tensor.float_val, *tensor.double_val, *packed):
                yield value.tag, number


def _records(file: Path) -> Iterator[bytes]:
    """TensorBoard's own reader computes checksums in Python, which takes far longer than all the rest."""
    remaining = file.stat().st_size
    with file.open("rb") as stream:
        while remaining >= _HEADER.size:
            length, _ = _HEADER.unpack(stream.read(_HEADER.size))
            remaining -= _HEADER.size + length + _CHECKSUM_BYTES
            if remaining >= 0:  # a run that is killed or still going may end in half a record
                yield stream.read(length + _CHECKSUM_BYTES)[:length]
