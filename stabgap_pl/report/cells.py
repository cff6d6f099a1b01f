"""Numbers as the cells of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from stabgap_pl.metrics.curves import Measure
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.statistics import enough_recovered
from stabgap_pl.report.groups import Group

BOUND_NOTE = (
    "A figure after ≥ or ≤ is a bound, since some steps were not evaluated. Sustained heights, noise floors, times and "
    "means over steps then also depend on which were."
)
ESTIMATE_NOTE = "A figure after ≈ comes from adaptive evaluation, which estimates most points of a curve."
_DIGITS_WITHOUT_A_SCALE = 4


@dataclass(frozen=True)
class Cell:
    """One value of each run, or None where a run lacks it.

    Attributes:
        is_time: Whether None means never, so that the mean of too few runs would flatter.
        bound: "≥ " or "≤ " if the true figure may lie further on that side, and "≈ " for an estimate.

    >>> Cell([1, 2, 3]).text, Cell([1, None]).text, Cell([]).text
    ('2.00 ± 1.00', '1.00 (1/2)', '-')
    >>> Cell([10] * 17 + [None] * 3, 0, is_time=True).text, Cell([10] * 16 + [None] * 4, 0, is_time=True).text
    ('10 ± 0 (17/20)', '- (16/20)')
    """

    values: Sequence[float | None]
    digits: int = 2
    is_time: bool = False
    bound: str = ""

    @property
    def text(self) -> str:
        mean, deviation, count = self.numbers("").values()
        share = f" ({count}/{len(self.values)})" if count != len(self.values) and (count or self.is_time) else ""
        if mean is None:
            return f"-{share}"
        spread = "" if deviation is None else f" ± {as_text(deviation, self.digits)}"
        return f"{self.bound}{as_text(mean, self.digits)}{spread}{share}"

    def numbers(self, name: str) -> dict[str, float | None]:
        """The mean, the sample standard deviation and the number of runs that have the value, as CSV columns."""
        known = [value for value in self.values if value is not None]
        mean = fmean(known) if known and (not self.is_time or enough_recovered(self.values)) else None
        deviation = float(np.std(known, ddof=1)) if mean is not None and len(known) > 1 else None
        return {name: mean, f"{name}_sd": deviation, f"{name}_n": len(known)}


def digits_of(measure: Measure) -> int:
    return 2 if measure.percent else _DIGITS_WITHOUT_A_SCALE


def as_text(value: float, digits: int, sign: str = "") -> str:
    """A loss may be small throughout, and would round to 0.

    >>> as_text(0.00002, 2), as_text(0.00002, 4), as_text(0.2, 4, "+")
    ('0.00', '2.00e-05', '+0.2000')
    """
    is_small = digits == _DIGITS_WITHOUT_A_SCALE and 1e-12 < abs(value) < 1e-3
    return format(value, f"{sign}.2e" if is_small else f"{sign}z.{digits}f")


def metric_cell(group: Group, name: str, measure: Measure) -> Cell:
    metric = RUN_METRICS[name]
    mark = "≈ " if group.is_estimate and not metric.needs_only_ends else ""
    if metric.is_time:
        return Cell(group.metric(name), digits=0, is_time=True, bound=mark)
    if metric.rests_on_heights and group.max_spacing > 1:
        mark = "≤ " if metric.sign(measure) > 0 else "≥ "
    return Cell(group.metric(name), digits_of(measure), bound=mark)


def format_score(value: float | None, percent: bool) -> str:
    return "-" if value is None else format(value, "z.2f" if percent else "z.4g")


def format_height(gap: Mapping[str, Any], percent: bool, name: str = "height") -> str:
    """A height, or a part of one, marked as a lower bound where steps went unevaluated."""
    return (">=" if gap["max_spacing"] > 1 else "") + format_score(gap[name], percent)
