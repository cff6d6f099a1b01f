"""From the study's sweep folders to two tables that are small enough to commit."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reproduction.runs import POOLED_METRICS
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.gaps import flat_measures, measure_gap
from stabgap_pl.metrics.statistics import mean_curve, mean_lr
from stabgap_pl.metrics.summary import THESIS_WINDOW, summarize
from stabgap_pl.report.collect import collect
from stabgap_pl.report.groups import Group, Run
from stabgap_pl.storage.configs import flatten, read_run_config

RUNS_FILE = "runs.csv"
MEAN_CURVES_FILE = "mean_curves.csv"

_RUN_METRICS = ("mean_final_accuracy", "mean_height", "objective", "smoothed_objective", "min_acc", "mean_steps_to_90")
_GAP_METRICS = ("height", "time_to_min", "drop_slope", "auc_loss", "recovery_")
_PARTS_WITH_CURVES = ("comparison",)


def export(study: Path, out: Path) -> None:
    """`study` has a sweep folder for each part. Runs that are yet to end are skipped."""
    groups = collect([study]).groups
    rows = [row for group in groups for row in _rows(group)]
    curves = [_mean_curves(group) for group in groups if group.source in _PARTS_WITH_CURVES and group.finished]
    if not curves:
        raise InputError(f"{study} has no finished run in comparison/. `make reproduce` makes the study.")
    pd.DataFrame(rows).to_csv(out / RUNS_FILE, index=False, float_format="%.6g")
    pd.concat(curves).to_csv(out / MEAN_CURVES_FILE, index=False, float_format="%.4g")


def _rows(group: Group) -> Iterator[dict[str, Any]]:
    ended = [run for run in group.runs if run.status in ("finished", "diverged")]
    config = flatten(read_run_config(ended[0].folder)) if ended else {}
    is_constant = "model.lr_scheduler.class_path" not in config
    for run in ended:
        environment = run.metrics["environment"]
        yield {
            "part": group.source,
            "setting": group.label,
            "stage": group.stage,
            "constant_lr": config["model.optimizer.init_args.lr"] if is_constant else None,
            "seed": run.seed,
            "status": run.status,
            **(_measurements(run) if run.status == "finished" else {}),
            "environment": ", ".join(f"{key} {value}" for key, value in environment.items()),
        }


def _measurements(run: Run) -> dict[str, Any]:
    """Over the whole task, whatever window the sweep stored, unless the name says otherwise."""
    curves = run.curves()
    whole, early = summarize(curves), summarize(curves, window=THESIS_WINDOW)
    row = {name: whole[name] for name in _RUN_METRICS}
    row |= {f"{name}_first_100": early[name] for name in ("mean_height", "smoothed_objective")}
    row["mean_lr"] = mean_lr([curves])[1].mean()
    for train_task, scores in enumerate(whole["final_accuracy"], 1):
        row |= {f"final_accuracy_{task}_{train_task}": score for task, score in enumerate(scores[:train_task], 1)}
    for gap in whole["gaps"]:
        suffix = f"{gap['task']}_{gap['train_task']}"
        row |= {f"{name}_{suffix}": value for name, value in _flat(gap).items()}
        if gap["task"] == 1:
            earlier = _from_earlier_references(curves, gap["train_task"])
            row |= {f"{name}_{suffix}_earlier": earlier[name] for name in POOLED_METRICS}
    return row


def _flat(gap: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flat_measures(gap).items() if name.startswith(_GAP_METRICS)}


def _from_earlier_references(curves: Curves, train_task: int) -> pd.Series[float]:
    """Task 1's gap, averaged over taking each of the ten evaluations before the switch as its reference."""
    switch = curves.start_of(train_task)
    steps, values = curves.between(1, switch, curves.end_of(train_task))
    _, references = curves.between(1, switch - 10, switch - 1)
    gaps = [_flat(measure_gap(steps, np.append(reference, values[1:]))) for reference in references]
    return pd.DataFrame(gaps, dtype=float).mean()


def _mean_curves(group: Group) -> pd.DataFrame:
    runs = [run.curves() for run in group.finished]
    columns = {f"task_{task}": mean_curve(runs, task) for task in range(1, len(runs[0].task_names) + 1)}
    columns["lr"] = mean_lr(runs)
    table = pd.DataFrame({name: pd.Series(mean, steps) for name, (steps, mean, _) in columns.items()})
    return table.rename_axis("step").reset_index().assign(part=group.source, setting=group.label)
