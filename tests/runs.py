"""Driving the real command line in-process, and reading what it wrote."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stabgap_pl.cli.main import main

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"
SMALL = [
    "--data.steps_per_task=12",
    "--data.batch_size=32",
    "--eval.num_samples=100",
    "--model.network.hidden_sizes=[24]",
    "--trainer.accelerator=cpu",
]


def latest_run(root="."):
    return max(Path(root, "lightning_logs").glob("version_*"), key=lambda path: int(path.name.split("_")[1]))


def fit(*args, config=None, small=True, draws=False):
    """Drawing curves.png would double the time of a small run."""
    with nullcontext() if draws else patch("stabgap_pl.report.plots.run.save_run_figure"):
        assert main(["fit", *([f"--config={CONFIGS / config}.yaml"] if config else []), *SMALL * small, *args]) == 0
    return latest_run()


def resume(run, *args):
    return fit(f"--ckpt_path={run}/checkpoints/last.ckpt", *args, small=False)


def curves(folder):
    return pd.read_csv(Path(folder, "curves.csv"), dtype=float)


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def probe_files(folder):
    return {path.name: path.read_text() for path in Path(folder, "probes").iterdir()}


def scalars(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_same_run(resumed, alone):
    assert (resumed / "curves.csv").read_text() == (alone / "curves.csv").read_text()
    assert metrics(resumed) | {"run_id": None} == metrics(alone) | {"run_id": None}
    assert scalars(resumed) == scalars(alone)


def analyze(capsys, *args):
    capsys.readouterr()
    assert main(["analyze", *map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def error_of(capsys, *args):
    """The command's error, after checking that it is one short line."""
    capsys.readouterr()
    assert main([str(arg) for arg in args]) == 2
    error = capsys.readouterr().err
    assert error.startswith("stabgap: error: ")
    assert error.count("\n") == 1
    assert len(error) < 700
    return error
