"""Numbers as text that any checkpoint can hold, and that loads exactly."""

from base64 import b64decode, b64encode

import numpy as np
from numpy.typing import ArrayLike

from stabgap_pl.metrics.curves import Values


def pack(values: ArrayLike, kind: str = "<f8") -> str:
    """
    >>> unpack(pack([0.1, 2])).tolist()
    [0.1, 2.0]
    """
    return b64encode(np.asarray(values, kind).tobytes()).decode()


def unpack(text: str, kind: str = "<f8") -> Values:
    return np.frombuffer(b64decode(text), kind).astype(np.float64)
