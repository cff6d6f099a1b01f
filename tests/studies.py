"""Runs and sweeps with curves that are known by hand, and reading the report of them."""

import csv
from pathlib import Path

import numpy as np

from stabgap_pl.cli.main import main
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.summary import summarize
from stabgap_pl.storage.runs import CurvesWriter, describe_run, write_metrics
from stabgap_pl.storage.sweeps import SweepFolder

EXACT = {"forward_share": 1.0, "adaptive": None}


def dipping(early, late=0, names=("task_1", "task_2"), **more):
    """Task 1 is at 90, but for a dip 1 step and another 120 steps after the switch at step 10."""
    scores = np.full((141, 2), 90.0)
    scores[11, 0], scores[130, 0] = 90 - early, 90 - late
    return Curves(np.arange(141), scores, (10, 140), names, **more)


def write_run(folder, curves, status="finished", window=None, **stored):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tasks = 1 + np.searchsorted(curves.task_ends, curves.steps)
    rows = np.column_stack([curves.steps, tasks, *np.full((2, len(tasks)), 0.1), curves.scores])
    rows[:, 2] = rows[:, 2] if curves.lr is None else curves.lr
    columns = [f"task_{task + 1}" for task in range(len(curves.task_names))]
    CurvesWriter(folder, ["step", "train_task", "lr", "loss", *columns], rows)
    results = summarize(curves, finished=status == "finished", window=window)
    write_metrics(folder, describe_run(curves, str(folder), status) | EXACT | results | stored)


def write_seeds(folder, setting, heights, first_seed=0):
    for seed, height in enumerate(heights, first_seed):
        write_run(f"{folder}/{seed}", dipping(height), setting=setting, run_seed=seed)


def write_sweep(path, runs_by_value, key="lr", window=None):
    folder, settings = SweepFolder(Path(path)), []
    for index, (value, runs) in enumerate(runs_by_value.items()):
        names = {f"{index}-{seed}": seed for seed in range(len(runs))}
        settings.append({"values": {key: value}, "stage": "grid", "runs": names})
        for name, run in zip(names, runs, strict=True):
            if run == "diverged":
                write_run(folder.run_folder(name), dipping(0), "diverged")
            elif run is not None:
                write_run(folder.run_folder(name), run, window=window)
    folder.path.mkdir(exist_ok=True)
    folder.write_manifest({"rank_by": "objective", "settings": settings})


def report(*args):
    assert main(["report", *map(str, args), "--out=report"]) == 0


def records(name):
    with Path(f"report/tables/{name}.csv").open(encoding="utf-8-sig") as file:
        return [*csv.DictReader(file)]


def table(name):
    return {row["setting"]: row for row in records(name)}
