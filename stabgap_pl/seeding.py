"""Independent random generators that are pure functions of one seed."""

import os
from enum import IntEnum

import numpy as np

SEED_VARIABLE = "PL_GLOBAL_SEED"


class Purpose(IntEnum):
    """What a generator is for. The values are part of every seeded result."""

    BATCH_ORDER = 1
    EVAL_SAMPLES = 2
    EVAL_TRANSFORMS = 3
    PIXEL_ORDER = 4
    BUFFER = 5
    REPLAY_ORDER = 6
    HOLDOUT = 7
    TEST_SPLIT = 8
    MODEL_DRAWS = 10
    SEARCH = 11
    CLASS_ORDER = 12
    METHOD = 13
    PROBE_ORDER = 14
    PROBES = 15


def given_seed() -> int | None:
    """The seed given to Lightning's `seed_everything`, if any."""
    seed = os.environ.get(SEED_VARIABLE)
    return None if seed is None else int(seed)


def generator(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *position)))
