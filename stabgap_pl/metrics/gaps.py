"""The gap of one task at one switch."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np

from stabgap_pl.metrics import noise
from stabgap_pl.metrics.curves import Curves, Steps, Values, mean_over_steps

RECOVERY_PERCENTS = (100, 99, 98, 97)
# Above float32's rounding (event files, torchmetrics), below the least real difference on 30,000 samples.
EQUAL_WITHIN = 3e-7


class GapMeasures(TypedDict):
    reference: float
    minimum: float
    height: float
    lasting_drop: float
    transient_drop: float
    relative_height: float | None
    boundary_change: float | None
    time_to_min: int
    recovery: dict[str, int | None]
    drop_slope: float
    auc_loss: float | None
    max_spacing: int


class NoiseMeasures(TypedDict):
    sustained_height: float | None
    noise_floor: float | None
    within_noise: bool | None


class Gap(GapMeasures, NoiseMeasures):
    """The gap of `task` while `train_task` was trained, in the run's stretch number `stretch`."""

    task: int
    train_task: int
    stretch: int
    switch_step: int


FLAT_MEASURES = (
    *(name for name in (*GapMeasures.__annotations__, *NoiseMeasures.__annotations__) if name != "recovery"),
    *(f"recovery_{percent}" for percent in RECOVERY_PERCENTS),
)


def measure_gap(
    steps: Steps, values: Values, window: int | None = None, sign: int = 1, start: float | None = None
) -> GapMeasures:
    """Measure a curve that runs from the switch `s` (its first step) to the end `e` of the new task.

    With A the curve, and m the first step of its least value in s..s + window:
    height = A[s] - A[m], drop_slope is the least-squares slope over s..m, and
    auc_loss = 1 - mean(A[s+1..e]) / A[s]. Of the height, A[s] - A[e] is lasting and the rest transient.
    `sign=-1` mirrors all of it, for scores where lower is better.

    >>> gap = measure_gap(np.arange(7), np.array([90, 84, 81, 87, 88.5, 89.1, 89.5]))
    >>> gap["height"], gap["time_to_min"], gap["drop_slope"], round(gap["auc_loss"], 4)
    (9.0, 2, -4.5, 0.0387)
    >>> gap["recovery"], gap["lasting_drop"], gap["transient_drop"]
    ({'100': None, '99': 5, '98': 4, '97': 4}, 0.5, 8.5)

    `start` is the score of the weights that the new task starts from. The window opens with it, and the reference is
    the better of it and A[s].

    >>> gap = measure_gap(np.arange(3), np.array([90.0, 70, 80]), start=60)
    >>> gap["boundary_change"], gap["reference"], gap["height"], gap["time_to_min"]
    (-30.0, 90.0, 30.0, 0)
    """
    elapsed, at_switch = steps - steps[0], float(values[0])
    goodness, reference, worst = _fall(elapsed, values, window, sign, start)
    values, height = sign * goodness, float(reference - goodness[worst])
    lasting = min(max(0.0, float(reference - goodness[-1])), height)
    scale = abs(reference)
    return {
        "reference": sign * reference,
        "minimum": float(values[worst]),
        "height": height,
        "lasting_drop": lasting,
        "transient_drop": height - lasting,
        "relative_height": height / scale if scale else None,
        "boundary_change": None if start is None else start - at_switch,
        "time_to_min": int(elapsed[worst]),
        "recovery": {
            str(percent): recovery_time(elapsed[worst:], goodness[worst:], reference, percent) if scale else None
            for percent in RECOVERY_PERCENTS
        },
        "drop_slope": least_squares_slope(elapsed[: worst + 1], values[: worst + 1]),
        "auc_loss": (reference - mean_over_steps(elapsed, goodness, 0)) / scale if scale else None,
        "max_spacing": _max_spacing(elapsed, window),
    }


def _max_spacing(elapsed: Steps, window: int | None) -> int:
    """A stride that only begins in the window can hide its minimum too."""
    return int(np.diff(elapsed)[elapsed[:-1] < (np.inf if window is None else window)].max())


def _fall(
    elapsed: Steps, values: Values, window: int | None, sign: int, start: float | None
) -> tuple[Values, float, int]:
    """The curve as it opens with `start` and with higher being better, its reference, and where it is worst."""
    goodness = sign * (values if start is None else np.concatenate([[start], values[1:]]))
    in_window = goodness if window is None else goodness[elapsed <= window]
    return goodness, max(sign * float(values[0]), float(goodness[0])), int(in_window.argmin())


def measure_noise(curves: Curves, task: int, stretch: int, window: int | None, gap: GapMeasures) -> NoiseMeasures:
    """The noise floor is taken from the last 100 steps before the switch, within the second half of that stretch."""
    switch, end, sign = curves.start_of(stretch), curves.end_of(stretch), curves.measure.sign
    _, before = curves.between(task, curves.arrival_of(task) or 0, switch)
    _, after = curves.between(task, switch + 1, end if window is None else min(switch + window, end))
    settled_steps = min(noise.NOISE_STEPS, (switch - curves.start_of(stretch - 1)) // 2)
    floor = noise.noise_floor(sign * curves.between(task, switch - settled_steps, switch)[1])
    rounding = EQUAL_WITHIN * abs(gap["reference"])
    return {
        "sustained_height": noise.sustained_height(sign * before, sign * after),
        "noise_floor": floor,
        "within_noise": None if floor is None else gap["height"] <= noise.NOISE_FACTOR * floor + rounding,
    }


def flat_measures(gap: Mapping[str, Any]) -> dict[str, Any]:
    """A gap's measures with each recovery time as a scalar of its own, for logs and tables."""
    known = {**gap, **{f"recovery_{percent}": steps for percent, steps in gap["recovery"].items()}}
    return {name: known[name] for name in FLAT_MEASURES if name in known}


def recovery_time(elapsed: Steps, values: Values, reference: float, percent: int) -> int | None:
    """Steps from the switch until a curve that begins at its minimum is back at `percent` of `reference`.

    0 if it was never below that level, None if it does not get back.

    >>> recovery_time(np.array([5, 10]), np.array([40.0, 49.0]), reference=50, percent=98)
    10
    """
    recovered = values >= recovery_level(reference, percent)
    if recovered[0]:
        return 0
    return int(elapsed[recovered.argmax()]) if recovered.any() else None


def recovery_level(reference: float, percent: int) -> float:
    return reference - abs(reference) * (1 - percent / 100 + EQUAL_WITHIN)


def least_squares_slope(steps: Steps, values: Values) -> float:
    """cov(steps, values) / var(steps), and 0 for a single point.

    >>> least_squares_slope(np.array([0, 1, 2]), np.array([90.0, 84.0, 81.0]))
    -4.5
    """
    if len(steps) < 2:
        return 0.0
    centred = steps - steps.mean()
    return float((centred * (values - values.mean())).sum() / (centred**2).sum())


def gaps_during(curves: Curves, stretch: int, window: int | None = None) -> list[Gap]:
    """The gap of every other task seen so far. A stretch without updates has none."""
    switch, train_task = curves.start_of(stretch), curves.order[stretch - 1]
    gaps: list[Gap] = []
    for task, steps, values, start in _curves_during(curves, stretch):
        measures = measure_gap(steps, values, window, curves.measure.sign, start)
        noisiness = measure_noise(curves, task, stretch, window, measures)
        gaps.append(
            {"task": task, "train_task": train_task, "stretch": stretch, "switch_step": switch, **measures, **noisiness}
        )
    return gaps


def heights_during(curves: Curves, stretch: int, window: int | None = None) -> list[float]:
    """The heights of `gaps_during`, without the cost of the other measures."""
    falls = (
        _fall(steps - steps[0], values, window, curves.measure.sign, start)
        for _, steps, values, start in _curves_during(curves, stretch)
    )
    return [float(reference - goodness[worst]) for goodness, reference, worst in falls]


def spacings_during(curves: Curves, stretch: int, window: int | None = None) -> list[int]:
    """Likewise each gap's `max_spacing`."""
    return [_max_spacing(steps - steps[0], window) for _, steps, _, _ in _curves_during(curves, stretch)]


def _curves_during(curves: Curves, stretch: int) -> Iterator[tuple[int, Steps, Values, float | None]]:
    switch, end = curves.start_of(stretch), curves.end_of(stretch)
    for task in curves.seen_by(stretch - 1) if end > switch else ():
        if task != curves.order[stretch - 1]:
            steps, values = curves.between(task, switch, end)
            if not len(steps) or (steps[0], steps[-1]) != (switch, end):
                curves.at(task, switch)  # these refuse, since a neighbouring row could hide most of the gap
                curves.at(task, end)
            yield task, steps, values, curves.start_score(task, stretch)
