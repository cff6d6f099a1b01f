"""Numbers as text that any checkpoint can hold, and that loads exactly."""

from base64 import b64decode, b64encode

import numpy as np
from numpy.typing import ArrayLike

from stabgap_pl.metrics.curves import Values


def pack(values: ArrayLike) -> str:
    """
    >>> unpack(pack([0.1, 2])).tolist()
    [0.1, 2.0]
    """
    return b64encode(np.asarray(values, "<f8").tobytes()).decode()


def unpack(text: str) -> Values:
    return np.frombuffer(b64decode(text), "<f8").astype(np.float64)
