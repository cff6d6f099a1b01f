"""Estimating a task's accuracy after an update from few forward passes.

Most of what an update does to the logits is one linear map, the same for all samples. So a few probes are scored, the
map is fitted to them, and it forecasts the logits of all the others. Only the doubtful forecasts are then scored too.

Logits have a column for each sample here, which makes NumPy's reductions over the classes several times as fast.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stabgap_pl.core.eval_batches import ROUND_NUMBER

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

LARGEST_LOGIT = 1e8
_DEPTH_OF_A_MASK = 500  # below the best logit, in units of its usual lead or of 1, whichever is larger
_DOUBT = 2.5  # a margin within this many standard errors of zero is doubtful
_BEYOND_A_MISS = 1.25  # and so is any within this multiple of one whose forecast has proved wrong
_CAUTION = 3  # the factor on both, where the result is close to a level that decides a metric
_SAMPLES_PER_DIRECTION = 3  # keeps a fit from merely memorising the probes where classes are many
_LEAST_SPREAD = 1e-6  # logits that differ by less are taken for equal


class Estimate(NamedTuple):
    """`logits` are the true ones of the `scored` samples, and forecasts for the others."""

    logits: Floats
    correct: int
    scored: int


class _Fit(NamedTuple):
    """`leverage` says how unlike the fitted samples each one is."""

    forecast: Floats
    leverage: Floats


def estimate(
    kept: Floats, targets: Integers, probes: Integers, is_close: Callable[[int], bool]
) -> Generator[Integers, Floats, Estimate]:
    """Yields the samples that it needs scored, and is sent their logits.

    Args:
        kept: The logits as they were last scored or forecast.
        is_close: Whether a number of correct samples calls for more caution.
    """
    known, is_scored = np.empty_like(kept), np.zeros(len(targets), bool)
    known[:, probes], is_scored[probes] = (yield probes), True
    fit = _fit(kept, known, probes)
    reach = _DOUBT * _standard_error(fit, known, targets, probes)
    forecast_margins = margins(fit.forecast, targets)
    safety, is_right = np.abs(forecast_margins) / np.sqrt(1 + fit.leverage), forecast_margins > 0
    is_right[probes], caution = known[:, probes].argmax(0) == targets[probes], 1
    while True:
        if len(chosen := _least_safe(safety, np.flatnonzero(~is_scored), caution * reach)):
            known[:, chosen], is_scored[chosen] = (found := (yield chosen)), True
            was_right, is_right[chosen] = is_right[chosen], found.argmax(0) == targets[chosen]
            reach = max(reach, _BEYOND_A_MISS * safety[chosen[was_right != is_right[chosen]]].max(initial=0))
        elif caution == 1 and is_close(int(is_right.sum())):
            caution = _CAUTION
        else:
            break
    scored = np.flatnonzero(is_scored)
    logits = (_fit(kept, known, scored) if len(scored) > len(probes) else fit).forecast
    logits[:, scored] = known[:, scored]
    return Estimate(logits, int(is_right.sum()), len(scored))


def margins(logits: Floats, targets: Integers) -> Floats:
    """The true class's logit less the best of the others.

    >>> margins(np.array([[3.0, 1, 2], [3, 1, 2]]).T, np.array([0, 1])).tolist()
    [1.0, -2.0]
    """
    true, others = targets * len(targets) + np.arange(len(targets)), logits.copy("C")
    own = others.take(true)
    others.put(true, -np.inf)
    return own - others.max(0)


def comparable(predictions: Floats, are_probabilities: bool) -> Floats:
    """From a row for each sample to finite logits with the same answers, less each sample's mean, which says nothing.

    >>> comparable(np.array([[6.0, 2, -np.inf], [9, 6, 6]]), are_probabilities=False).T.tolist()
    [[3.0, -1.0, -2.0], [2.0, -1.0, -1.0]]
    """
    with np.errstate(all="ignore"):
        logits: Floats = np.ascontiguousarray(predictions.T)
        if are_probabilities:  # one that has underflowed to 0 still beats one that is masked
            logits = np.where(logits == -np.inf, logits, np.log(logits + np.finfo(np.float32).smallest_subnormal))
        depths = logits.max(0) - logits
        if depths.max() > _DEPTH_OF_A_MASK:  # so large a number would round the real logits away
            lead = np.clip(np.median(np.partition(depths, 1, axis=0)[1]), 1, LARGEST_LOGIT / _DEPTH_OF_A_MASK)
            is_masked = depths > _DEPTH_OF_A_MASK * lead
            logits = np.where(is_masked, logits.min(0, where=~is_masked, initial=np.inf) - 1, logits)
        return logits - logits.mean(0)


def _fit(kept: Floats, known: Floats, samples: Integers) -> _Fit:
    """A ridge regression of the change in these samples' logits on the logits themselves."""
    before = kept[:, samples]
    centre, change = before.mean(1, keepdims=True), known[:, samples] - before
    shift = change.mean(1, keepdims=True)
    directions, variances = _principal_directions(before - centre, max(1, len(samples) // _SAMPLES_PER_DIRECTION))
    damped = np.sqrt(variances + variances.mean() / len(samples) + _LEAST_SPREAD**2)
    features = _product((directions / damped).T, kept - centre)
    forecast = _product(_product(change - shift, features[:, samples].T), features) + shift + kept
    return _Fit(forecast, (features**2).sum(0) + 1 / len(samples))


def _principal_directions(centred: Floats, count: int) -> tuple[Floats, Floats]:
    """Those in which the logits vary most, and the sum of squares along each."""
    values = torch.from_numpy(centred).double()
    if len(values) > values.shape[1]:
        directions, sizes, _ = torch.linalg.svd(values, full_matrices=False)
        return directions[:, :count].float().numpy(), sizes[:count].square().float().numpy()
    variances, directions = torch.linalg.eigh(values @ values.T)  # in a fraction of the time
    return directions[:, -count:].float().numpy(), variances[-count:].clamp(min=0).float().numpy()


def _product(left: Floats, right: Floats) -> Floats:
    """NumPy's own would wake its threads, which then compete with torch's. Copies are aligned, so they round alike."""
    return (torch.from_numpy(left).clone() @ torch.from_numpy(right).clone()).numpy()


def _standard_error(fit: _Fit, known: Floats, targets: Integers, probes: Integers) -> float:
    """Of a margin's forecast, from how far each probe is from a fit to the other probes."""
    true, share_of_others = known[:, probes], np.maximum(1 - fit.leverage[probes], 1e-3)
    left_out = true - (true - fit.forecast[:, probes]) / share_of_others
    errors = margins(true, targets[probes]) - margins(left_out, targets[probes])
    return float(np.sqrt((errors**2 * share_of_others).mean()))


def _least_safe(safety: NDArray[np.floating], candidates: Integers, reach: float) -> Integers:
    """Those within reach, and a few more to make up a round number: each new batch size costs a new kernel."""
    count = -(-np.count_nonzero(safety[candidates] <= reach) // ROUND_NUMBER) * ROUND_NUMBER
    return (
        candidates[safety[candidates].argpartition(count)[:count]]
        if 0 < count < len(candidates)
        else candidates[:count]
    )
