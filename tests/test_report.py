import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stabgap_pl.cli.main import main
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.statistics import bootstrap_difference, mean_curve
from stabgap_pl.metrics.summary import summarize
from stabgap_pl.report.groups import Group, Run, ranked
from stabgap_pl.storage.runs import CurvesWriter, describe_run, write_metrics
from stabgap_pl.storage.sweeps import SweepFolder
from tests.runs import error_of, fit
from tests.test_resume import resume


def dipping(early, late=0, names=("task_1", "task_2")):
    """Task 1 is at 90, but for a dip 1 step and another 120 steps after the switch at step 10."""
    scores = np.full((141, 2), 90.0)
    scores[11, 0], scores[130, 0] = 90 - early, 90 - late
    return Curves(np.arange(141), scores, (10, 140), names)


def write_run(folder, curves, status="finished", window=None):
    folder.mkdir(parents=True)
    rows = [[step, 1 + (step > 10), 0.1, 1, *scores] for step, scores in zip(curves.steps, curves.scores, strict=True)]
    CurvesWriter(folder, ["step", "train_task", "lr", "loss", "task_1", "task_2"], rows)
    write_metrics(
        folder,
        describe_run(curves, str(folder), status) | summarize(curves, finished=status == "finished", window=window),
    )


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


def table(name):
    with Path(f"report/tables/{name}.csv").open(encoding="utf-8-sig") as file:
        return {row["setting"]: row for row in csv.DictReader(file)}


def test_tables_by_hand_and_no_torch():
    write_sweep(
        "s",
        {0.1: [dipping(2, 10), dipping(4, 20), None], 0.2: [dipping(1), dipping(1), "diverged"], 0.3: [dipping(5)] * 2},
    )
    command = [sys.executable, "-X", "importtime", "-m", "stabgap_pl", "report", "s", "--out=report"]
    assert "torch" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    overview = table("overview")
    assert list(overview) == ["lr=0.3", "lr=0.1", "lr=0.2"]
    assert [overview["lr=0.1"][column] for column in ("mean height, first 100 steps", "mean height, whole task")] == [
        "3.00 ± 1.41",
        "15.00 ± 7.07",
    ]
    assert [(row["runs"], row["left out"]) for row in table("height").values()] == [
        ("2", "1 unfinished"),
        ("2", "1 diverged"),
        ("2", "none"),
    ]
    assert table("recovery_1_2")["lr=0.2"]["to 98%"] == "0 ± 0"
    assert table("recovery_1_2")["lr=0.1"]["to 99%"] == "121 ± 0"
    assert table("differences")["lr=0.1"]["mean height"] == "10.00 [5.00, 15.00]"
    figures = {path.name for path in Path("report/figures").iterdir()}
    assert figures == {
        f"{name}.{suffix}"
        for name in ("curves", "schedules", "trade_off", "trend_1", "curves_1", "curves_2", "curves_3")
        for suffix in ("png", "pdf")
    }
    page = Path("report/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 7


def test_windows_and_smoothing_are_recomputed_and_never_mixed():
    write_sweep("a", {0.1: [dipping(2, 10)]}, window=100)
    write_sweep("b", {0.1: [dipping(2, 10)]})

    def heights(*args):
        report(*args, "--top=1")
        return [row["task 1 during task 2"] for row in table("height").values()]

    assert heights("a", "b") == ["10.00", "10.00"]
    assert Path("report/figures/trade_off.png").exists()
    assert heights("a") == ["2.00"]
    assert not Path("report/figures/trade_off.png").exists()
    assert heights("b", "--window=5", "--smoothing=0.5") == ["1.00"]


def test_names_stay_text():
    names = ["<b>", "50%_a|b", "=1+1", "$\\bad{$"]
    write_sweep("s", {name: [dipping(1, names=(name, "_x"))] for name in names}, key="run")
    report("s")
    page, markdown, latex = (
        Path("report", name).read_text() for name in ("report.html", "tables/height.md", "tables/height.tex")
    )
    assert "<b>" not in page + markdown + latex
    assert "&lt;b&gt;" in page
    assert r"50%\_a\|b" in markdown
    assert r"50\%\_a\textbar{}b" in latex
    assert list(table("height")) == ["<b>", "50%_a|b", "'=1+1", "$\\bad{$"]


def test_plain_runs_are_grouped_by_config_and_counted_once():
    resume(fit("--trainer.max_steps=5"))
    fit()
    fit("--seed_everything=1")
    fit(config="cyclic")
    fit("--model.optimizer.lr=0.1", "--trainer.max_steps=5")
    report("lightning_logs", "--top=1")
    assert {name: (row["runs"], row["left out"]) for name, row in table("all_settings").items()} == {
        "lr=0.2": ("2", "none"),
        "lr_scheduler=CyclicLR, lr=0.05": ("1", "none"),
        "lr=0.1": ("0", "1 unfinished"),
    }


def test_a_sweep_with_nothing_finished_still_reports():
    write_sweep("s", {0.1: [None, "diverged"]})
    report("s")
    assert table("overview")["lr=0.1"]["left out"] == "1 diverged, 1 unfinished"


def test_bad_input(capsys):
    assert "holds no run" in error_of(capsys, "report", ".")
    write_sweep("s", {0.1: [dipping(1)]})
    assert "objective" in error_of(capsys, "report", "s", "--rank-by=luck")
    Path("report.html").write_text("mine")
    assert "not stabgap's" in error_of(capsys, "report", "s", "--out=.")


def test_the_band_is_the_sample_deviation():
    steps, mean, deviation = mean_curve([dipping(2), dipping(6)], 1)
    assert (steps[11], mean[11], deviation[11], deviation[12]) == pytest.approx((11, 86, 8**0.5, 0))


def test_the_bootstrap_interval_is_near_the_normal_one_for_many_runs():
    first, second = np.random.default_rng(0).normal([[5], [3]], [[1], [2]], (2, 200))
    difference, low, high = bootstrap_difference(list(first), list(second))
    error = 1.96 * np.sqrt((first.var() + second.var()) / 200)
    assert (low, high) == pytest.approx((difference - error, difference + error), abs=0.02)


def test_ranking_follows_each_metrics_direction():
    def group(value, higher_is_better):
        metrics = {
            "status": "finished",
            "objective": value,
            "mean_height": value,
            "measure": {"higher_is_better": higher_is_better},
        }
        return Group("s", {"v": value}, "grid", [Run(Path(), 0, metrics)])

    for by, higher_is_better, best in (("objective", True, 2), ("objective", False, 1), ("mean_height", True, 1)):
        assert ranked([group(value, higher_is_better) for value in (1, 2)], by)[0].values == {"v": best}
