"""What a report needs of a setting's curves."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from stabgap_pl.metrics.curves import Curves, default_task_names
from stabgap_pl.metrics.gaps import heights_during, spacings_during
from stabgap_pl.metrics.statistics import Band, mean_curve, mean_lr, mean_series

EARLY_STEPS = 100


@dataclass(frozen=True)
class MeanCurves:
    """
    Attributes:
        example: One run's, with only the task names and the `switches` that all runs share.
        tasks: By task, and `raw` likewise for the weights being trained, if their average was scored.
        lr: None if the LR is unknown or never changes.
        around: By stretch, one task's curve with steps counted from each run's own switch, and the number of runs.
        heights: Each run's mean height in the first 100 steps of each task, and over the whole task.
        strides: The longest between two evaluations in those two windows.
    """

    example: Curves
    are_aligned: bool
    tasks: list[Band]
    raw: list[Band]
    lr: Band | None
    around: dict[int, tuple[Band, int]]
    heights: tuple[list[float | None], list[float | None]]
    strides: tuple[int, int]

    @classmethod
    def of(cls, runs: list[Curves], task: int | None) -> MeanCurves:
        """`task` is that of `around`; by default, each run's first."""
        tasks, raw = range(1, len(runs[0].task_names) + 1), [run.raw for run in runs if run.raw is not None]
        shared_ends = set.intersection(*({*run.task_ends} for run in runs))
        are_named_alike = len({run.task_names for run in runs}) == 1  # else the order of the tasks differs by seed
        names = runs[0].task_names if are_named_alike else default_task_names(len(tasks))
        lrs = (run.lr[~np.isnan(run.lr)] for run in runs if run.lr is not None)
        return cls(
            replace(runs[0], task_ends=tuple(sorted(shared_ends)), task_names=names),
            len({(run.task_ends, run.order) for run in runs}) == 1,
            [mean_curve(runs, one) for one in tasks],
            [mean_curve(raw, one) for one in tasks] if raw else [],
            mean_lr(runs) if any((lr != lr[:1]).any() for lr in lrs) else None,
            _around_switches(runs, task),
            ([_mean_height(run, EARLY_STEPS) for run in runs], [_mean_height(run, None) for run in runs]),
            (max(_stride(run, EARLY_STEPS) for run in runs), max(_stride(run, None) for run in runs)),
        )


def _around_switches(runs: list[Curves], chosen: int | None) -> dict[int, tuple[Band, int]]:
    by_stretch = defaultdict(list)
    for run in runs:
        task = chosen or run.order[0]
        for stretch in range(2, len(run.task_ends) + 1):
            switch, end = run.start_of(stretch), run.end_of(stretch)
            if task in run.seen_by(stretch - 1) and task != run.order[stretch - 1] and end > switch:
                steps, values = run.between(task, run.start_of(stretch - 1), end)
                by_stretch[stretch].append((steps - switch, values))
    return {stretch: (mean_series(series), len(series)) for stretch, series in by_stretch.items()}


def _stride(run: Curves, window: int | None) -> int:
    stretches = range(2, len(run.task_ends) + 1)
    return max((one for stretch in stretches for one in spacings_during(run, stretch, window)), default=1)


def _mean_height(run: Curves, window: int | None) -> float | None:
    heights = [one for stretch in range(2, len(run.task_ends) + 1) for one in heights_during(run, stretch, window)]
    return fmean(heights) if heights else None
