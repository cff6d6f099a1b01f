"""The `trainer_state.json` of Hugging Face's Trainer."""

import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.storage.importers.names import words
from stabgap_pl.storage.importers.source import Origin, Series, Source, check_size

STATE_FILE = "trainer_state.json"
_TRAINING_KEYS = ("loss", "total_flos", "num_input_tokens_seen", "mean_token_accuracy", "entropy", "num_tokens")


def read_trainer_state(path: Path) -> Source:
    check_size([path], path)
    points: defaultdict[str, list[tuple[int, int, float]]] = defaultdict(list)
    try:
        for row, entry in enumerate(json.loads(path.read_bytes())["log_history"]):
            step = int(entry.pop("step"))
            for key, value in entry.items():
                if isinstance(value, int | float):  # those of training are named as in the Trainer's events
                    points[f"train/{key}" if key in _TRAINING_KEYS else key].append((row, step, value))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is not a Trainer's {STATE_FILE}, with a step in each log_history entry.") from error

    def read(name: str) -> Series:
        rows, steps, values = np.array(points[name], float).T
        return Series(rows.astype(np.int64), steps.astype(np.int64), values).take(np.isfinite(values))

    diverged = (name for name, own in points.items() if "loss" in words(name) and not math.isfinite(own[-1][2]))
    return Source(path, list(points), read, Origin.HUGGING_FACE, next(diverged, None))
