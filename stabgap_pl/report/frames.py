"""`stabgap_pl.load`: runs and sweeps as tidy DataFrames."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.gaps import FLAT_MEASURES, flat_measures
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.summary import Window
from stabgap_pl.report.collect import collect
from stabgap_pl.report.grouping import GroupBy
from stabgap_pl.report.groups import Group, Run, full_names
from stabgap_pl.report.labels import FOLDER_KEY
from stabgap_pl.report.measuring import choose_metric, measure_alike

_KEYS = ["run", "setting", "seed", "status", "metric"]
_PLACE = ["task", "task_name", "train_task", "stretch", "switch_step"]


class Results:
    """The runs in some folders, grouped and measured as in a report.

    Every table starts with `run` (its folder), `setting` (its label), `seed`, `status` and `metric`. Unfinished and
    diverged runs are included, with the gaps of the tasks that ended and without metrics of the whole run.
    """

    def __init__(self, groups: list[Group], others: list[Run]) -> None:
        self._names = full_names(groups)
        self._members = [(group, run) for group in groups for run in group.runs if "gaps" in run.metrics]
        self._others = [*others, *(run for group in groups for run in group.runs if "gaps" not in run.metrics)]

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its metrics, and a column for each key of its setting."""
        own = [*_KEYS, *RUN_METRICS, "max_spacing", "forward_share"]

        def row(group: Group, run: Run) -> dict[str, Any]:
            swept = {key: value for key, value in group.values.items() if key != FOLDER_KEY}
            setting = (run.metrics.get("setting") or {}) | swept
            metrics = {name: np.nan if run.metrics[name] is None else run.metrics[name] for name in RUN_METRICS}
            keys = {f"setting.{key}" if key in own else key: value for key, value in setting.items()}
            how = {"max_spacing": run.max_spacing, "forward_share": run.metrics["forward_share"]}
            return self._keys(group, run) | metrics | how | keys

        rows = [row(group, run) for group, run in self._members]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=own)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """A row for each gap. A time to recover is NaN if the task did not recover."""
        rows = [
            self._keys(group, run)
            | {key: run.metrics["task_names"][gap["task"] - 1] if key == "task_name" else gap[key] for key in _PLACE}
            | flat_measures(gap)
            for group, run in self._members
            for gap in run.metrics["gaps"]
        ]
        table = pd.DataFrame(rows, columns=None if rows else [*_KEYS, *_PLACE, *FLAT_MEASURES])
        empty = [name for name in table.columns[len(_KEYS) :] if table[name].isna().all()]
        return table.astype(dict.fromkeys(empty, float) | {"within_noise": "boolean"})

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each score of a task at a step. `train_task` and `lr` are those of the update that led to it."""
        parts = [pd.DataFrame(columns) for columns in self._curve_columns()]
        columns = ["member", "step", "train_task", "lr", "task", "score"]
        table = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns, dtype=int)
        keys = pd.DataFrame([self._keys(group, run) for group, run in self._members], columns=_KEYS)
        keys = keys.astype({name: "category" for name in _KEYS if name != "seed"})  # millions of rows share them
        return pd.concat([keys.iloc[table.pop("member")].reset_index(drop=True), table], axis="columns")

    @cached_property
    def left_out(self) -> pd.DataFrame:
        """The runs that were found but are in no other table, each with the reason."""
        rows = [(str(run.folder), run.status, run.reason) for run in self._others]
        return pd.DataFrame(rows, columns=["run", "status", "reason"])

    def _keys(self, group: Group, run: Run) -> dict[str, Any]:
        values = (str(run.folder), self._names[group], run.seed, run.status, run.measure.name)
        return dict(zip(_KEYS, values, strict=True))

    def _curve_columns(self) -> Iterator[dict[str, Any]]:
        for member, (_, run) in enumerate(self._members):
            curves = run.curves()
            rows, tasks = np.nonzero(~np.isnan(curves.scores))
            yield {
                "member": member,
                "step": curves.steps[rows],
                "train_task": curves.train_tasks[rows],
                "lr": np.nan if curves.lr is None else curves.lr[rows],
                "task": tasks + 1,
                "score": curves.scores[rows, tasks],
            }


def load(
    *paths: str | os.PathLike[str], group_by: GroupBy = "setting", metric: str | None = None, window: Window = None
) -> Results:
    """Read any runs and sweeps, or folders that contain them.

    Args:
        group_by: "parent" makes the runs without a setting that share a parent folder seeds of one experiment.
        metric: The name of a metric that the runs have. Default: each run's main one.
        window: Steps after a switch in which to seek the minimum, or "all". Default: the runs' own, if they agree.

    Raises:
        InputError: If a path holds no run.

    Example::

        results = stabgap_pl.load("runs")
        results.runs.groupby("setting").mean_height.mean()
    """
    if not paths or group_by not in get_args(GroupBy):
        raise InputError(f"load takes one folder or more, and a group_by of {' or '.join(get_args(GroupBy))}.")
    found = collect([*map(Path, paths)], group_by)
    if metric is not None:
        choose_metric(found, metric)
    measure_alike(found, [run for group in found.groups for run in group.runs if run.metrics], window, None)
    return Results(found.groups, found.strays)
