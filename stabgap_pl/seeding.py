"""Independent random generators that are pure functions of one seed."""

import os
from enum import IntEnum

import numpy as np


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
    BOOTSTRAP = 9


def global_seed() -> int:
    """The seed given to Lightning's `seed_everything`, else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def generator(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *position)))
