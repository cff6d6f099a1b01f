"""Whether two settings differ by more than their seeds do."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

SIGNIFICANCE = 0.05
_ROUNDING = 1e-12

Sample = Sequence[tuple[int | None, float]]  # each run's seed, if known, and its value


@dataclass(frozen=True)
class Difference:
    """A difference of means, with its 95% interval and p-value if the runs have a spread. `pairs` is 0 for Welch's."""

    mean: float
    pairs: int
    low: float | None = None
    high: float | None = None
    p: float | None = None


def difference(first: Sample, second: Sample) -> Difference:
    """`first` less `second`: by Student's t on the runs that share a seed, or else by Welch's on all.

    Pairs are used if more than half of the smaller side has a partner, since otherwise most runs would go unused.

    >>> found = difference([(0, 91), (1, 83), (2, 72)], [(2, 70), (1, 80), (0, 90)])
    >>> found.mean, found.pairs, round(found.low, 2), round(found.high, 2)  # 2 ± 4.303 / √3
    (2.0, 3, -0.48, 4.48)
    """
    own, other = _by_seed(first), _by_seed(second)
    shared = sorted(own.keys() & other.keys())
    is_paired = len(shared) > max(1, min(len(first), len(second)) / 2)
    ours = [own[seed] for seed in shared] if is_paired else [value for _, value in first]
    theirs = [other[seed] for seed in shared] if is_paired else [value for _, value in second]
    mean, pairs = fmean(ours) - fmean(theirs), len(shared) if is_paired else 0
    if min(len(ours), len(theirs)) < 2 or not (_varies(ours) or _varies(theirs)):  # seeds may change nothing
        return Difference(mean, pairs)
    if is_paired and not _varies(np.subtract(ours, theirs).tolist()):
        # Scores are discrete, so a few differences can tie by chance. t would be infinite; the sign test is exact.
        return Difference(mean, pairs, mean, mean, 2.0 ** (1 - pairs) if abs(mean) > _ROUNDING else 1.0)
    from scipy import stats  # late, as it takes longer to import than a small report does to write

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about values that are all equal
        test = stats.ttest_rel(ours, theirs) if is_paired else stats.ttest_ind(ours, theirs, equal_var=False)
        low, high = map(float, test.confidence_interval(1 - SIGNIFICANCE))
    return Difference(mean, pairs, low, high, float(test.pvalue))


def holm(p_values: Sequence[float], tests: int) -> list[float]:
    """Holm's correction: the ith least of `tests` p-values is multiplied by tests - i + 1, and none passes a larger.

    Tests that are not among `p_values` count as having p = 1.

    >>> holm([0.04, 0.01, 0.03], tests=3)
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    corrected = np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.array(p_values)[order] * (tests - np.arange(len(order))))
    return [min(1.0, float(p)) for p in corrected]


def _varies(values: list[float]) -> bool:
    return max(values) - min(values) > _ROUNDING


def _by_seed(sample: Sample) -> dict[int, float]:
    """Empty if a seed is there twice, since it would not say which run is the partner."""
    seeded = [(seed, value) for seed, value in sample if seed is not None]
    return dict(seeded) if len(dict(seeded)) == len(seeded) else {}
