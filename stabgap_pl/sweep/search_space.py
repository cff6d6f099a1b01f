"""The `search` section of a sweep file."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count
from stabgap_pl.storage.configs import checked_section


@dataclass(frozen=True)
class Search:
    trials: int
    ranges: dict[str, Any]
    seed: int

    def __post_init__(self) -> None:
        check_count("search.trials", self.trials)
        check_count("search.seed", self.seed, least=0, most=2**31)
        check_count("The number of search.ranges", len(self.ranges))
        for key, values in self.ranges.items():
            if not isinstance(values, list) or not values:
                _check_bounds(key, checked_section(values, f"The range of {key}", ("low", "high", "log")))

    @property
    def name(self) -> str:
        """What its trials are stored under. 1 and 1.0 differ here, since whole bounds give whole numbers."""
        text = json.dumps([self.ranges, self.seed], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _check_bounds(key: str, bounds: dict[str, Any]) -> None:
    low, high = bounds.get("low"), bounds.get("high")
    if not (isinstance(low, int | float) and isinstance(high, int | float) and -math.inf < low <= high < math.inf):
        raise InputError(f"The range of {key} needs numbers low <= high, got {low!r} and {high!r}.")
    if bounds.get("log") and low <= 0:
        raise InputError(f"The range of {key} is logarithmic, so low must be above 0.")
