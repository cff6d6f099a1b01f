"""Numbers as the text of a table's cell."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from stabgap_pl.metrics.statistics import enough_recovered


def format_score(value: float | None, percent: bool) -> str:
    return "-" if value is None else format(value, ".2f" if percent else ".4g")


def format_height(gap: Mapping[str, Any], percent: bool) -> str:
    """A height, marked as a lower bound where steps went unevaluated."""
    return (">=" if gap["max_spacing"] > 1 else "") + format_score(gap["height"], percent)


def mean_and_deviation(values: Sequence[float | None], digits: int = 2) -> str:
    """The mean and sample standard deviation, with the count if some runs have no value.

    >>> mean_and_deviation([1, 2, 3]), mean_and_deviation([1, None]), mean_and_deviation([])
    ('2.00 ± 1.00', '1.00 (1/2)', '-')
    """
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    text = f"{fmean(known):z.{digits}f}" + (f" ± {stdev(known):.{digits}f}" if len(known) > 1 else "")
    return text if len(known) == len(values) else f"{text} ({len(known)}/{len(values)})"


def recovery_text(times: Sequence[float | None]) -> str:
    """
    >>> recovery_text([10] * 17 + [None] * 3), recovery_text([10] * 16 + [None] * 4)
    ('10 ± 0 (17/20)', '- (16/20)')
    """
    if enough_recovered(times) or not times:
        return mean_and_deviation(times, digits=0)
    return f"- ({sum(time is not None for time in times)}/{len(times)})"
